"""How compressed-tensors stores a `Weight`, and describes it in config.json."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..._ops.weights import FP8, INT4, INT8, UINT4, UINT8, Format, Grouped, Weight
from . import experts
from .modules import QuantizedExperts, quantized_twin, stays_float
from .readers.files import State

_LAYOUTS = {INT8: "int-quantized", FP8: "float-quantized"} | dict.fromkeys(
    (INT4, UINT4, UINT8), "pack-quantized"
)
_HEAD = "lm_head"


class Scheme(NamedTuple):
    format: Format
    group: int | None = None  # inputs for each scale, unless a row has one
    has_zeros: bool = False


def check_can_write() -> None:
    if find_spec("compressed_tensors") is None:
        raise ImportError(
            "saving a quantised model needs compressed-tensors: install torch_pypto's `quantize` "
            "extra"
        )


def added_bias(name: str) -> ValueError:
    return ValueError(
        f"{name} cannot be saved: the architecture has no such bias, so that readers of "
        "compressed-tensors would drop it. Keep the checkpoint that it came from"
    )


def unwritable(weight: Weight) -> str | None:
    """What the weight has, and compressed-tensors has not."""
    form = weight.format
    if form not in _LAYOUTS:
        return f"{form} codes"
    if weight.order is not None:
        return "act-order"
    if isinstance(form, Grouped) and form.has_zero and weight.scale is not None:
        zeros = weight.scale[..., 1]
        if not torch.equal(zeros, zeros.round().clamp(0, len(form.table) - 1)):
            return "zeros that are not among its codes"
    return None


def scheme_of(weight: Weight) -> Scheme:
    """Of one matrix."""
    assert weight.scale is not None
    groups = weight.scale.shape[1]
    is_offset = weight.format is UINT8 and bool((weight.scale[..., 1] != 128).any())
    group = weight.inputs // groups if groups > 1 else None
    return Scheme(weight.format, group, is_offset or weight.format is UINT4)


def stored(name: str, weight: Weight) -> State:
    """The tensors of the projection `name`. Its codes are not copied."""
    form, values, scale = weight.format, weight.values, weight.scale
    assert scale is not None
    if not isinstance(form, Grouped) or form is FP8:
        values = values.view(torch.float8_e4m3fn) if form is FP8 else values
        return {f"{name}.weight": values, f"{name}.weight_scale": scale}
    parts = {
        "packed": values.contiguous().view(torch.int32),
        "scale": scale[..., 0].contiguous() if form.has_zero else scale,
        "shape": torch.tensor([len(values), weight.inputs], device="cpu"),
    }
    if scheme_of(weight).has_zeros:  # a word holds those of neighbouring rows
        zeros = F.pad(scale[..., 1].T, (0, -len(values) % (4 * form.per_element)))
        parts["zero_point"] = form.pack(zeros).contiguous().view(torch.int32).T.contiguous()
    return {f"{name}.weight_{part}": tensor for part, tensor in parts.items()}


def split(names: list[str], weight: Weight) -> Iterator[tuple[str, Weight]]:
    """Into the projections whose rows it holds, one after another."""
    count = len(weight.values) // len(names)
    for index, name in enumerate(names):
        rows = slice(index * count, (index + 1) * count)
        scale = None if weight.scale is None else weight.scale[rows]
        yield name, weight._replace(values=weight.values[rows], scale=scale)


def matrices(model: nn.Module) -> Iterator[str]:
    """The modules that a reader takes for a Linear, with each expert's apart."""
    for name, module in model.named_modules():
        if QuantizedExperts in (type(module), quantized_twin(module)):
            for stack in experts.stacks(name, len(module.get_parameter("down_proj"))).values():
                yield from chain.from_iterable(stack)
        elif hasattr(module, "in_features") or stays_float(name):
            yield name


def _group(scheme: Scheme, targets: list[str]) -> Any:
    from compressed_tensors import quantization

    if not isinstance(scheme.format, Grouped):
        return quantization.preset_name_to_scheme("W8A8", targets)
    weights = quantization.QuantizationArgs(
        num_bits=scheme.format.bits,
        type="float" if scheme.format is FP8 else "int",
        symmetric=not scheme.has_zeros,
        strategy="group" if scheme.group else "channel",
        group_size=scheme.group,
    )
    return quantization.QuantizationScheme(targets=targets, weights=weights)


def describe(folder: Path, schemes: Mapping[str, Scheme], names: Iterable[str]) -> None:
    """Adds to config.json the scheme of each of `names`, or that it is in floating point."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig

    groups, layouts = {}, {_LAYOUTS[scheme.format] for scheme in schemes.values()}
    for i, (scheme, _) in enumerate(Counter(schemes.values()).most_common()):
        # A module's name comes before its class. To vLLM, the LM head is not a Linear.
        usual = ["Linear", *[f"re:.*{_HEAD}"] * (schemes.get(_HEAD) == scheme)]
        targets = [name for name, each in schemes.items() if each == scheme] if i else usual
        groups[f"group_{i}"] = group = _group(scheme, targets)
        if len(layouts) > 1 or scheme.format is not INT8:
            group.format = _LAYOUTS[scheme.format]
    config = QuantizationConfig(
        config_groups=groups,
        ignore=[name for name in names if name not in schemes],
        format=layouts.pop() if len(layouts) == 1 else "mixed-precision",
        quantization_status="compressed",
    )
    ModelCompressor(quantization_config=config).update_config(folder)
