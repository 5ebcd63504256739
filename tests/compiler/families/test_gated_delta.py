"""Unmodified Qwen3.5 and Qwen3-Next models through the backend."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.compiler.changes import assert_changes_are_followed
from tests.helpers import models
from tests.helpers.adapters import linear_layers, with_lora
from tests.helpers.coded import coded
from tests.helpers.gated_delta import FULL, LINEAR, tiny
from tests.helpers.int8 import assert_right_in_int8
from tests.helpers.models import assert_close_in_fp32, assert_right, forced_logits, prompts
from torch_pypto import FusionWarning, quantize
from torch_pypto._ops.weights import INT4
from torch_pypto._runtime import events

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

BOTH = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
ONE = {"num_hidden_layers": 1, "layer_types": [LINEAR]}
PREFILL, DECODE = (["delta_layer", f"{x}_layer", "lm_head"] for x in ("prefill", "decode"))
MIXED = ["delta_front", "output_moe", "attention_front", "output_moe", "lm_head"]


def compiled(model, dynamic=None, **options):
    options = {"strict": True} | options
    return torch.compile(model, backend="pypto", dynamic=dynamic, options=options)


def on(ops, executor="cpu"):
    return [(op, executor) for op in ops]


def assert_runs_right(model, lengths, steps, cache, decode, prefill=None):
    ids, mask = prompts(*lengths)
    actual = forced_logits(model, ids, mask, steps, cache, decode, prefill)
    assert_right(actual, model, lambda plain: forced_logits(plain, ids, mask, steps))


def states(cache):
    return cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]


def test_a_padded_prefill_of_two_chunks_and_then_decoding(ran):
    model = tiny(**BOTH)
    fused = compiled(model, verify=True)
    assert_runs_right(model, [73, 20], 3, "static", fused, fused)
    assert ran.launches == on(PREFILL + DECODE * 3)


@pytest.mark.parametrize(
    ("family", "dtype", "attention"),
    [
        ("qwen3_next", torch.float32, "eager"),
        pytest.param("qwen3_5_moe_text", torch.bfloat16, "sdpa", marks=thorough),
    ],
)
def test_experts_with_a_gated_shared_one(family, dtype, attention, ran):
    model = tiny(family, dtype, attention, num_experts_per_tok=8, **BOTH)
    fused = compiled(model, verify=True)
    assert_runs_right(model, [9, 5], 1, "dynamic", fused, fused)
    assert ran.launches == on(MIXED * 2)


@thorough
def test_qwen2_moe(ran):
    shape = {"num_experts": 8, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    model = models.tiny("qwen2_moe", num_hidden_layers=1, **shape)
    assert_runs_right(model, [9, 5], 1, "static", compiled(model))
    assert ran.launches == on(["attention_front", "output_moe", "lm_head"])


@pytest.mark.parametrize(
    ("family", "counts", "dynamic"),
    [
        pytest.param("qwen3_5_text", [2, 5], False, id="shorter than the kernel"),
        pytest.param("qwen3_5_text", [1, 64, 1], False, id="one token", marks=thorough),
        pytest.param("qwen3_next", [3, 70, 128, 1], True, id="symbolic", marks=thorough),
    ],
)
def test_several_tokens_on_top_of_a_state_that_is_written_in_place(family, counts, dynamic, ran):
    model = tiny(family, mlp_only_layers=[0], **ONE)
    fused, (ids, mask) = compiled(model, dynamic), prompts(sum(counts), sum(counts) - 1)
    ours, theirs = (models.new_cache(model, "dynamic", 0) for _ in range(2))
    addresses = set()
    for part, seen in zip(ids.split(counts, 1), mask.split(counts, 1), strict=True):
        step = only_delta(part, seen)
        assert_close_in_fp32(fused(cache=ours, **step).logits, model(cache=theirs, **step).logits)
        for actual, expected in zip(states(ours), states(theirs), strict=True):
            assert_close_in_fp32(actual, expected)
        addresses.add(tuple(state.data_ptr() for state in states(ours)))
    assert len(addresses) == 1
    assert ran.launches == on(["delta_layer", "lm_head"] * len(counts))


def only_delta(ids, mask):
    """With no attention in the model, transformers can work out neither masks nor positions."""
    ids, mask = (x.clone(memory_format=torch.contiguous_format) for x in (ids, mask))
    return {"input_ids": ids, "attention_mask": {LINEAR: mask}, "position_ids": 0 * ids}


@thorough
def test_a_cache_that_was_reset_starts_from_zeros(ran):
    model, step = tiny(**ONE), only_delta(*prompts(6, 3))
    cache = model(**step).cache
    cache.reset()
    for state in states(cache):
        state.fill_(torch.nan)
    assert_close_in_fp32(compiled(model)(cache=cache, **step).logits, model(**step).logits)
    assert ran.launches == on(["delta_layer", "lm_head"])


@thorough
@pytest.mark.parametrize(
    "shape",
    [
        {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 1},
        {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "linear_conv_kernel_dim": 2},
    ],
)
def test_no_cache_and_other_shapes(shape, ran):
    model, (ids, _) = tiny(num_key_value_heads=1, **BOTH | shape), prompts(130)
    actual = compiled(model, verify=True)(ids, use_cache=False).logits
    assert_close_in_fp32(actual, model(ids).logits)
    assert ran.launches == on(PREFILL)


@thorough
def test_generate_with_one_size_after_another(ran):
    plain = tiny(**BOTH)
    model = copy.deepcopy(plain)
    model.compile(backend="pypto", options={"strict": True})
    how = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for lengths in ([7], [11, 4, 9], [30, 2]):
        ids, mask = prompts(*lengths)
        runs = (each.generate(ids, attention_mask=mask, **how) for each in (model, plain))
        assert_close_in_fp32(*(torch.stack(run.logits) for run in runs))
    assert ran.launches == on(PREFILL + DECODE * 2) * 3


@thorough
def test_a_state_that_records_its_past_is_right_and_says_why_it_does_not_fuse(ran):
    model, step = tiny(**ONE), only_delta(*prompts(6, 3))
    ours, theirs = (model(**step).cache for _ in range(2))
    for cache in (ours, theirs):
        cache.layers[0].activate_past_recording(2)
    with pytest.warns(FusionWarning, match="not the gated delta rule"):
        actual = compiled(model, strict=False)(cache=ours, **step).logits
    assert_close_in_fp32(actual, model(cache=theirs, **step).logits)
    assert ran.launches == on(["output_mlp", "lm_head"])


@thorough
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_int8(family):
    model, (ids, mask) = quantize(tiny(family, num_experts_per_tok=8, **BOTH)), prompts(9, 5)
    with events.record() as record:
        actual = forced_logits(model, ids, mask, 1, "static", *[compiled(model)] * 2)
    assert record.launches == on(MIXED * 2 if family == "qwen3_next" else PREFILL + DECODE)
    assert_right_in_int8(actual, model, lambda plain: forced_logits(plain, ids, mask, 1))


@thorough
def test_adapters_on_four_bit_codes(ran):
    plain = tiny(**BOTH)
    targets, (ids, mask) = linear_layers(plain), prompts(9, 5)
    model = with_lora(coded(plain, INT4), target_modules=targets)
    actual = forced_logits(model, ids, mask, 1, "static", compiled(model))
    assert ran.launches[-3:] == on(DECODE)
    expected = forced_logits(with_lora(plain, target_modules=targets), ids, mask, 1)
    assert_close_in_fp32(actual, expected)


@thorough
def test_on_sim(ran):
    model = tiny(dtype=torch.bfloat16, **BOTH)
    fused = compiled(model, executor="sim")
    assert_runs_right(model, [9, 5], 1, "static", fused, fused)
    assert ran.launches == on(PREFILL + DECODE, "sim")


def _replacing(name, by):
    return lambda layer, monkeypatch: monkeypatch.setattr(qwen, name, by)


def _setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda layer, monkeypatch: setattr(layer.get_submodule(owner), name, value)


def _bias(size):
    return torch.nn.Parameter(torch.linspace(-1, 1, size))


def _gate_first(self, x, gate):
    return F.rms_norm(x * F.silu(gate), self.weight.shape, self.weight, self.variance_epsilon)


def _other_eps(x, dim, eps):
    return x * (x.square().sum(dim, keepdim=True) + 0.1).rsqrt()


def _plain_norm(self, x):
    return self._norm(x) * self.weight


def _near(change, cause, ops=("output_mlp",), marks=thorough):
    return pytest.param(change, cause, ops, marks=marks)


NEARLY = {
    "no normalisation": _near(_replacing("l2norm", lambda x, **_: x), "length", marks=()),
    "another eps": _near(_replacing("l2norm", _other_eps), "length"),
    "gelu": _near(_setting("linear_attn.activation", "gelu"), "SiLU of a convolution"),
    "a sigmoid gate": _near(_setting("linear_attn.norm.activation", "sigmoid"), "SiLU gate"),
    "the gate first": _near(
        lambda _, patch: patch.setattr(qwen.Qwen3_5RMSNormGated, "forward", _gate_first), "gate"
    ),
    "a convolution's bias": _near(_setting("linear_attn.conv1d.bias", _bias(384)), "tap alone"),
    "a projection's bias": _near(_setting("linear_attn.in_proj_a.bias", _bias(4)), "takes no"),
    "the output's bias": _near(
        _setting("linear_attn.out_proj.bias", _bias(128)),
        "takes no o_bias",
        ["delta_front", "output_mlp"],
    ),
    "one norm is not zero-centred": _near(
        lambda layer, _: _setting(
            "input_layernorm.forward", _plain_norm.__get__(layer.input_layernorm)
        )(layer, None),
        "one residual stream",
        ["delta_front", "output_mlp"],
    ),
}


@pytest.mark.parametrize(("change", "cause", "ops"), NEARLY.values(), ids=NEARLY)
def test_a_near_miss_gives_eagers_result_and_a_reason(change, cause, ops, monkeypatch, ran):
    model, step = tiny(**ONE), only_delta(*prompts(1, 1))
    change(model.model.layers[0], monkeypatch)
    ours, theirs = (model(**only_delta(*prompts(6, 3))).cache for _ in range(2))
    with pytest.warns(FusionWarning, match=cause):
        actual = compiled(model, strict=False)(cache=ours, **step).logits
    assert_close_in_fp32(actual, model(cache=theirs, **step).logits)
    assert_close_in_fp32(states(ours)[1], states(theirs)[1])
    assert ran.launches == on([*ops, "lm_head"])


@thorough
@pytest.mark.parametrize(
    ("family", "tokens", "ops"), [("qwen3_5_text", 70, 3), ("qwen3_next", 1, 5)]
)
def test_a_changed_node_is_followed_or_declined(family, tokens, ops, monkeypatch):
    """Set `every` to 1 after work on a recogniser."""
    # Equal sizes let a change of axis through.
    model, checked = tiny(family, linear_key_head_dim=64, **BOTH), []

    def check(graph, inputs):
        every = 4
        assert_changes_are_followed(graph, inputs, monkeypatch, ops, every, torch.is_floating_point)
        checked.append(graph)
        return graph.forward

    ids, mask = prompts(5 + tokens, 3 + tokens)
    cache = model(ids[:, :5], mask[:, :5]).cache
    torch.compile(model, backend=check)(ids[:, 5:].clone(), mask, cache=cache)
    assert len(checked) == 1
