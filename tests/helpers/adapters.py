"""LoRA adapters on the projections of a call."""

from itertools import cycle

import torch

from torch_pypto._ops.operands import Operands
from torch_pypto._ops.weights import Adapter


def adapted(contract, call, ranks=(16, 8, 5, 40), dtypes=(torch.float32,), only=None):
    """Ranks, dtypes and scales go round the projections. A dtype of None is the model's.

    Each adapter moves its projection's results by about half of their size.
    """
    generator, weights = torch.Generator().manual_seed(0), call.weights()
    names = [name for name in only or contract.adaptable if name in weights]
    for name, rank, dtype, scale in zip(names, cycle(ranks), cycle(dtypes), cycle((2.0, -0.75))):
        outputs, inputs = len(weights[name].values), weights[name].inputs
        a = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
        b = torch.randn(outputs, rank, generator=generator) * rank**-0.5 / (2 * scale)
        adapter = Adapter(a.to(dtype or call.dtype()), b.to(dtype or call.dtype()), scale)
        call |= Operands.of(adapter.arguments(name).items())
    return call
