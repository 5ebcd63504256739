"""A small Qwen3 and Qwen3.5 from end to end, and how `auto` comes to this executor."""

import copy
import json

import pytest
import torch

from tests.helpers import gated_delta, models
from tests.helpers.calls import ON_TRITON, TRITON_DEVICE, placed
from tests.helpers.int8 import assert_right_in_int8, tiny_int8
from tests.helpers.skips import NotHere
from torch_pypto import FusionWarning, PagedCache, explain, patch
from torch_pypto._ops.families.gqa import LM_HEAD
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._runtime import choice, dispatch
from torch_pypto._tools.cli.main import main

pytestmark = ON_TRITON

MODE = "reduce-overhead"
STEPS = 3
OPTIONS = {"executor": "triton", "strict": True}


@pytest.fixture
def replays(monkeypatch):
    """Asserts that a GPU replayed graphs. Elsewhere the same steps run with none."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (graphs.append(g), replay(g)))
    yield
    assert bool(graphs) == (TRITON_DEVICE.type == "cuda")


def on_device(model):
    return copy.deepcopy(model).to(TRITON_DEVICE)


def logits(model, lengths, **kwargs):
    ids, mask = (each.to(model.device) for each in models.prompts(*lengths))
    return models.forced_logits(model, ids, mask, STEPS, **kwargs).cpu()


@pytest.mark.parametrize(
    ("dtype", "lengths", "cache"),
    [(torch.bfloat16, (19,), "paged"), (torch.float16, (9, 7), "dynamic")],
)
def test_patch(dtype, lengths, cache, ran):
    plain = models.tiny(dtype=dtype)
    actual = logits(patch(on_device(plain), **OPTIONS), lengths, cache=cache)
    assert ran.launches == models.step("triton", "prefill_layer") + STEPS * models.step("triton")
    models.assert_right(actual, plain, lambda model: logits(model, lengths))


def test_qwen3_5(ran):
    kinds, lengths = [gated_delta.LINEAR, gated_delta.FULL], (7, 5)
    narrow = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_hidden_layers": 2}
    plain = gated_delta.tiny(dtype=torch.bfloat16, layer_types=kinds, **narrow)
    actual = logits(patch(on_device(plain), **OPTIONS), lengths, cache="paged")
    assert {executor for _, executor in ran.launches} == {"triton"}
    layers = [op for op, _ in ran.launches if op != "lm_head"]
    assert layers == ["delta_layer", "prefill_layer", *STEPS * ["delta_layer", "decode_layer"]]
    models.assert_right(actual, plain, lambda model: logits(model, lengths))


@pytest.mark.thorough
def test_patch_in_int8_and_replayed(ran, replays):
    plain = tiny_int8(dtype=torch.bfloat16)
    model = patch(on_device(plain), mode=MODE, **OPTIONS)
    actual = logits(model, (9, 7), cache=PagedCache(page_size=16, max_pages=4))
    assert ran.launches == models.step("triton", "prefill_layer") + STEPS * models.step("triton")
    assert_right_in_int8(actual, plain, lambda model: logits(model, (9, 7)))


def test_the_backend_replayed(ran, replays):
    plain = models.tiny(dtype=torch.bfloat16)
    model = on_device(plain)
    compiled = torch.compile(model, backend=with_options, dynamic=False)

    def decode(attention_mask, **kwargs):  # a mask that grows would give each step its own graph
        return compiled(**kwargs)

    actual = logits(model, (12,), cache="static", decode=decode)
    assert ran.launches == STEPS * models.step("triton")
    models.assert_right(actual, plain, lambda model: logits(model, (12,)))


def with_options(module, inputs):
    """torch.compile takes a mode or options, and not both."""
    return torch._dynamo.lookup_backend("pypto")(module, inputs, mode=MODE, options=OPTIONS)


@pytest.fixture
def as_on_an_npu(monkeypatch):
    """`auto` tries what it does on a card without PyPTO."""
    if TRITON_DEVICE.type == "npu":
        raise NotHere("`ascend` may take the call")
    monkeypatch.setitem(choice.AUTO, TRITON_DEVICE.type, choice.AUTO["npu"])
    for op in dispatch.OPS.values():
        monkeypatch.setattr(op, "plans", {})


@pytest.mark.parametrize("prepare", [lambda m: patch(m, strict=True), lambda m: m])
def test_auto_takes_what_ascend_declines_and_explain_shows_it(prepare, as_on_an_npu, capsys):
    model = prepare(on_device(models.tiny(dtype=torch.bfloat16, num_hidden_layers=1)))
    cache = models.new_cache(model, "static", 8)
    ids = torch.ones(1, 1, dtype=torch.long, device=TRITON_DEVICE)
    model(input_ids=ids, **{models.CACHE: cache})
    report = explain(model, input_ids=ids, **{models.CACHE: cache})
    assert report.refusals == ()
    assert "decode_layer  triton" in capsys.readouterr().out


def test_a_drop_to_the_reference_gives_both_causes(as_on_an_npu, ran):
    call = placed(Sample(dtype=torch.float32).operands(LM_HEAD), "triton")
    with pytest.warns(FusionWarning, match="the ascend executor .*; the triton executor .*float32"):
        LM_HEAD.op(*vars(call).values())
    assert ran.launches == [("lm_head", "reference")]


def test_doctor_runs_a_layer(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["executors"]["triton"]["detail"].endswith("a small layer matches the reference")
    assert report["auto"]["cuda"] == ("triton" if TRITON_DEVICE.type == "cuda" else "reference")
