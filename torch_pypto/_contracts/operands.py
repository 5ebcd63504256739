"""Every argument of every op. A name has the same type, shape and meaning wherever it appears."""

import enum
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, get_args, get_type_hints

from torch import Tensor


class Kind(enum.Enum):
    """Which dtypes a tensor may have."""

    MODEL = "the dtype of the op's first argument"
    FLOAT32 = "torch.float32"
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

    cos: Annotated[Tensor, Spec("tokens head_dim", Kind.FLOAT32)]
    sin: Annotated[Tensor, Spec("tokens head_dim", Kind.FLOAT32)]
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

    def tensors(self) -> dict[str, Tensor]:
        """The tensor arguments that are present, in the schema's order."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def has_int8(self) -> bool:
        return any(name.endswith("_weight_scale") for name in self.tensors())

    def head_eps(self) -> float:
        """The eps of `q_norm` and `k_norm`."""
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
