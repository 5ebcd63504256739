"""How far an executor's result may lie from the reference's."""

import torch
from torch import Tensor

from .contract import Contract
from .operands import Operands

# Both sides round intermediates to the dtype, and a last-place difference there reaches every
# output. So errors are measured against the row's RMS, plus the element for its own last place.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
# Where activations are computed and then quantised, a last-place difference can change a code by
# one, whatever the dtype. That moves a result by up to 1/127 of its row's RMS, times the weight
# over the weights' RMS.
_ONE_CODE = 2**-5
# If the result is quantised in turn, many of its codes change, and the two sides then differ by
# the noise of int8 itself. On SmolLM2, whose activations have outliers, that reaches 0.1.
INT8_TOLERANCE = 2**-3


def tolerance(contract: Contract, call: Operands) -> float:
    if contract.chained and any(each.format.quantizes_inputs for each in call.weights().values()):
        return _ONE_CODE if contract.chained == 1 else INT8_TOLERANCE
    return TOLERANCE[call.dtype()]


def in_rows(name: str, tensor: Tensor) -> Tensor:
    """An argument as `error` measures it. A row of a recurrent state is its last two axes.

    Along the last alone, all is a multiple of one activation. Where that happens to be near zero,
    the reference differs from itself by 2e-3 in fp32, once it sums in another order.
    """
    is_state = name in ("conv_cache", "recurrent_cache")
    return tensor.flatten(-2).unsqueeze(-2) if is_state else tensor


def error(actual: Tensor, expected: Tensor) -> float:
    """The largest of |actual - expected| / (|expected| + its row's RMS). A stray NaN is inf."""
    if not expected.numel():
        return 0.0
    if not expected.is_floating_point():  # a selection, in any order
        same = torch.equal(actual.cpu().sort().values, expected.cpu().sort().values)
        return 0.0 if same else torch.inf
    actual, expected = (
        x.detach().cpu().float().reshape(-1, x.shape[-1]) for x in (actual, expected)
    )
    rms = expected.nan_to_num(0, 0, 0).square().mean(-1, keepdim=True).sqrt()
    relative = (actual - expected).abs() / (expected.abs() + rms)
    equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return relative.masked_fill(equal, 0).nan_to_num(torch.inf, torch.inf).max().item()


def least_margin(contract: Contract, call: Operands) -> float:
    """Below this gap between two scores, relative to their spread, rounding may swap them."""
    return tolerance(contract, call) / 8
