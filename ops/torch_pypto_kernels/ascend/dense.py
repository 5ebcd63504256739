"""The kernels of a dense decoder layer."""

from collections.abc import Callable

import pypto
from pypto import Tensor

from ..spec import KernelSpec
from . import cache, tiles
from .attention import attend
from .pieces import (
    Input,
    Projection,
    as_rows_of,
    normed_input,
    project,
    rotate,
    round_like,
    split_heads,
    swiglu,
    widen,
)
from .tensors import Rows, Tensors, chunks, step


def _in_steps(spec: KernelSpec) -> bool:
    """Whether work on rows is kept apart from the products.

    Every task of a product reads all rows. With many, PyPTO takes minutes to compile those edges,
    and the schedulers resolve them one by one.
    """
    return spec.rows >= 64


def _qkv_rope_cache(t: Tensors, spec: KernelSpec, query: Tensor) -> None:
    """query: [tokens, heads * head_dim], or [tokens * heads, head_dim]"""
    each, apart = t.q_weight.shape[0] // query.shape[1], _in_steps(spec)
    projections = [Projection.named(t, name) for name in ("q", "k", "v")]
    for rows in chunks(t.hidden.shape[0], spec.rows, "qkv"):
        for _ in step("attn_norm", apart, "qkv"):
            normed = normed_input(rows.of(t.hidden), t.attn_norm, spec.eps, t.attn_norm_bias)
            x = Input.of(normed, *projections)
            del normed
        for _ in step("q_k_v", apart, "qkv"):
            q, k, v = project(x, *projections, by_row=not apart)
        for _ in step("rotate", apart, "qkv"):
            rope = rows.of(t.cos), rows.of(t.sin), spec.interleaved
            q = rotate(split_heads(q, spec.head_dim, t.q_norm, spec.qk_eps), *rope)
            q = as_rows_of(q, query)
            pypto.set_vec_tile_shapes(each, query.shape[1])
            rows.times(each).store(q, query)
            k = rotate(split_heads(k, spec.head_dim, t.k_norm, spec.qk_eps), *rope)
            cache.write(t.key_cache, rows.of(t.slots), k)
            tiles.for_whole_rows(v.shape[1])
            cache.write(t.value_cache, rows.of(t.slots), v)
            del q, k, v, rope  # PyPTO writes to memory whatever outlives the turn


def output_input(t: Tensors, rows: Rows, attended: Tensor) -> Input:
    """attended: [tokens, heads * head_dim], or [tokens * heads, head_dim]"""
    width = t.o_weight.shape[1]
    each = width // attended.shape[1]
    pypto.set_vec_tile_shapes(each, attended.shape[1])
    x = rows.times(each).of(attended)
    x = pypto.reshape(x, [rows.size, width]) if each > 1 else x
    return Input.of(x, Projection.named(t, "o"))


def feed_forward(
    t: Tensors, spec: KernelSpec, before: Callable[[], Tensor], store: Callable[[Tensor], None]
) -> None:
    """`before` gives the rows to be normalised, and `store` takes the fp32 result."""
    apart, down = _in_steps(spec), Projection.named(t, "down")
    inward = [Projection.named(t, name) for name in ("gate", "up")]
    for _ in step("mlp_norm", apart, "gate_up"):
        x = Input.of(normed_input(before(), t.mlp_norm, spec.eps, t.mlp_norm_bias), *inward)
    for _ in step("gate_up", apart):
        gated = swiglu(*project(x, *inward))
        gated = round_like(gated, down.weight) if down.scale is None else gated
    # To quantise the rows PyPTO would gather them all on one core, and finish computing them there.
    for _ in step("down", apart or down.scale is not None):
        store(*project(gated, down))


def _output_mlp(t: Tensors, spec: KernelSpec, attended: Tensor) -> None:
    def run(rows: Rows) -> None:
        apart = _in_steps(spec)
        for _ in step("output", apart):
            x = output_input(t, rows, attended)
            (mixed,) = project(x, Projection.named(t, "o"), by_row=not apart)
            residual = mixed + widen(rows.of(t.hidden))
            del x, mixed

        def store(y: Tensor) -> None:
            rows.store(round_like(y + residual, t.out), t.out)

        feed_forward(t, spec, lambda: residual, store)

    # Every task needs all of attention, and the schedulers would resolve those edges one by one.
    for rows in chunks(t.hidden.shape[0], spec.rows, "mlp", barrier=True):
        run(rows)


def front(t: Tensors, spec: KernelSpec) -> Tensor:
    """A layer up to its output projection."""
    _qkv_rope_cache(t, spec, t.query)
    attend(t, spec, t.query, t.attended)
    return t.attended


def layer(t: Tensors, spec: KernelSpec) -> None:
    _output_mlp(t, spec, front(t, spec))


def lm_head(t: Tensors, spec: KernelSpec) -> None:
    """A device loop walks the vocabulary: unrolled, a real one takes many minutes to compile."""
    head, x = Projection.named(t, "head"), t.hidden
    tokens, vocab = x.shape[0], head.weight.shape[0]
    if t.final_norm is not None:
        x = t.normed
        for rows in chunks(tokens, spec.rows, "norm"):
            pypto.set_semantic_label("lm_head")
            normed = normed_input(rows.of(t.hidden), t.final_norm, spec.eps, t.final_norm_bias)
            rows.store(round_like(normed, x), x)
    waves, rest = divmod(vocab, tiles.wave())
    for name, start, count, turns in (
        ("waves", 0, tiles.wave(), waves),
        ("rest", vocab - rest, rest, 1),
    ):
        for rows in chunks(tokens, spec.rows, name) if count * turns else ():
            for turn in pypto.loop(turns, name=f"{name}_columns", idx_name=f"{name}_columns"):
                pypto.set_semantic_label("lm_head")
                first = turn * count + start
                (logits,) = project(rows.of(x), head.part(first, count))
                pypto.assemble(logits, [rows.first, first], t.out)


def int8_linear(t: Tensors, spec: KernelSpec) -> None:
    for rows in chunks(t.hidden.shape[0], spec.rows, "linear"):
        pypto.set_semantic_label("linear")
        (y,) = project(rows.of(t.hidden), Projection.named(t, "linear"))
        rows.store(round_like(y, t.out), t.out)


KERNELS: dict[str, Callable[[Tensors, KernelSpec], None]] = {
    "decode_layer": layer,
    "prefill_layer": layer,
    "qkv_rope_cache": lambda t, spec: _qkv_rope_cache(t, spec, t.out),
    "paged_attention": lambda t, spec: attend(t, spec, t.query, t.out),
    "output_mlp": lambda t, spec: _output_mlp(t, spec, t.attended),
    "lm_head": lm_head,
    "int8_linear": int8_linear,
}
