"""A quantised checkpoint's layers for multi-token prediction, which transformers cannot read."""

import re
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ..._ops.weights import Weight
from .arranging import arrange
from .modules import QuantizedLinear, quantized_twin
from .readers import Checkpoint, open_checkpoint, scheme_of

T = TypeVar("T")

FOLDER = "_quantized_checkpoint"  # the attribute in which `from_pretrained` leaves it
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_SHARED = ("embed_tokens", "shared_head.head")  # copies of the model's own
_BESIDE_THE_BLOCK = ("enorm", "hnorm", "eh_proj", "post_norm")


def _renamed(found: dict[str, T], first: int) -> dict[str, T]:
    """Those of the layers from `first` on, by their names in an `MtpModel`."""
    renamed = {}
    for name, value in found.items():
        if (match := _LAYER.match(name)) and int(match[1]) >= first:
            rest = match[2].replace("shared_head.norm", "post_norm")
            if not rest.startswith(_SHARED):
                block = "" if rest.startswith(_BESIDE_THE_BLOCK) else "mtp_block."
                renamed[f"layers.{int(match[1]) - first}.{block}{rest}"] = value
    return renamed


def load(model: Any, folder: Path, device: torch.device) -> Any:
    """transformers' `MtpModel` for a model that was loaded from `folder`."""
    from transformers.modeling_layers import MtpModel

    config, scheme = model.config.get_text_config(), scheme_of(folder, str(folder))
    if scheme is None:
        raise ValueError(f"{folder} is no longer the checkpoint that this model was loaded from")
    whole = open_checkpoint(folder, scheme, with_drafts=True)
    first = config.num_hidden_layers
    checkpoint = Checkpoint(
        folder, _renamed(whole.projections, first), _renamed(whole.tensors, first)
    )
    if not checkpoint.tensors:
        raise ValueError(f"{folder} has no draft layer, which use_mtp needs")
    with torch.device("meta"):
        draft: Any = MtpModel(model, config.num_mtp_layers)
    draft.embed_tokens = draft.shared_head = draft.rotary_emb = nn.Identity()
    floats, quantized, biased = arrange(checkpoint, draft, None)
    if biased:
        raise ValueError(f"the draft layer's {biased[0]} has a bias, which use_mtp does not take")
    checkpoint.check_scales()
    for name, weights in quantized.items():
        module, held = draft.get_submodule(name), {}
        for key, each in weights.items():
            beside = {suffix: lazy[...] for suffix, lazy in each.beside().items()}
            parts = each.values()[...], beside["_scale"], None, beside.get("_order")
            held[key] = Weight(each.first.format, *parts)
        (quantized_twin(module) or QuantizedLinear).hold(module, held)
    parameters = dict(draft.named_parameters())  # a router's bias is a buffer, and stays in fp32
    state = {
        k: x[...].to(model.dtype if k in parameters else torch.float32) for k, x in floats.items()
    }
    draft.load_state_dict(state, strict=False, assign=True)
    draft.to(device).requires_grad_(False).eval()
    draft.tie_with_main_model(model)
    return draft
