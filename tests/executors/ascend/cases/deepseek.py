"""DeepSeek, GLM and Qwen3-MoE on the `ascend` executor."""

import copy

import pytest
import torch

from tests.executors.ascend.stand_in import device
from tests.executors.ascend.stand_in.inputs import prefilled
from tests.executors.ascend.stand_in.plugin import CARD, no_waiting
from tests.helpers.deepseek import HEAVY, SPARSE, assert_right, tiny
from tests.helpers.models import forced_logits, prompts
from torch_pypto import PagedCache, patch

pytestmark = pytest.mark.uncompiled

ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
V4 = {
    "num_hidden_layers": 2,
    "layer_types": [HEAVY, SPARSE],
    "mlp_layer_types": ["hash_moe", "moe"],
}
SHAPES = {"qwen3_moe": ONE_LAYER, "deepseek_v32": ONE_LAYER, "deepseek_v4": V4}
SHAPES |= {"deepseek_v2": ONE_LAYER, "glm_moe_dsa": {"index_topk": 16}}


def twins(family, **settings):
    plain = tiny(family, torch.bfloat16, **SHAPES[family])
    return plain, patch(copy.deepcopy(plain).to(CARD), strict=True, **settings)


@pytest.mark.parametrize("family", SHAPES)
def test_a_padded_decode_step_never_waits_for_the_card(family, ran):
    step = prefilled(twins(family)[1], 15, 7)
    with no_waiting():
        step()
    assert {executor for _, executor in ran.launches} == {"ascend"}


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4", "glm_moe_dsa"])
def test_replayed_steps_are_right(family):
    (plain, model), (ids, mask) = twins(family, mode="reduce-overhead"), prompts(17, 9)
    before, cache = device.runtime.stand_in_replays(), PagedCache(page_size=16, max_pages=3)
    actual = forced_logits(model, ids.to(CARD), mask.to(CARD), 4, cache).cpu()
    assert device.runtime.stand_in_replays() - before == 3
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 4))
