"""The kernels of a decoder layer, of its parts and of the LM head.

`t.cos` and `t.sin` are [tokens, 1, rope_dim].
"""

from collections.abc import Callable
from functools import partial

import pypto
from pypto import Tensor

from ..pieces import cache, tiles
from ..pieces.projections import Input, project
from ..pieces.rowwise import (
    as_rows_of,
    model_norm,
    normed_heads,
    rotate,
    round_like,
    split_heads,
    swiglu,
    widen,
)
from ..pieces.tensors import Rows, Tensors, chunks, step
from ..spec import KernelSpec
from . import attention_tiles
from .attention import attend, spread, spread_given
from .spec import GqaSpec


def in_steps(spec: KernelSpec) -> bool:
    """Whether work on rows is kept apart from the products.

    Every task of a product reads all rows. With many, PyPTO takes minutes to compile those edges,
    and the schedulers resolve them one by one.
    """
    return spec.rows >= 64


def _turned(t: Tensors, spec: GqaSpec, rows: Rows, x: Tensor, norm: Tensor | None) -> Tensor:
    x = normed_heads(x, norm, spec.qk_eps, spec.zero_centered)
    return rotate(x, rows.of(t.cos), rows.of(t.sin), spec.interleaved)


def _store_heads(rows: Rows, x: Tensor, out: Tensor) -> None:
    """x: [rows, heads, head_dim]"""
    x = as_rows_of(x, out)
    per_token = x.shape[0] // rows.size
    pypto.set_vec_tile_shapes(per_token, out.shape[1])
    rows.times(per_token).store(x, out)


def _store_queries(t: Tensors, spec: GqaSpec, rows: Rows, q: Tensor, query: Tensor) -> None:
    """q: [rows, heads, width], where any gates follow each head's query"""
    if spec.q_gated:
        shape = [rows.size, spec.heads, spec.head_dim]
        tiles.for_heads(spec.heads, spec.head_dim)
        q, logits = (pypto.view(q, shape, [0, 0, first]) for first in (0, spec.head_dim))
        _store_heads(rows, logits, t.gate_logits)
    q = _turned(t, spec, rows, q, t.q_norm)
    if spec.spreads:
        # Where RoPE turns a part of a head, PyPTO would join the parts in memory.
        q = q * 1.0 if t.cos.shape[2] < spec.head_dim else q
        spread(t, spec, rows, pypto.reshape(q, [rows.size * spec.heads, spec.head_dim]))
    else:
        _store_heads(rows, q, query)


def _qkv_rope_cache(t: Tensors, spec: GqaSpec, query: Tensor) -> None:
    """query: [tokens, heads * head_dim], or [tokens * heads, head_dim]"""
    apart = in_steps(spec)
    for rows in chunks(t.hidden.shape[0], spec.rows, "qkv"):
        for _ in step("attn_norm", "qkv", apart):
            tiles.for_each_row(rows.size)
            normed = model_norm(spec, rows.of(t.hidden), t.attn_norm, t.attn_norm_bias)
            x = Input.of(normed, t.q, t.k, t.v)
            del normed
        for _ in step("q_k_v", "qkv", apart):
            q, k, v = project(x, t.q, t.k, t.v, by_row=not apart)
        for _ in step("rotate", "qkv", apart):
            attention_tiles.for_queries(spec, rows.size)
            q, k = split_heads(q, q.shape[1] // spec.heads), split_heads(k, spec.head_dim)
            # Several tokens' RoPE shares its tables, and as one task with them would take them all.
            with tiles.as_one_task(rows.size == 1):
                _store_queries(t, spec, rows, q, query)
                cache.write(t.key_cache, rows.of(t.slots), _turned(t, spec, rows, k, t.k_norm))
            tiles.for_whole_rows(v.shape[1])
            cache.write(t.value_cache, rows.of(t.slots), v)
            del q, k, v  # PyPTO writes to memory whatever outlives the turn


def _output_input(t: Tensors, rows: Rows, attended: Tensor) -> Input:
    """attended: [tokens, heads * head_dim], or [tokens * heads, head_dim]"""
    per_token = t.o.inputs // attended.shape[1]
    pypto.set_vec_tile_shapes(per_token, attended.shape[1])
    x = rows.times(per_token).of(attended)
    x = pypto.reshape(x, [rows.size, t.o.inputs]) if per_token > 1 else x
    return Input.of(x, t.o)


def _mlp(
    t: Tensors,
    spec: KernelSpec,
    rows: Rows,
    residual: Tensor | None,
    store: Callable[[Tensor], None],
) -> None:
    """Of `residual`, or else of these rows of `t.hidden`. `store` takes the fp32 result."""
    apart = in_steps(spec)
    for _ in step("mlp_norm", "gate_up", apart):
        tiles.for_each_row(rows.size)
        x = rows.of(t.hidden) if residual is None else residual
        x = model_norm(spec, x, t.mlp_norm, t.mlp_norm_bias)
        x = Input.of(x, t.gate, t.up)
    for _ in step("gate_up", apart=apart):
        gated = swiglu(*project(x, t.gate, t.up))
        gated = gated if t.down.quantizes_inputs else round_like(gated, t.down)
    # To quantise the rows PyPTO would gather them all on one core, and finish computing them there.
    for _ in step("down", apart=apart or t.down.quantizes_inputs):
        store(*project(gated, t.down))


def finish_layer(t: Tensors, spec: KernelSpec, attended: Tensor) -> None:
    def run(rows: Rows) -> None:
        apart = in_steps(spec)
        for _ in step("output", apart=apart):
            x = _output_input(t, rows, attended)
            (mixed,) = project(x, t.o, by_row=not apart)
            residual = mixed + widen(rows.of(t.hidden))
            del x, mixed

        def store(y: Tensor) -> None:
            rows.store(round_like(y + residual, t.out), t.out)

        _mlp(t, spec, rows, residual, store)

    # Every task needs all of attention, and the schedulers would resolve those edges one by one.
    for rows in chunks(t.hidden.shape[0], spec.rows, "mlp", barrier=True):
        run(rows)


def _attention(t: Tensors, spec: GqaSpec) -> Tensor:
    """A layer up to its output projection."""
    _qkv_rope_cache(t, spec, t.query)
    attend(t, spec, t.attended)
    return t.attended


def _store_partial(t: Tensors, spec: KernelSpec, rows: Rows, y: Tensor) -> None:
    """Half of a layer that is split over ranks gives fp32, which the ranks then sum."""
    rows.store(y + widen(rows.of(t.hidden)) if spec.residual else y, t.out)


def partial_output(t: Tensors, spec: KernelSpec, attended: Tensor) -> None:
    for rows in chunks(t.out.shape[0], spec.rows, "output", barrier=True):
        pypto.set_semantic_label("output")
        _store_partial(t, spec, rows, *project(_output_input(t, rows, attended), t.o))


def decode_layer(t: Tensors, spec: GqaSpec) -> None:
    finish_layer(t, spec, _attention(t, spec))


prefill_layer = decode_layer


def qkv_rope_cache(t: Tensors, spec: GqaSpec) -> None:
    _qkv_rope_cache(t, spec, t.out)


def paged_attention(t: Tensors, spec: GqaSpec) -> None:
    if spec.spreads:
        spread_given(t, spec)
    attend(t, spec, t.out)


def output_mlp(t: Tensors, spec: GqaSpec) -> None:
    finish_layer(t, spec, t.attended)


def attention_front(t: Tensors, spec: GqaSpec) -> None:
    _qkv_rope_cache(t, spec, t.query)
    attend(t, spec, t.out)


def attention_block(t: Tensors, spec: GqaSpec) -> None:
    partial_output(t, spec, _attention(t, spec))


def mlp_block(t: Tensors, spec: GqaSpec) -> None:
    for rows in chunks(t.hidden.shape[0], spec.rows, "mlp"):
        _mlp(t, spec, rows, None, partial(_store_partial, t, spec, rows))


def lm_head(t: Tensors, spec: GqaSpec) -> None:
    """A device loop walks the vocabulary: unrolled, a real one takes many minutes to compile."""
    x, tokens, vocab = t.hidden, t.hidden.shape[0], t.head.outputs
    if spec.has_final_norm:
        x = t.normed
        for rows in chunks(tokens, spec.rows, "norm"):
            pypto.set_semantic_label("lm_head")
            normed = model_norm(spec, rows.of(t.hidden), t.final_norm, t.final_norm_bias)
            rows.store(round_like(normed, x), x)
    wave = tiles.wave()
    waves, rest = divmod(vocab, wave)
    for name, start, count, turns in (("waves", 0, wave, waves), ("rest", vocab - rest, rest, 1)):
        for rows in chunks(tokens, spec.rows, name) if count * turns else ():
            for turn in pypto.loop(turns, name=f"{name}_columns", idx_name=f"{name}_columns"):
                pypto.set_semantic_label("lm_head")
                first = turn * count + start
                tiles.for_whole_rows(x.shape[1])  # int8's fp32 input is rounded for an adapter
                (logits,) = project(rows.of(x), t.head.part(first, count))
                pypto.assemble(logits, [rows.first, first], t.out)


def int8_linear(t: Tensors, spec: GqaSpec) -> None:
    for rows in chunks(t.hidden.shape[0], spec.rows, "linear"):
        pypto.set_semantic_label("linear")
        (y,) = project(rows.of(t.hidden), t.linear)
        rows.store(round_like(y, t.out), t.out)
