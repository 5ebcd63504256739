"""Small models whose weights are codes, each with the float model that they stand for."""

import copy

import torch

from torch_pypto._hf.quantization.modules import quantized_twin, stays_float


def codable(model):
    """(name, module, its quantised class) of every projection that the ops take as codes."""
    for name, module in model.named_modules():
        if (twin := quantized_twin(module)) and not stays_float(name):
            yield name, module, twin


def coded(plain, form, ordered=(), experts=None):
    """A copy in that format, or with `experts` in theirs. `plain` gets what its codes stand for.

    The modules whose names end in one of `ordered` have their columns shuffled, as by act-order.
    """
    model = copy.deepcopy(plain).requires_grad_(False)
    for name, module, twin in codable(model):
        weights, own = {}, experts if experts and name.endswith(".experts") else form
        for each in twin.WEIGHTS:
            matrix = plain.get_parameter(f"{name}.{each}")
            order = torch.rand(*matrix.shape[:-2], matrix.shape[-1]).argsort().int()
            weights[each] = own.encode(matrix)._replace(
                order=order if name.endswith(ordered) else None
            )
            matrix.data = own.decode(weights[each]).to(matrix.dtype)
        twin.hold(module, weights)
    return model
