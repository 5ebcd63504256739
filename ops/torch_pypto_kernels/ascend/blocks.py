"""The halves of a layer that is split over ranks. Each gives fp32, which the ranks then sum."""

from collections.abc import Callable

import pypto
from pypto import Tensor

from ..spec import KernelSpec
from .dense import front
from .pieces import Projection, apart_if_int8, normed_input, project, swiglu, widen
from .tensors import Rows, Tensors, chunks


def _store(t: Tensors, spec: KernelSpec, rows: Rows, y: Tensor) -> None:
    rows.store(y + widen(rows.of(t.hidden)) if spec.residual else y, t.out)


def output(t: Tensors, spec: KernelSpec, attended: Tensor) -> None:
    """attended: [tokens, heads * head_dim], or [tokens * heads, head_dim]"""
    width = t.o_weight.shape[1]
    each = width // attended.shape[1]
    for rows in chunks(t.hidden.shape[0], spec.rows, "output", barrier=True):
        pypto.set_semantic_label("output")
        pypto.set_vec_tile_shapes(each, attended.shape[1])
        x = rows.times(each).of(attended)
        x = pypto.reshape(x, [rows.size, width]) if each > 1 else x
        _store(t, spec, rows, *project(x, Projection.named(t, "o")))


def mlp_block(t: Tensors, spec: KernelSpec) -> None:
    for rows in chunks(t.hidden.shape[0], spec.rows, "mlp"):
        pypto.set_semantic_label("gate_up")
        normed = normed_input(rows.of(t.hidden), t.mlp_norm, spec.eps, t.mlp_norm_bias)
        gated = swiglu(*project(normed, *(Projection.named(t, name) for name in ("gate", "up"))))
        down = Projection.named(t, "down")
        for _ in apart_if_int8(down, "down"):
            pypto.set_semantic_label("down")
            _store(t, spec, rows, *project(gated, down))


KERNELS: dict[str, Callable[[Tensors, KernelSpec], None]] = {
    "attention_block": lambda t, spec: output(t, spec, front(t, spec)),
    "mlp_block": mlp_block,
}
