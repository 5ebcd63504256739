"""Each way through the loops of latent attention and experts, and what they may not touch."""

import copy

import pytest
import torch

from tests.helpers.calls import assert_conforms, bits, launch, sample
from torch_pypto._executors.ascend import lowering, sim
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families.mla import LATENT_ATTENTION, MLA_FRONT
from torch_pypto._ops.families.moe import MOE_BLOCK
from torch_pypto._ops.tolerance import error, tolerance

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

NARROW = {"hidden": 64, "heads": 2, "q_rank": 32, "kv_rank": 64}
SOFTMAX = {"scoring": "softmax", "groups": (1, 1)}
CASES = {
    "three turns of the indexer": (MLA_FRONT, sample(NARROW, contexts=(4200, 2049, 7))),
    "three turns without an indexer": (MLA_FRONT, sample(NARROW | {"top_k": 0}, contexts=(2100,))),
    "the real top_k": (LATENT_ATTENTION, sample(NARROW | {"top_k": 2048}, contexts=(2100, 9))),
    "two runs of a prompt": (
        MLA_FRONT,
        sample(NARROW | {"top_k": 0}, contexts=(70, 61), new_tokens=(70, 61)),
    ),
    "two runs through experts": (
        MOE_BLOCK,
        sample(NARROW | {"experts": 4, "top_experts": 2}, contexts=(1,) * 131, **SOFTMAX),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(case):
    contract, each = CASES[case]
    assert_conforms(contract, lambda: each.operands(contract), "sim")


@pytest.mark.slow
def test_experts_that_were_not_chosen_do_not_count():
    call = sample(NARROW, hashed=True, **SOFTMAX).operands(MOE_BLOCK)
    wanted = MOE_BLOCK.reference(call)
    others = ~torch.isin(torch.arange(16), call.chosen.flatten())
    call.experts_in_weight[others] = call.experts_out_weight[others] = torch.nan
    assert error(launch(MOE_BLOCK, call, "sim"), wanted) <= tolerance(MOE_BLOCK, call)


@pytest.mark.slow
@pytest.mark.parametrize("top_k", [0, 512])
def test_wrong_indices_stay_within_the_caches(top_k):
    """No host checks them on a card. The first token's are right, and the last sees nothing."""
    call = sample(NARROW | {"top_k": top_k}, contexts=(300, 1, 129, 4)).operands(MLA_FRONT)
    call.block_table[1], call.block_table[2] = -7, 2**30
    call.slots[1:] = call.lengths[1:] = torch.tensor([-(2**31), 2**31 - 16, -5])
    wanted = MLA_FRONT.reference(copy.deepcopy(call))
    spec, tensors = lowering.lower(MLA_FRONT, call)
    tensors["out"].fill_(1.0)
    if top_k:
        rows = tensors["cache_rows"]
        assert 0 <= rows.min() <= rows.max() < len(tensors["latent_cache"])

    caches = [name for name in MLA_FRONT.written if name in tensors]
    results = sim._interpret(spec, tensors, ["out", *caches])
    for name in caches:
        assert (bits(results[name]) != bits(tensors[name])).any(1).sum() == 1
    assert error(results["out"][:1], wanted[:1]) <= tolerance(MLA_FRONT, call)
    assert not results["out"][3].any()


@pytest.mark.parametrize(
    ("contract", "widths", "cause"),
    [
        (MLA_FRONT, {"rope_dim": 24}, "rope_cache is 24 wide"),
        (MLA_FRONT, {"top_k": 4096}, "top_k is 4096, and the PyPTO kernels take 2048"),
        (LATENT_ATTENTION, {"top_k": 4096}, "selected has 4096 columns"),
        (MLA_FRONT, {"heads": 130}, "there are 130 heads"),
    ],
)
def test_what_the_kernels_decline_is_named(contract, widths, cause):
    assert cause in lowering.declines(contract, sample(NARROW | widths).operands(contract))
