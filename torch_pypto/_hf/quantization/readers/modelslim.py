"""Reads the checkpoints of Ascend's msModelSlim, whose description labels each tensor."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...._ops.weights import FP8, INT4, INT8, UINT8
from . import names
from .files import Tensors
from .parts import E4M3, FLOATS, Options, Parts, bytewise, holders, is_size, with_zeros
from .projections import ALL, Coding, Expected, Projection, Scales

METHOD = "ascend"
STEMS = "quant_model_weight*", "model"
DESCRIPTION = "quant_model_description.json"
DESCRIPTIONS = "quant_model_description*.json"  # earlier versions add the scheme to each name
# The cache and the sums over ranks stay in floating point, whatever these say of them.
_HEADINGS = "version", "metadata", "optional", "group_size", "quant_method", "kv_cache_type"
_CACHE_LABELS = "C8", "FAQuant"
_CACHE_PARTS = ".kv_cache_scale", ".kv_cache_offset"
_MX_GROUP = 32


def _block(parts: Parts, part: str, inputs: int, description: Options) -> tuple[int, int] | None:
    """None unless a row has several scales."""
    found, group = parts.peek(part), description.get("group_size")
    if found is None or len(found.shape) != 2 or found.shape[1] < 2:
        return None
    return 1, group if is_size(group) else max(inputs // found.shape[1], 1)


def _symmetric(
    parts: Parts, shape: tuple[int, ...], block: tuple[int, int] | None = None
) -> Scales:
    return parts.without_zeros("weight_offset", parts.scales("weight_scale", shape, block))


def _dynamic(parts: Parts, description: Options) -> Projection:
    stored = parts.take("weight", (torch.int8,))
    block = _block(parts, "weight_scale", stored.shape[1], description)
    if block and is_size(description.get("group_size")):
        scales = with_zeros(_symmetric(parts, stored.shape, block), lambda *_: 128)
        return bytewise(parts, UINT8, stored, scales)
    return bytewise(parts, INT8, stored, _symmetric(parts, stored.shape))


def _static(parts: Parts, description: Options) -> Projection:
    """Takes the activations' static scale and offset back out of `deq_scale` and `quant_bias`."""
    stored = parts.take("weight", (torch.int8,))
    outputs, inputs = stored.shape
    shapes = (outputs,), (outputs, 1), (1,), (1, 1), ()
    input_scale = parts.take("input_scale", FLOATS, *shapes[2:])
    offset = parts.take("input_offset", (*FLOATS, torch.int8, torch.int32), *shapes[2:])
    products = parts.take("deq_scale", (*FLOATS, torch.int64), *shapes)
    int_bias = parts.take("quant_bias", (torch.int32, torch.int64, *FLOATS), *shapes)

    def product(rows: slice = ALL) -> Tensor:
        count = math.prod(products.shape)
        found = products._replace(shape=(count, 1)).read(rows if count > 1 else ALL)
        found = found.expand(len(range(outputs)[rows]), 1)
        # An fp16 model's has the bits of an fp32 in the low half.
        return found.int().view(torch.float32) if found.dtype == torch.int64 else found

    def bias() -> Tensor | None:
        sums = torch.cat([x.sum(1, dtype=torch.int32) for x in stored.read().split(256)])
        steps = int_bias.read().flatten() + sums * offset.read().double().flatten()
        is_rounding = steps.abs().max() <= 1
        return None if is_rounding else (steps * product().flatten()).float()

    if parts.peek("weight_scale"):  # which has not been rounded in a product
        scales = _symmetric(parts, stored.shape)
    else:
        scales = Scales(
            lambda rows, _: product(rows) / input_scale.read(),
            torch.float32,
            (outputs, 1),
            1,
            inputs,
        )
        scales = parts.without_zeros("weight_offset", scales)
    return replace(bytewise(parts, INT8, stored, scales), bias=None if parts.peek("bias") else bias)


def _w8a16(parts: Parts, description: Options) -> Projection:
    stored = parts.take("weight", (torch.int8,))
    block = _block(parts, "weight_scale", stored.shape[1], description)
    scales = parts.scales("weight_scale", stored.shape, block)
    offsets = parts.scales("weight_offset", stored.shape, (scales.rows, scales.columns))

    def zeros(*index: slice) -> Tensor:
        found = offsets.read(*index).float() + 128
        if not torch.equal(found.to(scales.dtype).float(), found):
            raise ValueError(f"{parts.name}.weight_offset does not hold int8's zero points")
        return found

    return bytewise(parts, UINT8, stored, with_zeros(scales, zeros))


def _w4a8(parts: Parts, description: Options) -> Projection:
    """From version 1.0.0, a byte holds the codes of two outputs, in two's complement."""
    stored, is_packed = parts.take("weight", (torch.int8,)), description.get("version") == "1.0.0"
    shape = stored.shape[0] * (1 + is_packed), stored.shape[1]
    scales = first = _symmetric(parts, shape)
    if parts.peek("weight_scale_second") or parts.peek("weight_offset_second"):
        block = _block(parts, "weight_scale_second", shape[1], description)
        groups = parts.scales("weight_scale_second", shape, block or (1, shape[1]))
        groups = parts.without_zeros("weight_offset_second", groups)

        def read_both(rows: slice, across: slice) -> Tensor:
            outer = first.read(rows if first.grid[0] > 1 else ALL, ALL)
            return outer.float() * groups.read(rows, across)

        scales = replace(groups, read=read_both, dtype=torch.float32)
    parts.drop("scale_bias")  # undoes an offset that Ascend's kernel gives the activations

    def codes(rows: slice, columns: slice) -> Tensor:
        pairs = (
            stored.read(slice(rows.start // 2, rows.stop // 2), columns).view(torch.uint8) ^ 0x88
        )
        return INT4.pack(torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1))

    found = bytewise(parts, INT4, stored, scales)
    return replace(found, outputs=shape[0], codes=codes) if is_packed else found


def _fp8(parts: Parts, description: Options) -> Projection:
    stored = parts.take("weight", (E4M3,))
    return bytewise(parts, FP8, stored, _symmetric(parts, stored.shape))


def _mxfp8(parts: Parts, description: Options) -> Projection:
    stored = parts.take("weight", (E4M3,))
    scales = parts.scales("weight_scale", stored.shape, (1, _MX_GROUP), (torch.uint8,))
    return bytewise(parts, FP8, stored, scales)


_READERS: dict[str, Callable[[Parts, Options], Projection]] = {
    "W8A8": _static,
    "W8A8_MIX": _static,
    "W8A8_DYNAMIC": _dynamic,
    "W8A16": _w8a16,
    "W4A8_DYNAMIC": _w4a8,
    "WFP8AFP8_DYNAMIC": _fp8,
    "W8A8_MXFP8": _mxfp8,
}


def unsupported(description: Options) -> str | None:
    for name, label in description.items():
        is_heading = label is None or name in _HEADINGS or name.endswith("quant_type")
        if not is_heading and label not in ("FLOAT", *_CACHE_LABELS, *_READERS):
            return f"{label} ({name})"
    if (version := description.get("version")) not in (None, "0", "1.0.0"):
        return f"version {version} of msModelSlim's format"
    return None


def expect(description: Options, config: Options) -> Expected:
    kind, size = config.get("model_type", ""), description.get("group_size")
    labels = {names.in_decoder(names.in_transformers(x, kind)): y for x, y in description.items()}
    group = size if is_size(size) else None
    codings = dict.fromkeys(("W8A8", "W8A8_MIX", "W8A8_DYNAMIC"), Coding(INT8, torch.float32)) | {
        "W8A16": Coding(UINT8, torch.float32, group),
        "W4A8_DYNAMIC": Coding(INT4, torch.float32, group),
        "WFP8AFP8_DYNAMIC": Coding(FP8, torch.float32),
        "W8A8_MXFP8": Coding(FP8, torch.bfloat16, _MX_GROUP),
    }
    return lambda name: codings.get(labels.get(f"{names.in_decoder(name)}.weight", "FLOAT"))


def read(tensors: Tensors, description: Options, config: Options) -> Iterator[Projection]:
    for name in list(tensors):
        if name.endswith((".module.weight", ".module.bias")):  # a norm's, stored a second time
            tensors.setdefault(name.replace(".module.", "."), tensors.pop(name))
        elif name.endswith(_CACHE_PARTS) or description.get(name) in _CACHE_LABELS:
            del tensors[name]
    for parts in holders(tensors, "weight"):
        name = f"{parts.name}.weight"
        if (label := description.get(name)) not in _READERS:
            dtype = tensors[name].dtype
            raise ValueError(f"{name} is {dtype}, and its label in the description is {label}")
        yield _READERS[label](parts, description)
