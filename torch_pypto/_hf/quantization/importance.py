"""Estimates how large each input of a projection tends to be, from the weights alone.

A few channels of the residual stream are far larger than the rest, whatever the text, and an error
in their columns costs most. The MLPs make them. So a sample of the vocabulary passes through the
norms and MLPs, without attention or routed experts, and needs neither a model nor a text.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.logging import tqdm

from ..architecture import decoder_of

# Some rows of a module's weight, in fp32.
Read = Callable[[str, slice], Tensor]

_TOKENS = 128
_FLOOR = 0.1  # of the mean. The sample is small, so no input counts for nothing
_CHUNK_ELEMENTS = 1 << 22
_AFTER_THE_NORM = (
    *(f"self_attn.{x}_proj" for x in ("q", "k", "v", "q_a", "kv")),
    "self_attn.kv_a_proj_with_mqa",
    *(f"linear_attn.in_proj_{x}" for x in ("qkv", "z", "qkvz")),
)


def _unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-12)


def _importance(x: Tensor) -> Tensor:
    return _unit(x).square().mean(0).nan_to_num(1, 1).cpu() + _FLOOR


def estimate(model: Any, read: Read) -> dict[str, Tensor]:
    """[inputs] by a weight's name, where one is known. Of `model`, only the shapes are used."""
    modules, decoder = dict(model.named_modules()), decoder_of(model)
    names = {module: name for name, module in modules.items()}

    def norm(x: Tensor, name: str) -> Tensor:
        is_zero_centered = not hasattr(modules[name], "variance_epsilon")  # as Qwen3.5's are
        return _unit(x) * (read(name, slice(None)).to(x.device) + is_zero_centered)

    def project(x: Tensor, name: str) -> Tensor:
        step = max(_CHUNK_ELEMENTS // x.shape[1], 1)
        parts = (read(name, slice(i, i + step)) for i in range(0, modules[name].out_features, step))
        return torch.cat([F.linear(x.to(part.device), part) for part in parts], 1)

    embedding, found = model.get_input_embeddings(), dict[str, Tensor]()
    tokens = ((2 * i + 1) * embedding.num_embeddings // (2 * _TOKENS) for i in range(_TOKENS))
    x = torch.cat([read(names[embedding], slice(token, token + 1)) for token in tokens])
    for layer in tqdm([names[each] for each in decoder.layers], desc="Weighing inputs"):
        first = _importance(norm(x, f"{layer}.input_layernorm"))
        found |= {f"{layer}.{name}.weight": first for name in _AFTER_THE_NORM}
        hidden = norm(x, f"{layer}.post_attention_layernorm")
        found[f"{layer}.mlp.experts.gate_up_proj"] = second = _importance(hidden)
        for mlp in (f"{layer}.mlp{x}" for x in ("", ".shared_experts", ".shared_expert")):
            gate, up, down = (f"{mlp}.{name}_proj" for name in ("gate", "up", "down"))
            if down in modules:
                inner = F.silu(project(hidden, gate)) * project(hidden, up)
                found[f"{gate}.weight"] = found[f"{up}.weight"] = second
                found[f"{down}.weight"] = _importance(inner)
                x = x + project(inner, down).to(x.device)
    return found | {"lm_head.weight": _importance(norm(x, names[decoder.norm]))}
