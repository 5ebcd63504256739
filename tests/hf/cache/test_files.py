"""`cache.save` and `PagedCache.load`."""

import copy
import functools
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.helpers import models
from tests.helpers.models import assert_close_in_fp32, prompts
from tests.helpers.twins import FAMILIES, fused_layers, tiny, watched
from torch_pypto import CacheFullError, PagedCache, patch
from torch_pypto._hf.cache import files

IDS, MASK = prompts(90, 21)
POSITIONS = (MASK.cumsum(1) - 1).clamp(min=0)


@functools.cache
def fused(family="qwen3", **config):
    return patch(tiny(family, **config), strict=True)


def feed(model, cache, stop):
    start = cache.get_seq_length()
    inputs = {"attention_mask": MASK[:, :stop], "position_ids": POSITIONS[:, start:stop]}
    return model(IDS[:, start:stop], cache=cache, **inputs).logits


def saved(folder, model, stop=83):
    feed(model, cache := PagedCache(page_size=16), stop)
    cache.save(file := folder / "prefix é.safetensors")
    return cache, file


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"qwen2", "llama"}))
def test_a_loaded_cache_goes_on_as_the_saved_one_does(family, tmp_path, ran):
    model = fused(family)
    cache, file = saved(tmp_path, model)
    with torch.inference_mode():
        loaded = PagedCache.load(file, page_size=24)
    assert (loaded.batch_size, loaded.get_seq_length()) == (2, 83)
    for stop in (84, 89, 90):
        assert_close_in_fp32(feed(model, loaded, stop), feed(model, cache, stop))
    assert loaded.is_paged and fused_layers(ran) == 7 * model.config.num_hidden_layers
    assert os.listdir(tmp_path) == [file.name]


def test_a_window_can_be_cropped_as_far_as_before(tmp_path):
    cache, file = saved(tmp_path, model := fused("deepseek_v4"), 90)
    cache.crop(-10)
    cache.save(file)
    loaded = PagedCache.load(file)
    with pytest.raises(ValueError, match="can be cropped to 26 tokens"):
        loaded.crop(-55)
    for each in (cache, loaded):
        each.crop(-54)
    assert torch.equal(feed(model, loaded, 90)[0], feed(model, cache, 90)[0])


def test_it_holds_only_this_caches_tokens(tmp_path):
    cache, file = saved(tmp_path, model := fused())
    before = load_file(file)
    assert before["layers.1.0"].shape == (int(MASK[:, :83].sum()), 2, 64)
    assert torch.equal(
        before["layers.1.0"][:83], copy.copy(cache).layers[1].keys[0].transpose(0, 1)
    )
    feed(model, other := copy.deepcopy(cache), 90)
    other.crop(-7)
    for each in (cache, other):
        each.save(tmp_path / "again")
        torch.testing.assert_close(load_file(tmp_path / "again"), before, rtol=0, atol=0)


def test_fused_and_unpatched_models_read_each_others(tmp_path):
    plain, model = tiny("deepseek_v3"), fused("deepseek_v3")
    for writer, reader in ((plain, model), (model, plain)):
        cache, file = saved(tmp_path, writer)
        assert_close_in_fp32(feed(reader, PagedCache.load(file), 90), feed(writer, cache, 90))


def test_generate_goes_on_in_bf16(tmp_path):
    model, ids = patch(models.tiny(dtype=torch.bfloat16), strict=True), IDS[:1]
    model(ids[:, :80], cache=(cache := PagedCache()))
    cache.save(tmp_path / "prefix")
    loaded = PagedCache.load(str(tmp_path / "prefix"), max_pages=1)
    outs = [model.generate(ids, cache=each, max_new_tokens=4) for each in (loaded, cache)]
    assert torch.equal(*outs)
    with pytest.raises(CacheFullError, match="max_pages=4"):
        PagedCache.load(tmp_path / "prefix", page_size=16, max_pages=4)


def test_an_empty_cache(tmp_path):
    PagedCache(page_size=8).save(tmp_path / "empty")
    feed(fused(), loaded := PagedCache.load(tmp_path / "empty"), 80)
    assert loaded.pages_in_use == 10 + 2


@pytest.mark.parametrize("way", ["fused", "unfused", "unpatched"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_key_value_heads": 3}, "its layer 0 .* 2 x 64 .* this one's .* 3 x 64"),
        ({"dtype": torch.bfloat16}, "its layer 0 .*float32, and this one's .*bfloat16"),
        ({"num_hidden_layers": 3}, "its cache has 2 layers, and this one's has (3|more)"),
    ],
    ids=["heads", "dtype", "layers"],
)
def test_a_model_of_other_shapes_is_refused(change, message, way, tmp_path):
    _, file = saved(tmp_path, fused())
    model, loaded = tiny("qwen3", **change), PagedCache.load(file)
    model = model if way == "unpatched" else patch(model)
    with watched(), torch.set_grad_enabled(way == "unfused"):
        with pytest.raises(ValueError, match=f"{file.name} was saved for another model: {message}"):
            feed(model, loaded, 90)
        loaded.reset()
        feed(model, loaded, 90)


def test_a_model_of_another_family_is_refused(tmp_path):
    loaded = PagedCache.load(saved(tmp_path, fused("qwen3_5_text"))[1])
    with pytest.raises(ValueError, match=r"layer 0 keeps a state of .* in a window of 8"):
        feed(fused("deepseek_v4"), loaded, 90)


def test_no_damage_goes_unnoticed(tmp_path):
    _, file = saved(tmp_path, fused(), 3)
    whole = file.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    flipped = (
        whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for at in (*range(0, header, 3), *range(header, len(whole), 997), len(whole) - 1)
    )
    for content in (b"", whole[:-1], whole + b"\0", *flipped):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"{file.name} .*(damaged|version)"):
            PagedCache.load(file)


def test_other_files_are_named(tmp_path):
    _, file = saved(tmp_path, fused())
    with safe_open(file, "pt") as opened:
        save_file(load_file(file), tmp_path / "newer", opened.metadata() | {"version": "2"})
    save_file({"weight": torch.ones(2)}, tmp_path / "weights")
    with pytest.raises(ValueError, match="newer is in version 2 of the cache's format"):
        PagedCache.load(tmp_path / "newer")
    with pytest.raises(ValueError, match="weights is not a PagedCache's file"):
        PagedCache.load(tmp_path / "weights")
    with pytest.raises(FileNotFoundError, match="missing is not a file"):
        PagedCache.load(tmp_path / "missing")


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_save_that_stops_leaves_the_old_file(error, tmp_path, monkeypatch):
    cache, file = saved(tmp_path, fused())
    before = file.read_bytes()

    def stop(tensors, path, metadata):
        path.write_bytes(b"half")
        raise error

    monkeypatch.setattr(files, "save_file", stop)
    with pytest.raises(error):
        cache.save(file)
    assert os.listdir(tmp_path) == [file.name] and file.read_bytes() == before


def test_what_pages_cannot_hold_is_not_saved(tmp_path):
    feed(fused(), cache := PagedCache(), 80)
    cache.update(*torch.ones(2, 2, 2, 1, 64), 0)
    with pytest.raises(ValueError, match="layers differ in length"):
        cache.save(tmp_path / "uneven")
    assert not os.listdir(tmp_path)
