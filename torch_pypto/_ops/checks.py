"""Checks of all that is known about a call without reading a tensor."""

import math

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .contract import Contract, Sizes
from .operands import PROJECTION_OF, SPECS, Kind, Operands
from .weights import Weight

MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class _Axes:
    """Sizes by axis name, each with the argument that fixed it."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.origins: dict[str, str] = {}

    def define(self, axis: str, size: int, origin: str) -> None:
        self.sizes.setdefault(axis, size)
        self.origins.setdefault(axis, origin)

    def match(self, name: str, tensor: Tensor, per_element: int = 1) -> None:
        axes, shape = SPECS[name].axes.split(), [*tensor.shape]
        shape[-1:] = [size * per_element for size in shape[-1:]]
        problem = ""
        if tensor.dim() != len(axes):
            problem = f"it must have {len(axes)} dimensions"
        for axis, size in zip(axes if not problem else (), shape, strict=False):
            self.define(axis, size, name)
            if size != self.sizes[axis]:
                problem = f"{axis} is {self.sizes[axis]} in {self.origins[axis]}"
            elif axis not in ("tokens", "sequences") and size < 1:
                problem = f"{axis} is empty"
        if problem:
            expected = ", ".join(axes)
            raise ValueError(f"{name} must be [{expected}] and is {shape}: {problem}")


def _check_types(tensors: dict[str, Tensor], coded: dict[str, Weight]) -> None:
    """`coded` are the weights whose formats have their own dtype, by their schema's names."""
    first_name, first = next(iter(tensors.items()))
    if first.dtype not in MODEL_DTYPES:
        raise ValueError(f"{first_name} must be bfloat16, float16 or float32 and is {first.dtype}")
    allowed = {
        Kind.MODEL: ((first.dtype,), f"{first.dtype}, as {first_name} is,"),
        Kind.FLOAT32: ((torch.float32,), Kind.FLOAT32.value),
        Kind.EITHER: ((first.dtype, torch.float32), f"{first.dtype} or torch.float32"),
        Kind.INDEX: ((torch.int32, torch.int64), Kind.INDEX.value),
    }
    for name, tensor in tensors.items():
        dtypes, wanted = allowed.get(SPECS[name].kind, ((tensor.dtype,), ""))
        if name in coded and (own := coded[name].format.dtype):
            dtypes, wanted = (own,), f"{own}, in the format {coded[name].format},"
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} must be {wanted} and is {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} and {first_name} on {first.device}")


def _check_scalars(call: Operands) -> None:
    for name in ("eps", "qk_eps", "index_eps", "mix_eps", "swiglu_limit", "window"):
        value = getattr(call, name)
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, and is {value}")
    for name in ("scale", "routed_scale"):
        if (value := getattr(call, name)) is not None and not math.isfinite(value):
            raise ValueError(f"{name} must be finite and is {value}")


def _check_queries(call: Operands, axes: _Axes) -> None:
    sizes, parts = axes.sizes, 1 + call.q_gated
    if sizes["rope_dim"] % 2 or sizes["rope_dim"] > sizes["head_dim"]:
        raise ValueError(
            f"cos has {sizes['rope_dim']} columns, and RoPE needs an even number, up to "
            f"key_cache's head_dim of {sizes['head_dim']}"
        )
    axes.define("q_width", sizes["q_rows"] // parts, "q_weight")
    if sizes["q_rows"] != parts * sizes["q_width"]:
        raise ValueError(
            f"q_weight has {sizes['q_rows']} rows, and with q_gated={call.q_gated} needs "
            f"{parts * sizes['q_width']}, since {axes.origins['q_width']} has {sizes['q_width']} "
            "query features"
        )


def _check_heads(call: Operands, axes: _Axes) -> None:
    sizes = axes.sizes
    kv_heads, head_dim = sizes["kv_heads"], sizes["head_dim"]
    if call.query is not None:
        axes.define("q_width", sizes["heads"] * head_dim, "query")
    else:
        _check_queries(call, axes)
    if sizes["q_width"] % (kv_heads * head_dim):
        raise ValueError(
            f"{axes.origins['q_width']} has {sizes['q_width']} query features, which is not a "
            f"multiple of key_cache's {kv_heads} heads of {head_dim}"
        )
    axes.define("heads", sizes["q_width"] // head_dim, "q_weight")


def check_gradients(call: Operands) -> None:
    """The ops have no backward, and a result cut off from the graph would be silently wrong."""
    for name, tensor in call.tensors().items():
        if tensor.requires_grad:
            raise RuntimeError(
                f"{name} requires gradients, and torch.ops.pypto has no backward: "
                "call it under torch.no_grad()"
            )


def check_tangents(call: Operands) -> None:
    for name, tensor in call.tensors().items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError(f"{name} has a tangent, and torch.ops.pypto has no derivatives")


def check(contract: Contract, call: Operands) -> Sizes:
    """Returns the size of every axis, or raises a ValueError that names the argument."""
    tensors, axes = call.tensors(), _Axes()
    axes.define("1", 1, "any call")
    for name in contract.required.split():
        if name in SPECS and name not in tensors:
            raise ValueError(f"{name} must be a tensor and is None")
    for name in tensors:
        if name in PROJECTION_OF and (weight := f"{PROJECTION_OF[name]}_weight") not in tensors:
            raise ValueError(f"{name} is given, and so {weight} must be too")
    weights = call.weights()
    coded = {f"{name}_weight": each for name, each in weights.items() if each.format.dtype}
    _check_types(tensors, coded)
    _check_scalars(call)
    if call.final_norm_bias is not None and call.final_norm is None:
        raise ValueError("final_norm_bias needs final_norm")
    axes.match(contract.names[0], tensors[contract.names[0]])
    if "key_cache" in tensors:
        axes.match("key_cache", call.key_cache)
        axes.define("kv_width", axes.sizes["kv_heads"] * axes.sizes["head_dim"], "key_cache")
    if call.query_starts is None:
        axes.define("sequences", axes.sizes["tokens"], f"{contract.names[0]}, one token each")
    for name, tensor in tensors.items():
        if SPECS[name].axes:
            axes.match(name, tensor, coded[name].format.per_element if name in coded else 1)
        if name in ("block_table", "states_from"):
            axes.define("sequences+1", axes.sizes["sequences"] + 1, name)
    for name, each in weights.items():
        each.format.check(name, each)
    if "key_cache" in tensors:
        _check_heads(call, axes)
    for relate in contract.relations:
        relate(call, axes.sizes)
    return axes.sizes


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def given_together(call: Operands, names: str) -> bool:
    """Whether these tensors are all given. Raises if only some are."""
    missing = [name for name in names.split() if getattr(call, name) is None]
    given = [name for name in names.split() if name not in missing]
    if given and missing:
        raise ValueError(f"{given[0]} is given, and so {missing[0]} must be too")
    return not missing
