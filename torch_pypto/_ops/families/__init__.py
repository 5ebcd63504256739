"""The model families. Each has a module of its name here, and in every folder that serves it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..contract import Contract

# A family may use the ops and the pieces of those before it.
FAMILIES = ("gqa", "moe", "mla", "deepseek_v4", "gated_delta")


def modules_in(package: str) -> dict[str, Any]:
    """By family and in their order, the modules that a package has for them."""
    names = {family: f"{package}.{family}" for family in FAMILIES}
    return {family: import_module(name) for family, name in names.items() if find_spec(name)}


_OPS = [(name, op) for name, module in modules_in(__name__).items() for op in module.CONTRACTS]
CONTRACTS: dict[str, Contract] = {op.name: op for _, op in _OPS}
FAMILY_OF: dict[str, str] = {op.name: family for family, op in _OPS}
