"""Latent attention, experts and a split layer's halves, through PyPTO's passes."""

from dataclasses import replace

import pytest

from tests.executors.ascend.kernels.test_compile import SMALL, assert_compile_unchanged, lowered
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families import gqa, mla, moe
from torch_pypto._ops.samples.deepseek import DeepseekSample, DeepseekWidths
from torch_pypto._ops.samples.gqa import Sample

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

# With this many index heads no two scores are both cut to 0, so the passes cannot reorder a tie.
NARROW = DeepseekWidths(hidden=64, heads=2, q_rank=32, kv_rank=64, index_heads=32, inner=64)


def sample(widths=(), **values):
    return DeepseekSample(replace(NARROW, **dict(widths)), **values)


CASES = {
    "latent": [
        (mla.MLA_PROLOG, sample({"q_rank": 0}, contexts=(5,), int8=True)),
        (mla.LIGHTNING_INDEXER, sample(contexts=(4200,))),
        (mla.LATENT_ATTENTION, sample({"top_k": 0}, contexts=(2100, 3), masked=True)),
        # Scores of several tiles, which PyPTO is apt to put in one task with their softmax.
        (mla.MLA_FRONT, sample({"top_k": 512}, contexts=(600, 3), wide=False)),
        (mla.MLA_BLOCK, sample(contexts=(40,), page_size=16, index_shift=3, masked=True)),
    ],
    "experts": [
        (moe.OUTPUT_MOE, sample(contexts=(1,))),
        (moe.MOE_BLOCK, sample(int8=True, held=range(4, 8), scoring="softmax", groups=(1, 1))),
    ],
    "blocks": [
        (gqa.ATTENTION_BLOCK, Sample(SMALL, contexts=(40, 5))),
        (gqa.MLP_BLOCK, Sample(SMALL, contexts=(1,), int8=("gate", "up", "down"))),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("family", CASES)
@pytest.mark.thorough
def test_every_kernel(family):
    assert_compile_unchanged(CASES[family])


@pytest.mark.parametrize("top_k", [0, 32])
@pytest.mark.parametrize("contract", [mla.MLA_FRONT, mla.MLA_BLOCK, *moe.CONTRACTS])
def test_context_and_batch_within_a_bucket_share_a_kernel(contract, top_k):
    batches = [(5, 9, 2, 7, 3), (5000, 129, 1, 1, 1, 1), tuple(range(100, 116))]
    specs = {lowered(contract, sample({"top_k": top_k}, contexts=each))[0] for each in batches}
    assert len(specs) == 1
