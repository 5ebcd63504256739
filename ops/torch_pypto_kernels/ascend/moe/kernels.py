"""The kernels of a mixture of experts."""

import pypto
from pypto import Tensor

from ..pieces import tiles
from ..pieces.projections import project
from ..pieces.rowwise import model_norm, round_like, widen
from ..pieces.tensors import Rows, Tensors
from .experts import mixture
from .spec import MoeSpec


def _normed(t: Tensors, spec: MoeSpec, x: Tensor) -> Tensor:
    return model_norm(spec, x, t.mlp_norm, t.mlp_norm_bias)


def output_moe(t: Tensors, spec: MoeSpec) -> None:
    def inputs(rows: Rows) -> tuple[Tensor, Tensor]:
        pypto.set_semantic_label("output")
        (mixed,) = project(rows.of(t.attended), t.o)
        tiles.for_whole_rows(mixed.shape[1])
        residual = mixed + widen(rows.of(t.hidden))
        return _normed(t, spec, residual), residual

    mixture(t, spec, spec.routing, inputs, lambda rows, y: rows.store(round_like(y, t.out), t.out))


def moe_block(t: Tensors, spec: MoeSpec) -> None:
    def inputs(rows: Rows) -> tuple[Tensor, Tensor | None]:
        pypto.set_semantic_label("router")
        tiles.for_whole_rows(t.hidden.shape[1])
        x = widen(rows.of(t.hidden))
        return _normed(t, spec, x), x if spec.residual else None

    mixture(t, spec, spec.routing, inputs, lambda rows, y: rows.store(y + 0.0, t.out))
