"""Rounding, multiplying and other arithmetic.

Triton's interpreter holds bf16 in integers: it multiplies their bits, and truncates on the way from
fp32. `narrow` and `dot` make up for that, and no kernel does other arithmetic in 16 bits.
"""

import triton
import triton.language as tl


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to the nearest value of `dtype`, ties to even."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        high = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        y = high.to(tl.uint16).to(dtype, bitcast=True)
    else:
        y = x.to(dtype)
    return y


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, in fp32 or int32."""
    if _INTERPRETED and a.dtype == tl.bfloat16:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    return total


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest whole number, ties to even. Each backend has its own name for `rint`."""
    below = tl.floor(x)
    is_odd = tl.floor(below * 0.5) * 2 != below
    return tl.where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


@triton.jit
def clamp(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most).to(tl.int32)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """With no overflow, about which the interpreter would warn."""
    return 1 / (1 + tl.exp(tl.where(x < -88.0, 88.0, -x)))


@triton.jit
def read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """In fp32, with zeros outside."""
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def write(pointers: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), inside)


_INTERPRETED = tl.constexpr(not isinstance(narrow, triton.JITFunction))
