"""Recognises attention with sinks over a window and pooled entries, up to its output projection."""

from dataclasses import dataclass, replace
from itertools import permutations
from typing import NamedTuple

import sympy
from torch.fx import Node
from torch.utils._sympy.functions import Where

from ...._runtime.errors import DeclinedError, Reason
from ...graph import nodes
from ...graph.elements import Element, Rows, Tracer
from ...graph.formulas import Formulas, of_index
from ...graph.indices import Axis, Index
from ...graph.nodes import nearest
from ...patterns.attention import Attention, Axes, Mask, behind_moves, is_attention
from ...patterns.cache import CacheWrite, cache_write
from ...patterns.choices import product
from ...patterns.primitives import Norm, both_orders, mismatch, need, parameter
from ...patterns.rope import Rope
from .compressor import Compressor, compressor
from .reading import (
    Projection,
    is_whole,
    normed,
    normed_without_weight,
    projection,
    softmax,
    turned_tail,
)
from .selection import Indexer, selection, twin_inputs

_HIDING = -30000  # as low as a mask must be to hide a key


class Queries(NamedTuple):
    """Projected down, normalised, projected up, normalised by head and turned."""

    down: Projection
    norm: Norm
    up: Projection
    head_eps: float
    rope: Rope


class Keys(NamedTuple):
    """Projected, normalised and turned, to give `out`."""

    down: Projection
    norm: Norm
    rope: Rope
    out: Element


@dataclass(frozen=True)
class Windowed:
    """`attention` is over the window's keys, of which a token sees at most `span` in a row."""

    x: Element
    eps: float
    queries: Queries
    keys: Keys
    cache: CacheWrite
    attention: Attention
    span: int | None
    sinks: Rows
    compressors: list[Compressor]  # none, attention's, or that and the indexer's
    indexer: Indexer | None
    twins: list[tuple[Node, Node]]
    o_down: Rows
    o_up: Projection


def _output(tracer: Tracer, low: Projection, node: Node, axes: Axes) -> tuple[Rows, Rope]:
    """The weight that projects groups of the heads of `node` to `low.x`, after RoPE is undone."""
    detail = "attention's output is not projected in groups of heads"
    products = behind_moves(low.x.node)
    need(nodes.name(products) == "bmm", detail, low.x)
    (count, _, rank), heads, d = nodes.shape(products), axes.group.size, axes.d
    need(count * rank == low.depth.size and heads % count == 0, detail, low.x)
    group, member = Axis("heads", count), Axis("member", heads // count)
    row = group.at * rank + Axis("row", rank).at
    found = need(product(tracer, low.x.replace(low.depth, row), "column"), detail, low.x)
    weight = parameter(tracer, found.right, row, low.depth.size, found.axis.at)
    if not weight or not nodes.shape(weight.node)[1] == found.axis.size == member.size * d.size:
        raise mismatch(detail, low.x)
    turned = found.left.replace(found.axis, member.at * d.size + d.at)
    attended, rope = turned_tail(tracer, turned, d, "the heads' outputs", inverse=True)
    head = group.at * member.size + member.at
    wanted = Element(node, (axes.batch.at, head, axes.token.at, d.at))
    need(tracer.source(attended) == wanted, detail, attended)
    return weight, rope


def _scores(tracer: Tracer, node: Node, axes: Axes) -> tuple[Attention, Rows]:
    """`node` as softmax([query . keys * scale + mask, sinks]) @ keys, and the sinks."""
    out, position = Element(node, axes.at(axes.token, axes.d)), axes.position
    detail = "the attention weights are not a softmax over the keys and a sink for each head"
    mixed, with_sink = (
        need(product(tracer, out, position.name), detail, out),
        Axis("key", position.size + 1),
    )
    logits = need(softmax(tracer, mixed.left, position.at, with_sink), detail, out)
    if (shifted := tracer.pair(logits, "sub")) and not shifted[1].depends_on(with_sink):
        logits = shifted[0]
    sink = logits.replace(with_sink, Index(position.size))
    sinks = need(parameter(tracer, sink, axes.head, axes.group.size), detail, logits)
    scores = tracer.source(logits.replace(with_sink, position.at))
    for scaled, mask in both_orders(tracer.pair(scores, "add")):
        scale, plain = tracer.scaled(scaled)
        if (dot := product(tracer, plain, axes.d.name)) and dot.axis == axes.d:
            is_shared = tracer.source(dot.right) == tracer.source(mixed.right)
            need(is_shared, "the keys are not also the values", dot.right)
            return Attention(axes, out, dot.left, dot.right, dot.right, scale, Mask(mask)), sinks
    raise mismatch("the attention scores are not a scaled, masked product", scores)


def _span(tracer: Tracer, attention: Attention) -> int | None:
    """The width of the band outside which the mask hides every key, if the graph shows one."""
    assert attention.mask is not None
    formulas, position = Formulas(tracer), attention.axes.position
    added, at = formulas.of(attention.mask.element), of_index(position.at)
    if not isinstance(added, Where) or not (added.args[2].is_number and added.args[2] < _HIDING):
        return None
    tests = sympy.And.make_args(added.args[0])
    # Each of these is 0 or more for a key that is seen.
    slack = [
        test.gts - test.lts - int(test.rel_op in ("<", ">"))
        for test in tests
        if test.is_Relational and test.rel_op in ("<", "<=", ">", ">=")
    ]
    varying = [at, *(s for s, e in formulas.elements.items() if e.depends_on(position))]
    spans = (
        a + b for a, b in permutations(slack, 2) if at.is_Symbol and not (a - at).has(*varying)
    )
    return min((max(int(span) + 1, 1) for span in spans if span.is_Integer), default=None)


def _queries(tracer: Tracer, e: Element, axes: Axes) -> Queries:
    turned, rope = turned_tail(tracer, e, axes.d, "the queries")
    heads, eps = normed_without_weight(tracer, turned, axes.d, "the queries")
    feature, count = axes.head * axes.d.size + axes.d.at, axes.group.size * axes.d.size
    up = projection(tracer, heads, feature, count, "rank", "the queries")
    norm = normed(tracer, up.x, up.depth, "the low-rank queries")
    down = projection(tracer, norm.x, up.depth.at, up.depth.size, "width", "the low-rank queries")
    return Queries(down, norm, up, eps, rope)


def _keys(tracer: Tracer, e: Element, axes: Axes) -> Keys:
    out, d = tracer.source(e), axes.d
    turned, rope = turned_tail(tracer, out, d, "the keys")
    need(is_whole(out, [*axes.rows, d]), "the new keys are only part of a tensor", out)
    norm = normed(tracer, turned, d, "the keys")
    return Keys(projection(tracer, norm.x, d.at, d.size, "width", "the keys"), norm, rope, out)


def _split(tracer: Tracer, whole: Attention) -> tuple[Attention, Element, Element, Axis]:
    """Attention over the window, and the keys and mask of the entries that are joined to it."""
    assert whole.mask is not None
    position, mask = whole.axes.position, whole.mask.element
    is_joined = tracer.op(mask) == "cat" and mask.at[-1] == position.at
    size = nodes.shape(mask.node.all_input_nodes[0])[-1] if is_joined else position.size
    window, entry = Axis("window", size), Axis("entry", position.size - size)
    keys, shared = (e.replace(position, window.at) for e in (whole.keys, mask))
    if is_joined:  # or the join would be taken for a cache that grows
        join = tracer.source(whole.keys)
        keys = tracer.source(join.replace(position, window.at), lambda e: e.node is not join.node)
    shared = tracer.source(shared)
    if shared.depends_on(whole.axes.group):
        raise DeclinedError(Reason.MASK, "the attention mask differs between heads")
    axes = whole.axes._replace(position=window)
    near = replace(whole, axes=axes, keys=keys, values=keys, mask=Mask(shared))
    entries, bias = (e.replace(position, entry.at + size) for e in (whole.keys, mask))
    return near, entries, bias, entry


def _axes(e: Element, rows: list[Axis]) -> tuple[Node, Axes]:
    """Those of the product with the values that lies behind `e`."""
    node = nearest(e.node, lambda node: nodes.name(node) == "matmul" and is_attention(node))
    if node is None or len(rows) != 2 or len(nodes.shape(node)) != 4:
        raise mismatch("the block is neither a mixture of experts nor attention with sinks", e)
    _, heads, _, size = nodes.shape(node)
    need(isinstance(heads * size, int), "the number or size of the heads is symbolic", e)
    position = Axis("position", nodes.shape(node.all_input_nodes[0])[-1])
    return node, Axes(
        rows[0], Axis("kv_head", 1), Axis("head", heads), rows[1], position, Axis("d", size)
    )


def windowed(tracer: Tracer, e: Element, rows: list[Axis], width: Axis) -> Windowed:
    """`e`, over `rows` and `width`, as the result of attention."""
    o_up = projection(tracer, e, width.at, width.size, "rank", "a block's results")
    node, axes = _axes(o_up.x, rows)
    o_down, undone = _output(tracer, o_up, node, axes)
    whole, sinks = _scores(tracer, node, axes)
    attention, entries, bias, entry = _split(tracer, whole)
    cache = cache_write(tracer, attention.keys, attention.axes)
    queries, keys = _queries(tracer, attention.query, axes), _keys(tracer, cache.new, axes)
    need(queries.rope == keys.rope == undone, "RoPE differs between queries, keys and outputs", e)

    compressors, indexer, twins = list[Compressor](), None, list[tuple[Node, Node]]()
    if entry.size != 0:
        compressors.append(main := compressor(tracer, entries, axes, entry, axes.d))
        need(main.rope.pair == undone.pair, "the entries' RoPE has another width", main.norm.x)
        if indexer := selection(tracer, bias, axes, main):
            compressors.append(indexer.keys)
            is_shared = (indexer.query.x, indexer.query.depth) == (queries.up.x, queries.up.depth)
            need(is_shared, "the indexer has low-rank queries of its own", indexer.query.x)
            twins = twin_inputs(main, undone, indexer)

    x, norms = queries.down.x, (queries.norm, keys.norm, *(each.norm for each in compressors))
    readers = [queries.down, keys.down, *([indexer.weights] if indexer else [])]
    readers += [reader for each in compressors for reader in (each.values, each.gates)]
    need(all((r.x, r.depth) == (x, width) for r in readers), "attention has several inputs", x)
    need(all(norm.eps == queries.head_eps for norm in norms), "attention's norms differ in eps", x)
    return Windowed(
        x,
        queries.head_eps,
        queries,
        keys,
        cache,
        attention,
        _span(tracer, attention),
        sinks,
        compressors,
        indexer,
        twins,
        o_down,
        o_up,
    )
