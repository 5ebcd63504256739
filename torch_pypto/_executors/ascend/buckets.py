"""The kernels work on whole buckets of tokens, so that few of them serve every batch."""

import torch.nn.functional as F
from torch import Tensor

_BUCKETS = (1, 4, 16, 32, 64, 128)


def bucket(tokens: int) -> int:
    """More tokens than the largest holds are taken a bucket at a time."""
    return next((rows for rows in _BUCKETS if rows >= tokens), _BUCKETS[-1])


def padded_count(tokens: int) -> int:
    return tokens + -tokens % bucket(tokens)


def padded(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    if not (missing := rows - len(tensor)):
        return tensor
    return F.pad(tensor, [0, 0] * (tensor.dim() - 1) + [0, missing], value=value)
