"""Each way in which the tiles cut the work, against the reference."""

from dataclasses import replace

import pytest
import torch

from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families.gqa import DECODE_LAYER, LM_HEAD, OUTPUT_MLP, PAGED_ATTENTION
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.gqa import Sample, Widths
from torch_pypto._ops.tolerance import TOLERANCE, error
from torch_pypto._runtime import events

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO"),
]

# As Qwen3-14B: two bundles of four KV heads, with five heads to each.
BUNDLED = Sample(Widths(heads=40, kv_heads=8, head_dim=128), contexts=(1100, 1, 512, 513))
NARROW = Sample(Widths(heads=6, kv_heads=3, head_dim=64), contexts=(1100, 40, 641))

ATTENTION = {
    "bundles": BUNDLED,
    "one sequence": replace(BUNDLED, contexts=(700,)),
    "32 rows to a bundle": Sample(Widths(heads=32, kv_heads=4, head_dim=128), contexts=(600, 3)),
    "a group too large to bundle": Sample(Widths(heads=48, kv_heads=1), contexts=(600, 3)),
    "an odd bundle, masked": replace(NARROW, masked=True),
    "a window over several chunks": replace(NARROW, window=700),
    "a window within a tile": replace(NARROW, window=50),
    "pages of two tiles": replace(NARROW, page_size=256, window=900),
    "pages of part of a tile": replace(NARROW, contexts=(100, 17), page_size=48),
    "head-major": replace(NARROW, head_major=True, page_size=1200),
    "head-major pages, windowed": replace(NARROW, head_major=True, page_size=600, window=550),
    "drafts": replace(BUNDLED, new_tokens=(9, 1, 9, 4), masked=True),
    "a prompt over several chunks": replace(NARROW, new_tokens=(70, 40, 130), masked=True),
    "a prompt in a window": replace(NARROW, new_tokens=(130, 1, 3), window=600),
    "a prompt on head-major pages": replace(NARROW, new_tokens=(30, 2, 1), head_major=True),
}


def assert_as_reference(contract, sample):
    ours, theirs = sample.operands(contract), sample.operands(contract)
    with events.record() as record:
        actual = contract.op(*contract.positional(ours | Operands(executor="sim")))
    assert record.launches == [(contract.name, "sim")]
    assert error(actual, contract.reference(theirs)) <= TOLERANCE[sample.dtype]
    for name in contract.written:
        assert error(getattr(ours, name), getattr(theirs, name)) <= TOLERANCE[sample.dtype]


@pytest.mark.parametrize("case", ATTENTION)
def test_attention(case):
    assert_as_reference(PAGED_ATTENTION, ATTENTION[case])


@pytest.mark.parametrize("batch", [1, 16])
def test_layer_with_a_real_models_heads(batch):
    contexts = (530, *range(1, batch))
    assert_as_reference(DECODE_LAYER, replace(BUNDLED, contexts=contexts, dtype=torch.float16))


@pytest.mark.parametrize("batch", [1, 3])
def test_projections_deeper_than_their_tiles(batch):
    widths = Widths(hidden=1104, heads=4, inner=4400)
    assert_as_reference(OUTPUT_MLP, Sample(widths, contexts=(1,) * batch, biases=True))


@pytest.mark.parametrize("batch", [1, 3])
def test_vocabulary_of_several_waves_and_a_remainder(batch):
    widths = Widths(hidden=64, vocab=20011)
    assert_as_reference(LM_HEAD, Sample(widths, contexts=(1,) * batch, biases=True))
