"""Calls and models on the stand-in's card."""

import copy

import torch

from tests.helpers import models
from torch_pypto import PagedCache, patch
from torch_pypto._hf.compat import CACHE
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.tolerance import TOLERANCE, error

from .plugin import CARD


def _moved(tensor, card):
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=card
    ).copy_(tensor)


def on_card(call, card=CARD, **changes):
    moved = {name: _moved(tensor, card) for name, tensor in call.tensors().items()}
    return Operands(**vars(call) | moved | changes)


def run(contract, call):
    return contract.op(*contract.positional(call))


def assert_matches(contract, out, call, on_host):
    """`on_host` is the same call, not yet run."""
    limit = TOLERANCE[getattr(on_host, contract.names[0]).dtype]
    assert out.device == CARD
    assert error(out, contract.reference(on_host)) <= limit
    for name in contract.written:
        assert error(getattr(call, name), getattr(on_host, name)) <= limit


def twins(family="qwen3", overrides=None, **settings):
    """A plain model on the host, and a patched copy on the card."""
    plain = models.tiny(family, torch.bfloat16, **overrides or {})
    return plain, patch(copy.deepcopy(plain).to(CARD), **{"strict": True} | settings)


def assert_decodes_right(model, plain, lengths, steps, cache="paged", decode=None):
    ids, mask = models.prompts(*lengths)
    actual = models.forced_logits(model, ids.to(CARD), mask.to(CARD), steps, cache, decode).cpu()
    assert actual.isfinite().all()
    exact = models.forced_logits(copy.deepcopy(plain).float(), ids, mask, steps)
    eager = models.forced_logits(plain, ids, mask, steps)
    assert models.rms(actual - exact) <= 1.5 * models.rms(eager - exact)
    # One stale step would hide in the mean.
    assert max(map(models.rms, actual - exact)) <= 1.5 * max(map(models.rms, eager - exact))


def prefilled(model, *lengths, cache=None):
    """Returns a function that takes the next decode step, with all its inputs on the card."""
    ids, mask = (each.to(CARD) for each in models.prompts(*lengths))
    cache = PagedCache() if cache is None else cache
    inputs = {"attention_mask": mask, CACHE: cache}

    def call(ids, **kwargs):
        out = model(ids, **inputs, **kwargs)
        if model.can_generate():  # the mask grows as it does in `generate`
            model._update_model_kwargs_for_generation(out, inputs)
        else:
            inputs["attention_mask"] = torch.nn.functional.pad(
                inputs["attention_mask"], (0, 1), value=1
            )
        return out

    call(ids)

    def step(**kwargs):
        return call(ids[:, -1:], **kwargs)

    return step
