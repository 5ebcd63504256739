"""`quantize`"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2CLS
from transformers.utils.logging import tqdm

from ..._ops.checks import MODEL_DTYPES
from ..._ops.weights import INT4, LEAST_GROUP, Format, Weight
from ..architecture import decoder_of
from ..families import DECODERS, is_known_decoder
from ..patch.overrides import HeadForward
from . import importance, rounding
from .modules import (
    QuantizedExperts,
    QuantizedLinear,
    QuantizedModule,
    check_no_codes_as_floats,
    quantized_twin,
    stays_float,
    weight_of,
)
from .saving import save_as_quantized_from_now_on

Model = TypeVar("Model", bound=PreTrainedModel)

_OTHER_PROJECTIONS = ("experts", "wk", "wq_b")  # than those with "_proj" in their names


def _is_projection(name: str) -> bool:
    last = name.rpartition(".")[2]
    return ("_proj" in last or last in _OTHER_PROJECTIONS) and not stays_float(name)


def choose(model: Any, skip: Iterable[str], lm_head: bool) -> dict[str, nn.Module]:
    """The modules to quantise, with any that are quantised already."""
    if not is_known_decoder(decoder := decoder_of(model)):
        known = ", ".join(DECODERS)
        raise ValueError(f"quantize knows {known}, and not {type(decoder).__name__}")
    head = model.get_output_embeddings() if lm_head else None
    if lm_head and head is None:
        raise ValueError(f"{type(model).__name__} has no LM head")
    modules, own = model.named_modules(), set(decoder.modules())  # a vision tower stays as it is
    found = {n: m for n, m in modules if (m in own and _is_projection(n)) or m is head}
    skipped = set()
    for pattern in skip:
        matches = {name for name in found if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"{pattern!r} names no projection: one is {next(iter(found))}")
        skipped |= matches
    return {name: module for name, module in found.items() if name not in skipped}


def checked_twin(name: str, module: Any, form: Format) -> type[QuantizedModule]:
    """Looks at no weight's values."""
    if (twin := quantized_twin(module)) is None:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise ValueError(f"{name} is a {kind}, and only a torch.nn.Linear can be quantised")
    if twin is QuantizedExperts and type(module.act_fn) is not ACT2CLS["silu"]:
        raise ValueError(f"{name} use {type(module.act_fn).__name__}, and {form} experts use SiLU")
    for inputs in (getattr(module, each).shape[-1] for each in twin.WEIGHTS):
        if form is INT4 and inputs % LEAST_GROUP:
            raise ValueError(
                f"{name} has {inputs} inputs, and four bits need a multiple of {LEAST_GROUP}: "
                f"skip {name.rpartition('.')[2]}"
            )
    return twin


def check_is_finite(name: str, weight: Tensor) -> None:
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"the weight of {name} holds a NaN or an infinity")


def _check_values(name: str, module: nn.Module, twin: type[QuantizedModule]) -> None:
    forward = vars(module).get("forward")
    if forward is not None and (type(forward) is not HeadForward or forward.displaced is not None):
        raise ValueError(f"{name} is offloaded, dispatched or has its own forward")
    for weight in (getattr(module, each) for each in twin.WEIGHTS):
        if type(weight) is not nn.Parameter or weight.dtype not in MODEL_DTYPES or weight.is_meta:
            found = f"{type(weight).__name__} of {weight.dtype} on {weight.device}"
            raise ValueError(f"the weight of {name} is a {found}, which cannot be quantised")
        check_is_finite(name, weight)


def _is_in(form: Format, name: str, module: nn.Module) -> bool:
    """Raises if it has other codes, since rounding those again would add a second error."""
    if not isinstance(module, QuantizedModule):
        return False
    for held in (getattr(module, f"{each}_format") for each in module.WEIGHTS):
        if held != form.name:
            raise ValueError(
                f"{name} is {held} already, and is not quantised again to {form}: name it in "
                "`skip` to keep it, or convert its checkpoint with `torch-pypto quantize`"
            )
    return True


def _rows(model: Any, name: str, rows: slice) -> Tensor:
    if type(module := model.get_submodule(name)) is not QuantizedLinear:
        return module.weight[rows].float()
    form, values, scale, *_ = weight = weight_of(module)
    assert scale is not None
    return form.decode(weight._replace(values=values[rows], scale=scale[rows]))


def _encode(form: Format, inputs: dict[int, Tensor | None], weight: Tensor) -> Weight:
    return rounding.encode(weight, form, weight.dtype, inputs[id(weight)])


@torch.no_grad()
def quantize(
    model: Model, *, bits: int = 8, skip: str | Iterable[str] = (), lm_head: bool = False
) -> Model:
    """Quantises the decoder's projections and experts, in place, and returns the model.

    `bits` is 8 for int8 with int8 activations, or 4 for int4 in groups with float activations.
    `skip` leaves some as they are, by a part of their name: "down_proj", "layers.0" or
    "layers.1?.mlp". `lm_head` quantises the LM head too. The model is frozen, and its
    `save_pretrained` then writes a compressed-tensors checkpoint.
    """
    form = rounding.format_with(bits)
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"quantize takes a transformers model, not a {type(model).__name__}")
    if getattr(model.config, "quantization_config", None):
        raise ValueError("the model was loaded from a checkpoint that is already quantised")
    chosen = choose(model, [skip] if isinstance(skip, str) else skip, lm_head)
    chosen = {name: module for name, module in chosen.items() if not _is_in(form, name, module)}
    check_no_codes_as_floats(model)
    twins = {name: checked_twin(name, module, form) for name, module in chosen.items()}
    for name, twin in twins.items():
        _check_values(name, chosen[name], twin)
    inputs = importance.estimate(model, partial(_rows, model)) if twins and form is INT4 else {}

    # The model is whole after each projection, should the work be interrupted.
    model.requires_grad_(False)
    save_as_quantized_from_now_on(model)
    for name, twin in tqdm(twins.items(), desc="Quantising"):
        if (module := chosen[name]) is model.get_output_embeddings():
            model.config.tie_word_embeddings = False
            getattr(model, "all_tied_weights_keys", {}).clear()
        known = {id(getattr(module, each)): inputs.get(f"{name}.{each}") for each in twin.WEIGHTS}
        twin.convert(module, partial(_encode, form, known))
    return model
