"""Which cards and which tensors the PyPTO kernels can use."""

import re
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from ...._runtime.errors import ExecutorError
from ..pypto import package
from . import toolkit

# A plain "Ascend910B" is of the generation before A2.
_A2_OR_A3 = re.compile(r"Ascend910(B\d|_93)")
_ROW_MAJOR_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW differ in name only
_NZ = 29

_claimed: dict[str, torch.device] = {}


def torch_npu() -> ModuleType:
    return import_module("torch_npu")


def chip(device: torch.device) -> str:
    return torch_npu().npu.get_device_name(device)


def cube_cores(device: torch.device) -> int:
    return torch_npu().npu.get_device_properties(device).cube_core_num


def problem(device: torch.device) -> str | None:
    """Why no kernel can run on this card, if none can."""
    if not _A2_OR_A3.match(name := chip(device)):
        return (
            f"{device} is an {name}, and the kernels are for Atlas A2 (Ascend910B1 to B4) "
            "and A3 (Ascend910_93xx)"
        )
    missing = (each.problem for each in toolkit.files() if each.problem)
    return next(missing, None) or package.problem()


def claim(device: torch.device) -> str | None:
    """Gives PyPTO this card, or says why not.

    PyPTO makes its scheduling streams once, on the card of its first launch, and uses them for all.
    """
    if (first := _claimed.setdefault("card", device)) == device:
        return None
    return (
        f"PyPTO drives one card in a process, which is {first}, and the tensors are on {device}: "
        "use torchrun for several cards"
    )


def check_formats(tensors: Mapping[str, Tensor]) -> None:
    """Neither shape nor strides show a format, so this is asked at every launch."""
    format_of = torch_npu().get_npu_format
    for name, tensor in tensors.items():
        if (found := int(format_of(tensor))) not in _ROW_MAJOR_FORMATS:
            what = "the NZ format" if found == _NZ else f"torch_npu's format {found}"
            raise ExecutorError(
                f"{name} is in {what}, and the Ascend kernels read ND: "
                "convert it with torch_npu.npu_format_cast(tensor, 2)"
            )
