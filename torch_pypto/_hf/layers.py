"""Reads a transformers decoder layer's weights, if running them fused is running the layer."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from .._errors import Reason, Refusal
from . import compat
from .int8 import BiasedRMSNorm, Int8Linear

# Decoders whose layers are pre-norm attention with RoPE, then a SwiGLU MLP.
DENSE_DECODERS = (
    "transformers.models.llama.modeling_llama.LlamaModel",
    "transformers.models.qwen2.modeling_qwen2.Qwen2Model",
    "transformers.models.qwen3.modeling_qwen3.Qwen3Model",
)
_PLAIN_TENSORS = (nn.Parameter, Tensor)
# What an int8 model may have in place of transformers' own modules.
_INT8_TWINS: dict[str, type] = {
    **{f"{name}_proj": Int8Linear for name in ("q", "k", "v", "o", "gate", "up", "down")},
    "input_layernorm": BiasedRMSNorm,
    "post_attention_layernorm": BiasedRMSNorm,
}


class Weights(NamedTuple):
    """A layer's part of the arguments of `decode_layer`, in the schema's order."""

    required: list[Tensor]
    optional: list[Tensor | None]
    int8: list[Tensor | None]  # the arguments after `executor`; empty for a float layer
    eps: float
    qk_eps: float
    scale: float
    window: int
    layer: int
    kv_heads: int
    head_dim: int


def is_dense_decoder(module: nn.Module) -> bool:
    return f"{type(module).__module__}.{type(module).__name__}" in DENSE_DECODERS


def only_moves_inputs(module: nn.Module, forward: Any) -> bool:
    """Whether `forward` is what a `device_map` puts on a module whose weights are resident."""
    state = module.__dict__
    hook, wrapped = state.get("_hf_hook"), state.get("_old_forward")
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not state["_hf_hook"].offload
        and getattr(forward, "__wrapped__", None) is wrapped
        and getattr(wrapped, "__func__", None) is type(module).forward
    )


def _interference(module: nn.Module, expected: type) -> str | None:
    """What would go unnoticed if the module were not called."""
    if type(module) is not expected:
        return f"is a {type(module).__module__}.{type(module).__name__}"
    if module._forward_pre_hooks:
        return "has a hook"
    if module._forward_hooks and not all(
        map(compat.is_capturing_hook, module._forward_hooks.values())
    ):
        return "has a hook"
    if "forward" in module.__dict__ and not only_moves_inputs(module, module.forward):
        return "is offloaded" if hasattr(module, "_hf_hook") else "has its own forward"
    return None


class LayerReader:
    """Runs at every step, so that weights and modules may change at any time."""

    def __init__(self, decoder: type) -> None:
        source, family = sys.modules[decoder.__module__], decoder.__name__.removesuffix("Model")
        self.layer, attention, mlp, norm = (
            getattr(source, family + part)
            for part in ("DecoderLayer", "Attention", "MLP", "RMSNorm")
        )
        self.in_layer = {"self_attn": attention, "mlp": mlp}
        self.in_layer |= {"input_layernorm": norm, "post_attention_layernorm": norm}
        self.in_attention = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), nn.Linear)
        self.in_attention |= {"q_norm": norm, "k_norm": norm} if family == "Qwen3" else {}
        self.in_mlp = dict.fromkeys(("gate_proj", "up_proj", "down_proj"), nn.Linear)
        self.in_mlp |= {"act_fn": ACT2CLS["silu"]}  # type: ignore[dict-item]

    def __call__(self, layer: Any, like: Tensor) -> Weights | Refusal:
        """`like` has the dtype and device that the step runs in."""
        if type(layer) is not self.layer or layer._forward_pre_hooks:
            return Refusal(Reason.MODULE, f"a decoder layer {_interference(layer, self.layer)}")
        parts = layer._modules
        attention, mlp, has_twins = parts.get("self_attn"), parts.get("mlp"), False
        for owner, kinds in (
            (layer, self.in_layer),
            (attention, self.in_attention),
            (mlp, self.in_mlp),
        ):
            children = owner._modules
            for name, kind in kinds.items():
                child = children.get(name)
                if type(child) is kind:
                    state = child.__dict__
                elif type(child) is _INT8_TWINS.get(name):
                    state, kind, has_twins = child.__dict__, type(child), True
                else:
                    state = None
                # Nearly always there is nothing to ask about, and this runs 400 times a step.
                if state and not (
                    state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state
                ):
                    continue
                if (why := _interference(child, kind)) is not None:
                    return Refusal(Reason.MODULE, f"{name} {why}")
        if attention.training and attention.attention_dropout:
            return Refusal(Reason.MODULE, "attention has dropout in training mode")

        inner, outer = attention._modules, mlp._modules
        first, second = parts["input_layernorm"], parts["post_attention_layernorm"]
        q_norm, k_norm = inner.get("q_norm"), inner.get("k_norm")
        q, k, v, o = inner["q_proj"], inner["k_proj"], inner["v_proj"], inner["o_proj"]
        gate, up, down = outer["gate_proj"], outer["up_proj"], outer["down_proj"]
        required = [
            m._parameters.get("weight") for m in (first, q, k, v, o, second, gate, up, down)
        ]
        optional = [m and m._parameters.get("weight") for m in (q_norm, k_norm)]
        optional += [m._parameters.get("bias") for m in (q, k, v, o, gate, up, down)]
        dtype, device = like.dtype, like.device
        int8: list[Tensor | None] = []
        if has_twins:
            int8 = [
                *[m._parameters.get("weight_scale") for m in (q, k, v)],
                first._parameters.get("bias"),
                *[m._parameters.get("weight_scale") for m in (o, gate, up, down)],
                second._parameters.get("bias"),
            ]
        for tensor in required + [each for each in optional if each is not None]:
            if type(tensor) not in _PLAIN_TENSORS:
                return Refusal(Reason.MODULE, f"a weight is a {type(tensor).__name__}")
            if (
                tensor.dtype is not dtype and not (has_twins and tensor.dtype is torch.int8)
            ) or tensor.device != device:
                detail = f"a weight is {tensor.dtype} on {tensor.device}, not {dtype} on {device}"
                return Refusal(Reason.DTYPE, detail)
        eps = first.variance_epsilon
        qk_eps = eps if q_norm is None else q_norm.variance_epsilon
        if second.variance_epsilon != eps or (
            k_norm is not None and k_norm.variance_epsilon != qk_eps
        ):
            return Refusal(Reason.PATTERN, "a layer's norms differ in eps")
        head_dim, window = attention.head_dim, attention.__dict__.get("sliding_window") or 0
        kv_heads = required[2].shape[0] // head_dim
        return Weights(
            required,
            optional,
            int8,
            eps,
            qk_eps,
            attention.scaling,
            window,
            attention.layer_idx,
            kv_heads,
            head_dim,
        )
