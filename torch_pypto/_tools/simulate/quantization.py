"""The formats in which a layer's projections are priced."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._ops.weights import FLOAT, FORMATS, FP4, FP8, INT8, LEAST_GROUP, Format, Grouped, Weight

GROUP, FP4_GROUP = 128, 32  # inputs, as most checkpoints have them
# transformers' modules, by the ops' names for them.
_MODULES = {
    **{name: f"{name}_proj" for name in ("q", "k", "v")},
    **{name: rf"(mlp|shared_experts?)\.{name}_proj" for name in ("gate", "up", "down")},
    "o": "o_proj|out_proj",
    "experts_in": r"experts\.0\.gate_proj",
    "experts_out": r"experts\.0\.down_proj",
    "q_down": "q_a_proj",
    "q_up": r"self_attn\.q(_b)?_proj",
    "kv_down": r"self_attn\.kv_(a_proj_with_mqa|proj)",
    "o_up": "o_b_proj",
    "index_q": r"indexer\.(wq_b|q_b_proj)",
    "index_k": r"indexer\.wk",
    "in_qkv": "in_proj_qkvz?",
    "in_z": "in_proj_z",
    "in_b": "in_proj_ba?",
    "in_a": "in_proj_a",
}


class Quantization(NamedTuple):
    """`weight` takes a projection's name and shape, and gives None for one that stays in bf16."""

    name: str
    weight: Callable[[str, list[int]], Weight | None]


def _untouched(
    shape: list[int], form: Format, dtype: torch.dtype, group: int | None, has_order: bool = False
) -> Weight | None:
    """As it is loaded: a rank's share cuts the groups, and floats stand in for any that is odd."""
    *rows, inputs = shape
    group = math.gcd(group or inputs, inputs)
    if form is FLOAT or group % LEAST_GROUP:
        return None
    zeros = [2] if isinstance(form, Grouped) and form.has_zero else []
    values = torch.empty(*rows, inputs // form.per_element, dtype=form.dtype)
    scale = torch.empty(*rows, inputs // group, *zeros, dtype=dtype)
    order = torch.arange(inputs, dtype=torch.int32).repeat(*rows[:-1], 1) if has_order else None
    return Weight(form, values, scale, order=order)


def in_format(name: str, of_experts: str | None = None, group: int | None = None) -> Quantization:
    """Of every projection that can be quantised. The routed experts may have another format."""
    if group is not None and group % LEAST_GROUP:
        raise ValueError(f"a group is a multiple of {LEAST_GROUP} inputs, and this is {group}")

    def weight(projection: str, shape: list[int]) -> Weight | None:
        form = FORMATS[of_experts if of_experts and projection.startswith("experts_") else name]
        size = None if form is INT8 else group or (FP4_GROUP if form is FP4 else GROUP)
        dtype = torch.float32 if form in (INT8, FP8) else torch.bfloat16
        return _untouched(shape, form, dtype, size)

    words = [name, *[f"in groups of {group}"] * bool(group)]
    return Quantization(
        " ".join([*words, *[f"with {of_experts} experts"] * bool(of_experts)]), weight
    )


def of_checkpoint(name: str, config: Any) -> Quantization | None:
    """From its JSON files alone. Each projection is as in the last layer that has it."""
    from ..._hf.architecture import skeleton_of
    from ..._hf.quantization.loading import Source

    if (scheme := Source(name, {}).scheme()) is None:
        return None
    expected = scheme.reader.expect(scheme.options, scheme.config)
    modules = [each for each, _ in skeleton_of(copy.deepcopy(config)).named_modules()]
    stacks = (each for each in modules if each.endswith(".experts"))
    modules += [f"{each}.0.{part}_proj" for each in stacks for part in ("gate", "down")]
    codings = {}
    for projection, pattern in _MODULES.items():
        found = [each for each in modules if re.search(rf"\blayers\..*\.({pattern})$", each)]
        if found and (coding := expected(found[-1])):
            codings[projection] = coding

    def weight(projection: str, shape: list[int]) -> Weight | None:
        return _untouched(shape, *codings[projection]) if projection in codings else None

    formats = dict.fromkeys(each.format.name for each in codings.values())
    return Quantization(" and ".join(formats), weight) if formats else None
