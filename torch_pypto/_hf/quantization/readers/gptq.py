"""Reads GPTQ, as AutoGPTQ, GPTQModel and optimum write it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...._ops.weights import INT4, UINT4, UINT8, Format
from . import names
from .files import Tensors
from .parts import (
    FLOATS,
    Options,
    Parts,
    blocks,
    holders,
    is_size,
    packed_zeros,
    unknown_option,
    with_zeros,
)
from .projections import Coding, Expected, Projection, Scales

METHOD = "gptq"
# Those about how the codes were found, which modules have them, or which kernel is to run them.
FREE_OPTIONS = """
    quant_method method meta act_group_aware batch_size damp_auto_increment damp_percent dataset
    mse pad_token_id static_groups tokenizer true_sequential block_name_to_quantize lm_head
    cache_block_outputs model_file_base_name model_name_or_path model_seqlen max_input_length
    module_name_preceding_first_block modules_in_block_to_quantize modules_to_not_convert
    disable_exllama exllama_config use_cuda_fp16 use_exllama
"""
_VERSIONS = "gptq", "gptq_v2"


def _version(scheme: Options) -> str:
    return scheme.get("checkpoint_format") or scheme.get("format") or "gptq"


def group_sizes(scheme: Options) -> list[int]:
    """Those allowed: its own if that is a size, and -1 for a whole row."""
    return [-1, *filter(is_size, [scheme.get("group_size")])]


def unsupported(scheme: Options) -> str | None:
    rules = scheme.get("dynamic")
    # A rule leaves modules out, or gives them options of their own.
    are_alike = isinstance(rules, dict) and all(x.startswith("-:") or not rules[x] for x in rules)
    version = [each for each in _VERSIONS if each == _version(scheme)]
    other = unknown_option(
        scheme,
        f"{FREE_OPTIONS} backend",
        bits=(4, 8),
        group_size=group_sizes(scheme),
        desc_act=(False, True),
        sym=(False, True),
        checkpoint_format=version,
        format=version,
        pack_dtype=("int32",),
        is_marlin_format=(False,),
        dynamic=[rules] * are_alike,
    )
    return other and f"GPTQ with {other}"


def _group(scheme: Options) -> int | None:
    return None if (size := scheme.get("group_size") or 128) == -1 else size


def _format(scheme: Options) -> Format:
    return UINT8 if scheme.get("bits") == 8 else INT4 if scheme.get("sym") else UINT4


def expect(scheme: Options, config: Options) -> Expected:
    coding = Coding(_format(scheme), torch.float16, _group(scheme), bool(scheme.get("desc_act")))
    head = [] if scheme.get("lm_head") else ["lm_head"]
    is_left = names.among([*(scheme.get("modules_to_not_convert") or ()), *head])
    rules = [rule[2:] for rule in scheme.get("dynamic") or () if rule.startswith("-:")]
    return lambda name: None if is_left(name) or any(re.match(x, name) for x in rules) else coding


def transposed_scales(parts: Parts, scheme: Options, outputs: int, inputs: int) -> Scales:
    group = _group(scheme) or inputs
    stored = parts.take("scales", FLOATS, (blocks(inputs, group), outputs))
    grid = stored.shape[::-1]
    return Scales(lambda rows, groups: stored.read(groups, rows).T, stored.dtype, grid, 1, group)


def _projection(parts: Parts, scheme: Options) -> Projection:
    bits, stored = scheme.get("bits") or 4, parts.take("qweight", (torch.int32,))
    per_word = 32 // bits
    outputs, inputs = stored.shape[1], stored.shape[0] * per_word
    scales = transposed_scales(parts, scheme, outputs, inputs)
    shape = blocks(inputs, scales.columns), blocks(outputs, per_word)
    packed = parts.take("qzeros", (torch.int32,), shape)
    has_order = parts.peek("g_idx") or scheme.get("desc_act")
    order = parts.order("g_idx", inputs, scales.columns) if has_order else None

    def codes(rows: slice, columns: slice) -> Tensor:
        words = stored.read(slice(columns.start // per_word, columns.stop // per_word), rows).T
        return words.flatten().view(torch.uint8).view(len(words), -1)

    def zeros(rows: slice, groups: slice) -> Tensor:
        """The first version stores each less one, so that 0 wraps around."""
        found = packed_zeros(partial(packed.read, groups), bits, rows)
        return found + (_version(scheme) == "gptq") & (1 << bits) - 1

    def symmetric(*index: slice) -> Tensor:
        if (zeros(*index) != 8).any():
            detail = f"sym=True and checkpoint_format={_version(scheme)!r}"
            raise ValueError(f"{packed.name} does not hold the zeros of {detail}")
        return scales.read(*index)

    form = _format(scheme)
    held = replace(scales, read=symmetric) if form is INT4 else with_zeros(scales, zeros)
    return Projection(parts.name, form, outputs, inputs, codes, held, order)


def read(tensors: Tensors, scheme: Options, config: Options) -> Iterator[Projection]:
    return (_projection(parts, scheme) for parts in holders(tensors, "qweight"))
