"""`quantize`"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.logging import tqdm

from .._contracts.checks import MODEL_DTYPES
from .._contracts.reference import quantize_rows
from .checkpoints.saving import save_as_int8_from_now_on
from .families import FAMILIES, is_known_decoder
from .int8 import Int8Linear, check_no_codes_as_floats
from .overrides import HeadForward

Model = TypeVar("Model", bound=PreTrainedModel)

_CHUNK_ELEMENTS = 1 << 20  # of a weight, that are in fp32 at once
_LEAST_SCALE = 2.0**-24  # fp16's smallest number


def _codes_and_scale(weight: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(weight, dtype=torch.int8), []
    rows = max(_CHUNK_ELEMENTS // weight.shape[1], 1)
    for source, target in zip(weight.split(rows), codes.split(rows), strict=True):
        # transformers reads a scale in the model's dtype, so only those mean the same everywhere.
        scale = quantize_rows(source)[1].to(weight.dtype).float().clamp(min=_LEAST_SCALE)
        target.copy_((source / scale).round().clamp(-127, 127))
        scales.append(scale)
    return codes.contiguous(), torch.cat(scales)


def _chosen(model: Any, skip: list[str], lm_head: bool) -> dict[str, nn.Module]:
    if not is_known_decoder(model.base_model):
        known = ", ".join(FAMILIES)
        raise ValueError(f"quantize knows {known}, and not {type(model.base_model).__name__}")
    head = model.get_output_embeddings() if lm_head else None
    if lm_head and head is None:
        raise ValueError(f"{type(model).__name__} has no LM head")
    modules = model.named_modules()
    found = {n: m for n, m in modules if "_proj" in n.rpartition(".")[2] or m is head}
    skipped = set()
    for pattern in skip:
        matches = {name for name in found if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"{pattern!r} names no projection: one is {next(iter(found))}")
        skipped |= matches
    return {n: m for n, m in found.items() if n not in skipped and type(m) is not Int8Linear}


def _check(name: str, linear: Any) -> None:
    if type(linear) is not nn.Linear:
        kind = f"{type(linear).__module__}.{type(linear).__name__}"
        raise ValueError(f"{name} is a {kind}, and only a torch.nn.Linear can be quantised")
    forward, weight = vars(linear).get("forward"), linear.weight
    if forward is not None and (type(forward) is not HeadForward or forward.displaced is not None):
        raise ValueError(f"{name} is offloaded, dispatched or has its own forward")
    if type(weight) is not nn.Parameter or weight.dtype not in MODEL_DTYPES or weight.is_meta:
        found = f"{type(weight).__name__} of {weight.dtype} on {weight.device}"
        raise ValueError(f"the weight of {name} is a {found}, which cannot be quantised")
    if not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"the weight of {name} holds a NaN or an infinity")


@torch.no_grad()
def quantize(model: Model, *, skip: str | Iterable[str] = (), lm_head: bool = False) -> Model:
    """Makes the decoder's projections int8, in place, and returns the model.

    `skip` leaves some in floating point, by a part of their name: "down_proj", "layers.0" or
    "layers.1?.mlp". `lm_head` makes the LM head int8 too. The model is frozen, and its
    `save_pretrained` then writes a compressed-tensors checkpoint.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"quantize takes a transformers model, not a {type(model).__name__}")
    if getattr(model.config, "quantization_config", None):
        raise ValueError("the model was loaded from a checkpoint that is already quantised")
    chosen = _chosen(model, [skip] if isinstance(skip, str) else list(skip), lm_head)
    check_no_codes_as_floats(model)
    for name, linear in chosen.items():
        _check(name, linear)

    # The model is whole after each projection, should the work be interrupted.
    model.requires_grad_(False)
    save_as_int8_from_now_on(model)
    for linear in tqdm(chosen.values(), desc="Quantising"):
        codes, scale = _codes_and_scale(linear.get_parameter("weight"))
        if linear is model.get_output_embeddings():
            model.config.tie_word_embeddings = False
            getattr(model, "all_tied_weights_keys", {}).clear()
        Int8Linear.convert(linear, codes, scale)
    return model
