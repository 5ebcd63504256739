"""Every argument of every op. A name has the same type, shape and meaning wherever it appears."""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, dataclass_transform

import torch
from torch import Tensor

from .weights import ADAPTER_SUFFIXES, SUFFIXES, Adapter, T, Weight, format_of


class Kind(enum.Enum):
    """Which dtypes a tensor may have."""

    MODEL = "the dtype of the op's first argument"
    FLOAT32 = "torch.float32"
    EITHER = "the dtype of the op's first argument, or torch.float32"
    INDEX = "torch.int32 or torch.int64"
    OF_FORMAT = "what its weight's format says, as are its axes"


@dataclass(frozen=True)
class Spec:
    """A tensor's axes by name, and its dtype. `alias` is the schema's mark of a written tensor."""

    axes: str
    kind: Kind = Kind.MODEL
    alias: str = ""


# Of each tensor in a schema. A weight's is that of the float format.
SPECS: dict[str, Spec] = {}
# The projection that a schema's argument is a part of.
PROJECTION_OF: dict[str, str] = {}


class _Tensor:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def __set_name__(self, owner: type, name: str) -> None:
        SPECS[name] = self.spec
        setattr(owner, name, None)


class _Projection(_Tensor):
    """The one place where a schema's `x_weight`, `x_weight_scale` and the rest become a Weight."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.names = [name + suffix for suffix in SUFFIXES]
        self.adapter = a, b, scale = [name + suffix for suffix in ADAPTER_SUFFIXES]
        PROJECTION_OF.update(dict.fromkeys((*self.names, *self.adapter), name))
        setattr(owner, self.names[0], None)
        setattr(owner, scale, None)
        (outputs, inputs), rank = self.spec.axes.split()[-2:], f"{name}_adapter_rank"
        _Tensor(Spec(f"{rank} {inputs}", Kind.EITHER)).__set_name__(owner, a)
        _Tensor(Spec(f"{outputs} {rank}", Kind.EITHER)).__set_name__(owner, b)
        own = {"_weight": self.spec, "_bias": Spec(outputs)}
        for suffix in SUFFIXES[1:]:
            _Tensor(own.get(suffix, Spec("", Kind.OF_FORMAT))).__set_name__(owner, name + suffix)

    def __get__(self, call: Any, owner: type) -> Any:
        if call is None:
            return self
        name, values, scale, bias, order = map(call.__dict__.get, self.names)
        if values is None:
            return None
        a, b, factor = map(call.__dict__.get, self.adapter)
        adapter = None if a is None else Adapter(a, b, factor)
        return Weight(format_of(values.dtype, name), values, scale, bias, order, adapter)


def _tensor(axes: str, kind: Kind = Kind.MODEL, alias: str = "") -> Any:
    return _Tensor(Spec(axes, kind, alias))


def _indices(axes: str) -> Any:
    return _tensor(axes, Kind.INDEX)


def _weight(axes: str, kind: Kind = Kind.MODEL) -> Any:
    return _Projection(Spec(axes, kind))


_COMPRESSOR = "pool_kv", "pool_gate", "pool_offsets", "pool_norm", "state_cache", "entry_cache"


class Compressor(NamedTuple, Generic[T]):
    """One of DeepSeek V4's two: attention's, or the indexer's. `offsets` is [rate, width]."""

    kv: Weight[T]
    gate: Weight[T]
    offsets: T
    norm: T
    state_cache: T
    entry_cache: T

    def operands(self, of_indexer: bool = False) -> "Operands[T]":
        names = ("index_" * of_indexer + name for name in _COMPRESSOR)
        return Operands(**dict[str, Any](zip(names, self, strict=True)))


@dataclass_transform(kw_only_default=True)
class _Keywords:
    """Type checkers hold the keywords to a subclass's fields. `vars` has them as a schema does."""

    def __init__(self, **given: Any) -> None:
        for name, value in given.items():
            if isinstance(value, Weight):
                vars(self).update(value.arguments(name))
            elif not isinstance(getattr(type(self), name), _Projection):
                vars(self)[name] = value

    @classmethod
    def of(cls, arguments: Iterable[tuple[str, Any]]) -> Self:
        """From a schema's names, and their values."""
        call = object.__new__(cls)
        vars(call).update(arguments)
        return call

    def __or__(self, other: Self) -> Self:
        return self.of((vars(self) | vars(other)).items())


class Operands(_Keywords, Generic[T]):
    """The arguments of a call, or some of them. A tensor or weight that is not given is None."""

    hidden: T = _tensor("tokens hidden")
    query: T = _tensor("tokens heads head_dim")
    attended: T = _tensor("tokens q_width")
    eps: float = 1e-6
    zero_centered: bool = False  # the layer's norms multiply by one more than their weights
    residual: bool = True
    executor: str = "auto"
    # How a schema takes the weights' adapters. `Contract.bind` hands them to their weights.
    adapters: list[T] | None = None
    adapted: str | None = None

    # Where a step's tokens are, and what each one sees.
    cos: T = _tensor("tokens rope_dim", Kind.FLOAT32)
    sin: T = _tensor("tokens rope_dim", Kind.FLOAT32)
    slots: T = _indices("tokens")
    block_table: T = _indices("sequences table_width")
    lengths: T = _indices("tokens")
    query_starts: T | None = _indices("sequences+1")
    mask: T | None = _tensor("tokens context", Kind.FLOAT32)
    window: int = 0

    # Grouped-query attention.
    attn_norm: T = _tensor("hidden")
    attn_norm_bias: T | None = _tensor("hidden")
    q: Weight[T] = _weight("q_rows hidden")
    k: Weight[T] = _weight("kv_width hidden")
    v: Weight[T] = _weight("kv_width hidden")
    o: Weight[T] = _weight("hidden q_width")
    q_norm: T | None = _tensor("head_dim")
    k_norm: T | None = _tensor("head_dim")
    key_cache: T = _tensor("pages page_size kv_heads head_dim", alias="a")
    value_cache: T = _tensor("pages page_size kv_heads head_dim", alias="b")
    qk_eps: float | None = None
    scale: float | None = None
    interleaved: bool = False
    q_gated: bool = False  # each head of `q` has its query's rows, and then its output gate's

    # The MLP, or a mixture's shared expert.
    mlp_norm: T = _tensor("hidden")
    mlp_norm_bias: T | None = _tensor("hidden")
    gate: Weight[T] = _weight("inner hidden")
    up: Weight[T] = _weight("inner hidden")
    down: Weight[T] = _weight("hidden inner")

    # The LM head, and a projection on its own.
    final_norm: T | None = _tensor("hidden")
    final_norm_bias: T | None = _tensor("hidden")
    head: Weight[T] = _weight("vocab hidden")
    linear: Weight[T] = _weight("outputs hidden")

    # Latent attention. `q_input` is `q_rank`, or `hidden` where there is no `q_down`.
    q_down: Weight[T] | None = _weight("q_rank hidden")
    q_down_norm: T | None = _tensor("q_rank", Kind.EITHER)
    q_up: Weight[T] = _weight("q_up_width q_input")
    kv_down: Weight[T] = _weight("kv_down_width hidden")
    kv_norm: T = _tensor("kv_rank", Kind.EITHER)
    kv_up: Weight[T] = _weight("kv_up_width kv_rank")
    latent_cache: T = _tensor("pages page_size kv_rank", alias="a")
    rope_cache: T = _tensor("pages page_size rope_dim", alias="b")
    selected: T | None = _indices("tokens top_k")
    heads: int = 0
    deinterleave: bool = False

    # The lightning indexer.
    index_q: Weight[T] = _weight("index_width q_input")
    index_k: Weight[T] = _weight("index_dim hidden")
    index_head: Weight[T] = _weight("index_heads hidden", Kind.EITHER)
    index_norm: T = _tensor("index_dim")
    index_norm_bias: T = _tensor("index_dim")
    index_cache: T | None = _tensor("pages page_size index_dim", alias="c")
    top_k: int = 0
    index_eps: float = 1e-6
    index_deinterleave: bool = False
    # For an index cache whose positions are not the latent cache's.
    index_slots: T | None = _indices("tokens")
    index_lengths: T | None = _indices("tokens")
    index_mask: T | None = _tensor("tokens index_context", Kind.FLOAT32)
    index_positions: T | None = _indices("sequences index_context")

    # Experts. Of the router's `experts`, the call holds `held`, from `first_expert` on.
    router: Weight[T] = _weight("experts hidden", Kind.EITHER)
    choice_bias: T | None = _tensor("experts", Kind.EITHER)
    chosen: T | None = _indices("tokens top_experts")
    experts_in: Weight[T] = _weight("held 2*expert_inner hidden")
    experts_out: Weight[T] = _weight("held hidden expert_inner")
    shared_gate: Weight[T] | None = _weight("1 hidden")
    top_experts: int = 0
    scoring: str = "softmax"
    normalize: bool = False
    routed_scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    ranked_by: int = 2  # a group counts for the sum of its best so many scores
    first_expert: int = 0
    swiglu_limit: float | None = None

    # Hyper-connections.
    streams: T = _tensor("tokens streams hidden")
    mix: Weight[T] = _weight("mixes streams*hidden", Kind.EITHER)
    mix_base: T = _tensor("mixes", Kind.EITHER)
    mix_scale: T = _tensor("mix_parts", Kind.EITHER)
    block_norm: T | None = _tensor("hidden", Kind.EITHER)
    mix_eps: float = 1e-6
    sinkhorn_steps: int = 20

    # Attention over a window and compressed entries.
    sinks: T = _tensor("heads", Kind.EITHER)
    o_down: Weight[T] = _weight("o_rank group_width")
    o_up: Weight[T] = _weight("hidden o_rank")
    counts: T = _indices("tokens")
    entry_cos: T = _tensor("tokens rope_dim", Kind.FLOAT32)
    entry_sin: T = _tensor("tokens rope_dim", Kind.FLOAT32)
    entry_table: T = _indices("sequences entry_table_width")
    state_table: T = _indices("sequences state_table_width")
    state_lengths: T = _indices("tokens")
    pool_kv: Weight[T] = _weight("pool_width hidden", Kind.EITHER)
    pool_gate: Weight[T] = _weight("pool_width hidden", Kind.EITHER)
    pool_offsets: T = _tensor("rate pool_width", Kind.EITHER)
    pool_norm: T = _tensor("kv_rank", Kind.EITHER)
    state_cache: T = _tensor("state_pages state_page_size 2*pool_width", alias="d")
    entry_cache: T | None = _tensor("entry_pages entry_page_size kv_rank", alias="e")
    index_pool_kv: Weight[T] = _weight("index_pool_width hidden", Kind.EITHER)
    index_pool_gate: Weight[T] = _weight("index_pool_width hidden", Kind.EITHER)
    index_pool_offsets: T = _tensor("rate index_pool_width", Kind.EITHER)
    index_pool_norm: T = _tensor("index_dim", Kind.EITHER)
    index_state_cache: T = _tensor("state_pages state_page_size 2*index_pool_width", alias="f")
    index_entry_cache: T | None = _tensor("entry_pages entry_page_size index_dim", alias="g")

    # Gated DeltaNet.
    in_qkv: Weight[T] = _weight("in_qkv_width hidden")
    in_z: Weight[T] | None = _weight("in_z_width hidden")
    in_b: Weight[T] = _weight("in_b_width hidden")
    in_a: Weight[T] | None = _weight("in_a_width hidden")
    token_mask: T | None = _tensor("tokens", Kind.FLOAT32)
    projected: T = _tensor("tokens projected_width")
    conv_kernel: T = _tensor("channels taps")
    a_log: T = _tensor("value_heads", Kind.EITHER)
    dt_bias: T = _tensor("value_heads", Kind.EITHER)
    gated_norm: T = _tensor("value_dim", Kind.EITHER)
    conv_cache: T = _tensor("state_slots channels taps", alias="a")
    recurrent_cache: T = _tensor("state_slots value_heads key_dim value_dim", Kind.FLOAT32, "b")
    states_from: T = _indices("sequences")
    states_to: T = _indices("sequences kept")
    packed: bool = False

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that are given, by the schema's names and in its order."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With each tensor changed."""
        return self | self.of((name, change(tensor)) for name, tensor in self.tensors().items())

    def weights(self) -> dict[str, Weight[T]]:
        """The weights that are given, by their names here."""
        names = dict.fromkeys(filter(None, map(PROJECTION_OF.get, vars(self))))
        return {name: weight for name in names if (weight := getattr(self, name)) is not None}

    def given_adapters(self) -> dict[str, Adapter[T]]:
        """By their projections, in the order in which they were given."""
        named = vars(self)
        names = [PROJECTION_OF[name] for name in named if name.endswith(ADAPTER_SUFFIXES[0])]
        return {name: Adapter(*(named[name + end] for end in ADAPTER_SUFFIXES)) for name in names}

    def compressor(self, of_indexer: bool = False) -> Compressor[T] | None:
        found = Compressor(*(getattr(self, "index_" * of_indexer + name) for name in _COMPRESSOR))
        return None if found.kv is None else found

    def first(self) -> Tensor:
        """The op's first argument, whose dtype and device are the model's."""
        return next(iter(vars(self).values()))

    def dtype(self) -> torch.dtype:
        return self.first().dtype

    def head_eps(self) -> float:
        """The eps of the norms inside attention."""
        return self.eps if self.qk_eps is None else self.qk_eps

    def score_scale(self, head_dim: int) -> float:
        """What attention multiplies its scores by."""
        return head_dim**-0.5 if self.scale is None else self.scale
