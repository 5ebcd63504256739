"""Whether the installed Triton can run kernels on a device."""

import os
from functools import cache
from importlib import import_module

import torch


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _backends() -> list[str] | None:
    """triton and triton-ascend are both imported as `triton`, and differ in these."""
    try:
        return list(import_module("triton.backends").backends)
    except ImportError:
        return None


def problem(device: torch.device) -> str | None:
    """Why no kernel can run on this device, if none can."""
    if device.type not in ("cuda", "npu", "cpu"):
        return f"the tensors are on {device}: move the model to cuda or npu"
    if device.type == "cpu" and not is_interpreting():
        return "the tensors are on cpu, and TRITON_INTERPRET=1 is not set"
    backends = _backends()
    if device.type == "npu":
        return None if backends and "ascend" in backends else "triton-ascend is not installed"
    if backends is None:
        return "triton is not installed: install torch_pypto's `triton` extra"
    if device.type == "cuda" and "nvidia" not in backends:
        return "the installed triton has no CUDA backend"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{device} is a {torch.cuda.get_device_name(device)}, which is older than Ampere"
    return None


def default_device() -> torch.device:
    """This machine's kind of card, unless it has none or Triton is interpreting."""
    card = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if card is None or is_interpreting() else card
