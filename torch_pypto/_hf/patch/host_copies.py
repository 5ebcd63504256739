"""The values of device tensors that the host knows without waiting for the device."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_known = WeakTensorKeyDictionary()


def remember(tensor: Tensor, copy: Tensor) -> None:
    _known[tensor] = tensor._version, copy


def of(tensor: Tensor) -> Tensor:
    """The tensor on the host. It is read, unless it was remembered and is unchanged since."""
    if tensor.is_cpu:
        return tensor
    known = _known.get(tensor)
    return known[1] if known and known[0] == tensor._version else tensor.cpu()
