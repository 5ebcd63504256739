"""The values of device tensors that the host knows without waiting for the device."""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_known = WeakTensorKeyDictionary()


def remember(tensor: Tensor, copy: Tensor) -> None:
    _known[tensor] = tensor._version, copy


def known(tensor: Tensor) -> Tensor | None:
    """The tensor on the host, if it is there, or was remembered and is unchanged since."""
    if tensor.is_cpu:
        return tensor
    found = _known.get(tensor)
    return found[1] if found and found[0] == tensor._version else None


def of(tensor: Tensor) -> Tensor:
    """The tensor on the host. It is read, unless it is known."""
    found = known(tensor)
    return tensor.cpu() if found is None else found
