"""Projects one input by one or more of a call's weights."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_pypto_kernels.triton import projections, rows
from triton import cdiv, next_power_of_2

from ..._ops.operands import Operands
from ..._ops.weights import FLOAT, FP4, FP8, INT4, INT8, UINT4, UINT8, Weight
from .tiles import Tiles

# Those that `projections` has a product for. Ascend would move the others' codes one at a time.
FORMATS = {"npu": (FLOAT, INT8)} | dict.fromkeys(
    ("cuda", "cpu"), (FLOAT, INT8, FP8, FP4, INT4, UINT4, UINT8)
)


class _Input(NamedTuple):
    """As the kernels take it."""

    x: Tensor | None
    codes: Tensor | None
    scales: Tensor | None
    norm: Tensor | None
    centre: float
    eps: float


def _arguments(weight: Weight) -> tuple[object, ...]:
    form, values, scale = weight.format, weight.values, weight.scale
    group = weight.inputs // scale.shape[1] if scale is not None and form is not INT8 else 0
    return form.name, group, values, values.stride(0), scale, weight.bias, weight.order


class Projection:
    """Of x [tokens, width] by `weights`, after an RMSNorm if there is a `gain`.

    The norm's result is multiplied by `factors` [tokens], or has `bias` added.
    With `in_fp32` the vendor's product is not used, as that is rounded to 16 bits.
    """

    def __init__(
        self,
        call: Operands,
        tiles: Tiles,
        x: Tensor,
        *weights: Weight,
        gain: Tensor | None = None,
        bias: Tensor | None = None,
        factors: Tensor | None = None,
        in_fp32: bool = False,
    ) -> None:
        self._weights, self._x, self._dtype = weights, x, call.dtype()
        coded = [weight.format.quantizes_inputs for weight in weights]
        are_floats = all(weight.format is FLOAT for weight in weights)
        tokens, width = x.shape
        self._is_adapted = any(weight.adapter is not None for weight in weights)
        in_fp32 |= self._is_adapted  # or the sum with the adapter's part is rounded twice
        self._by_vendor = tokens > tiles.vendor_tokens and are_floats and not in_fp32
        self._tile = tiles.few_tokens if tokens <= tiles.few_tokens.rows else tiles.many_tokens
        centre = float(call.zero_centered)
        self._input = _Input(x, None, None, gain, centre, call.eps)
        needs_rows = any(coded) or self._is_adapted
        if tokens == 1 and tiles.one_token and not needs_rows and bias is None and factors is None:
            self._tile = tiles.one_token
        elif gain is not None or needs_rows:
            self._input = _Input(
                None if all(coded) and not self._is_adapted else self._new(width, self._dtype),
                self._new(width, torch.int8) if any(coded) else None,
                self._new(1, torch.float32) if any(coded) else None,
                None,
                centre,
                call.eps,
            )
            block = min(next_power_of_2(width), tiles.row_elements)
            rows.prepare_rows[tokens,](
                x, gain, centre, bias, factors, *self._input[:3], call.eps, width, block
            )

    def linear(self, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        if self._by_vendor or self._is_adapted:
            (y,) = self.each(torch.float32)
            return (y if residual is None else residual.float() + y).to(dtype)
        return self._linear(self._weights[0], dtype, residual)

    def swiglu(self, dtype: torch.dtype) -> Tensor:
        if self._by_vendor or self._is_adapted:
            gate, up = self.each(torch.float32)
            return F.silu(gate.float(), inplace=True).mul_(up).to(dtype)
        out = self._new(outputs := len(self._weights[0].values), dtype)
        self._launch(projections.swiglu, self._weights, [outputs], out, len(out), outputs)
        return out

    def each(self, dtype: torch.dtype) -> list[Tensor]:
        """In `dtype`, or the model's if by the vendor."""
        if not self._is_adapted:
            return self._products(dtype)
        pairs = zip(self._products(torch.float32), self._weights, strict=True)
        return [self._with_adapter(y, weight).to(dtype) for y, weight in pairs]

    def _with_adapter(self, y: Tensor, weight: Weight) -> Tensor:
        """By the vendor's products, in fp32."""
        if weight.adapter is None:
            return y
        assert self._input.x is not None
        a, b, scale = weight.adapter
        with torch.autocast(y.device.type, enabled=False):
            low = F.linear(self._input.x.float(), a.float())
            return y.addmm_(low, b.float().T, alpha=scale)

    def _products(self, dtype: torch.dtype) -> list[Tensor]:
        """The last three weights share a launch."""
        if self._by_vendor:
            return self._vendor_products()
        if len(self._weights) < 3:
            return [self._linear(weight, dtype) for weight in self._weights]
        alone, together = self._weights[:-3], self._weights[-3:]
        widths = [len(weight.values) for weight in together]
        outs = [self._new(width, dtype) for width in widths]
        self._launch(projections.qkv, together, widths, *outs, len(self._x), *widths)
        return [*(self._linear(weight, dtype) for weight in alone), *outs]

    def _linear(self, weight: Weight, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        out = self._new(outputs := len(weight.values), dtype)
        self._launch(projections.linear, (weight,), [outputs], residual, out, len(out), outputs)
        return out

    def _new(self, width: int, dtype: torch.dtype) -> Tensor:
        return self._x.new_empty((len(self._x), width), dtype=dtype)

    def _vendor_products(self) -> list[Tensor]:
        assert self._input.x is not None
        with torch.autocast(self._x.device.type, enabled=False):
            return [F.linear(self._input.x, each.values, each.bias) for each in self._weights]

    def _launch(
        self, kernel: Any, weights: tuple[Weight, ...], widths: list[int], *rest: Any
    ) -> None:
        (tokens, width), (height, columns, depth_bytes) = self._x.shape, self._tile
        programs = cdiv(tokens, height) * sum(cdiv(outputs, columns) for outputs in widths)
        depth = depth_bytes // (1 if self._input.x is None else self._dtype.itemsize)
        arguments = (x for weight in weights for x in _arguments(weight))
        kernel[programs,](*self._input, *arguments, *rest, width, height, columns, depth)
