"""What only a card can settle, beyond the conformance suite: `pytest -m npu` runs both."""

import copy
from dataclasses import replace

import pytest
import torch

from tests.helpers import models
from tests.helpers.calls import changed, launch
from torch_pypto import PagedCache, patch
from torch_pypto._ops.families.gqa import DECODE_LAYER, PAGED_ATTENTION, PREFILL_LAYER
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._ops.tolerance import TOLERANCE, error

pytestmark = pytest.mark.npu

PLAIN = Sample(new_tokens=(70, 1, 5))


def on_card(call):
    return changed(call, **{name: tensor.to("npu") for name, tensor in call.tensors().items()})


@pytest.mark.parametrize(
    ("contract", "sample"),
    [
        (DECODE_LAYER, PLAIN),
        (DECODE_LAYER, replace(PLAIN, page_size=48, window=40, dtype=torch.float16)),
        (PREFILL_LAYER, PLAIN),
        (PAGED_ATTENTION, PLAIN),
    ],
)
def test_canns_attention_matches_the_reference(contract, sample):
    out = launch(contract, on_card(sample.operands(contract)), "ascend-cann")
    assert error(out, contract.reference(sample.operands(contract))) <= TOLERANCE[sample.dtype]


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("executor", ["ascend", "ascend-cann"])
def test_a_model_decodes_across_the_end_of_a_page(executor, mode, ran):
    plain = models.tiny(dtype=torch.bfloat16)
    model = patch(copy.deepcopy(plain).to("npu"), executor, strict=True, mode=mode)
    ids, mask = models.prompts(132, 132)
    actual = models.forced_logits(model, ids.to("npu"), mask.to("npu"), 8, PagedCache(max_pages=4))
    assert ran.launches.count(("decode_layer", executor)) == 16
    models.assert_right(actual.cpu(), plain, lambda each: models.forced_logits(each, ids, mask, 8))


def test_a_kernel_waits_for_lengths_that_its_own_graph_works_out():
    """In a graph, PyPTO's control flow starts before the work that precedes its kernel."""
    named = vars(on_card(Sample(contexts=(1100, 700)).operands(PAGED_ATTENTION)))
    busy = torch.zeros(1024, 1024, device="npu")

    def attend(lengths):
        late = lengths + (busy @ busy)[0, 0].int()
        return torch.ops.pypto.paged_attention(
            *PAGED_ATTENTION.positional(Operands(**named | {"lengths": late}))
        )

    replayed = torch.compile(attend, backend="pypto", mode="reduce-overhead")
    for lengths in ([3, 3], [3, 3], [1100, 700], [5, 600]):
        given = torch.tensor(lengths, dtype=torch.int32).to("npu")
        assert torch.equal(replayed(given).cpu(), attend(given).cpu())
