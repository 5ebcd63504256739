"""The numbers that a model's tensors stand for, whatever their formats."""

import copy

import torch
from torch import nn

from torch_pypto._hf.quantization.modules import QuantizedModule
from torch_pypto._ops.weights import FORMATS, Weight


def formats(model):
    """By the name of each quantised weight."""
    return {
        f"{name}.{weight}": getattr(module, f"{weight}_format")
        for name, module in model.named_modules()
        if isinstance(module, QuantizedModule)
        for weight in module.WEIGHTS
    }


def values(model):
    state = model.state_dict()
    for name, form in formats(model).items():
        scale, order = (state.pop(f"{name}_{part}", None) for part in ("scale", "order"))
        state[name] = FORMATS[form].decode(Weight(FORMATS[form], state[name], scale, None, order))
    return state


def widened(model):
    """The fp32 model with those values."""
    twin = getattr(model, "_float_class", type(model))(copy.deepcopy(model.config)).float()
    twin.load_state_dict(values(model))
    return twin.eval()


def assert_same_values(actual, expected):
    assert formats(actual) == formats(expected)
    torch.testing.assert_close(values(actual), values(expected), rtol=0, atol=0)


def error(actual, expected):
    return nn.functional.mse_loss(actual.float(), expected.float()).sqrt() / expected.float().std()
