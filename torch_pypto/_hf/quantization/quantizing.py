"""`quantize`"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2CLS
from transformers.utils.logging import tqdm

from ..._ops.checks import MODEL_DTYPES
from ..._ops.weights import INT8, Weight, quantize_rows
from ..families import DECODERS, is_known_decoder
from ..patch.overrides import HeadForward
from .modules import (
    QuantizedExperts,
    QuantizedModule,
    check_no_codes_as_floats,
    quantized_twin,
    stays_float,
)
from .saving import save_as_int8_from_now_on

Model = TypeVar("Model", bound=PreTrainedModel)

_CHUNK_ELEMENTS = 1 << 20  # of a weight, that are in fp32 at once
_LEAST_SCALE = 2.0**-24  # fp16's smallest number
_KNOWN = [name for name, decoder in DECODERS.items() if decoder.can_be_quantized]
_OTHER_PROJECTIONS = ("experts", "wk", "wq_b")  # than those with "_proj" in their names


def _encode(weight: Tensor) -> Weight:
    codes, scales = weight.new_empty(weight.shape, dtype=torch.int8), []
    rows = max(_CHUNK_ELEMENTS // weight.shape[-1], 1)
    sources, targets = weight.flatten(0, -2).split(rows), codes.flatten(0, -2).split(rows)
    for source, target in zip(sources, targets, strict=True):
        # transformers reads a scale in the model's dtype, so only those mean the same everywhere.
        scale = quantize_rows(source)[1].to(weight.dtype).float().clamp(min=_LEAST_SCALE)
        target.copy_((source / scale).round().clamp(-127, 127))
        scales.append(scale)
    return Weight(INT8, codes, torch.cat(scales).view(*weight.shape[:-1], 1))


def _is_projection(name: str) -> bool:
    last = name.rpartition(".")[2]
    return ("_proj" in last or last in _OTHER_PROJECTIONS) and not stays_float(name)


def _chosen(model: Any, skip: list[str], lm_head: bool) -> dict[str, nn.Module]:
    if not is_known_decoder(model.base_model) or type(model.base_model).__name__ not in _KNOWN:
        known = ", ".join(_KNOWN)
        raise ValueError(f"quantize knows {known}, and not {type(model.base_model).__name__}")
    head = model.get_output_embeddings() if lm_head else None
    if lm_head and head is None:
        raise ValueError(f"{type(model).__name__} has no LM head")
    modules = model.named_modules()
    found = {n: m for n, m in modules if _is_projection(n) or m is head}
    skipped = set()
    for pattern in skip:
        matches = {name for name in found if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"{pattern!r} names no projection: one is {next(iter(found))}")
        skipped |= matches
    return {
        n: m for n, m in found.items() if n not in skipped and not isinstance(m, QuantizedModule)
    }


def _checked_twin(name: str, module: Any) -> type[QuantizedModule]:
    if (twin := quantized_twin(module)) is None:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise ValueError(f"{name} is a {kind}, and only a torch.nn.Linear can be quantised")
    if twin is QuantizedExperts and type(module.act_fn) is not ACT2CLS["silu"]:
        raise ValueError(f"{name} use {type(module.act_fn).__name__}, and int8 experts use SiLU")
    forward = vars(module).get("forward")
    if forward is not None and (type(forward) is not HeadForward or forward.displaced is not None):
        raise ValueError(f"{name} is offloaded, dispatched or has its own forward")
    for weight in (getattr(module, each) for each in twin.WEIGHTS):
        if type(weight) is not nn.Parameter or weight.dtype not in MODEL_DTYPES or weight.is_meta:
            found = f"{type(weight).__name__} of {weight.dtype} on {weight.device}"
            raise ValueError(f"the weight of {name} is a {found}, which cannot be quantised")
        if not torch.stack(weight.aminmax()).isfinite().all():
            raise ValueError(f"the weight of {name} holds a NaN or an infinity")
    return twin


@torch.no_grad()
def quantize(model: Model, *, skip: str | Iterable[str] = (), lm_head: bool = False) -> Model:
    """Makes the decoder's projections and experts int8, in place, and returns the model.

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
    twins = {module: _checked_twin(name, module) for name, module in chosen.items()}

    # The model is whole after each projection, should the work be interrupted.
    model.requires_grad_(False)
    save_as_int8_from_now_on(model)
    for module, twin in tqdm(twins.items(), desc="Quantising"):
        if module is model.get_output_embeddings():
            model.config.tie_word_embeddings = False
            getattr(model, "all_tied_weights_keys", {}).clear()
        twin.convert(module, _encode)
    return model
