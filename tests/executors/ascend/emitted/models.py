"""Whole models on `ascend`, through torch_npu's stream, PyPTO's launcher and the emitted code."""

import copy
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.executors.ascend.emitted.checks import SEEDS, in_orders
from tests.executors.ascend.stand_in import device, kernels
from tests.helpers import deepseek, gated_delta, models
from torch_pypto import PagedCache, patch

STEPS = 8
TEXT = """The harbour was quiet that morning, and the fishing boats lay still on the grey water.
An old man sat on the wall and mended a net, while his daughter counted the crates from the dawn.
"""
# A choice that leaves something out is in the last layer only: see `deepseek.assert_right`.
DEEPSEEK = {
    "deepseek_v3": {},
    "deepseek_v32": {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "deepseek_v4": {
        "num_hidden_layers": 2,
        "layer_types": [deepseek.HEAVY, deepseek.SPARSE],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
}


def on_ascend(plain, ids, mask, ran, cache="paged", **settings):
    model = patch(copy.deepcopy(plain).to("npu"), "ascend", strict=True, **settings)
    with in_orders(SEEDS):
        logits = models.forced_logits(model, ids.to("npu"), mask.to("npu"), STEPS, cache).cpu()
    device.raise_failure()
    assert {executor for _, executor in ran.launches} == {"ascend"}
    assert all(launch.spec in kernels.sources for launch in kernels.launches)
    return logits


@pytest.mark.thorough
def test_smollm2_takes_a_prompt_of_200_tokens_and_decodes(ran):
    load = partial(AutoModelForCausalLM.from_pretrained, models.SMOLLM2)
    ids = AutoTokenizer.from_pretrained(models.SMOLLM2)(TEXT * 6, return_tensors="pt")["input_ids"]
    ids, plain = ids[:, : 200 + STEPS], load(dtype=torch.bfloat16)
    mask = torch.ones(1, 200 + STEPS, dtype=torch.long)
    actual = on_ascend(plain, ids, mask, ran)
    assert ran.launches.count(("prefill_layer", "ascend")) == 30
    assert ran.launches.count(("decode_layer", "ascend")) == 30 * STEPS
    models.assert_right(actual, plain, lambda model: models.forced_logits(model, ids, mask, STEPS))


@pytest.mark.thorough
@pytest.mark.parametrize("family", DEEPSEEK)
def test_deepseek_takes_a_prompt_of_200_tokens_and_decodes(family, ran):
    plain = deepseek.tiny(family, torch.bfloat16, **DEEPSEEK[family])
    ids, mask = models.prompts(200 + STEPS, 30)
    actual = on_ascend(plain, ids, mask, ran)
    deepseek.assert_right(
        actual, plain, lambda model: models.forced_logits(model, ids, mask, STEPS)
    )
    # The pool of pages of 16 has grown meanwhile. Each op has a kernel for the prompt and a step.
    specs = {launch.spec for launch in kernels.launches if not launch.spec.chunked}
    assert len(specs) <= 2 * plain.config.num_hidden_layers + 3


def test_a_graph_replays_the_emitted_code(ran):
    plain, (ids, mask) = models.tiny(dtype=torch.bfloat16), models.prompts(6 + STEPS)
    before, cache = device.runtime.stand_in_replays(), PagedCache(page_size=16, max_pages=1)
    actual = on_ascend(plain, ids, mask, ran, cache, mode="reduce-overhead")
    assert device.runtime.stand_in_replays() - before == STEPS - 1
    models.assert_right(actual, plain, lambda model: models.forced_logits(model, ids, mask, STEPS))


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_qwen3_5_takes_a_prompt_and_replays_its_steps(family, ran):
    """Each step writes the slot that the step before it read."""
    layers = {"num_hidden_layers": 2, "layer_types": [gated_delta.LINEAR, gated_delta.FULL]}
    plain = gated_delta.tiny(family, torch.bfloat16, **layers)
    ids, mask = models.prompts(70 + STEPS, 30)
    before, cache = device.runtime.stand_in_replays(), PagedCache(page_size=16, max_pages=10)
    actual = on_ascend(plain, ids, mask, ran, cache, mode="reduce-overhead")
    assert device.runtime.stand_in_replays() - before == STEPS - 1
    judge = models if family == "qwen3_5_text" else deepseek
    judge.assert_right(actual, plain, lambda model: models.forced_logits(model, ids, mask, STEPS))
