"""From a layer's input to the queries and cache rows of latent attention and its indexer.

Every task of a projection reads all rows, and every row all its tasks. The schedulers would resolve
those edges one by one, so barriers part the steps.
"""

from collections.abc import Callable
from functools import partial

import pypto
from pypto import DT_INT32, Tensor

from ..pieces import cache, tiles
from ..pieces.projections import Input, Weight, project, project_narrow
from ..pieces.rowwise import normed_input, on_part, rotate, round_like, split_heads, widen
from ..pieces.tensors import Rows, Tensors, after_earlier_work, chunks, step
from . import row_tiles
from .indexer import Index
from .spec import MlaSpec


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """x: [rows, width]"""
    share = 1.0 / x.shape[1]
    x = x - pypto.sum(x, dim=-1, keepdim=True) * share
    variance = pypto.sum(x * x, dim=-1, keepdim=True) * share
    return x / pypto.sqrt(variance + eps) * widen(weight) + widen(bias)


def _evens_first(width: int) -> Tensor:
    """An order for `_reordered`. `gathermask` is shorter, and unknown to the cost model."""
    pypto.set_vec_tile_shapes(width)
    place = pypto.arange(0.0, float(width), 1.0)
    source = place * 2.0 - pypto.floor((place + 0.5) * (2.0 / width)) * (width - 1.0)
    return pypto.reshape(pypto.cast(source, DT_INT32), [1, 1, width])


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    """x: [rows, heads, width]; order: int32 [1, 1, width]"""
    rows, heads, width = x.shape
    tiles.for_heads(heads, width)
    # Rows come first, so that no tile needs another's and the copies stay in their tasks.
    for shape in ([rows, 1, width], x.shape):
        order = order if order.shape == shape else pypto.expand_clone(order, shape)
    return pypto.gather(x, 2, order)


def _for(weights: dict[str, Weight], x: Tensor, like: Tensor) -> Tensor:
    """Rounds `x` in the task that made it, unless it is to be quantised."""
    return x if any(each.quantizes_inputs for each in weights.values()) else round_like(x, like)


def _project(x: Tensor | Input, weights: dict[str, Weight]) -> dict[str, Tensor]:
    every = [*weights.values()]
    rows, depth = x.rows if isinstance(x, Input) else x.shape[0], every[0].inputs
    int8 = any(each.quantizes_inputs for each in every)
    columns = row_tiles.for_one_wave(rows, depth, [each.outputs for each in every], int8)
    tiles.for_whole_rows(depth)
    return dict(zip(weights, project(x, *every, columns=columns), strict=True))


def _rope(t: Tensors, spec: MlaSpec, rows: Rows, order: Tensor | None, x: Tensor) -> Tensor:
    x = x if order is None else _reordered(x, order)
    return rotate(x, rows.of(t.cos), rows.of(t.sin), spec.interleaved)


def _write_latent(t: Tensors, spec: MlaSpec, rows: Rows, kv: Tensor, order: Tensor | None) -> None:
    rank, rope_dim = t.latent_cache.shape[1], t.rope_cache.shape[1]
    latent = pypto.view(kv, [rows.size, rank], [0, 0])
    cache.write(t.latent_cache, rows.of(t.slots), normed_input(latent, t.kv_norm, spec.qk_eps))
    key = split_heads(pypto.view(kv, [rows.size, rope_dim], [0, rank]), rope_dim)
    cache.write(t.rope_cache, rows.of(t.slots), _rope(t, spec, rows, order, key))


def _write_index(t: Tensors, spec: MlaSpec, rows: Rows, key: Tensor, order: Tensor | None) -> None:
    width = key.shape[1]
    tiles.for_whole_rows(width)
    gain = pypto.view(t.index_norm, [1, width], [after_earlier_work(t), 0])
    key = split_heads(_layer_norm(key, gain, t.index_norm_bias, spec.index_eps), width)
    key = on_part(key, 0, t.cos.shape[2], partial(_rope, t, spec, rows, order))
    cache.write(t.index_cache, rows.of(t.slots if t.index_slots is None else t.index_slots), key)


def _store_rotated(
    rows: Rows, x: Tensor, turning: range, rope: Callable[[Tensor], Tensor], out: Tensor
) -> None:
    """x: [rows, heads * width] -> out: [tokens, heads, width]. Each part is a task of its own."""
    _, heads, width = out.shape
    x = split_heads(x, width)
    for columns in filter(None, (range(turning.start), turning, range(turning.stop, width))):
        part = pypto.view(x, [rows.size, heads, len(columns)], [0, 0, columns.start])
        if columns is turning:
            tiles.for_heads(heads, len(columns))
            part = rope(part)
        else:
            row_tiles.for_rounding(heads, len(columns))
        pypto.assemble(round_like(part, out), [rows.first, 0, columns.start], out)


def prolog(t: Tensors, spec: MlaSpec, query: Tensor | None, index: Index | None) -> None:
    """Writes the caches, query: [tokens, heads, head_dim], and the index's query and weights."""
    up, down = {}, {} if t.q_down is None else {"q_down": t.q_down}
    # An fp32 weight needs other tiles than the rest.
    narrow = index is not None and t.index_head.values.dtype != t.hidden.dtype
    if query is not None:
        up["q_up"], down["kv_down"] = t.q_up, t.kv_down
    if index is not None:
        up["index_q"], down["index_k"] = t.index_q, t.index_k
        down |= {} if narrow else {"index_head": t.index_head}
    down |= {} if "q_down" in down else up
    rope_dim = t.cos.shape[2]
    for rows in chunks(t.hidden.shape[0], spec.rows, "prolog"):
        # Runs of tokens share their temporaries' memory, so they must not overlap.
        for _ in step("norm", "prolog", barrier=not isinstance(t.hidden.shape[0], int)):
            x = normed_input(rows.of(t.hidden), t.attn_norm, spec.eps, t.attn_norm_bias)
            x = _for(down, x, t.hidden)
        for _ in step("down", "prolog"):
            y = _project(x, down)
            order = _evens_first(rope_dim) if spec.deinterleave and query is not None else None
            index_order = _evens_first(rope_dim) if spec.index_deinterleave else None
            if narrow:
                y["index_head"] = project_narrow(x, t.index_head)
            if index is not None:
                rows.store(y.pop("index_head"), index.weights)
        if "q_down" in down:
            for _ in step("low_norm", "prolog"):
                low = _for(up, normed_input(y["q_down"], t.q_down_norm, spec.qk_eps), t.hidden)
                # Beside the product, PyPTO would quantise all of many rows in one long task.
                low = Input.of(low, *up.values()) if rows.size > 16 else low
        for _ in step("up", "prolog"):
            tiles.join_vector_tasks(rows.size // 4)
            y |= _project(low, up) if "q_down" in down else {}
            if query is not None:
                _write_latent(t, spec, rows, y["kv_down"], order)
            if index is not None:
                _write_index(t, spec, rows, y["index_k"], index_order)
        for _ in step("rotate", "prolog", barrier="q_down" in down):
            tiles.join_vector_tasks(rows.size // 8)
            if query is not None:
                turning = range(spec.head_dim - rope_dim, spec.head_dim)
                rope = partial(_rope, t, spec, rows, order)
                _store_rotated(rows, y["q_up"], turning, rope, query)
            if index is not None:
                rope = partial(_rope, t, spec, rows, index_order)
                _store_rotated(rows, y["index_q"], range(rope_dim), rope, index.query)
