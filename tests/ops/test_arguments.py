"""A wrong argument is named, and the cache is left alone."""

import pytest
import torch

from tests.helpers.calls import assert_conforms, bits, changed, launch
from tests.ops.cases import CASES
from torch_pypto import FusionWarning
from torch_pypto._ops.families import gqa
from torch_pypto._ops.samples.gqa import Sample

LAYER = gqa.PREFILL_LAYER
SAMPLE = Sample(contexts=(40, 3), new_tokens=(4, 2), page_size=16, biases=True, masked=True)
TENSORS = list(SAMPLE.operands(LAYER).tensors())


def assert_refused(name, value, kind=ValueError, executor="cpu"):
    call = SAMPLE.operands(LAYER)
    caches = [(cache, bits(cache).clone()) for cache in (call.key_cache, call.value_cache)]
    wrong = changed(call, **{name: value(getattr(call, name))})
    with pytest.raises(kind, match=name):
        launch(LAYER, wrong, executor)
    assert all(torch.equal(bits(cache), before) for cache, before in caches)


def with_element(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


@pytest.mark.parametrize("name", TENSORS)
def test_a_wrong_rank_dtype_or_device(name):
    assert_refused(name, lambda tensor: tensor[None])
    assert_refused(name, lambda tensor: tensor.double())
    assert_refused(name, lambda tensor: tensor.to("meta"))


@pytest.mark.parametrize("name", [name for name in TENSORS if name != "block_table"])
def test_a_wrong_size(name):
    assert_refused(name, lambda tensor: tensor[1:])


@pytest.mark.parametrize("executor", ["cpu", "reference", "sim"])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("slots", 5, 80),
        ("slots", 0, -2),
        ("lengths", 0, -1),
        ("lengths", 5, 49),
        ("lengths", 5, 41),  # past the mask
        ("block_table", (0, 2), 5),
        ("block_table", (1, 0), -1),
        ("query_starts", 0, 1),
        ("query_starts", 1, 7),
        ("query_starts", 2, 5),
    ],
)
def test_an_index_out_of_range(name, index, value, executor):
    assert_refused(name, with_element(index, value), IndexError, executor)


@pytest.mark.parametrize(
    ("name", "value"),
    [("eps", -1.0), ("qk_eps", float("nan")), ("scale", float("inf")), ("window", -1)],
)
def test_a_wrong_number(name, value):
    assert_refused(name, lambda _: value)


@pytest.mark.parametrize(
    ("case", "name", "value", "named"),
    [
        ("output_moe-grouped", "ranked_by", 3, "ranked_by"),
        ("mla_front-ragged", "interleaved", True, "deinterleaving"),
        ("mla_front-ragged", "selected", torch.zeros(3, 32, dtype=torch.int32), "selected"),
        ("mla_front-ragged", "heads", 5, "heads is 5"),
        ("mla_front-ragged", "top_k", 0, "top_k"),
        ("mla_front-ragged", "index_norm", None, "index_norm must be too"),
        ("mla_front-ragged", "q_down_norm", None, "q_down_norm must be too"),
        ("mla_front-ragged", "kv_down_weight", lambda t: t[1:], "kv_down_weight has"),
        ("mla_front-ragged", "kv_up_weight", lambda t: t[1:], "kv_up_weight has"),
        ("mla_front-ragged", "index_q_weight", lambda t: t[1:], "index_q_weight has"),
        ("mla_front-ragged", "kv_norm", lambda t: t.half(), "kv_norm must be"),
        ("mla_front-no_q_rank", "q_down_bias", torch.zeros(3).bfloat16(), "q_down_weight must"),
        ("mla_block-no_indexer", "o_weight", lambda t: t[:, 1:], "o_weight has"),
        ("output_moe-grouped", "scoring", "tanh", "scoring must be one of"),
        ("output_moe-grouped", "groups", 3, "groups=3"),
        ("output_moe-grouped", "top_experts", 9, "top_experts is 9, of 8"),
        ("output_moe-grouped", "first_expert", 1, "first_expert"),
        ("output_moe-grouped", "up_weight", None, "up_weight must be too"),
        ("output_moe-hashed", "top_experts", 2, "chosen has 3"),
        ("hyper_attention-sparse", "window", 0, "window"),
        ("hyper_attention-sparse", "counts", None, "counts must be too"),
        ("hyper_attention-sparse", "state_cache", lambda t: t[..., 1:], "state_cache must hold"),
        ("hyper_attention-sparse", "o_down_weight", lambda t: t[:, 1:], "o_down_weight is"),
        ("hyper_head-ragged", "mix_weight", lambda t: t[:, 1:], "mix_weight must be"),
        ("hyper_moe-hashed", "sinkhorn_steps", 0, "sinkhorn_steps"),
        ("output_moe-shared_gate", "shared_gate_weight", lambda t: t.repeat(2, 1), "shared_gate"),
        ("decode_layer-gated", "q_gated", False, "q_weight has"),
        ("delta_layer-ragged", "packed", True, "in_qkv_weight has"),
        ("delta_layer-ragged", "in_z_weight", None, "in_z_weight must be too"),
        ("delta_layer-ragged", "in_a_weight", lambda t: t[1:], "in_a_weight has"),
        ("delta_layer-ragged", "o_weight", lambda t: t[:, 1:], "o_weight has"),
        ("delta_layer-ragged", "conv_cache", lambda t: t[1:], "recurrent_cache must be"),
        ("delta_layer-ragged", "recurrent_cache", lambda t: t[:, :, 1:], "conv_kernel has"),
        ("delta_layer-ragged", "recurrent_cache", lambda t: t.bfloat16(), "recurrent_cache must"),
        ("delta_layer-ragged", "states_to", lambda t: t.repeat(1, 65), "more than 64 columns"),
        ("delta_layer-ragged", "states_to", lambda t: t[1:], "states_to must be"),
        ("delta_layer-ragged", "query_starts", None, "states_from must be"),
        ("delta_layer-ragged", "token_mask", lambda t: t[1:], "token_mask must be"),
        ("delta_output-decode", "projected", lambda t: t[:, 1:], "projected has"),
    ],
)
def test_a_wrong_argument_is_named(case, name, value, named):
    contract, sample = CASES[case]
    call = sample.operands(contract)
    value = value(getattr(call, name)) if callable(value) else value
    with pytest.raises(ValueError, match=named):
        launch(contract, changed(call, **{name: value}), "reference")


def test_an_unknown_executor_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"executor must be one of auto, ascend, .* and is 'gpu'"):
        launch(LAYER, SAMPLE.operands(LAYER), "gpu")


def test_a_named_executor_that_declines_says_why():
    call = Sample(dtype=torch.float32).operands(gqa.DECODE_LAYER)
    with pytest.raises(ValueError, match=r"sim executor cannot run decode_layer: .*torch\.float32"):
        launch(gqa.DECODE_LAYER, call, "sim")


def test_auto_drops_to_the_reference_with_a_warning(ran):
    call = SAMPLE.operands(gqa.LM_HEAD)
    call.head_weight = call.head_weight.T.contiguous().T
    with pytest.warns(FusionWarning, match="last axis of head_weight"):
        out = gqa.LM_HEAD.op(*vars(call).values())
    assert ran.launches == [("lm_head", "reference")]
    assert torch.equal(out, gqa.LM_HEAD.reference(call))


def test_gradients_are_refused_and_not_dropped():
    with torch.enable_grad():
        assert_refused("q_weight", torch.Tensor.requires_grad_, RuntimeError)


def test_int64_indices_and_strided_activations():
    def make():
        call = SAMPLE.operands(LAYER)
        wide = {n: t.long() for n, t in call.tensors().items() if t.dtype == torch.int32}
        return changed(call, **wide, hidden=call.hidden.T.contiguous().T)

    assert_conforms(LAYER, make, "cpu")


def test_no_tokens():
    call = SAMPLE.operands(gqa.LM_HEAD)
    assert launch(gqa.LM_HEAD, changed(call, hidden=call.hidden[:0])).shape == (0, 400)


def test_a_write_bumps_the_caches_version():
    call = SAMPLE.operands(LAYER)
    before = call.key_cache._version
    launch(LAYER, call)
    assert call.key_cache._version > before
