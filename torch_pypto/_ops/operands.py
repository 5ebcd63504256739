"""Every argument of every op. A name has the same type, shape and meaning wherever it appears."""

import enum
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, get_args, get_type_hints

import torch
from torch import Tensor


class Kind(enum.Enum):
    """Which dtypes a tensor may have."""

    MODEL = "the dtype of the op's first argument"
    FLOAT32 = "torch.float32"
    EITHER = "the dtype of the op's first argument, or torch.float32"
    INDEX = "torch.int32 or torch.int64"


@dataclass(frozen=True)
class Spec:
    """A tensor's axes by name, and its dtype. `alias` is the schema's mark of a written tensor."""

    axes: str
    kind: Kind = Kind.MODEL
    alias: str = ""


class Operands(SimpleNamespace):
    """The arguments of one call, by name. Those that the op does not take are absent or default."""

    hidden: Annotated[Tensor, Spec("tokens hidden")]
    query: Annotated[Tensor, Spec("tokens heads head_dim")]
    attended: Annotated[Tensor, Spec("tokens q_width")]

    attn_norm: Annotated[Tensor, Spec("hidden")]
    q_weight: Annotated[Tensor, Spec("q_width hidden")]
    k_weight: Annotated[Tensor, Spec("kv_width hidden")]
    v_weight: Annotated[Tensor, Spec("kv_width hidden")]
    o_weight: Annotated[Tensor, Spec("hidden q_width")]
    mlp_norm: Annotated[Tensor, Spec("hidden")]
    gate_weight: Annotated[Tensor, Spec("inner hidden")]
    up_weight: Annotated[Tensor, Spec("inner hidden")]
    down_weight: Annotated[Tensor, Spec("hidden inner")]
    head_weight: Annotated[Tensor, Spec("vocab hidden")]
    linear_weight: Annotated[Tensor, Spec("outputs hidden")]

    cos: Annotated[Tensor, Spec("tokens rope_dim", Kind.FLOAT32)]
    sin: Annotated[Tensor, Spec("tokens rope_dim", Kind.FLOAT32)]
    key_cache: Annotated[Tensor, Spec("pages page_size kv_heads head_dim", alias="a")]
    value_cache: Annotated[Tensor, Spec("pages page_size kv_heads head_dim", alias="b")]
    slots: Annotated[Tensor, Spec("tokens", Kind.INDEX)]
    block_table: Annotated[Tensor, Spec("sequences table_width", Kind.INDEX)]
    lengths: Annotated[Tensor, Spec("tokens", Kind.INDEX)]

    query_starts: Annotated[Tensor | None, Spec("sequences+1", Kind.INDEX)] = None
    mask: Annotated[Tensor | None, Spec("tokens context", Kind.FLOAT32)] = None
    q_norm: Annotated[Tensor | None, Spec("head_dim")] = None
    k_norm: Annotated[Tensor | None, Spec("head_dim")] = None
    final_norm: Annotated[Tensor | None, Spec("hidden")] = None
    q_bias: Annotated[Tensor | None, Spec("q_width")] = None
    k_bias: Annotated[Tensor | None, Spec("kv_width")] = None
    v_bias: Annotated[Tensor | None, Spec("kv_width")] = None
    o_bias: Annotated[Tensor | None, Spec("hidden")] = None
    gate_bias: Annotated[Tensor | None, Spec("inner")] = None
    up_bias: Annotated[Tensor | None, Spec("inner")] = None
    down_bias: Annotated[Tensor | None, Spec("hidden")] = None
    head_bias: Annotated[Tensor | None, Spec("vocab")] = None
    linear_bias: Annotated[Tensor | None, Spec("outputs")] = None
    attn_norm_bias: Annotated[Tensor | None, Spec("hidden")] = None
    mlp_norm_bias: Annotated[Tensor | None, Spec("hidden")] = None
    final_norm_bias: Annotated[Tensor | None, Spec("hidden")] = None

    # A weight that has a scale is int8. Scales are columns, as in checkpoints.
    q_weight_scale: Annotated[Tensor | None, Spec("q_width 1", Kind.FLOAT32)] = None
    k_weight_scale: Annotated[Tensor | None, Spec("kv_width 1", Kind.FLOAT32)] = None
    v_weight_scale: Annotated[Tensor | None, Spec("kv_width 1", Kind.FLOAT32)] = None
    o_weight_scale: Annotated[Tensor | None, Spec("hidden 1", Kind.FLOAT32)] = None
    gate_weight_scale: Annotated[Tensor | None, Spec("inner 1", Kind.FLOAT32)] = None
    up_weight_scale: Annotated[Tensor | None, Spec("inner 1", Kind.FLOAT32)] = None
    down_weight_scale: Annotated[Tensor | None, Spec("hidden 1", Kind.FLOAT32)] = None
    head_weight_scale: Annotated[Tensor | None, Spec("vocab 1", Kind.FLOAT32)] = None
    linear_weight_scale: Annotated[Tensor | None, Spec("outputs 1", Kind.FLOAT32)] = None

    eps: float = 1e-6
    qk_eps: float | None = None
    scale: float | None = None
    window: int = 0
    interleaved: bool = False
    executor: str = "auto"
    residual: bool = True

    # Latent attention. `q_input` is `q_rank`, or `hidden` where there is no `q_down_weight`.
    q_down_weight: Annotated[Tensor | None, Spec("q_rank hidden")] = None
    q_down_weight_scale: Annotated[Tensor | None, Spec("q_rank 1", Kind.FLOAT32)] = None
    q_down_bias: Annotated[Tensor | None, Spec("q_rank")] = None
    q_down_norm: Annotated[Tensor | None, Spec("q_rank", Kind.EITHER)] = None
    q_up_weight: Annotated[Tensor, Spec("q_up_width q_input")]
    q_up_weight_scale: Annotated[Tensor | None, Spec("q_up_width 1", Kind.FLOAT32)] = None
    kv_down_weight: Annotated[Tensor, Spec("kv_down_width hidden")]
    kv_down_weight_scale: Annotated[Tensor | None, Spec("kv_down_width 1", Kind.FLOAT32)] = None
    kv_down_bias: Annotated[Tensor | None, Spec("kv_down_width")] = None
    kv_norm: Annotated[Tensor, Spec("kv_rank", Kind.EITHER)]
    kv_up_weight: Annotated[Tensor, Spec("kv_up_width kv_rank")]
    latent_cache: Annotated[Tensor, Spec("pages page_size kv_rank", alias="a")]
    rope_cache: Annotated[Tensor, Spec("pages page_size rope_dim", alias="b")]
    selected: Annotated[Tensor | None, Spec("tokens top_k", Kind.INDEX)] = None
    heads: int
    deinterleave: bool = False

    # The lightning indexer.
    index_q_weight: Annotated[Tensor | None, Spec("index_width q_input")] = None
    index_q_weight_scale: Annotated[Tensor | None, Spec("index_width 1", Kind.FLOAT32)] = None
    index_k_weight: Annotated[Tensor | None, Spec("index_dim hidden")] = None
    index_k_weight_scale: Annotated[Tensor | None, Spec("index_dim 1", Kind.FLOAT32)] = None
    index_norm: Annotated[Tensor | None, Spec("index_dim")] = None
    index_norm_bias: Annotated[Tensor | None, Spec("index_dim")] = None
    index_head_weight: Annotated[Tensor | None, Spec("index_heads hidden", Kind.EITHER)] = None
    index_cache: Annotated[Tensor | None, Spec("pages page_size index_dim", alias="c")] = None
    # For an index cache whose positions are not the latent cache's.
    index_slots: Annotated[Tensor | None, Spec("tokens", Kind.INDEX)] = None
    index_lengths: Annotated[Tensor | None, Spec("tokens", Kind.INDEX)] = None
    index_mask: Annotated[Tensor | None, Spec("tokens index_context", Kind.FLOAT32)] = None
    index_positions: Annotated[Tensor | None, Spec("sequences index_context", Kind.INDEX)] = None
    top_k: int = 0
    index_eps: float = 1e-6

    # Experts. Of the router's `experts`, the call holds `held`, from `first_expert` on.
    router_weight: Annotated[Tensor, Spec("experts hidden", Kind.EITHER)]
    choice_bias: Annotated[Tensor | None, Spec("experts", Kind.EITHER)] = None
    chosen: Annotated[Tensor | None, Spec("tokens top_experts", Kind.INDEX)] = None
    experts_in_weight: Annotated[Tensor, Spec("held 2*expert_inner hidden")]
    experts_out_weight: Annotated[Tensor, Spec("held hidden expert_inner")]
    experts_in_weight_scale: Annotated[
        Tensor | None, Spec("held 2*expert_inner 1", Kind.FLOAT32)
    ] = None
    experts_out_weight_scale: Annotated[Tensor | None, Spec("held hidden 1", Kind.FLOAT32)] = None
    top_experts: int
    scoring: str = "softmax"
    normalize: bool = False
    routed_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    first_expert: int = 0
    swiglu_limit: float | None = None

    # Hyper-connections.
    streams: Annotated[Tensor, Spec("tokens streams hidden")]
    mix_weight: Annotated[Tensor, Spec("mixes streams*hidden", Kind.EITHER)]
    mix_base: Annotated[Tensor, Spec("mixes", Kind.EITHER)]
    mix_scale: Annotated[Tensor, Spec("mix_parts", Kind.EITHER)]
    block_norm: Annotated[Tensor | None, Spec("hidden", Kind.EITHER)] = None
    mix_eps: float = 1e-6
    sinkhorn_steps: int = 20

    # Attention over a window and compressed entries.
    sinks: Annotated[Tensor, Spec("heads", Kind.EITHER)]
    o_down_weight: Annotated[Tensor, Spec("o_rank group_width")]
    o_up_weight: Annotated[Tensor, Spec("hidden o_rank")]
    counts: Annotated[Tensor | None, Spec("tokens", Kind.INDEX)] = None
    entry_cos: Annotated[Tensor | None, Spec("tokens rope_dim", Kind.FLOAT32)] = None
    entry_sin: Annotated[Tensor | None, Spec("tokens rope_dim", Kind.FLOAT32)] = None
    entry_table: Annotated[Tensor | None, Spec("sequences entry_table_width", Kind.INDEX)] = None
    state_table: Annotated[Tensor | None, Spec("sequences state_table_width", Kind.INDEX)] = None
    state_lengths: Annotated[Tensor | None, Spec("tokens", Kind.INDEX)] = None
    pool_kv_weight: Annotated[Tensor | None, Spec("pool_width hidden")] = None
    pool_gate_weight: Annotated[Tensor | None, Spec("pool_width hidden")] = None
    pool_offsets: Annotated[Tensor | None, Spec("rate pool_width", Kind.EITHER)] = None
    pool_norm: Annotated[Tensor | None, Spec("kv_rank", Kind.EITHER)] = None
    state_cache: Annotated[
        Tensor | None, Spec("state_pages state_page_size 2*pool_width", alias="d")
    ] = None
    entry_cache: Annotated[
        Tensor | None, Spec("entry_pages entry_page_size kv_rank", alias="e")
    ] = None
    index_pool_kv_weight: Annotated[Tensor | None, Spec("index_pool_width hidden")] = None
    index_pool_gate_weight: Annotated[Tensor | None, Spec("index_pool_width hidden")] = None
    index_pool_offsets: Annotated[Tensor | None, Spec("rate index_pool_width", Kind.EITHER)] = None
    index_pool_norm: Annotated[Tensor | None, Spec("index_dim", Kind.EITHER)] = None
    index_state_cache: Annotated[
        Tensor | None, Spec("state_pages state_page_size 2*index_pool_width", alias="f")
    ] = None
    index_entry_cache: Annotated[
        Tensor | None, Spec("entry_pages entry_page_size index_dim", alias="g")
    ] = None

    def tensors(self) -> dict[str, Tensor]:
        """The tensor arguments that are present, in the schema's order."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def dtype(self) -> torch.dtype:
        """The model's, which is that of the op's first argument."""
        return next(iter(self.tensors().values())).dtype

    def has_int8(self) -> bool:
        return any(name.endswith("_weight_scale") for name in self.tensors())

    def head_eps(self) -> float:
        """The eps of the norms inside attention."""
        return self.eps if self.qk_eps is None else self.qk_eps

    def score_scale(self) -> float:
        """What attention multiplies its scores by."""
        return self.key_cache.shape[-1] ** -0.5 if self.scale is None else self.scale


TYPES = get_type_hints(Operands)
SPECS: dict[str, Spec] = {
    name: get_args(hint)[1]
    for name, hint in get_type_hints(Operands, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
