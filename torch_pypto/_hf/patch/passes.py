"""One call of a decoder whose step is planned as a whole, from the decoder's own arguments.

Whatever is irregular about a call is found here, before anything is written.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import StaticLayer

from ..._ops.families.gated_delta import MOST_KEPT
from ..._runtime.errors import Reason, Refusal
from .. import compat
from ..cache import PagedCache, recurrent
from ..cache.reservation import Reservation
from ..families.implementations import FLASH
from . import host_copies, masks, metadata, refusals, step
from .metadata import Tokens
from .plan import Plan
from .settings import Settings

_LEFT_PAGES = Refusal(
    Reason.CACHE,
    "the PagedCache holds what its pages cannot, "
    "such as layers of unequal length or another model's keys: reset it",
)


@dataclass(frozen=True)
class DecoderCall:
    """`is_cacheless` says that the model has no cache, though the step may need `cache`."""

    cache: Any
    batch: int
    count: int
    is_cacheless: bool
    mask: Any
    kwargs: Mapping[str, Any]

    @property
    def has_columns(self) -> bool:
        """Whether the mask is one from which transformers makes those that attention is given."""
        return self.mask is None or (isinstance(self.mask, Tensor) and self.mask.dim() == 2)

    @property
    def positions(self) -> Tensor | None:
        """Those that tell packed sequences apart. With multimodal RoPE, the first of four."""
        given = self.kwargs.get("position_ids")
        if given is None or given.dim() != 3:
            return given
        return given[0] if given.shape[0] == 4 else None

    @property
    def is_packed(self) -> bool:
        is_bare = self.is_cacheless and self.mask is None
        return is_bare and masks.is_packed(self.positions)


class ForwardPass:
    """On one of transformers' caches, or on none.

    It makes the step when the first layer is called, since that is given RoPE's tables.
    """

    def __init__(self, settings: Settings, plan: Plan, call: DecoderCall, is_closed: bool) -> None:
        self.settings, self.plan, self.call, self.is_closed = settings, plan, call, is_closed
        self._step: step.Step | None = None
        self._next, self._is_void = 0, False

    def make(self, tokens: Tokens) -> step.Step:
        call, groups = self.call, self.plan.groups
        if compat.is_batching_cache(call.cache):
            return metadata.batching(groups, tokens, call.cache, call.kwargs)
        packed = call.positions if call.is_packed else None
        mask = (
            masks.Columns(call.mask, packed) if call.has_columns else _given_masks(self.plan, call)
        )
        layers = [member.layer for member in self.plan.members]
        return metadata.unpaged(groups, tokens, call.cache, mask, layers)

    def layers(self, first: int, stop: int, hidden: Tensor, kwargs: Mapping[str, Any]) -> Tensor:
        if self._step is None:
            self._step = self.make(Tokens.of(hidden, kwargs))
        members = self.plan.members[first:stop]
        return step.run(self.settings, self._step, members, hidden)

    def still_holds(self, index: int, hidden: Any, kwargs: Mapping[str, Any]) -> bool:
        """Whether other code, which has run since the step was planned, has left it true."""
        layer, _, watch, _ = self.plan.members[index]
        return (
            watch.is_unchanged
            and refusals.of_input(hidden) is None
            and hidden.shape == (self.call.batch, self.call.count, *layer.shape)
            and hidden.dtype == layer.layout.dtype
        )

    def returned(self, hidden: Tensor) -> Any:
        """What a layer's `forward` returns with that result. Only a hook could see its choice."""
        return (hidden, None) if self.plan.members[0].layer.shares_choice else hidden

    def finish(self) -> None:
        """After the decoder has returned."""

    def layer(
        self, forward: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Tensor | None:
        """The result of a layer's `forward`, or None if it must see to that itself."""
        index, members = self._next, self.plan.members
        self._next = index + 1
        if self.is_closed:  # in a compiled graph, where the other layers' calls leave no trace
            return args[0] if index else self.layers(0, len(members), args[0], kwargs)
        if self.plan.is_hooked and not self._is_void:
            is_next = index < len(members) and members[index].forward is forward
            self._is_void = not (
                is_next and len(args) == 1 and self.still_holds(index, args[0], kwargs)
            )
        return None if self._is_void else self.layers(index, index + 1, args[0], kwargs)


def _is_same(a: object, b: object) -> bool:
    if type(a) is not Tensor or type(b) is not Tensor:
        return a is b
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


class PagedPass(ForwardPass):
    reservation: Reservation
    shown: Tensor | None
    rope: Any
    _arguments: tuple[list[object], object]  # the first layer's, from which the step was made

    def make(self, tokens: Tokens) -> step.Step:
        groups, placed = self.plan.groups, self.reservation.placement
        context = self.reservation.sequences.columns + tokens.count
        found = metadata.paged_masks(groups, placed, self.call.mask, self.shown, context)
        return metadata.paged(groups, tokens, self.reservation, placed, found, self.rope)

    def _choice(self) -> Tensor:
        """int32 [batch, tokens, top_k]: as columns, which count padding as pages do not."""
        assert self._step is not None and self._step.selected is not None
        selected, real = self._step.selected, self.reservation.placement.real
        found = selected.reshape(self.call.batch, -1)
        if real is not None:
            columns = real.int().argsort(dim=1, descending=True, stable=True).to(found)
            found = columns.gather(1, found.long().clamp(min=0)).where(found >= 0, -1)
        return found.view(self.call.batch, self.call.count, -1).clone()

    def returned(self, hidden: Tensor) -> Any:
        if self.plan.is_hooked and self.plan.members[0].layer.shares_choice:
            return hidden, self._choice()
        return super().returned(hidden)

    def finish(self) -> None:
        self.call.cache.commit(self.reservation)

    def still_holds(self, index: int, hidden: Any, kwargs: Mapping[str, Any]) -> bool:
        layer, kwargs = self.plan.members[index].layer, dict(kwargs)
        choice, reuses = (
            kwargs.pop("prev_topk_indices", None),
            layer.shares_choice and not layer.chooses,
        )
        return (
            self.call.cache.is_writing(self.reservation)
            and super().still_holds(index, hidden, kwargs)
            and (not reuses or _is_same(choice, self._choice()))
            and (not self.plan.shows_arguments or self._are_the_firsts(index, kwargs))
        )

    def _are_the_firsts(self, index: int, kwargs: Mapping[str, Any]) -> bool:
        """By value, since a hook can write to a tensor without a trace."""
        values, structure = tree_flatten(kwargs)
        if index == 0:
            self._arguments = [x.clone() if type(x) is Tensor else x for x in values], structure
        return structure == self._arguments[1] and all(map(_is_same, values, self._arguments[0]))


def _of_call(plan: Plan, call: DecoderCall) -> Refusal | None:
    positions, mask = call.kwargs.get("position_ids"), call.mask
    axes = (2, 3) if plan.takes_mrope else (2,)
    if positions is not None and (positions.dim() not in axes or positions.shape[-1] != call.count):
        return Refusal(Reason.PATTERN, "position_ids is not [batch, tokens]")
    if not call.has_columns or mask is None:
        return None
    is_short = plan.has_states and mask.shape[1] < call.count
    if (
        mask.shape[0] != call.batch
        or is_short
        or (call.is_cacheless and mask.shape[1] != call.count)
    ):
        return Refusal(Reason.MASK, "attention_mask does not have the input's shape")
    return None


def _of_pages(plan: Plan, call: DecoderCall) -> Refusal | None:
    cache, layer = call.cache, plan.members[0].layer
    if type(cache).update is not PagedCache.update or "update" in vars(cache):
        return Refusal(
            Reason.CACHE, f"a {type(cache).__name__} has its own update: use a plain PagedCache"
        )
    if plan.has_states and (refusal := refusals.of_state_methods(cache)):
        return refusal
    if not call.has_columns:
        return Refusal(
            Reason.MASK,
            "pages follow only an attention_mask of two dimensions: pass it as [batch, tokens]",
        )
    if plan.has_states and min((cache.undoable or 0) + 1, call.count) > MOST_KEPT:
        detail = f"a step can be taken back by {MOST_KEPT - 1} tokens at most: draft fewer"
        return Refusal(Reason.CACHE, detail)
    if torch.compiler.is_compiling():
        if plan.shows_arguments or (plan.is_hooked and layer.shares_choice):
            return Refusal(
                Reason.MODULE,
                "a graph cannot tell if a hook changes its arguments: "
                "register it without with_kwargs, or do not compile",
            )
        can_return = not (layer.layout.needs_pages or plan.has_states or plan.is_hooked)
        return None if cache.is_paged or can_return else _LEFT_PAGES
    columns, positions = compat.cache_position(call.kwargs), call.positions
    past = cache.get_seq_length()
    if columns is not None and host_copies.of(columns).tolist() != [
        *range(past, past + call.count)
    ]:
        return Refusal(
            Reason.CACHE, "cache_position is not the end of the cache: crop the cache instead"
        )
    # Flash attention finds packed sequences even where there is a cache.
    is_flash = plan.implementation in FLASH and masks.is_packed(positions)
    if (is_flash and (call.mask is None or call.mask.all())) or (
        layer.layout.window and call.is_packed
    ):
        return Refusal(
            Reason.MASK, "position_ids packs several sequences into a row: give each a row"
        )
    return None


def cache_refusals(plan: Plan, cache: Any) -> list[Refusal]:
    """Those that layers will meet on their own, so that `strict` raises before any has written."""
    found = [refusals.of_cache(cache, member.layer) for member in plan.members]
    return [refusal for refusal in found if refusal is not None]


def _given_masks(plan: Plan, call: DecoderCall) -> list[Any]:
    """What the decoder hands on to each group, of masks that it was given ready."""
    if not isinstance(call.mask, dict):
        return [None if group.layer.layout.states else call.mask for group in plan.groups]
    return [call.mask.get(group.mask_key, call.mask) for group in plan.groups]


def _has_the_models_windows(plan: Plan, cache: Any) -> bool:
    """A cache layer with a window drops keys, whatever the mask would show."""
    for member in plan.members:
        window, held = (
            plan.groups[member.group].window,
            compat.cache_layer(cache, member.layer.index),
        )
        if getattr(held, "sliding_window", window) != window:
            return False
    return True


def _is_regular(plan: Plan, call: DecoderCall) -> bool:
    """Whether the layers of each group find their caches alike."""
    cache = call.cache
    if type(cache) not in (DynamicCache, StaticCache) or not _has_the_models_windows(plan, cache):
        return False
    held = [compat.cache_layer(cache, member.layer.index) for member in plan.members]
    firsts = [held[plan.groups[member.group].layer.index] for member in plan.members]
    if any(type(own) is not type(first) for own, first in zip(held, firsts, strict=True)):
        return False
    states = [each for each in held if type(each) is recurrent.LAYER]
    if any(each.has_previous_state[0] != states[0].has_previous_state[0] for each in states):
        return False
    counted, held = held, [each for each in held if type(each) is not recurrent.LAYER]
    if not any(type(each) is StaticLayer for each in held):
        lengths = [0 if each is None else each.get_seq_length() for each in held]
        if states and states[0].get_seq_length().is_cpu and not torch.compiler.is_compiling():
            lengths.append(int(states[0].get_seq_length()))  # which the masks are made by
        return all(length == lengths[0] for length in lengths)
    if not all(type(x) is StaticLayer and x.max_cache_len == held[0].max_cache_len for x in held):
        return False
    if not compat.COUNTS_STATIC or call.count == 1 or torch.compiler.is_compiling():
        return True
    # A prefill may run in blocks, which is right only if no token sees a later one's slot.
    return len({int(each.get_seq_length()) for each in counted}) == 1


def _of_transformers_cache(plan: Plan, call: DecoderCall) -> Refusal | None:
    for refusal in cache_refusals(plan, call.cache):
        return refusal
    if plan.is_hooked:
        return Refusal(Reason.MODULE, "a hook might change the cache: with hooks, use a PagedCache")
    if compat.is_batching_cache(call.cache):
        return None
    given = () if call.has_columns else _given_masks(plan, call)
    for group, mask in zip(plan.groups, given, strict=True) if given else ():
        if (found := refusals.of_mask(mask, group.layer, call.batch, call.count)) is not None:
            return found
    if call.cache is not None and not _is_regular(plan, call):
        return Refusal(Reason.CACHE, "the cache's layers are not alike: use a PagedCache")
    return None


def obstacle(plan: Plan, call: DecoderCall) -> Refusal | None:
    """Why the step cannot be planned as a whole."""
    of_cache = _of_pages if isinstance(call.cache, PagedCache) else _of_transformers_cache
    return plan.obstacle or _of_call(plan, call) or of_cache(plan, call)


def on_pages(
    settings: Settings,
    plan: Plan,
    call: DecoderCall,
    is_closed: bool,
    rope: Any,
    kind: Callable[[Settings, Plan, DecoderCall, bool], PagedPass] = PagedPass,
) -> ForwardPass | Refusal:
    """Reserves the step's pages, unless they cannot follow its mask or hold what is cached."""
    cache = call.cache
    padding = masks.padding(plan, call.mask, cache.real, cache.get_seq_length(), call.count)
    if isinstance(padding, Refusal):
        return padding
    if padding.shown is not None or call.mask is None:
        masks.check_padding_stays_hidden(call.mask, cache, call.count)
    if (reservation := cache.reserve(plan.layout, call.batch, call.count, padding.new)) is None:
        return _LEFT_PAGES
    run = kind(settings, plan, call, is_closed)
    run.reservation, run.shown, run.rope = reservation, padding.shown, rope
    return run


def suits_pages(plan: Plan, made: Any, mask: Any) -> bool:
    """Whether pages can stand for the empty cache that `generate` has made, with this prompt."""
    if plan.obstacle is not None or not _has_the_models_windows(plan, made):
        return False
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return mask is None
    return not isinstance(masks.padding(plan, mask, None, 0, mask.shape[1]), Refusal)
