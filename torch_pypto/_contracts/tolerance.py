"""How far an executor's result may lie from the reference's."""

import torch
from torch import Tensor

# Both sides round intermediates to the dtype, and a last-place difference there reaches every
# output. So errors are measured against the row's RMS, plus the element for its own last place.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def error(actual: Tensor, expected: Tensor) -> float:
    """The largest of |actual - expected| / (|expected| + its row's RMS). A stray NaN is inf."""
    if not expected.numel():
        return 0.0
    actual, expected = (
        x.detach().cpu().float().reshape(-1, x.shape[-1]) for x in (actual, expected)
    )
    rms = expected.nan_to_num(0, 0, 0).square().mean(-1, keepdim=True).sqrt()
    relative = (actual - expected).abs() / (expected.abs() + rms)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return relative.masked_fill(same, 0).nan_to_num(torch.inf, torch.inf).max().item()
