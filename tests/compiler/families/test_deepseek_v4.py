"""Unmodified DeepSeek V4 models through the backend. Each graph takes seconds to trace."""

import pytest
import torch

import torch_pypto
from tests.helpers.deepseek import HEAVY, SLIDING, SPARSE, assert_right, v4
from tests.helpers.models import YARN, assert_close_in_fp32, forced_logits, prompts

pytestmark = pytest.mark.slow


def compiled(model, dynamic=None, **options):
    options = {"strict": True} | options
    return torch.compile(model, backend="pypto", dynamic=dynamic, options=options)


def step(model):
    ops = ["hyper_attention", "hyper_moe"] * model.config.num_hidden_layers
    return [(op, "cpu") for op in (*ops, "hyper_head", "lm_head")]


def assert_decodes_right(model, lengths, steps, cache, decode, prefill=None):
    ids, mask = prompts(*lengths)
    actual = forced_logits(model, ids, mask, steps, cache, decode, prefill)
    assert_right(actual, model, lambda plain: forced_logits(plain, ids, mask, steps))


@pytest.mark.thorough
def test_every_graph_of_a_request_fuses(ran):
    """The window fills and wraps, and the sequences close their groups at different steps."""
    model, (ids, mask) = v4(SLIDING, SPARSE, HEAVY), prompts(6, 3)

    def generate():
        return model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=20,
            cache_implementation="static",
            output_logits=True,
            return_dict_in_generate=True,
        )

    expected = generate()
    model.compile(backend="pypto", options={"strict": True, "verify": True})
    assert_close_in_fp32(torch.stack(generate().logits), torch.stack(expected.logits))
    assert ran.launches == step(model) * 20


@pytest.mark.thorough
def test_a_dynamic_cache_that_grows_at_some_steps(ran):
    model = v4(SPARSE)
    assert_decodes_right(model, [15, 12], 4, "dynamic", compiled(model))
    assert ran.launches == step(model) * 4


@pytest.mark.thorough
def test_the_real_rates_and_window(ran):
    real = {"compress_rates": {SPARSE: 4, HEAVY: 128}, "sliding_window": 128, "index_topk": 16}
    model = v4(SPARSE, HEAVY, rope_scaling=dict(YARN), **real)
    assert_decodes_right(model, [259, 129], 6, "static", compiled(model))
    assert ran.launches == step(model) * 6


def test_bf16(ran):
    model = v4(SPARSE, dtype=torch.bfloat16)
    assert_decodes_right(model, [30, 27, 21, 24], 12, "static", compiled(model, verify=True))
    assert ran.launches == step(model) * 12


@pytest.mark.thorough
def test_symbolic_sizes(ran):
    model = v4(HEAVY)
    assert_decodes_right(model, [16, 13], 3, "dynamic", compiled(model, dynamic=True))
    assert ran.launches == step(model) * 3


def test_a_block_that_differs_is_named_and_the_rest_fuses():
    model, (ids, _) = v4(SLIDING), prompts(5)
    model.model.layers[0].self_attn.kv_norm.variance_epsilon = 0.1
    report = torch_pypto.explain(model, ids, use_cache=False)
    assert {(op, executor) for op, executor, _ in report.fused} == set(step(model)[1:])
    assert report.refusals[0].detail == "attention's norms differ in eps"
    assert "modeling_deepseek_v4.py" in report.refusals[0].source
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="differ in eps"):
        compiled(model)(ids, use_cache=False)
