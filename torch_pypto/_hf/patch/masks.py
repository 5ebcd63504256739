"""What each token sees, as lengths and as rows of a mask that are made when they are needed.

A column is a place in the model's `attention_mask`, which counts padding. Pages leave padding out.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import unpaged
from ..._runtime.errors import Reason, Refusal
from ..._runtime.masks import Rows, of_tensor
from ..._runtime.shared import upload
from ..cache import PagedCache
from ..cache.sequences import Placement
from ..families.layer import Layer
from . import host_copies
from .plan import Plan


class Columns(NamedTuple):
    """The decoder's arguments that transformers makes its causal masks from.

    `shown` is [batch, columns]. `packed` is `position_ids`, where those tell sequences apart.
    """

    shown: Tensor | None
    packed: Tensor | None = None


class Padding(NamedTuple):
    """Of a step on pages. `new` is false for its padding. `shown` may hide more than padding."""

    new: Tensor | None = None
    shown: Tensor | None = None


def _shown(mask: Tensor, first: int, size: int) -> Tensor:
    """As in transformers, columns past the mask's end are hidden."""
    part = mask[:, first : first + size].bool()
    return part if part.shape[1] == size else F.pad(part, (0, size - part.shape[1]))


def _repeated(bias: Tensor, sequences: slice, tokens: slice, count: int) -> Tensor:
    """One sequence's rows are the same memory."""
    if tokens.stop is not None:
        count = tokens.stop - tokens.start
    return bias[sequences, None].expand(-1, count, -1).flatten(0, 1)


def is_packed(positions: Tensor | None) -> bool:
    if positions is None or positions.shape[-1] == 1:
        return False
    return torch.compiler.is_compiling() or bool((positions.diff() != 1).any())


def _shown_to_layers(mask: Any, columns: int) -> Tensor:
    """[batch or 1, columns] on the host: those that any token sees, by a mask that layers take."""
    if isinstance(mask, dict):
        of_keys = [each for name, each in mask.items() if name != "linear_attention"]
        parts = torch.broadcast_tensors(*(_shown_to_layers(x, columns) for x in of_keys))
        return torch.stack(parts).any(0)
    if not isinstance(mask, Tensor):
        return torch.ones(1, columns, dtype=torch.bool, device="cpu")
    if mask.dim() == 4:
        mask = mask.amax((1, 2))
        mask = mask if mask.dtype == torch.bool else mask > -1e4
    elif mask.shape[1] == columns + 1:  # running counts of tokens
        mask = mask.diff()
    shown = mask[:, :columns].bool().cpu()
    return F.pad(shown, (columns - shown.shape[1], 0))  # a window's mask has only the last ones


def check_padding_stays_hidden(
    mask: Any, cache: PagedCache, tokens: int, layer: int | None = None
) -> None:
    """`mask` is what that layer is given, or else the decoder."""
    real = cache.real
    if real is None or real.all():
        return
    if layer is None and isinstance(mask, Tensor) and mask.dim() == 2:
        shown = host_copies.of(mask)
    else:
        shown = _shown_to_layers(mask, cache.get_seq_length(layer or 0) + tokens)
    if len(shown) in (1, len(real)) and (_shown(shown, 0, real.shape[1]) & ~real).any():
        raise ValueError(
            "an earlier step's attention_mask hid tokens that this step shows, and a PagedCache "
            "does not store padding: keep hiding them, or use a DynamicCache"
        )


def _has_a_blind_token(plan: Plan, shown: Tensor, past: int) -> bool:
    """Eager attention gives a token that sees nothing the mean of all values, padding's too.

    Only before a sequence's first token is that never used.
    """
    counts = shown.cumsum(1)
    # A recurrent layer takes in a single token, padding or not.
    if plan.has_states and plan.implementation == "eager" and shown.shape[1] == past + 1:
        return not counts[:, -1].all()
    for layer, window, _ in plan.groups:
        if layer.implementation != "eager" or layer.layout.window:  # a sink takes all the weight
            continue
        # An indexer chooses nothing for padding.
        reach = window if layer.layout.is_keys_and_values else 1
        if (
            reach
            and ((counts == F.pad(counts, (reach, 0))[:, :-reach]) & (counts > 0))[:, past:].any()
        ):
            return True
    return False


def padding(
    plan: Plan, mask: Tensor | None, real: Tensor | None, past: int, tokens: int
) -> Padding | Refusal:
    """Refuses a mask that pages cannot follow. `real` is the cache's."""
    if mask is None:
        return Padding()
    if tokens == 1 and not mask.is_cpu:
        is_plain = not plan.layout[0].needs_pages and plan.implementation != "eager"
        # Unread, it is applied whatever it holds: enough, unless something below depends on that.
        if real is None and is_plain and host_copies.known(mask) is None:
            return Padding(None, _shown(mask, 0, past + 1))
    given, mask = mask, host_copies.of(mask)
    shown = _shown(mask, 0, past + tokens)
    new = None if shown[:, past:].all() else shown[:, past:]
    known = 0 if real is None else real.shape[1]
    is_as_stored = shown[:, known:past].all() and (
        real is None or torch.equal(shown[:, :known], real)
    )
    # Models that keep more than keys and values number their tokens by summing the mask.
    if plan.layout[0].needs_pages and not (
        is_as_stored and torch.equal(mask[:, : past + tokens], shown.to(mask.dtype))
    ):
        return Refusal(
            Reason.MASK,
            "the mask hides a cached token, or is not of 0 and 1, "
            "which this model's ops cannot follow: hide only padding",
        )
    if new is not None and _has_a_blind_token(plan, shown, past):
        return Refusal(
            Reason.MASK,
            "with eager attention, a padding token sees no token: "
            "load the model with sdpa attention",
        )
    return Padding(new, None if is_as_stored else _shown(given, 0, past + tokens))


def of_tokens(mask: Tensor | None, count: int) -> Tensor | None:
    """What a decoder gives its recurrent layers, of its own mask."""
    return None if mask is None or count == 1 else mask[:, -count:]


def over_pages(
    placed: Placement, shown: Tensor | None, window: int, context: int, device: torch.device
) -> Rows | None:
    """What a token's length and window leave unsaid. `context` may exceed the columns."""
    real, count = placed.real, placed.tokens
    # A window counts columns, and the ops' counts tokens: the same, unless padding follows some.
    by_column = bool(window) and real is not None and bool((real[:, :-1] & ~real[:, 1:]).any())
    if shown is None and not by_column:
        return None
    if real is None:
        assert shown is not None
        bias = torch.where(shown.to(device), 0.0, -torch.inf)
    else:
        on_host = real.int().argsort(dim=1, descending=True, stable=True)
        columns = upload(on_host, device)
        seen = torch.ones_like(columns, dtype=torch.bool) if shown is None else shown.to(device)
        bias = torch.where(seen.gather(1, columns), 0.0, -torch.inf)
    past = bias.shape[1] - count
    bias = F.pad(bias.float(), (0, context - bias.shape[1]), value=-torch.inf)

    def make(sequences: slice, tokens: slice) -> Tensor:
        if not by_column:
            return _repeated(bias, sequences, tokens, count)
        first, stop, width = 0, past + count, context
        if tokens.stop is not None:  # only the band that these tokens see is worked out
            lengths = placed.lengths.view(placed.batch, count)[sequences, tokens]
            first, stop = max(int(lengths.min()) - window, 0), max(int(lengths.max()), 1)
            if past + tokens.stop - int(on_host[sequences, first]) == stop - first:
                return _repeated(bias, sequences, tokens, count)  # there is no padding in it
            width = stop
        queries = torch.arange(past, past + count, device=device)[tokens, None]
        is_near = queries - columns[sequences, None, first:stop] < window
        band = torch.where(is_near, bias[sequences, None, first:stop], -torch.inf)
        return F.pad(band, (first, width - stop), value=-torch.inf).flatten(0, 1)

    return Rows(placed.batch, count, context, make)


def over_columns(
    mask: Columns, layer: Layer, batch: int, places: Tensor, size: int, first: int, window: int
) -> tuple[Tensor | None, Rows | None]:
    """For an unpaged cache of `size` columns from `first`, in which the tokens are at `places`.

    Without lengths, the rows say it all.
    """
    count, device, shown = places.shape[0], places.device, mask.shown
    lengths = (places + 1).clamp(max=size).repeat(batch)
    if shown is not None:
        shown = _shown(shown, first, size).to(device)
        can_read = not torch.compiler.is_compiling() and (shown.is_cpu or count > 1)
        if can_read and shown[:, : int(lengths[-1])].all():
            shown = None
    if shown is None and mask.packed is None:
        return lengths, None
    if shown is not None and layer.implementation != "eager":
        bias = torch.where(shown, 0.0, -torch.inf).float()
        return lengths, Rows(batch, count, size, lambda s, t: _repeated(bias, s, t, count))
    columns = torch.arange(size, device=device)
    if shown is None:
        assert mask.packed is not None
        positions = mask.packed.to(device).expand(batch, count)
        begins = F.pad(positions.diff() != 1, (1, 0))
        earliest = (begins * columns).cummax(1).values

        def within(sequences: slice, tokens: slice) -> Tensor:
            return unpaged.additive_mask(
                columns[: tokens.stop] >= earliest[sequences, tokens, None]
            )

        return lengths, Rows(batch, count, size, within)

    def as_eager(sequences: slice, tokens: slice) -> Tensor:
        """Its mask is finite, so a token that sees nothing weighs all columns alike."""
        own = places[tokens, None]
        seen = (columns <= own) & (columns > own - window) if window else columns <= own
        lowest = torch.finfo(layer.layout.dtype).min
        return unpaged.additive_mask(seen & shown[sequences, None], 0.0, lowest)

    return None, Rows(batch, count, size, as_eager)


def given(
    mask: Tensor | None, layer: Layer, batch: int, count: int, size: int
) -> tuple[Tensor | None, Rows | None]:
    """What attention makes of the mask that it is given: [batch, 1, count, size], or None."""
    device, is_eager = layer.layout.device, layer.implementation == "eager"
    if mask is None:
        # sdpa is then causal from the first key on, and eager attention is not causal at all.
        is_causal = count > 1 and not is_eager
        context = count if is_causal else size
        return unpaged.unmasked_lengths(batch, count, context, is_causal, device), None
    whole = mask[:, 0, :, :size].to(device).expand(batch, count, size)
    return None, of_tensor(whole, 1.0, 0.0) if is_eager else of_tensor(whole)
