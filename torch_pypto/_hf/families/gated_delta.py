"""Reads a layer of Qwen3.5 or Qwen3-Next: Gated DeltaNet, or attention with an output gate."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._ops.families import gated_delta
from ..._ops.operands import Operands
from ..._runtime.errors import DeclinedError, Reason
from ..cache.layout import LayerLayout, StateSpec
from ..parallel import GATHERED
from . import blocks, gqa, implementations
from .layer import Layer, Stage
from .reading import Reading

_APART = {"in_qkv": "in_proj_qkv", "in_z": "in_proj_z", "in_b": "in_proj_b", "in_a": "in_proj_a"}
_PACKED = {"in_qkv": "in_proj_qkvz", "in_b": "in_proj_ba"}


def _kernel(r: Reading, mixer: Any) -> Tensor:
    """[channels, 1, taps]. The module is not called, so its stride and padding do not count."""
    conv = r.child(mixer, "conv1d", nn.Conv1d)
    weight = r.required(conv, "weight")
    if r.tensor(conv, "bias") is not None or weight.shape[1:] != (1, *r.get(conv, "kernel_size")):
        raise DeclinedError(Reason.PATTERN, "conv1d has a bias, or is not depthwise")
    r.ignore(conv, "stride", "padding", "padding_mode", "dilation", "groups")
    r.ignore(conv, "_reversed_padding_repeated_twice")
    return weight


def _projections(r: Reading, mixer: Any) -> Operands:
    is_packed = r.reads(mixer, "in_proj_qkvz")
    weights: dict[str, Any] = {}
    for name, module in ((_PACKED if is_packed else _APART) | {"o": "out_proj"}).items():
        weights[name] = r.linear(mixer, module, GATHERED)
        if r.split.group is not None:
            r.split.check_equal_shares(module, getattr(mixer, module), len(weights[name].values))
    return Operands(packed=is_packed, **weights)


def _block(r: Reading, call: Operands, is_split: bool) -> list[Stage]:
    """Each rank has some rows of every projection, and runs the whole delta rule."""
    ops = (gated_delta.DELTA_INPUTS, "projected"), (gated_delta.DELTA_OUTPUT, "hidden")
    inputs, output = blocks.taking(r, call, *ops, group=r.split.group if is_split else None)
    widths = tuple(len(getattr(call, name).values) for name in _APART if getattr(call, name))
    return [
        inputs._replace(gathered=widths),
        output._replace(gathered=(len(call.o.values),), lacks_residual=True),
    ]


def _read_recurrent(r: Reading, layer: Any) -> Layer:
    mixer = r.child(layer, "linear_attn", "GatedDeltaNet")
    norm = r.child(mixer, "norm", "RMSNormGated")
    r.check_kernel_functions(mixer)
    for code in implementations.recurrent(r.watch):
        r.depend_on(code)
    for module in (mixer, norm):
        r.expect(module, activation="silu")
    call = blocks.input_norm(r, layer) | _projections(r, mixer)
    call |= Operands(
        conv_kernel=_kernel(r, mixer),
        a_log=r.required(mixer, "A_log"),
        dt_bias=r.required(mixer, "dt_bias"),
        gated_norm=r.required(norm, "weight"),
        qk_eps=r.value(norm, "variance_epsilon"),
    )
    heads, key_dim, value_dim = len(call.a_log), r.value(mixer, "head_k_dim"), len(call.gated_norm)
    keys = (len(call.conv_kernel) - heads * value_dim) // 2
    r.expect(mixer, head_v_dim=value_dim, key_dim=keys, value_dim=heads * value_dim)
    r.expect(mixer, num_v_heads=heads, num_k_heads=keys // key_dim)
    front = [(gated_delta.DELTA_FRONT, "attended")]
    stages = blocks.stages(r, layer, blocks.Attention(call, front, _block, gated_delta.DELTA_LAYER))
    states = (
        StateSpec("conv_cache", tuple(call.conv_kernel.shape[::2]), r.dtype),
        StateSpec("recurrent_cache", (heads, key_dim, value_dim), torch.float32),
    )
    layout = LayerLayout((), r.dtype, call.attn_norm.device, states=states)
    return Layer(r.value(mixer, "layer_idx"), stages, layout, tuple(call.attn_norm.shape), 0, "")


def read(r: Reading, layer: Any) -> Layer:
    r.zero_centered = True
    if r.value(layer, "block_type") == "linear_attention":
        r.ignore(layer, "self_attn")
        return _read_recurrent(r, layer)
    r.expect(layer, block_type="full_attention")
    r.ignore(layer, "linear_attn")
    return gqa.read(r, layer, is_gated=True, is_partial=True)


DECODERS = [
    blocks.Decoder("Qwen3_5TextModel", "qwen3_5_text", read),
    blocks.Decoder("Qwen3_5MoeTextModel", "qwen3_5_moe_text", read),
    blocks.Decoder("Qwen3NextModel", "qwen3_next", read),
]
