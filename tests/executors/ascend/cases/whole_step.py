"""A step as one graph from token ids to logits: what it costs the host, and what may look in."""

import copy
import re
import runpy
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.ascend import card
from tests.executors.ascend.cases import deepseek as latent
from tests.executors.ascend.stand_in import device, kernels, operators, uncompiled
from tests.executors.ascend.stand_in.inputs import prefilled, twins
from tests.executors.ascend.stand_in.plugin import CARD
from tests.helpers import deepseek, gated_delta, models, published
from torch_pypto import PagedCache, patch
from torch_pypto._hf.parallel import Split
from torch_pypto._ops.samples.gqa import Widths
from torch_pypto._runtime import events
from torch_pypto._tools.simulate.families import PRESETS
from torch_pypto._tools.simulate.families.gqa import Gqa

pytestmark = pytest.mark.uncompiled

MODE = "reduce-overhead"
# The ids and positions go into the graph, and the logits come out of it.
ONE_REPLAY = {"replays": 1, "copy_": 2, "clone": 1}
_HYBRID = {"num_hidden_layers": 2, "layer_types": [gated_delta.LINEAR, gated_delta.FULL]}
FAMILIES = {
    "qwen3_5_text": lambda: gated_delta.tiny(dtype=torch.bfloat16, **_HYBRID),
    "qwen3_5": lambda: _with_a_tower("qwen3_5", **_HYBRID),
    "qwen3_vl": lambda: _with_a_tower("qwen3_vl", num_hidden_layers=2),
    **{
        name: lambda name=name: deepseek.tiny(name, torch.bfloat16, **latent.SHAPES[name])
        for name in ("qwen3_moe", "deepseek_v32", "deepseek_v4")
    },
}


def _with_a_tower(name, **text):
    model = published.tiny(name, torch.bfloat16, **text)
    del model.model.visual.patch_embed  # the stand-in cannot upload a Conv3d
    return model


def _counts():
    runtime = device.runtime
    found = {"replays": runtime.stand_in_replays(), "waits": runtime.stand_in_waits()}
    return {**operators.calls, **found, "kernels": len(kernels.launches)}


@contextmanager
def costs(model):
    """For each call of the model, all that the host has the card do."""
    found = []

    def since(*_):
        before = found.pop()
        changes = {name: n - before.get(name, 0) for name, n in _counts().items()}
        found.append({name: n for name, n in changes.items() if n})

    with (
        model.register_forward_pre_hook(lambda *_: found.append(_counts())),
        model.register_forward_hook(since),
    ):
        yield found


def test_a_token_is_one_replay_and_only_a_new_page_is_uploaded():
    model, (ids, mask) = twins(mode=MODE)[1], models.prompts(12, 5)
    inputs = {"input_ids": ids.to(CARD), "attention_mask": mask.to(CARD), "max_new_tokens": 8}
    with costs(model) as found:
        tokens = model.generate(**inputs, cache=PagedCache(page_size=16, max_pages=4)).cpu()
    assert found[3:] == [ONE_REPLAY] * 2 + [ONE_REPLAY | {"upload": 1}] + [ONE_REPLAY] * 2
    assert torch.equal(tokens, patch(model).generate(**inputs).cpu())


@pytest.mark.parametrize("do_sample", [False, True])
def test_choosing_a_token_uploads_nothing_and_reads_only_whether_to_stop(do_sample):
    model, seen = twins(mode=MODE)[1], []
    model.register_forward_pre_hook(lambda *_: seen.append(_counts()))
    sampling = {"do_sample": True, "top_k": 8, "top_p": 0.9} if do_sample else {}
    with pytest.MonkeyPatch.context() as patched:  # the stand-in draws no random numbers
        patched.setattr(torch, "multinomial", lambda p, num_samples: p.argmax(-1, keepdim=True))
        model.generate(models.prompts(5)[0].to(CARD), max_new_tokens=6, **sampling)
    names = "replays", "upload", "waits"
    assert [seen[-1][name] - seen[-2][name] for name in names] == [1, 0, 1]


@pytest.fixture
def arguments(monkeypatch):
    """Kernels only note what a step gave them, which is all that a replay could get wrong."""
    noted = []

    def note(spec, tensors):
        small = [x for name, x in tensors.items() if name in ("cos", "sin", "hidden")]
        names = {each.name for each in spec.parameters} - {"out"}
        small += [x for name, x in tensors.items() if name in names and x.dtype == torch.int32]
        noted.append([each.flatten().tolist() for each in small])
        tensors["out"].fill_(len(noted) % 7 + 1)

    monkeypatch.setattr(uncompiled, "compute", note)
    return noted


@pytest.mark.parametrize(
    "family",
    [
        name
        if name in ("qwen3_5", "deepseek_v4")
        else pytest.param(name, marks=pytest.mark.thorough)
        for name in FAMILIES
    ],
)
def test_every_family_is_one_replay_with_each_steps_own_arguments(family, arguments):
    plain, runs = FAMILIES[family](), []
    model = patch(copy.deepcopy(plain).to(CARD), strict=True, mode=MODE)
    inputs = dict(zip(("input_ids", "attention_mask"), models.prompts(7, 4, vocab=99), strict=True))
    inputs = {name: tensor.to(CARD) for name, tensor in inputs.items()}
    for watching in (nullcontext(), events.intercept(lambda launch, run: run())):  # no graph
        with watching, costs(model) as found:
            model.generate(**inputs, max_new_tokens=5).cpu()
        runs.append((found[3:], arguments[:]))
        arguments.clear()
    assert runs[0][0] == [ONE_REPLAY] * 2
    assert "replays" not in runs[1][0][-1]
    assert runs[0][1] == runs[1][1]


def drafted(model, counts, **kwargs):
    """Checks so many tokens at a time, and takes the last back. Returns the outputs."""
    ids, cache, outs = models.prompts(160)[0].to(model.device), PagedCache(max_pages=2), []
    model(ids[:, :120], cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=8)
    for count in counts:
        past = cache.get_seq_length()
        outs.append(model(ids[:, past : past + count], cache=cache, **kwargs))
        cache.crop(-1)
    return outs


@pytest.mark.parametrize("executor", ["ascend", "ascend-cann"])
def test_drafts_are_checked_in_a_replay(executor):
    (plain, model), counts = twins(mode=MODE, executor=executor), (3, 9, 3, 9, 3)
    with costs(model) as found:
        replayed = drafted(model, counts, output_hidden_states=-1)
    assert [each.get("replays", 0) for each in found] == [0, 0, 0, 1, 1, 1]
    assert not {"waits", "kernels"} & found[-1].keys()
    with events.intercept(lambda launch, run: run()):  # no graph
        launched = drafted(model, counts, output_hidden_states=-1)
    for got, want in zip(replayed, launched, strict=True):
        assert torch.equal(got.logits.cpu(), want.logits.cpu())
        assert torch.equal(got.hidden_states[-1].cpu(), want.hidden_states[-1].cpu())

    def logits(outs):
        return torch.cat([out.logits for out in outs], 1).cpu().float()

    models.assert_right(logits(replayed), plain, lambda model: logits(drafted(model, counts)))


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v32", "deepseek_v4"])
@pytest.mark.thorough
def test_replayed_drafts_get_their_own_arguments(family, arguments):
    model, runs = patch(FAMILIES[family]().to(CARD), strict=True, mode=MODE), []
    for watching in (nullcontext(), events.intercept(lambda launch, run: run())):
        with watching, costs(model) as found:
            drafted(model, [4] * 5)[-1].logits.cpu()
        runs.append((found[-1].get("replays"), arguments[:]))
        arguments.clear()
    assert runs[0] == (1, runs[1][1])


def test_the_sums_of_a_split_model_are_replayed(arguments, monkeypatch):
    """The stand-in has no HCCL. This is the first of two ranks, whose parts are always equal."""
    monkeypatch.setattr(Split, "finish", lambda self: bool(setattr(self, "group", "ranks")) or True)
    monkeypatch.setattr(dist, "get_rank", lambda group: 0)
    monkeypatch.setattr(dist, "get_backend", lambda group: "hccl")
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, group: tensor.mul_(2))
    model, runs = twins(mode=MODE)[1], []
    for watching in (nullcontext(), nullcontext(), events.intercept(lambda launch, run: run())):
        with watching, costs(model) as found:
            model.generate(models.prompts(5)[0].to(CARD), max_new_tokens=4).cpu()
        runs.append(([each.get("replays", 0) for each in found], arguments[:]))
        arguments.clear()
    assert {launch.spec.op for launch in kernels.launches} > {"attention_block", "mlp_block"}
    # A new cache is captured anew, wherever it lies.
    assert runs[0] == runs[1] == ([0, 0, 1, 1], runs[2][1])


@pytest.mark.thorough
def test_the_benchmark_for_a_card(arguments, monkeypatch, capsys, ran):
    def timed(name, *args, time=card._milliseconds):
        if name == "eager":  # the last; the stand-in has no operator for its attention
            monkeypatch.setattr(F, "scaled_dot_product_attention", lambda query, *_, **__: query)
        return time(name, *args)

    monkeypatch.setattr(card, "_milliseconds", timed)
    monkeypatch.setitem(PRESETS, "qwen3-14b", Gqa(Widths(128, 2, 2, 64, 192, 64), 1))
    monkeypatch.setattr(
        sys, "argv", ["", "qwen3-14b-1x1024", "qwen3-14b-1x1024-int8", "--card", "--rounds", "2"]
    )
    with torch.npu.device(CARD), pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("benchmarks.ascend", run_name="__main__")
    *_, whole, layer = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"\| qwen3-14b-1x1024 \| \d+( \| \d+\.\d){3} \|", whole)
    assert re.fullmatch(r"\| qwen3-14b-1x1024-int8 \| \d+( \| ){3} \|", layer)
    assert {("decode_layer", "ascend"), ("decode_layer", "ascend-cann")} <= set(ran.launches)


def _doubled(module, args, out):
    return out * 2


CHANGES = {
    "a hook on the head": lambda m: m.lm_head.register_forward_hook(_doubled),
    "a hook on the norm": lambda m: m.model.norm.register_forward_hook(_doubled),
    "the norm's eps": lambda m: setattr(m.model.norm, "variance_epsilon", 3.0),
    "the norm's code": lambda m: setattr(m.model.norm, "forward", torch.tanh),
    "RoPE's scale": lambda m: setattr(m.model.rotary_emb, "attention_scaling", 0.5),
    "dynamic RoPE": lambda m: vars(m.model.rotary_emb).update(rope_type="dynamic"),
    "another embedding": lambda m: setattr(
        m.model.embed_tokens, "weight", torch.nn.Parameter(-m.model.embed_tokens.weight)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_around_the_layers_counts_and_they_are_still_replayed(change):
    model, logits = twins(overrides={"num_hidden_layers": 1})[1], []
    for each in (copy.deepcopy(model), patch(model, strict=True, mode=MODE)):
        step = prefilled(each, 4)
        step(), step()
        CHANGES[change](each)
        with costs(each) as found:
            logits.append(torch.cat([step().logits for _ in range(3)]).cpu())
    assert found[-1]["replays"] == 1
    assert torch.equal(*logits)
