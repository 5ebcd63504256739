"""The pieces in plain PyTorch from which every op's definition is made.

Arithmetic is in fp32. Values are rounded to the weight's dtype where they enter a projection, and
to the model's where they are cached or returned. Indices are clamped, because on a device nothing
has checked them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Operands
from .weights import Weight


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, bias: Tensor | None = None) -> Tensor:
    y = x if weight is None else F.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return y if bias is None else y + bias


def model_norm(
    call: Operands, x: Tensor, weight: Tensor | None, eps: float, bias: Tensor | None = None
) -> Tensor:
    """The RMSNorms that `zero_centered` applies to."""
    if call.zero_centered and weight is not None:
        weight = weight.float() + 1
    return rms_norm(x, weight, eps, bias)


def project(call: Operands, weight: Weight, x: Tensor) -> Tensor:
    y = weight.format.multiply(x, weight, call.dtype())
    if weight.adapter is not None:
        a, b, scale = weight.adapter
        y = y + F.linear(F.linear(x.to(call.dtype()).float(), a.float()), b.float()) * scale
    return y if weight.bias is None else y + weight.bias


def swiglu(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def mlp(call: Operands, normed: Tensor) -> Tensor:
    gate, up = project(call, call.gate, normed), project(call, call.up, normed)
    return project(call, call.down, swiglu(gate, up, call.swiglu_limit))


def with_residual(call: Operands, branch: Tensor) -> Tensor:
    return call.hidden + branch if call.residual else branch


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE. x: [tokens, heads, rope_dim]"""
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        low, high = x.chunk(2, -1)
        turned = torch.cat([-high, low], -1)
    return x * cos[:, None] + turned * sin[:, None]


def rotate(x: Tensor, call: Operands) -> Tensor:
    """As much of the start of each head as the tables are wide."""
    turning, plain = x.tensor_split([call.cos.shape[1]], 2)
    return torch.cat([turn(turning, call.cos, call.sin, call.interleaved), plain], 2)


def write_cache(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """cache: [pages, page_size, ...]; rows: [tokens, ...]"""
    pages, page_size = cache.shape[:2]
    real = (slots >= 0) & (slots < pages * page_size)
    # Dropping rows would need a sync, so a padding row repeats the first real row's write.
    source = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
    target = slots[source].clamp(0, pages * page_size - 1)
    index = target // page_size, target % page_size
    cache[index] = torch.where(real.any(), rows[source].to(cache.dtype), cache[index])
