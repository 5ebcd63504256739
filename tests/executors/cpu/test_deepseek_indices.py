"""An index out of range is named, and nothing has been written by then."""

import pytest

from tests.helpers.calls import assert_index_refused, changed
from tests.ops.cases import CASES

each_executor = pytest.mark.parametrize("executor", ["cpu", "reference"])


@each_executor
@pytest.mark.parametrize(
    ("case", "name", "index", "value"),
    [
        ("attention_block-ragged", "slots", 2, -2),
        ("mla_prolog-ragged", "slots", 2, 10**6),
        ("latent_attention-ragged", "lengths", 0, 385),
        ("latent_attention-ragged", "block_table", (0, 2), -1),
        ("lightning_indexer-ragged", "slots", 1, -2),
        ("lightning_indexer-ragged", "block_table", (2, 1), 99),
        ("mla_front-packed_fp16", "query_starts", 1, 99),
        ("mla_front-shifted", "lengths", 0, 301),  # past the mask
        ("mla_front-shifted", "index_slots", 2, 10**6),
        ("mla_front-shifted", "index_lengths", 1, -1),
        ("output_moe-hashed", "chosen", (2, 1), 16),
        ("hyper_moe-hashed", "chosen", (0, 0), -1),
        ("hyper_attention-sliding", "slots", 0, 10**6),
        ("hyper_attention-sliding", "block_table", (0, 18), -1),
        ("hyper_attention-sparse", "counts", 1, -1),
        ("hyper_attention-sparse", "counts", 1, 10**6),
        ("hyper_attention-sparse", "entry_table", (0, 9), 99),
        ("hyper_attention-sparse", "state_table", (2, 8), -1),
        ("hyper_attention-sparse", "state_lengths", 1, 0),
        ("hyper_attention-sparse", "state_lengths", 0, 7),  # it closes a group, and pools 8
        ("hyper_attention-sparse", "state_lengths", 2, 10**6),
    ],
)
def test_an_index_out_of_range(case, name, index, value, executor):
    contract, sample = CASES[case]
    call = sample.operands(contract)
    indices = getattr(call, name).clone()
    indices[index] = value
    where = str(index).strip("()")
    message = rf"^{name}\[{where}\] is {value}, but"
    assert_index_refused(contract, changed(call, **{name: indices}), message, executor)


@each_executor
@pytest.mark.parametrize("name", ["index_mask", "index_positions"])
def test_too_few_columns_for_the_index_cache(name, executor):
    contract, sample = CASES["mla_front-shifted"]
    call = changed(sample.operands(contract), index_mask=None, index_positions=None)
    call = changed(call, **{name: getattr(sample.operands(contract), name)[:, :200]})
    assert_index_refused(contract, call, f"index_lengths.* {name} has 200 columns", executor)
