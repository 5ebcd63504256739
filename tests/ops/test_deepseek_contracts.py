"""The schemas, checks and fake kernels of the ops beyond the dense layer's."""

import pytest
import torch

from tests.calls import changed, launch
from tests.ops.deepseek_cases import CASES, SAMPLES, assert_conforms
from torch_pypto._ops.selection import margins, top


@pytest.mark.parametrize("case", CASES)
def test_the_samples_are_valid_and_mostly_free_of_ties(case):
    contract, sample = CASES[case]
    assert_conforms(contract, lambda: sample.operands(contract), "reference")


@pytest.mark.parametrize("contract", SAMPLES, ids=lambda contract: contract.name)
def test_opcheck(contract):
    call = [*SAMPLES[contract].values()][-1].operands(contract)
    for name in set(contract.written) & set(call.tensors()):
        getattr(call, name).nan_to_num_()  # opcheck takes NaN != NaN for a write
    call.executor = "reference"
    results = torch.library.opcheck(contract.op, tuple(vars(call).values()))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("case", "name", "value", "named"),
    [
        ("mla_front-ragged", "heads", 5, "heads is 5"),
        ("mla_front-ragged", "top_k", 0, "top_k"),
        ("mla_front-ragged", "index_norm", None, "index_norm must be too"),
        ("mla_front-ragged", "q_down_norm", None, "q_down_norm must be too"),
        ("mla_front-ragged", "kv_down_weight", lambda t: t[1:], "kv_down_weight has"),
        ("mla_front-ragged", "kv_up_weight", lambda t: t[1:], "kv_up_weight has"),
        ("mla_front-ragged", "index_q_weight", lambda t: t[1:], "index_q_weight has"),
        ("mla_front-ragged", "kv_norm", lambda t: t.half(), "kv_norm must be"),
        ("mla_front-no_q_rank", "q_down_bias", torch.zeros(3).bfloat16(), "q_down_weight must"),
        ("mla_block-dense", "o_weight", lambda t: t[:, 1:], "o_weight has"),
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
    ],
)
def test_a_wrong_argument_is_named(case, name, value, named):
    contract, sample = CASES[case]
    call = sample.operands(contract)
    value = value(getattr(call, name)) if callable(value) else value
    with pytest.raises(ValueError, match=named):
        launch(contract, changed(call, **{name: value}), "reference")


def test_margins_tell_a_near_tie_from_a_clear_choice_and_from_no_choice():
    scores = torch.tensor([[3, 1, 1.001, 0], [3, 0, 2, 0], [1, -torch.inf, -torch.inf, -torch.inf]])
    with margins(3) as margin:
        assert top(scores, 2).tolist() == [[0, 2], [0, 2], [0, -1]]
    assert margin[0] < 1e-3 and 1 < margin[1] < 2 and margin[2].isinf()
