"""From a layer's input to the queries and cache rows of latent attention and its indexer.

Every task of a projection reads all rows, and every row all its tasks. The schedulers would resolve
those edges one by one, so barriers part the steps.
"""

from collections.abc import Callable, Iterator
from functools import partial

import pypto
from pypto import Tensor

from ..spec import KernelSpec
from . import cache, row_tiles, tiles
from .indexer import Index
from .latent_pieces import evens_first, layer_norm, on_part, project_narrow, reordered
from .paged_rows import after_earlier_work
from .pieces import Input, Projection, normed_input, project, rotate, round_like, split_heads
from .tensors import Rows, Tensors, chunks, in_turn


def _given(t: Tensors, *names: str) -> dict[str, Projection]:
    return {name: Projection.named(t, name) for name in names if f"{name}_weight" in vars(t)}


def _for(projections: dict[str, Projection], x: Tensor, like: Tensor) -> Tensor:
    """Rounds `x` in the task that made it, unless it is to be quantised."""
    return (
        x if any(each.scale is not None for each in projections.values()) else round_like(x, like)
    )


def _project(x: Tensor | Input, projections: dict[str, Projection]) -> dict[str, Tensor]:
    int8 = any(each.scale is not None for each in projections.values())
    widths, depths = zip(*(each.weight.shape for each in projections.values()), strict=True)
    rows = x.rows if isinstance(x, Input) else x.shape[0]
    columns = row_tiles.for_one_wave(rows, depths[0], list(widths), int8)
    tiles.for_whole_rows(depths[0])
    results = project(x, *projections.values(), columns=columns)
    return dict(zip(projections, results, strict=True))


def _rope(t: Tensors, rows: Rows, order: Tensor | None, x: Tensor) -> Tensor:
    return rotate(
        x if order is None else reordered(x, order), rows.of(t.cos), rows.of(t.sin), False
    )


def _write_latent(
    t: Tensors, spec: KernelSpec, rows: Rows, kv: Tensor, order: Tensor | None
) -> None:
    rank, rope_dim = t.latent_cache.shape[1], t.rope_cache.shape[1]
    latent = pypto.view(kv, [rows.size, rank], [0, 0])
    cache.write(t.latent_cache, rows.of(t.slots), normed_input(latent, t.kv_norm, spec.qk_eps))
    key = split_heads(pypto.view(kv, [rows.size, rope_dim], [0, rank]), rope_dim, None, 0.0)
    cache.write(t.rope_cache, rows.of(t.slots), _rope(t, rows, order, key))


def _write_index(t: Tensors, spec: KernelSpec, rows: Rows, key: Tensor) -> None:
    width = key.shape[1]
    tiles.for_whole_rows(width)
    gain = pypto.view(t.index_norm, [1, width], [after_earlier_work(t), 0])
    key = split_heads(layer_norm(key, gain, t.index_norm_bias, spec.index_eps), width, None, 0.0)
    key = on_part(key, 0, t.cos.shape[2], partial(_rope, t, rows, None))
    cache.write(t.index_cache, rows.of(vars(t).get("index_slots", t.slots)), key)


def _store_rotated(
    rows: Rows, x: Tensor, turning: range, rope: Callable[[Tensor], Tensor], out: Tensor
) -> None:
    """x: [rows, heads * width] -> out: [tokens, heads, width]. Each part is a task of its own."""
    _, heads, width = out.shape
    x = split_heads(x, width, None, 0.0)
    for columns in filter(None, (range(turning.start), turning, range(turning.stop, width))):
        part = pypto.view(x, [rows.size, heads, len(columns)], [0, 0, columns.start])
        if columns is turning:
            tiles.for_heads(heads, len(columns))
            part = rope(part)
        else:
            row_tiles.for_rounding(heads, len(columns))
        pypto.assemble(round_like(part, out), [rows.first, 0, columns.start], out)


def prolog(t: Tensors, spec: KernelSpec, query: Tensor | None, index: Index | None) -> None:
    """Writes the caches, query: [tokens, heads, head_dim], and the index's query and weights."""
    up, down = _given(t, "q_up", "index_q"), _given(t, "q_down", "kv_down", "index_k")
    # An fp32 weight needs other tiles than the rest.
    narrow = index is not None and t.index_head_weight.dtype != t.hidden.dtype
    down |= {} if narrow else _given(t, "index_head")
    down |= {} if "q_down" in down else up
    rope_dim = t.cos.shape[2]

    def step(name: str, barrier: bool = True) -> Iterator[None]:
        for _ in in_turn(name, barrier):
            pypto.set_semantic_label("prolog")
            yield

    for rows in chunks(t.hidden.shape[0], spec.rows, "prolog"):
        # Runs of tokens share their temporaries' memory, so they must not overlap.
        for _ in step("norm", barrier=not isinstance(t.hidden.shape[0], int)):
            x = normed_input(rows.of(t.hidden), t.attn_norm, spec.eps, t.attn_norm_bias)
            x = _for(down, x, t.hidden)
        for _ in step("down"):
            y = _project(x, down)
            order = evens_first(rope_dim) if spec.deinterleave and query is not None else None
            if narrow:
                y["index_head"] = project_narrow(x, t.index_head_weight, t.hidden)
            if index is not None:
                rows.store(y.pop("index_head"), index.weights)
        if "q_down" in down:
            for _ in step("low_norm"):
                low = _for(up, normed_input(y["q_down"], t.q_down_norm, spec.qk_eps), t.hidden)
                # Beside the product, PyPTO would quantise all of many rows in one long task.
                low = Input.of(low, *up.values()) if rows.size > 16 else low
        for _ in step("up"):
            row_tiles.join_vector_tasks(rows.size // 4)
            y |= _project(low, up) if "q_down" in down else {}
            if query is not None:
                _write_latent(t, spec, rows, y["kv_down"], order)
            if index is not None:
                _write_index(t, spec, rows, y["index_k"])
        for _ in step("rotate", barrier="q_down" in down):
            row_tiles.join_vector_tasks(rows.size // 8)
            if query is not None:
                turning = range(spec.head_dim - rope_dim, spec.head_dim)
                rope = partial(_rope, t, rows, order)
                _store_rotated(rows, y["q_up"], turning, rope, query)
            if index is not None:
                rope = partial(_rope, t, rows, None)
                _store_rotated(rows, y["index_q"], range(rope_dim), rope, index.query)
