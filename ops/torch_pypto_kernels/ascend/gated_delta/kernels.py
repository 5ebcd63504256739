"""The kernels of a Gated DeltaNet layer and of its parts.

`t.spans` is int32, with the slot that each span of tokens starts from and the one that it ends in,
which may be negative. In a decode step a span is a token. A prefill's also have their first token
and their number of tokens, which may be 0, and those of a sequence follow one another.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import pypto
from pypto import DT_FP32, Tensor

from ..gqa.kernels import finish_layer, in_steps, partial_output
from ..pieces import tiles
from ..pieces.projections import Input, project
from ..pieces.rowwise import model_norm, round_like
from ..pieces.softmax import Queries
from ..pieces.tensors import Rows, Scalar, Tensors, chunks, if_positive, in_turn, reshaped, step
from . import convolution, rule, rule_tiles
from .spec import CARRIED, SPAN, ZEROS, DeltaSpec


def _inputs(t: Tensors, spec: DeltaSpec, projected: Tensor) -> None:
    weights = [x for x in (t.in_qkv, t.in_z, t.in_b, t.in_a) if x is not None]

    def normed(rows: Rows) -> Input:
        x = model_norm(spec, rows.of(t.hidden), t.attn_norm)
        return Input.of(x if t.token_mask is None else x * rows.of(t.token_mask), *weights)

    def store(rows: Rows, x: Input) -> None:
        column = 0
        for y in project(x, *weights):
            pypto.assemble(round_like(y, projected), [rows.first, column], projected)
            column += y.shape[1]

    for rows in chunks(t.hidden.shape[0], spec.rows, "inputs"):
        for _ in step("attn_norm", "inputs", in_steps(spec)):
            x = normed(rows)
        for _ in step("projections", "inputs", in_steps(spec)):
            store(rows, x)
        del x  # PyPTO writes to memory whatever outlives the turn


def _slot(t: Tensors, span: Scalar, column: int) -> Scalar | None:
    """The code after this is compiled both with a slot and without."""
    slot = t.spans[span, column]
    return slot if pypto.cond(slot >= 0) else None


def _decode(t: Tensors, spec: DeltaSpec, out: Tensor) -> None:
    """The sequences run side by side. Their windows load while the inputs are projected."""
    count, tokens = t.spans.shape[0], t.projected.shape[0]
    for token in pypto.loop(count, name="windows", idx_name="windows"):
        source = _slot(t, token, 0)
        rule_tiles.for_windows(spec)
        windows = None if source is None else t.conv_cache
        convolution.load_window(t, spec, windows, t.spans[token, 0], token)
    for rows in chunks(tokens, spec.rows, "unpack", barrier=True):
        convolution.unpack(t, spec, Queries(*rows, rows.size), rows.first)
    for rows in chunks(tokens, spec.rows, "convolve", barrier=True):
        convolution.convolve(t, spec, rows)
        convolution.gates(t, spec, rows)
    pairs = reshaped(t.queries_keys, [tokens * 2 * spec.key_width, 1], "pairs", barrier=True)
    gates = reshaped(t.gates, [tokens * 2 * spec.value_heads, 1], "gates")
    for index in pypto.loop(count, name="delta_rule", idx_name="token"):
        token = rule.Token(index, _slot(t, index, 0), _slot(t, index, 1), pairs, gates)
        pypto.set_semantic_label("delta_rule")
        tiles.join_vector_tasks(1)
        pypto.set_pass_options(sg_set_scope=1)
        for heads in rule_tiles.head_groups(spec):
            rule.one_token(t, spec, token, heads, out)
        pypto.set_pass_options(sg_set_scope=-1)


def _store_windows(t: Tensors, spec: DeltaSpec) -> None:
    for token in pypto.loop(t.spans.shape[0], name="new_windows", idx_name="new_windows"):
        for _ in if_positive(t.spans[token, 1] + 1, "kept"):
            rule_tiles.for_windows(spec)
            convolution.store_window(t, spec, token, t.conv_cache, t.spans[token, 1])


def _copy_state(
    spec: DeltaSpec, x: Tensor | None, source: Scalar, to: Tensor, slot: Scalar
) -> None:
    """Without `x` it is zeros."""
    pypto.set_semantic_label("delta_rule")
    pypto.set_vec_tile_shapes(128, 128)
    old, new = (rule.state_of(spec, each, heads=spec.value_heads) for each in (source, slot))
    new.store(pypto.full([new.size, to.shape[1]], 0.0, DT_FP32) if x is None else old.of(x), to)


def _span(t: Tensors, spec: DeltaSpec, span: Scalar, out: Tensor) -> None:
    """The heads run side by side. Spans share their temporaries, so each part has a barrier."""
    source, target = t.spans[span, 0], t.spans[span, 1]
    tokens = Queries(t.spans[span, 2], SPAN, t.spans[span, 3])
    for _ in in_turn("unpack", barrier=True):
        convolution.unpack(t, spec, tokens, 0)
    for _ in if_positive(SPAN - tokens.live, "pad"):
        convolution.pad(t, spec, tokens.live)
    for name, holds, windows, states, slot in (
        ("cached", source - ZEROS, t.conv_cache, t.recurrent_cache, source),
        ("zeros", (source - CARRIED) * (0 - source), None, None, 0),
        ("carried", ZEROS - source, t.carried_window, t.carried_state, 0),
    ):
        for _ in if_positive(holds, name):
            convolution.load_window(t, spec, windows, slot, 0)
            _copy_state(spec, states, slot, t.state, 0)
    for _ in in_turn("convolve", barrier=True):
        convolution.convolve(t, spec, Rows(0, SPAN))
        rule.sum_decays(t, convolution.gates(t, spec, Rows(0, SPAN)))
        convolution.store_window(t, spec, tokens.live - 1, t.carried_window, 0)
    for head in pypto.loop(spec.value_heads, name="head", idx_name="head", submit_before_loop=True):
        pypto.set_semantic_label("delta_rule")
        rule.one_span(t, spec, tokens, head, out)
    for _ in if_positive(target + 1, "kept"):
        for _ in in_turn("keep", barrier=True):
            convolution.store_window(t, spec, tokens.live - 1, t.conv_cache, target)
            _copy_state(spec, t.carried_state, 0, t.recurrent_cache, target)


@contextmanager
def _delta_rule(t: Tensors, spec: DeltaSpec, out: Tensor) -> Iterator[Tensor]:
    """From `t.projected`. A decode step stores its windows beside the last work in the block."""
    convolution.reorder_kernel(t, spec)
    if spec.prefill:
        for span in pypto.loop(t.spans.shape[0], name="span", idx_name="span"):
            for _ in if_positive(t.spans[span, 3], "live"):
                _span(t, spec, span, out)
        yield out
    else:
        _decode(t, spec, out)
        yield out
        _store_windows(t, spec)


def delta_layer(t: Tensors, spec: DeltaSpec) -> None:
    _inputs(t, spec, t.projected)
    with _delta_rule(t, spec, t.attended) as attended:
        finish_layer(t, spec, attended)


def delta_front(t: Tensors, spec: DeltaSpec) -> None:
    _inputs(t, spec, t.projected)
    with _delta_rule(t, spec, t.out):
        pass


def delta_inputs(t: Tensors, spec: DeltaSpec) -> None:
    _inputs(t, spec, t.out)


def delta_output(t: Tensors, spec: DeltaSpec) -> None:
    with _delta_rule(t, spec, t.attended) as attended:
        partial_output(t, spec, attended)
