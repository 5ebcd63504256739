"""What `patch` makes of masks and counts whose values are on the card."""

import pytest
import torch

from tests.executors.ascend.cases import deepseek as on_card
from tests.executors.ascend.stand_in import device
from tests.executors.ascend.stand_in.inputs import twins
from tests.executors.ascend.stand_in.plugin import CARD, no_waiting
from tests.helpers import models
from torch_pypto import FusionError, PagedCache

pytestmark = pytest.mark.uncompiled

IDS, MASK = models.prompts(9, 5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_decode_steps_of_generate_never_wait(mode, ran):
    model, waits = twins()[1], []

    def count(*_):
        waits.append(device.runtime.stand_in_waits())

    model.register_forward_pre_hook(count)
    model.register_forward_hook(count)
    with mode():
        out = model.generate(
            IDS.to(CARD),
            attention_mask=MASK.to(CARD),
            max_new_tokens=4,
            return_dict_in_generate=True,
        )
    assert isinstance(out.cache, PagedCache)
    assert waits[2::2] == waits[3::2]
    assert ran.launches.count(("decode_layer", "ascend")) == 6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("in_place", [False, True])
def test_padding_that_a_decode_step_shows(in_place, mode):
    model, ids = twins()[1], IDS.to(CARD)
    with mode():
        inputs = {"attention_mask": MASK.to(CARD), "cache": PagedCache()}
        model._update_model_kwargs_for_generation(model(ids, **inputs), inputs)
        mask = inputs["attention_mask"]
        mask = mask.fill_(1) if in_place else torch.ones_like(mask)
        with pytest.raises(ValueError, match="does not store padding"):
            model(ids[:, -1:], mask, cache=inputs["cache"])


@pytest.mark.parametrize(("mask", "place"), [(MASK, "cpu"), (torch.ones_like(MASK), CARD)])
def test_a_loop_waits_neither_for_a_mask_on_the_host_nor_without_padding(mask, place):
    model, cache, ids, mask = twins()[1], PagedCache(), IDS.to(CARD), mask.to(place)
    model(ids[:, :8], mask[:, :8], cache=cache)
    with no_waiting():
        model(ids[:, 8:], mask, cache=cache)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_decode_step_that_hides_a_token_from_an_indexer(family):
    """What the unfused layers then give is tested on the host."""
    model, cache, ids, mask = on_card.twins(family)[1], PagedCache(), IDS.to(CARD), MASK.to(CARD)
    model(ids[:, :8], cache=cache)
    with pytest.raises(FusionError, match="hides a cached token"):
        model(ids[:, 8:], mask, cache=cache)


def test_a_static_cache_whose_layers_hold_different_counts(ran):
    plain, model = twins()

    def run(model, context=torch.no_grad):
        cache, ids = models.new_cache(model, "static", 16), IDS.to(model.device)
        model(ids[:, :8], cache=cache)
        cache.layers[1].crop(-3)
        with context():
            logits = model(ids[:, 8:], cache=cache).logits
        return logits.float().cpu()

    models.assert_right(run(model, no_waiting), plain, run)
    assert ran.launches.count(("decode_layer", "ascend")) == 2
