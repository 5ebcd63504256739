"""`mode="reduce-overhead"`, on torch_npu's own NPUGraph."""

import copy
import gc
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.executors.ascend.stand_in import device, kernels
from tests.executors.ascend.stand_in.inputs import (
    assert_decodes_right,
    on_card,
    prefilled,
    run,
    twins,
)
from tests.executors.ascend.stand_in.plugin import CARD, no_waiting
from tests.helpers import models
from tests.helpers.adapters import with_lora
from torch_pypto import FusionError, FusionWarning, PagedCache, patch, unpatch
from torch_pypto._ops.families.gqa import DECODE_LAYER
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._runtime import events, replay

pytestmark = pytest.mark.uncompiled

MODE = "reduce-overhead"
WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@contextmanager
def counting():
    count, runtime = SimpleNamespace(), device.runtime
    captures, replays = runtime.stand_in_captures(), runtime.stand_in_replays()
    yield count
    count.captures = runtime.stand_in_captures() - captures
    count.replays = runtime.stand_in_replays() - replays


def launched(op):
    return sum(launch.spec.op == op for launch in kernels.launches)


def compiled(model, **options):
    return torch.compile(model, backend="pypto", mode=MODE, **options)


@pytest.mark.parametrize("lengths", [(36,), (36, 30, 27)])
def test_one_graph_serves_as_lengths_grow_and_pages_are_added(lengths, ran):
    plain, model = twins(mode=MODE)
    cache = PagedCache(page_size=16, max_pages=12)
    with counting() as count:
        assert_decodes_right(model, plain, lengths, 24, cache)
    assert (count.captures, count.replays) == (1, 23)
    assert launched("decode_layer") == 4  # each layer once as it is, and once to be captured
    assert ran.launches.count(("decode_layer", "ascend")) == 48


def test_captures_again_when_the_pool_moves():
    plain, model = twins(mode=MODE)
    with counting() as count:
        assert_decodes_right(model, plain, (36,), 24, PagedCache(page_size=16))
    assert (count.captures, count.replays) == (3, 21)


def test_captures_again_when_the_table_outgrows_the_graphs(monkeypatch):
    monkeypatch.setattr("torch_pypto._hf.patch.replayed._LEAST_CONTEXT", 16)
    plain, model = twins(mode=MODE)
    with counting() as count:
        assert_decodes_right(model, plain, (20,), 8, PagedCache(page_size=16, max_pages=4))
    assert (count.captures, count.replays) == (2, 6)


@pytest.mark.filterwarnings("ignore:.*in a prefill CANN's attention")
@pytest.mark.parametrize("executor", ["ascend", "ascend-cann"])
def test_layers_with_and_without_a_window(executor, ran):
    plain, model = twins(overrides=WINDOWED, mode=MODE, executor=executor, strict=False)
    with counting() as count:
        assert_decodes_right(model, plain, (20, 15), 8, PagedCache(page_size=16, max_pages=6))
    assert (count.captures, count.replays) == (1, 7)
    assert ran.launches.count(("decode_layer", executor)) == 16


def test_canns_attention_gets_each_steps_lengths():
    plain, model = twins(mode=MODE, executor="ascend-cann")
    with counting() as count:
        assert_decodes_right(model, plain, (134, 134), 12, PagedCache(max_pages=4))
    assert (count.captures, count.replays) == (1, 11)


@pytest.mark.parametrize("executor", ["ascend", "ascend-cann"])
def test_a_replay_never_waits_for_the_card(executor):
    model = twins(mode=MODE, executor=executor)[1]
    step = prefilled(model, 125, 125, cache=PagedCache(max_pages=4))
    step(), step()
    with no_waiting(), counting() as count:
        step(), step(), step()
    assert count.replays == 3


@pytest.mark.parametrize(
    "executor", ["ascend", pytest.param("ascend-cann", marks=pytest.mark.thorough)]
)
def test_a_change_of_adapter_takes_effect_at_the_next_replay(executor):
    plain = with_lora(with_lora(models.tiny(dtype=torch.bfloat16)), "other", 2, lora_alpha=5)
    replayed, launching = (
        patch(copy.deepcopy(plain).to(CARD), executor, True, mode) for mode in (MODE, None)
    )
    steps = [prefilled(x, 129, cache=PagedCache(max_pages=4)) for x in (replayed, launching)]
    changes = [
        lambda model: None,
        lambda model: model.set_adapter("other"),
        lambda model: model.disable_adapter(),
        lambda model: model.set_adapter("default"),
        lambda model: model.merge_adapter(),
    ]
    with counting() as count:
        for change in changes:
            with change(replayed) or nullcontext(), change(launching) or nullcontext():
                for _ in range(2):
                    assert torch.equal(*(step().logits.cpu() for step in steps))
    assert (count.captures, count.replays) == (3, 7)


def steps_of(model, count=5, **kwargs):
    step = prefilled(model, 9, 5)
    return [step(**kwargs) for _ in range(count)]


def test_results_of_earlier_replays_stay_as_they_were():
    model = twins(mode=MODE)[1]
    model.model.norm = torch.nn.Identity()  # which hands out the last layer's result itself
    with counting() as count:
        replayed = steps_of(model.model)
    assert count.replays == 4
    for got, want in zip(replayed, steps_of(patch(model).model), strict=True):
        assert torch.equal(got.last_hidden_state, want.last_hidden_state)


def test_follows_weights_that_change_or_are_replaced():
    model, found = twins()[1], []
    for each in (patch(copy.deepcopy(model), mode=MODE), model):
        step, down = prefilled(each, 9), each.model.layers[1].mlp.down_proj
        step(), step(), step()
        down.weight.mul_(2)
        logits = [step().logits]
        old, down.weight = down.weight, torch.nn.Parameter(-down.weight)
        found.append(torch.cat([*logits, step().logits, step().logits]).cpu())
        del old
    assert torch.equal(*found)


def test_a_graph_made_in_inference_mode_serves_outside_it_and_on_another_stream():
    model = twins(mode=MODE)[1]
    step, side = prefilled(model, 9, 5), torch.npu.Stream(CARD)
    with torch.inference_mode():
        step(), step(), step()
    side.wait_stream(torch.npu.current_stream(CARD))
    with counting() as count, torch.npu.stream(side):
        logits = step().logits.cpu()
    assert (count.captures, count.replays) == (0, 1)
    assert torch.equal(logits, steps_of(patch(model), 4)[-1].logits.cpu())


def test_generate_gives_the_tokens_that_it_gives_without_replay():
    model = twins(mode=MODE)[1]
    ids, mask = (each.to(CARD) for each in models.prompts(9, 5))
    settings = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False}
    with counting() as count:
        replayed = model.generate(ids, **settings).cpu()
    assert count.replays >= 6
    assert torch.equal(replayed, patch(model).generate(ids, **settings).cpu())


def test_graphs_are_bounded_and_keep_no_cache_alive(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_GRAPHS", 2)
    model = twins(mode=MODE)[1]
    for batch in (1, 2, 3):
        cache = PagedCache()
        step = prefilled(model, *[4] * batch, cache=cache)
        step(), step()
    assert len(model.model.forward.replayers[CARD]._captures) == 2
    keys = weakref.ref(cache._pool.layers[0][0])
    del cache, step
    gc.collect()
    assert keys() is None


def test_an_interceptor_sees_every_op():
    step, seen = prefilled(twins(mode=MODE)[1], 4), []
    step(), step()
    with events.intercept(lambda launch, run: seen.append(launch.contract.name) or run()):
        step()
    assert seen == ["decode_layer", "decode_layer", "lm_head"]


def test_says_why_another_cache_is_not_replayed():
    plain, model = twins(mode=MODE, strict=False)
    with pytest.warns(FusionWarning, match=r"not replayed.*not a PagedCache"):
        assert_decodes_right(model, plain, (8,), 3, "static")


def test_a_step_on_the_reference_is_not_captured():
    plain, model = twins(mode=MODE, executor="reference")
    with pytest.warns(FusionWarning, match="not replayed.*reference"), counting() as count:
        assert_decodes_right(model, plain, (8,), 3, PagedCache(max_pages=1))
    assert count.captures == 0


def test_canns_attention_is_not_replayed_where_a_graph_would_not_wait_for_its_lengths(monkeypatch):
    monkeypatch.setattr(torch.npu.ExternalEvent, "npu_event", 0)
    plain, model = twins(mode=MODE, executor="ascend-cann")
    with pytest.warns(FusionWarning, match="no aclrtValueWait"), counting() as count:
        assert_decodes_right(model, plain, (9,), 4, PagedCache(max_pages=1))
    assert count.replays == 0


def test_a_hook_on_a_layer_stops_replay():
    model = twins(mode=MODE)[1]
    model.model.layers[0].register_forward_hook(lambda module, args, out: out * 2)
    with pytest.raises(FusionError, match=r"not replayed.*has a hook"):
        prefilled(model, 4)()


def test_a_capture_that_fails_leaves_the_model_usable(monkeypatch):
    model = twins(mode=MODE)[1]
    step = prefilled(model, 9, 5)
    step()
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr("pypto.pypto_impl.LaunchKernelTorch", lambda *_: 1 / 0)
        step()
    assert torch.npu.current_stream(CARD) == torch.npu.default_stream(CARD)
    with counting() as count:
        steps = steps_of(model, 3)
    assert count.replays
    assert torch.equal(steps[-1].logits, steps_of(patch(model), 3)[-1].logits)


@pytest.mark.parametrize("patched", [False, True])
def test_torch_compile_replays_a_step_on_a_static_cache(patched, ran):
    plain, model = twins()

    def decode(attention_mask, **kwargs):
        # As `generate` does for a static cache, so that the mask's size stays the same.
        whole = torch.nn.functional.pad(attention_mask, (0, 25 - attention_mask.shape[1]))
        return step(attention_mask=whole, **kwargs)

    step = compiled(model if patched else unpatch(copy.deepcopy(model)), fullgraph=True)
    with counting() as count:
        assert_decodes_right(model, plain, (20, 14), 10, "static", decode)
    assert (count.captures, count.replays) == (1, 9)
    assert ran.launches.count(("decode_layer", "ascend")) == 20


def test_torch_compile_without_the_mode_captures_nothing(ran):
    plain, model = twins()
    decode = torch.compile(model, backend="pypto", dynamic=True)
    with counting() as count:
        assert_decodes_right(model, plain, (12, 9), 3, "paged", decode)
    assert count.captures == 0
    assert ran.launches.count(("decode_layer", "ascend")) == 6


def test_torch_compile_says_why_a_paged_cache_is_not_replayed():
    plain, model = twins(strict=False)
    with pytest.warns(FusionWarning, match="only `patch` replays"):
        assert_decodes_right(model, plain, (8,), 1, "paged", compiled(model))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda out, call: (out, call.key_cache[0]), "returns one of its inputs"),
        (lambda out, call: out.cpu() + 1, "a tensor on cpu"),
    ],
)
def test_torch_compile_says_what_a_graph_cannot_hold(after, message):
    call = on_card(Sample().operands(DECODE_LAYER))
    args = DECODE_LAYER.positional(call)
    step = compiled(lambda: after(torch.ops.pypto.decode_layer(*args), call))
    with pytest.warns(FusionWarning, match=message), counting() as count:
        step(), step(), step()
    assert count.captures == 0


def test_warns_when_nothing_ever_comes_again(monkeypatch):
    monkeypatch.setattr(replay, "_MOST_GRAPHS", 2)
    calls = [on_card(Sample().operands(DECODE_LAYER)) for _ in range(2)]
    step = compiled(lambda *args: torch.ops.pypto.decode_layer(*args))
    with pytest.warns(FusionWarning, match="addresses keep changing"):
        outs = [step(*DECODE_LAYER.positional(call)) for call in calls]
    assert torch.equal(outs[1], run(DECODE_LAYER, calls[0]))
