"""The text decoder of a model with a vision tower, through the backend."""

import copy

import pytest
import torch

from tests.helpers import published
from tests.helpers.models import assert_close_in_fp32
from tests.helpers.twins import fused_layers

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl"])
def test_the_decoder_fuses_with_multimodal_rope(name, ran):
    plain = published.tiny(name)
    model, inputs = copy.deepcopy(plain), published.prompts(plain, [3, (4, 6), 2], [2, (2, 2), 2])
    model.model.language_model.compile(backend="pypto", options={"strict": True})
    how = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (torch.stack(x.generate(**inputs, **how).logits) for x in (model, plain))
    assert_close_in_fp32(actual, expected)
    assert fused_layers(ran) == len(ran.launches) == 2 * plain.config.text_config.num_hidden_layers
