"""Whole-layer fused decode kernels for transformers models, on Huawei Ascend and the host."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

# pip is not asked to refuse it, as it would replace the torch that came with a user's CANN.
if torch.__version__ < "2.9.0a0":
    raise ImportError(f"torch_pypto needs torch 2.9 or later, and this is {torch.__version__}")

from ._runtime import dispatch  # noqa: F401 (registers torch.ops.pypto)
from ._runtime.errors import CacheFullError, FusionError, FusionWarning
from ._tools.explain import explain
from ._tools.profile import profile

if TYPE_CHECKING:
    from ._hf.cache import PagedCache
    from ._hf.patch import patch, unpatch
    from ._hf.quantization.loading import from_pretrained
    from ._hf.quantization.quantizing import quantize

__all__ = [
    "CacheFullError",
    "FusionError",
    "FusionWarning",
    "PagedCache",
    "explain",
    "from_pretrained",
    "patch",
    "profile",
    "quantize",
    "unpatch",
]

_NEED_TRANSFORMERS = {
    "PagedCache": "cache",
    "patch": "patch",
    "unpatch": "patch",
    "from_pretrained": "quantization.loading",
    "quantize": "quantization.quantizing",
}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TRANSFORMERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"._hf.{_NEED_TRANSFORMERS[name]}", __name__), name)
