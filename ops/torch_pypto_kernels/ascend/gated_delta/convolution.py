"""From the projections to the delta rule's inputs, and the convolution's windows.

`t.conv_cache` is [slots, channels * taps] and `t.conv_kernel` [1, channels * taps], with a
channel's taps side by side. Vectors work along the channels, so those are reordered by tap, a block
at a time: the rows of `t.orders`, int32 [2, block * taps], lead there and back.

`t.history` has each token's inputs after the window before it. A prefill's tokens follow one
another down its rows. In a decode step each has a row to itself, with the taps side by side.
"""

import pypto
from pypto import DT_FP32, Tensor

from ..pieces.rowwise import joined, round_like, sigmoid, silu, softplus, total, widen
from ..pieces.softmax import Queries
from ..pieces.tensors import Rows, Scalar, Tensors, after_earlier_work, columns_of, in_turn
from . import rule_tiles
from .spec import SPAN, DeltaSpec

_LENGTH_EPS = 1e-6  # under the root of a query's or key's length
_NO_TOKEN = -1e4  # as b and a, it leaves the state as it is


def _corner(spec: DeltaSpec, row: Scalar, tap: int, channel: int) -> list[Scalar]:
    """In `t.history`. The window before a token is the taps up to `spec.taps`, which is its own."""
    return [row + tap, channel] if spec.prefill else [row, tap * spec.channels + channel]


def _blocks(t: Tensors, spec: DeltaSpec) -> range:
    pypto.set_vec_tile_shapes(1, t.orders.shape[1])
    return range(0, spec.channels, t.orders.shape[1] // spec.taps)


def _by_tap(t: Tensors, spec: DeltaSpec, windows: Tensor, slot: Scalar, first: int) -> list[Tensor]:
    """Of the block of channels from `first`."""
    size = t.orders.shape[1]
    block = widen(pypto.view(windows, [1, size], [slot, first * spec.taps]))
    block, count = pypto.gather(block, 1, Rows(0, 1).of(t.orders)), size // spec.taps
    return [pypto.view(block, [1, count], [0, at]) for at in range(0, size, count)]


def reorder_kernel(t: Tensors, spec: DeltaSpec) -> None:
    """Into `t.taps`. Until this has been queued, no loop's bounds may read `t.spans`."""
    for _ in in_turn("taps"):
        pypto.set_semantic_label("convolution")
        for first in _blocks(t, spec):
            for tap, x in enumerate(_by_tap(t, spec, t.conv_kernel, after_earlier_work(t), first)):
                pypto.assemble(x, [tap, first], t.taps)
        del x


def load_window(
    t: Tensors, spec: DeltaSpec, windows: Tensor | None, slot: Scalar, row: Scalar
) -> None:
    """As the one before the token in `row`. Without `windows` it is zeros."""
    pypto.set_semantic_label("convolution")
    blocks = _blocks(t, spec)
    for first in blocks:
        if windows is None:
            taps = [pypto.full([1, blocks.step], 0.0, DT_FP32)] * spec.taps
        else:
            taps = _by_tap(t, spec, windows, slot, first)
        for tap, x in enumerate(taps):
            pypto.assemble(x * 1.0, _corner(spec, row, tap, first), t.history)


def store_window(t: Tensors, spec: DeltaSpec, row: Scalar, windows: Tensor, slot: Scalar) -> None:
    """The one that ends in the token in `row`."""
    pypto.set_semantic_label("convolution")
    blocks = _blocks(t, spec)
    for first in blocks:
        taps = [
            pypto.view(t.history, [1, blocks.step], _corner(spec, row, tap + 1, first))
            for tap in range(spec.taps)
        ]
        block = pypto.gather(joined(taps), 1, Rows(1, 1).of(t.orders))
        pypto.assemble(round_like(block, windows), [slot, first * spec.taps], windows)


def unpack(t: Tensors, spec: DeltaSpec, tokens: Queries, row: Scalar) -> None:
    """From `t.projected` to `t.history` and `t.logits`, from `row` on."""
    pypto.set_semantic_label("convolution")
    rule_tiles.for_copies(tokens.size)
    for column, place, count in spec.convolved():
        x = widen(tokens.of(t.projected, column, count, count))
        pypto.assemble(x, _corner(spec, row, spec.taps, place), t.history)
    for column, place, count in spec.logits():
        pypto.assemble(widen(tokens.of(t.projected, column, count, count)), [row, place], t.logits)


def pad(t: Tensors, spec: DeltaSpec, live: Scalar) -> None:
    """Fills up a span with tokens that change nothing."""
    pypto.set_semantic_label("convolution")
    rule_tiles.for_copies(SPAN)
    for tensor, value, row in ((t.history, 0.0, live + spec.taps), (t.logits, _NO_TOKEN, live)):
        width = tensor.shape[1]
        filling = pypto.full([SPAN, width], value, DT_FP32, valid_shape=[SPAN - live, width])
        pypto.assemble(filling, [row, 0], tensor)


def _convolved(t: Tensors, spec: DeltaSpec, rows: Rows, first: int, count: int) -> Tensor:
    # With an op between them, the views of the taps are of one load.
    taps = pypto.view(t.taps, [spec.taps, count], [0, first]) * 1.0
    return silu(
        total(
            pypto.view(t.history, [rows.size, count], _corner(spec, rows.first, tap + 1, first))
            * Rows(tap, 1).of(taps)
            for tap in range(spec.taps)
        )
    )


def convolve(t: Tensors, spec: DeltaSpec, rows: Rows) -> None:
    """Into `t.values`, and `t.queries_keys`, which has each head's query and then its key.

    Keys have a length of 1, and queries their scale.
    """
    pypto.set_semantic_label("convolution")
    rule_tiles.for_convolving(rows.size, size := spec.key_dim)
    for part, scale in enumerate((size**0.5, 1.0)):
        heads = _convolved(t, spec, rows, part * spec.key_width, spec.key_width)
        for first in range(0, spec.key_width, size):
            x = pypto.view(heads, [rows.size, size], [0, first])
            length = pypto.sqrt(pypto.sum(x * x, dim=-1, keepdim=True) + _LENGTH_EPS) * scale
            pypto.assemble(x / length, [rows.first, 2 * first + part * size], t.queries_keys)
    rows.store(_convolved(t, spec, rows, 2 * spec.key_width, spec.value_width), t.values)


def gates(t: Tensors, spec: DeltaSpec, rows: Rows) -> Tensor:
    """Into `t.gates`: every head's beta, and then the logarithm of its decay, which it returns."""
    heads = spec.value_heads
    pypto.set_vec_tile_shapes(min(rows.size, SPAN), 64)
    b, a = (columns_of(t.logits, rows, first, heads) for first in (0, heads))
    rows.store(sigmoid(b), t.gates)
    log_decays = softplus(a + widen(t.dt_bias)) * (pypto.exp(widen(t.a_log)) * -1.0)
    pypto.assemble(log_decays, [rows.first, heads], t.gates)
    return log_decays
