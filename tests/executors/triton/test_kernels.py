"""What the conformance suite does not reach: each path through the kernels, and their edges."""

import math
from dataclasses import replace

import pytest
import torch

from tests.helpers.calls import ON_TRITON, assert_conforms, bits, changed, launch, placed
from torch_pypto._executors import triton
from torch_pypto._executors.triton import tiles
from torch_pypto._ops.families import CONTRACTS, gqa
from torch_pypto._ops.families.gated_delta import DELTA_FRONT, DELTA_OUTPUT
from torch_pypto._ops.samples.gated_delta import DeltaSample, DeltaWidths
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths
from torch_pypto._ops.tolerance import TOLERANCE, error
from torch_pypto._runtime import dispatch

pytestmark = ON_TRITON

LAYER, ATTENTION = gqa.DECODE_LAYER, gqa.PAGED_ATTENTION
SMALL = Sample(Widths(80, 4, 2, 32, 144), contexts=(150, 3), new_tokens=(17, 2), page_size=48)
ONE = replace(SMALL, contexts=(150,), new_tokens=None)
SAMPLES = {
    "one_token": replace(ONE, biases=True),
    "one_token_fp16_norm_biases": replace(ONE, dtype=torch.float16, norm_biases=True),
    "one_token_int8": replace(ONE, int8=PROJECTIONS),
    "int8": replace(SMALL, int8=PROJECTIONS, biases=True, norm_biases=True),
    "some_int8": replace(SMALL, int8=("k", "up", "o"), dtype=torch.float16),
    "odd": replace(SMALL, widths=Widths(67, 5, 5, 24, 131, 77), page_size=7, contexts=(30, 3)),
    "one_token_gated": replace(
        ONE, rope_dim=10, interleaved=True, zero_centered=True, q_gated=True
    ),
    "gated": replace(SMALL, contexts=(20, 3), rope_dim=8, zero_centered=True, q_gated=True),
    "widest_heads": replace(
        SMALL, widths=Widths(64, 32, 1, 256, 64), contexts=(70,), new_tokens=None
    ),
}
DELTA = DeltaSample(DeltaWidths(40, 2, 4, 20, 18), contexts=(9, 4, 1), new_tokens=(3, 0, 1), kept=2)


def conforms(contract, sample):
    assert_conforms(contract, lambda: sample.operands(contract), "triton")


def run(contract, call):
    return launch(contract, placed(call, "triton"), "triton").cpu()


@pytest.fixture
def unplanned(monkeypatch):
    for op in dispatch.OPS.values():
        monkeypatch.setattr(op, "plans", {})


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("contract", [LAYER, gqa.LM_HEAD], ids=lambda contract: contract.name)
def test_matches_the_reference(contract, name):
    conforms(contract, SAMPLES[name])


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("contract", [gqa.ATTENTION_BLOCK, gqa.MLP_BLOCK], ids=["attn", "mlp"])
def test_half_a_layer(contract, residual):
    assert_conforms(contract, lambda: changed(ONE.operands(contract), residual=residual), "triton")


@pytest.mark.parametrize("name", ["int8", "odd", "gated"])
def test_a_short_prefill(name):
    conforms(gqa.PREFILL_LAYER, SAMPLES[name])


@pytest.mark.parametrize("contract", [gqa.LM_HEAD, gqa.OUTPUT_MLP], ids=["head", "int8_mlp"])
def test_many_tokens_that_the_vendors_gemm_does_not_take(contract):
    int8 = PROJECTIONS if contract is gqa.OUTPUT_MLP else ()
    conforms(contract, replace(SMALL, contexts=(1,) * 66, int8=int8))


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_the_tiles_of_each_card_in_the_interpreter(device, monkeypatch, unplanned):
    monkeypatch.setitem(tiles.BY_DEVICE, "cpu", tiles.BY_DEVICE[device])
    conforms(LAYER, replace(ONE, widths=Widths(34, 2, 1, 16, 42)))
    conforms(gqa.PREFILL_LAYER, replace(SMALL, new_tokens=(3, 2)))


@pytest.mark.parametrize("int8", [(), PROJECTIONS], ids=["bf16", "int8"])
def test_rows_longer_than_a_step(int8):
    sample = replace(SMALL, widths=Widths(hidden=4200, vocab=20), int8=int8)
    conforms(gqa.LM_HEAD, sample)
    conforms(gqa.LM_HEAD, replace(sample, contexts=(1,)))


def test_a_mask_with_a_window_and_sequences_with_no_new_tokens():
    sample = replace(SMALL, contexts=(5, 150, 9, 64, 4), new_tokens=(0, 66, 0, 64, 0))
    conforms(ATTENTION, replace(sample, masked=True, window=33))


def test_codes_are_exactly_the_references_at_ties_and_in_a_row_of_zeros():
    ties = torch.cat([torch.arange(-63, 64) + 0.5, torch.tensor([127.0])])
    call = changed(
        SMALL.operands(gqa.INT8_LINEAR),
        hidden=torch.stack([ties, 0 * ties]).half(),
        linear_weight=torch.eye(128, dtype=torch.int8),
        linear_weight_scale=torch.ones(128, 1),
    )
    assert torch.equal(run(gqa.INT8_LINEAR, call), torch.stack([ties.round(), 0 * ties]).half())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
def test_quantising_keeps_a_nan_and_keeps_it_to_its_row():
    call = SMALL.operands(gqa.INT8_LINEAR)
    call.hidden[0, 5] = math.nan
    out = run(gqa.INT8_LINEAR, call)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


def test_int64_indices_and_views():
    def make():
        call = replace(SMALL, masked=True).operands(LAYER)
        wide = {n: t.long() for n, t in call.tensors().items() if t.dtype == torch.int32}
        return changed(call, **wide)

    call, expected = placed(make(), "triton"), make()
    whole = call.hidden.new_full((5, *call.key_cache.shape), 7.0)
    whole[1], whole[3] = call.key_cache, call.value_cache
    views = {
        "hidden": call.hidden.T.contiguous().T,
        "q_weight": torch.cat([call.q_weight, call.q_weight * math.nan], 1)[:, :80],
        "key_cache": whole[1],
        "value_cache": whole[3],
    }
    out = launch(LAYER, changed(call, **views), "triton")
    assert error(out, LAYER.reference(expected)) <= TOLERANCE[SMALL.dtype]
    assert error(whole[1], expected.key_cache) <= TOLERANCE[SMALL.dtype]
    assert error(whole[3], expected.value_cache) <= TOLERANCE[SMALL.dtype]
    assert (whole[::2] == 7).all()


@pytest.mark.parametrize("contract", [LAYER, gqa.PREFILL_LAYER], ids=["decode", "prefill"])
def test_indices_that_nothing_has_checked_stay_within_the_cache(contract):
    from torch_pypto._executors.triton.stages import OPS

    def make():
        call = replace(SMALL, new_tokens=(2, 1)).operands(contract)
        call.key_cache.nan_to_num_(), call.value_cache.nan_to_num_()
        call.slots = torch.tensor([6 * 48, -7, 2**40])[: len(call.slots)]
        call.lengths = torch.tensor([2**40, 5, -3])[: len(call.slots)]
        call.block_table[0, :3] = torch.tensor([6, -1, 2**30])
        return call

    call, before = placed(make(), "triton"), make()
    whole = call.hidden.new_full((5, *call.key_cache.shape), math.nan)
    whole[1], whole[3] = call.key_cache, call.value_cache
    untouched = bits(whole).clone()
    call.key_cache, call.value_cache = whole[1], whole[3]
    out = OPS[contract.name](call, tiles.BY_DEVICE[whole.device.type])
    assert error(out, contract.reference(before)) <= TOLERANCE[SMALL.dtype]
    assert torch.equal(bits(whole), untouched)


def test_a_packed_and_masked_delta_layer_with_odd_heads():
    conforms(DELTA_FRONT, replace(DELTA, packed=True, masked=True, dtype=torch.float16, wide=True))


def test_a_state_in_several_blocks_of_columns():
    wide = DeltaSample(
        DeltaWidths(40, 1, 1, 130, 40), contexts=(9,), new_tokens=(2,), in_place=False
    )
    conforms(DELTA_OUTPUT, wide)


def test_state_slots_that_nothing_has_checked_stay_within_the_caches():
    from torch_pypto._executors.triton.stages import OPS

    call = replace(DELTA, contexts=(9, 4), new_tokens=(2, 1)).operands(DELTA_OUTPUT)
    slots = len(call.conv_cache)
    call.states_from = torch.tensor([slots, -2])
    call.states_to = torch.tensor([[slots, -2], [2**40, 0]])
    call.query_starts = torch.tensor([-5, 2, 2**40])
    expected = DELTA_OUTPUT.reference(changed(call, query_starts=torch.tensor([0, 2, 3])))
    call, wholes = placed(call, "triton"), []
    for name in DELTA_OUTPUT.written:
        cache = getattr(call, name)
        wholes.append(cache.new_full((3, *cache.shape), math.nan))
        setattr(call, name, wholes[-1][1])
    out = OPS[DELTA_OUTPUT.name](call, tiles.BY_DEVICE[call.projected.device.type])
    assert error(out, expected) <= TOLERANCE[DELTA.dtype]
    assert all(whole.isnan().all() for whole in wholes)


@pytest.mark.parametrize(
    ("widths", "cause"),
    [(DeltaWidths(taps=3), "conv_kernel has 3 taps"), (DeltaWidths(key_dim=257), "heads of 257")],
)
def test_declines_a_delta_layer_with_the_cause(widths, cause):
    with pytest.raises(ValueError, match=f"triton executor cannot run delta_front: .*{cause}"):
        run(DELTA_FRONT, replace(DELTA, widths=widths).operands(DELTA_FRONT))


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (replace(SMALL, dtype=torch.float32), "bfloat16 and float16, not torch.float32"),
        (replace(SMALL, widths=Widths(head_dim=258)), "head_dim is 258, and the most is 256"),
        (replace(SMALL, widths=Widths(heads=33, kv_heads=1)), "33 heads share a KV head"),
    ],
)
def test_declines_with_the_cause(sample, cause):
    with pytest.raises(ValueError, match=f"triton executor cannot run decode_layer: .*{cause}"):
        run(LAYER, sample.operands(LAYER))


def test_declines_other_ops_gapped_weights_and_too_large_a_launch(monkeypatch):
    head = gqa.LM_HEAD
    call = placed(SMALL.operands(head), "triton")
    other = next(each for each in CONTRACTS.values() if "router_weight" in each.names)
    assert triton.declines(other, call) == "it has no kernel for this op"
    gapped = changed(call, head_weight=call.head_weight.T.contiguous().T)
    assert triton.declines(head, gapped) == "the last axis of head_weight is not contiguous"
    monkeypatch.setitem(tiles.BY_DEVICE, call.hidden.device.type, tiles.ASCEND)
    row = call.hidden[:1]
    for tokens, fits in ((3520, True), (3521, False)):
        large = changed(call, hidden=row.expand(tokens, -1), head_weight=row.expand(151936, -1))
        assert (triton.declines(head, large) is None) == fits
