"""Recognises the wrappers and hooks that transformers 5.27's parallel plans put on a module.

A model's `tp_plan` says what was asked for, and not what now stands in a module's `forward`. Only
the wrapper's closure says that, so this module reads transformers' private names.
"""

import inspect
import sys
from typing import Any

from torch import nn

COLUMNS, ROWS, EXPERTS, LATENT = "colwise", "rowwise", "ep_dispatch_experts", "mla_kv_a_proj"
GATHERED = "colwise_gather_output"
_TENSOR, _EXPERT = (f"transformers.distributed.{kind}_parallel" for kind in ("tensor", "expert"))
_SUMMING = "AutoEP", "AllToAllEP", "AllReduceEP"


def _is(function: Any, home: str, name: str) -> bool:
    """By its code and globals, which `functools.wraps` does not copy."""
    return (
        inspect.isfunction(function)
        and function.__globals__.get("__name__") == home
        and function.__code__.co_qualname == name.replace(".", ".install_forward.<locals>.")
    )


def _is_own(forward: Any, module: nn.Module) -> bool:
    return inspect.ismethod(forward) and forward == type(module).forward.__get__(module)


def is_for_training(hook: Any) -> bool:
    """transformers hooks replicated norms, only to sum their gradients."""
    return _is(hook, _TENSOR, "ReplicatedWithGradAllReduce.tp_forward_pre_hook")


def style_of(module: nn.Module, forward: Any = None) -> str | None:
    """The name, in a parallel plan, of the known wrapper around the module's own forward."""
    forward = forward or module.__dict__.get("forward")
    if _is(forward, _TENSOR, "TensorParallelLayer.tp_forward"):
        closure = inspect.getclosurevars(forward).nonlocals
        style, styles = closure.get("self"), sys.modules[_TENSOR].ALL_PARALLEL_STYLES
        if type(style).__module__ == _TENSOR and _is_own(closure.get("original_forward"), module):
            return next((name for name in styles if styles[name] is style), None)
    elif _is(forward, _EXPERT, "EpDispatchExpertsParallel.ep_forward"):
        way: Any = inspect.getclosurevars(forward).nonlocals.get("implementation")
        is_known = type(way).__module__ == _EXPERT and type(way).__name__ in _SUMMING
        if is_known and _is_own(getattr(way, "experts_forward", None), module):
            # Experts are summed over the ranks that share their tokens, and over no others.
            return EXPERTS if way.shares_batch else "experts over ranks with different tokens"
    return None
