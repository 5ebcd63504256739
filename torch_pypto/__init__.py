"""Whole-layer fused decode kernels for transformers models, on Huawei Ascend and the host."""

from . import _ops  # noqa: F401 (registers torch.ops.pypto)
from ._errors import FusionError, FusionWarning

__all__ = ["FusionError", "FusionWarning"]
