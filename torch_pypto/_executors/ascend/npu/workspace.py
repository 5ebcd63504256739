"""The memory that a PyPTO kernel keeps its temporaries in."""

import torch
from torch import Tensor

from . import card

_by_stream: dict[int, Tensor] = {}


def at_least(size: int, device: torch.device) -> Tensor:
    """Kernels on one stream never overlap, so they share the largest that any has needed."""
    npu = card.torch_npu().npu
    if npu.is_current_stream_capturing():  # a graph keeps the address, so the graph must own it
        return torch.empty(size, dtype=torch.int8, device=device)
    stream = npu.current_stream().npu_stream
    if stream not in _by_stream or len(_by_stream[stream]) < size:
        _by_stream.pop(stream, None)
        _by_stream[stream] = torch.empty(size, dtype=torch.int8, device=device)
    return _by_stream[stream]
