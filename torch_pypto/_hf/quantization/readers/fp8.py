"""Reads FP8 as DeepSeek and Qwen publish it, and the FP4 experts of DeepSeek V4."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...._ops.weights import FP4, FP8
from . import names
from .files import Tensors
from .parts import E4M3, E8M0, FLOATS, Options, Parts, bytewise, holders, is_block, unknown_option
from .projections import Coding, Expected, Projection
from .stacks import read_stacks

METHOD = "fp8"
_SCALES = "weight_scale_inv", "scale", "weight_scale"  # each of which multiplies
_FP4_GROUP = 32


def unsupported(scheme: Options) -> str | None:
    block = scheme.get("weight_block_size")
    other = unknown_option(
        scheme,
        "quant_method modules_to_not_convert modules_to_convert ignored_layers",
        activation_scheme=("dynamic", "static"),
        fmt=("e4m3",),
        scale_fmt=("float", "ue8m0"),
        weight_block_size=[block] * is_block(block),
        expert_dtype=("fp4", "fp8"),
        weight_per_tensor=(False, block is None),
        act_per_tensor=(False, True),
        dequantize=(False,),
    )
    return other and f"FP8 with {other}"


def _fp4(parts: Parts, scale: str) -> Projection:
    stored = parts.take("weight", (torch.int8, torch.uint8))
    outputs, inputs = stored.shape[0], 2 * stored.shape[1]
    scales = parts.scales(scale, (outputs, inputs), (1, _FP4_GROUP), (E8M0, torch.uint8, *FLOATS))

    def codes(rows: slice, columns: slice) -> Tensor:
        return stored.read(rows, slice(columns.start // 2, columns.stop // 2)).view(torch.uint8)

    return Projection(parts.name, FP4, outputs, inputs, codes, scales)


def _has_fp4(scheme: Options, config: Options, default: str | None) -> bool:
    return "fp4" in (config.get("expert_dtype", default), scheme.get("expert_dtype"))


def expect(scheme: Options, config: Options) -> Expected:
    """Scales are taken for fp32, but for V4's, which are powers of two."""
    left = scheme.get("modules_to_not_convert") or scheme.get("ignored_layers") or ()
    is_left, block = names.among([*left, "lm_head"]), scheme.get("weight_block_size")
    dtype = torch.bfloat16 if config.get("model_type") == "deepseek_v4" else torch.float32
    usual = Coding(FP8, dtype, block[1] if block else None)
    experts = Coding(FP4, torch.bfloat16, _FP4_GROUP) if _has_fp4(scheme, config, None) else usual
    return lambda name: None if is_left(name) else experts if ".experts." in name else usual


def read(tensors: Tensors, scheme: Options, config: Options) -> Iterator[Projection]:
    block = scheme.get("weight_block_size")
    has_fp4 = _has_fp4(scheme, config, "fp4")
    dtypes = *FLOATS, E8M0, *[torch.uint8] * (scheme.get("scale_fmt") == "ue8m0")
    yield from read_stacks(tensors, block)
    for parts in holders(tensors, "weight"):
        usual = "scale" if ".attn." in parts.name or ".ffn." in parts.name else _SCALES[0]
        scale = next(filter(parts.peek, _SCALES), usual)
        parts.drop("input_scale", "activation_scale")
        if has_fp4 and ".experts." in parts.name and tensors[f"{parts.name}.weight"].dtype != E4M3:
            yield _fp4(parts, scale)
        else:
            stored = parts.take("weight", (E4M3,))
            yield bytewise(parts, FP8, stored, parts.scales(scale, stored.shape, block, dtypes))
