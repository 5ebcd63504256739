"""The halves of a layer that is split over ranks. Each gives fp32, which the ranks then sum."""

from collections.abc import Callable
from functools import partial

import pypto
from pypto import Tensor

from ..spec import KernelSpec
from .dense import feed_forward, front, output_input
from .pieces import Projection, project, widen
from .tensors import Rows, Tensors, chunks


def _store(t: Tensors, spec: KernelSpec, rows: Rows, y: Tensor) -> None:
    rows.store(y + widen(rows.of(t.hidden)) if spec.residual else y, t.out)


def output(t: Tensors, spec: KernelSpec, attended: Tensor) -> None:
    """attended: [tokens, heads * head_dim], or [tokens * heads, head_dim]"""
    for rows in chunks(t.hidden.shape[0], spec.rows, "output", barrier=True):
        pypto.set_semantic_label("output")
        _store(t, spec, rows, *project(output_input(t, rows, attended), Projection.named(t, "o")))


def mlp_block(t: Tensors, spec: KernelSpec) -> None:
    for rows in chunks(t.hidden.shape[0], spec.rows, "mlp"):
        feed_forward(t, spec, partial(rows.of, t.hidden), partial(_store, t, spec, rows))


KERNELS: dict[str, Callable[[Tensors, KernelSpec], None]] = {
    "attention_block": lambda t, spec: output(t, spec, front(t, spec)),
    "mlp_block": mlp_block,
}
