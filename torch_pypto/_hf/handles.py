"""Tensors by which a compiled graph names Python objects."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_serial = itertools.count()
_objects = weakref.WeakValueDictionary[int, Any]()


def new(target: object) -> Tensor:
    _objects[serial := next(_serial)] = target
    with torch.inference_mode(False):
        return torch.tensor(serial, device="cpu")


def find(handle: Tensor) -> Any:
    return _objects[int(handle)]
