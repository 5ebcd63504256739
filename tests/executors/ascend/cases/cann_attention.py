"""The `ascend-cann` executor."""

from dataclasses import replace

import pytest
import torch

from tests.executors.ascend.stand_in import attention, kernels
from tests.executors.ascend.stand_in.inputs import (
    assert_decodes_right,
    assert_matches,
    on_card,
    run,
    twins,
)
from tests.executors.ascend.stand_in.plugin import CARD
from tests.helpers import calls
from torch_pypto import FusionWarning, PagedCache
from torch_pypto._ops.families.gqa import (
    ATTENTION_BLOCK,
    ATTENTION_FRONT,
    DECODE_LAYER,
    PAGED_ATTENTION,
    PREFILL_LAYER,
)
from torch_pypto._ops.families.mla import MLA_FRONT
from torch_pypto._ops.samples.gqa import Sample, Widths

pytestmark = pytest.mark.uncompiled

DECODE, PREFILL = Sample(), Sample(new_tokens=(70, 1, 9))


def for_cann(call):
    return on_card(call, executor="ascend-cann")


@pytest.mark.parametrize(
    ("contract", "sample", "layout"),
    [
        (DECODE_LAYER, DECODE, "BSH"),
        (DECODE_LAYER, replace(DECODE, page_size=16, window=40, biases=True), "BSH"),
        (PREFILL_LAYER, PREFILL, "TND"),
        (ATTENTION_FRONT, DECODE, "BSH"),
        (ATTENTION_FRONT, PREFILL, "TND"),
        (PAGED_ATTENTION, replace(DECODE, dtype=torch.float16), "BSH"),
        (PAGED_ATTENTION, replace(PREFILL, page_size=256), "TND"),
    ],
)
def test_reads_the_pages_and_the_queries_where_they_lie(contract, sample, layout, ran):
    call = for_cann(sample.operands(contract))
    out = run(contract, call)
    assert ran.launches == [(contract.name, "ascend-cann")]
    (made,) = attention.calls
    assert made.get("input_layout", "BSH") == layout
    assert made["key"] == call.key_cache.data_ptr()
    if contract is PAGED_ATTENTION:
        assert made["query"] == call.query.data_ptr()
    else:
        after = [] if contract is ATTENTION_FRONT else ["output_mlp"]
        assert [launch.spec.op for launch in kernels.launches] == ["qkv_rope_cache", *after]
        assert made["query"] == kernels.launches[0].addresses["out"]
    assert_matches(contract, out, call, sample.operands(contract))


@pytest.mark.parametrize("masked", [False, True])
def test_a_token_that_sees_nothing_gets_zeros(masked):
    on_host = replace(DECODE, masked=masked).operands(PAGED_ATTENTION)
    if masked:
        on_host.mask = on_host.mask.where(on_host.mask.isinf(), 0)
        on_host.mask[2] = -torch.inf
    else:
        on_host.lengths[2] = 0
    call = for_cann(on_host)
    out = run(PAGED_ATTENTION, call)
    assert not out[2].cpu().any()
    assert_matches(PAGED_ATTENTION, out, call, on_host)


def padded(call):
    call.lengths[0] = 0


def sharing(call):
    call.block_table[:], call.lengths[:] = call.block_table[0].clone(), 300


@pytest.mark.parametrize(
    ("sample", "spoil", "message"),
    [
        (replace(DECODE, page_size=24), None, "24 tokens.*multiple of 16 up to 512"),
        (replace(DECODE, page_size=1024), None, "1024 tokens.*up to 512"),
        (replace(PREFILL, page_size=64), None, "prefill.*multiple of 128"),
        (replace(DECODE, head_major=True), None, "contiguous by token"),
        (replace(DECODE, widths=Widths(heads=65, kv_heads=1)), None, "65 query heads.*takes 64"),
        (replace(PREFILL, window=8), None, "neither a mask nor a window"),
        (replace(DECODE, masked=True), None, "0 and -inf only"),
        (PREFILL, padded, "no padding"),
        (DECODE, sharing, "share pages"),
    ],
)
def test_refuses_beyond_the_operators_limits_before_anything_runs(sample, spoil, message):
    contract = PREFILL_LAYER if sample.new_tokens else DECODE_LAYER
    on_host = sample.operands(contract)
    if spoil is not None:
        spoil(on_host)
    with pytest.raises(ValueError, match=message):
        run(contract, for_cann(on_host))
    assert not kernels.launches and not attention.calls


def test_refuses_a_context_that_is_too_long():
    on_host = Sample(contexts=(5,), page_size=512).operands(PAGED_ATTENTION)
    on_host.block_table, on_host.lengths = (
        on_host.block_table.repeat(1, 513),
        torch.tensor([262145]),
    )
    with pytest.raises(ValueError, match="contexts up to 262144"):
        run(PAGED_ATTENTION, for_cann(on_host))


def test_declines_the_attention_of_other_ops():
    latent = calls.sample({"top_k": 0}).operands(MLA_FRONT)
    for contract, call in (
        (ATTENTION_BLOCK, DECODE.operands(ATTENTION_BLOCK)),
        (MLA_FRONT, latent),
    ):
        with pytest.raises(ValueError, match="CANN's attention serves decode_layer"):
            run(contract, for_cann(call))
    assert not kernels.launches


def test_refuses_a_graph_that_would_freeze_its_lengths():
    call = for_cann(DECODE.operands(DECODE_LAYER))
    with torch.npu.device(CARD), pytest.raises(ValueError, match="freeze the lengths"):
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph, stream=torch.npu.Stream()):
            run(DECODE_LAYER, call)


def test_a_patched_model_is_right(ran):
    plain, model = twins(executor="ascend-cann")
    assert_decodes_right(model, plain, (12, 12), 4, PagedCache())
    assert {executor for _, executor in ran.launches} == {"ascend-cann"}
    assert len(attention.calls) == 10


def test_what_it_declines_goes_to_the_pypto_stage_with_a_warning(ran):
    plain, model = twins(executor="ascend-cann", strict=False)
    with pytest.warns(FusionWarning, match="no padding"):
        assert_decodes_right(model, plain, (12, 7), 4, PagedCache())
    assert ran.launches.count(("prefill_layer", "ascend")) == 2
    assert ran.launches.count(("decode_layer", "ascend-cann")) == 8
