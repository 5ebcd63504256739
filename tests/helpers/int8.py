"""Small int8 models, and the rule by which their logits are right."""

import copy

import torch
from torch import nn

from tests.helpers.models import rms, tiny
from torch_pypto import quantize
from torch_pypto._hf.quantization.modules import BiasedRMSNorm, QuantizedModule


def tiny_int8(*args, skip=(), lm_head=True, norm_biases=False, **kwargs):
    model = quantize(tiny(*args, **kwargs), skip=skip, lm_head=lm_head)
    for name, module in list(model.named_modules()) if norm_biases else ():
        if name.endswith(("layernorm", "model.norm")):
            model.set_submodule(name, BiasedRMSNorm(module))
            model.get_submodule(name).bias.normal_(0, 0.5)
    return model


def dequantized(model):
    """The same weights in fp32, with activations that are not quantised."""
    model = copy.deepcopy(model).float()
    with torch.device("meta"):
        twins = type(model)(model.config)
    for name in int8_names(model):
        module = model.get_submodule(name)
        for weight in module.WEIGHTS:
            scale = module._parameters.pop(f"{weight}_scale")
            setattr(module, weight, nn.Parameter(getattr(module, weight) * scale))
        module.__class__ = type(twins.get_submodule(name))
    return model


def assert_right_in_int8(actual, unfused, run):
    """A last place can change a code, so two right results differ. Their errors are alike."""
    exact = run(dequantized(unfused))
    assert rms(actual - exact) <= 1.5 * rms(run(unfused) - exact) <= 0.1 * rms(exact)


def int8_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedModule)}


def is_same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(
        a[name].dtype == b[name].dtype and torch.equal(a[name], b[name]) for name in a
    )
