"""Reads compressed-tensors' FP8, W8A8, W8A16, W4A16 and W4A8, as llmcompressor writes them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...._ops.weights import FP8, INT4, INT8, UINT4, UINT8, Format
from . import names
from .files import Tensors
from .parts import (
    E4M3,
    E8M0,
    FLOATS,
    Options,
    Parts,
    blocks,
    bytewise,
    holders,
    is_block,
    is_size,
    packed_zeros,
    unknown_option,
    with_zeros,
)
from .projections import Coding, Expected, Projection, Scales

METHOD = "compressed-tensors"
_FORMATS = "int-quantized", "float-quantized", "naive-quantized", "pack-quantized"
_NAMES = "FP8", "WFP8A16", "W8A8", "W8A16", "W4A16", "W4A8", "W4AFP8"
_CACHE_PARTS = tuple(f".self_attn.{x}_{part}" for x in "qkv" for part in ("scale", "zero_point"))


def _groups(scheme: Options) -> Iterator[tuple[str, Options]]:
    for key, group in (scheme.get("config_groups") or {}).items():
        if isinstance(group, dict):
            yield _scheme_name(group), group
        else:  # a preset's name, with a list of targets
            w8a8 = {"targets": group, "weights": {}, "input_activations": {"num_bits": 8}}
            yield "W8A8" if key.upper() in ("W8A8", "INT8") else f"the preset {key}", w8a8


def _scheme_name(group: Options) -> str:
    def side(arguments: Options | None) -> str:
        if not arguments:
            return "16"
        return "FP" * (arguments.get("type") == "float") + str(arguments.get("num_bits", 8))

    weights, inputs = side(group.get("weights")), side(group.get("input_activations"))
    return weights if weights == inputs and weights.startswith("FP") else f"W{weights}A{inputs}"


def _strategy(weights: Options) -> str:
    return weights.get("strategy") or ("group" if is_size(weights.get("group_size")) else "channel")


def _unknown_in(group: Options) -> str | None:
    weights = group["weights"]
    size, block = weights.get("group_size"), weights.get("block_structure")
    return unknown_option(
        group, "targets weights input_activations", format=_FORMATS
    ) or unknown_option(
        weights,
        "num_bits observer observer_kwargs scale_dtype zp_dtype",
        type=("int", "float"),
        symmetric=(True,) if weights.get("type") == "float" else (True, False),
        strategy=("tensor", "channel", *["group"] * is_size(size), *["block"] * is_block(block)),
        group_size=(-1, *filter(is_size, [size])),
        block_structure=[block],
        dynamic=(False,),
        actorder=(False, True, "weight", "static", "group", "dynamic"),
    )


def unsupported(scheme: Options) -> str | None:
    for name, group in _groups(scheme):
        if name not in _NAMES:
            return name
        if other := _unknown_in(group):
            return f"{name} with {other}"
    if scheme.get("format") not in (*_FORMATS, "mixed-precision"):
        return f"the format {scheme.get('format')}"
    if (sparse := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the format {sparse}"
    for group in (scheme.get("transform_config") or {}).get("config_groups", {}).values():
        if any(not each["location"].startswith("weight_") for each in group["apply"]):
            return f"a {group['type']} transform at run time"
    free = """
        quant_method config_groups format ignore kv_cache_scheme global_compression_ratio
        quantization_status sparsity_config transform_config version
    """
    other = unknown_option(scheme, free)
    return other and f"compressed-tensors with {other}"


def _matcher(scheme: Options) -> Callable[[str], tuple[str, Options] | None]:
    """A module's own name comes before a pattern, and that before its class."""
    targets = {
        names.in_decoder(target): each
        for each in _groups(scheme)
        for target in each[1].get("targets") or ["Linear"]
    }
    patterns = sorted(target for target in targets if target.startswith("re:"))

    def group_of(name: str) -> tuple[str, Options] | None:
        matching = (each for each in patterns if re.match(each.removeprefix("re:"), name))
        return targets.get(names.in_decoder(name)) or targets.get(next(matching, "Linear"))

    return group_of


def _format(name: str, weights: Options) -> Format:
    is_symmetric = weights.get("symmetric") is not False
    if weights.get("type") == "float":
        return FP8
    if name == "W8A8" and is_symmetric and _strategy(weights) in ("channel", "tensor"):
        return INT8
    return UINT8 if weights.get("num_bits", 8) == 8 else INT4 if is_symmetric else UINT4


def _block(weights: Options) -> tuple[int, ...] | None:
    if (strategy := _strategy(weights)) == "group":
        return 1, weights["group_size"]
    return tuple(weights["block_structure"]) if strategy == "block" else None


def _has_order(weights: Options) -> bool:
    return _strategy(weights) == "group" and weights.get("actorder") in (True, "group", "dynamic")


def expect(scheme: Options, config: Options) -> Expected:
    """Scales are taken to be in the model's dtype."""
    group_of, ignored = _matcher(scheme), scheme.get("ignore") or ()
    patterns = [each.removeprefix("re:") for each in ignored if each.startswith("re:")]
    left = set(map(names.in_decoder, ignored))
    is_wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"

    def coding(name: str) -> Coding | None:
        is_left = names.in_decoder(name) in left or any(re.match(x, name) for x in patterns)
        if is_left or (found := group_of(name)) is None:
            return None
        form, block = _format(found[0], weights := found[1]["weights"]), _block(weights)
        dtype = torch.float32 if is_wide or form is INT8 else torch.bfloat16
        return Coding(form, dtype, block[1] if block else None, _has_order(weights))

    return coding


def _scales(parts: Parts, weights: Options, shape: tuple[int, ...]) -> Scales:
    return parts.scales("weight_scale", shape, _block(weights), (*FLOATS, E8M0))


def _with_stored_zeros(
    parts: Parts, weights: Options, shape: tuple[int, ...], is_packed: bool
) -> Scales:
    """Codes and zeros are both signed, and are offset to be unsigned where they are packed."""
    scales, bits = _scales(parts, weights, shape), weights.get("num_bits", 8)
    if weights.get("symmetric") is not False:
        scales = parts.without_zeros("weight_zero_point", scales)
        return with_zeros(scales, lambda *_: 128) if bits == 8 else scales
    (rows, groups), found = scales.grid, parts.peek("weight_zero_point")
    if is_packed and found and found.dtype == torch.int32:
        words = parts.take("weight_zero_point", (torch.int32,), (blocks(rows * bits, 32), groups))

        def zeros(down: slice, across: slice) -> Tensor:
            return packed_zeros(lambda part: words.read(part, across).T, bits, down)

        return with_zeros(scales, zeros)
    signed = parts.scales("weight_zero_point", shape, (scales.rows, scales.columns), (torch.int8,))
    return with_zeros(scales, lambda *at: signed.read(*at).int() + (1 << bits - 1))


def _packed(parts: Parts, weights: Options) -> Projection:
    bits = weights.get("num_bits", 8)
    shape = parts.take("weight_shape", (torch.int64, torch.int32), (2,))
    outputs, inputs = shape.read().tolist()
    if min(outputs, inputs) < 1 or inputs * bits % 8:
        raise ValueError(f"{shape.name} is {[outputs, inputs]}, which fills no whole bytes")
    words = parts.take("weight_packed", (torch.int32,), (outputs, blocks(inputs * bits, 32)))
    stored = words._replace(dtype=torch.uint8, shape=(outputs, 4 * words.shape[1]))

    def codes(rows: slice, columns: slice) -> Tensor:
        return stored.read(rows, slice(columns.start * bits // 8, columns.stop * bits // 8))

    form = _format("", weights)  # which is never int8
    scales = _with_stored_zeros(parts, weights, (outputs, inputs), True)
    return Projection(parts.name, form, outputs, inputs, codes, scales)


def _projection(parts: Parts, name: str, weights: Options) -> Projection:
    form = _format(name, weights)
    if parts.peek("weight_packed") and form is not FP8:
        return _packed(parts, weights)
    stored = parts.take("weight", (E4M3 if form is FP8 else torch.int8,))
    if form in (FP8, INT8):
        scales = parts.without_zeros("weight_zero_point", _scales(parts, weights, stored.shape))
        return bytewise(parts, form, stored, scales)
    scales = _with_stored_zeros(parts, weights, stored.shape, False)
    return replace(bytewise(parts, UINT8 if form is UINT8 else INT4, stored, scales), format=form)


def read(tensors: Tensors, scheme: Options, config: Options) -> Iterator[Projection]:
    for name in [name for name in tensors if name.endswith(_CACHE_PARTS)]:
        del tensors[name]
    group_of = _matcher(scheme)
    for parts in holders(tensors, "weight", "weight_packed"):
        if (target := group_of(parts.name)) is None:
            raise ValueError(f"{parts.name} is quantised, and is no target of quantization_config")
        name, group = target
        found = _projection(parts, name, weights := group["weights"])
        # Activations stay floats, or get a scale for each token at run time.
        parts.drop("input_scale", "input_zero_point")
        if _has_order(weights) or (parts.peek("weight_g_idx") and _strategy(weights) == "group"):
            order = parts.order("weight_g_idx", found.inputs, found.scales.columns)
            found = replace(found, order=order)
        yield found
