"""A step on a PagedCache as a device graph, which works out where its own tokens go."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.weak import WeakTensorKeyDictionary

from ..._runtime.masks import Rows
from ..._runtime.replay import Carried, Replayer
from ..cache.sequences import Placement, locate
from . import metadata, step
from .metadata import Tokens
from .passes import DecoderCall, PagedPass
from .plan import Plan
from .settings import Settings

MOST_TOKENS = 9  # eight drafts, after the token that was accepted last
_LEAST_CONTEXT = 1024
_CHANGING_ROPES = ("dynamic", "longrope")  # they read the positions on the host

_serials, _counter = WeakTensorKeyDictionary(), count()


class Cursor(NamedTuple):
    """Where a cache ends. `past` counts its columns, and `counted` is false for new padding."""

    past: Tensor
    totals: Tensor
    counted: Tensor
    block_table: Tensor
    states_from: Tensor | None = None
    states_to: Tensor | None = None

    @classmethod
    def before(cls, placed: Placement, past: int, page_size: int) -> "Cursor":
        # Only values may differ between replays, so the table's width goes up in powers of two.
        width = placed.block_table.shape[1]
        least = max(width, _LEAST_CONTEXT // page_size)
        table = F.pad(placed.block_table, (0, (1 << (least - 1).bit_length()) - width))
        counted = (placed.slots >= 0).view(placed.batch, -1)
        totals = placed.lengths.view_as(counted)[:, 0] - counted[:, 0].int()
        columns = totals.new_full((1, 1), past, dtype=torch.long)
        return cls(columns, totals, counted, table, placed.states_from, placed.states_to)

    def tensors(self) -> list[Tensor]:
        return [each for each in self if each is not None]

    def placement(self, like: Placement, page_size: int) -> Placement:
        slots, lengths = locate(self.block_table, self.totals, self.counted, page_size)
        return Placement(*like[:4], slots, self.block_table, lengths, *self[4:])


def _advanced(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The cursor of a step that follows. It writes its states where this one has read them."""
    past, totals, counted, table, sources, targets = Cursor(*tensors)
    if sources is not None and targets is not None:
        sources, targets = targets[:, 0].clone(), torch.cat([sources[:, None], targets[:, 1:]], 1)
    totals = totals + counted.sum(1, dtype=torch.int32)
    return Cursor(past + counted.shape[1], totals, counted, table, sources, targets).tensors()


def settings(attributes: Iterable[tuple[str, object]]) -> str:
    """The numbers and strings among them, which a graph would freeze."""
    plain = int, float, str, list, tuple, dict, type(None)
    return repr([x for x in attributes if x[0][0] != "_" and isinstance(x[1], plain)])


def state_of(module: nn.Module) -> list[Any]:
    """All that a call of a module without children depends on, as a Replayer holds it."""
    return [settings(vars(module).items()), *module._parameters.values(), *module._buffers.values()]


def is_fixed(rope: nn.Module, device: torch.device) -> bool:
    """Whether a graph can make RoPE's tables."""
    kinds = str(getattr(rope, "rope_type", ""))  # one, or one for each kind of layer
    is_resident = all(each.device == device for each in rope.buffers())
    return is_resident and not any(kind in kinds for kind in _CHANGING_ROPES)


def _can_capture(group: Any) -> bool:
    return any(name in dist.get_backend(group) for name in ("hccl", "nccl"))


def _serial(cache: Tensor) -> int:
    """Ranks must capture in the same steps, which they would not if one reused an address."""
    whole = cache if cache._base is None else cache._base
    return _serials.setdefault(whole, next(_counter))


def suits(plan: Plan, call: DecoderCall, decoder: Any) -> bool:
    """Whether the call is a decode step or a check of drafts, whose layers a graph can hold."""
    device = plan.layout[0].device
    compresses = any(group.layer.rate for group in plan.groups)  # and so calls RoPE itself
    return (
        (call.count == 1 or (call.count <= MOST_TOKENS and call.cache.get_seq_length() > 0))
        and all(layout.device == device for layout in plan.layout)
        and all(map(_can_capture, {x.group for m in plan.members for x in m.layer.stages} - {None}))
        and (not compresses or is_fixed(decoder.rotary_emb, device))
    )


class _Passed(NamedTuple):
    """Among a graph's results, stands for an object of the call, which the graph must not keep."""

    place: int


class ReplayedPass(PagedPass):
    """Its layers are replayed on their own, unless they are called within `replay`."""

    def __init__(
        self, replayer: Replayer, settings: Settings, plan: Plan, call: DecoderCall, is_closed: bool
    ) -> None:
        super().__init__(settings, plan, call, is_closed)
        self._replayer = replayer
        self._inside: tuple[Cursor, Placement, list[Tensor | None]] | None = None

    def make(self, tokens: Tokens) -> step.Step:
        assert self._inside is not None
        _, placed, masks = self._inside
        return metadata.paged(self.plan.groups, tokens, self.reservation, placed, masks, self.rope)

    def positions(self) -> Tensor:
        """Within `replay`: those that a decoder gives tokens that come without any."""
        assert self._inside is not None
        cursor, placed, _ = self._inside
        if any(group.layer.rate for group in self.plan.groups):
            return (placed.lengths.view(placed.batch, -1).long() - 1).clamp(min=0)
        return cursor.past + torch.arange(placed.tokens, device=cursor.past.device)

    def layers(self, first: int, stop: int, hidden: Tensor, kwargs: Mapping[str, Any]) -> Tensor:
        if self._inside is not None:
            return super().layers(first, stop, hidden, kwargs)
        given = {name: kwargs.get(name) for name in ("position_embeddings", "input_ids")}
        held = state_of(self.rope) if any(x.layer.rate for x in self.plan.groups) else []
        return self.replay(lambda both: self.layers(first, stop, *both), (hidden, given), held)

    def _held(self) -> Iterator[Any]:
        for layer, group, _, _ in self.plan.members:
            caches = self.reservation.open(layer.index, layer.layout)
            yield from (*layer.held(), *caches, group)
            yield from map(_serial, caches) if layer.is_split else ()
        yield from (
            self.reservation.sequences.pool.page_size,
            *(x.window for x in self.plan.groups),
        )

    def replay(
        self,
        function: Callable[[Any], Any],
        arguments: Any,
        held: Sequence[Any],
        passed: Sequence[object] = (),
    ) -> Any:
        """`function(arguments)`, which runs all the layers. Both it and its result are pytrees.

        The arguments' tensors are copied into the graph. `held` is all else that it uses beside
        the layers, and `passed` what it may return without using it.
        """
        sequences, placed = self.reservation.sequences, self.reservation.placement
        size = sequences.pool.page_size
        cursor = Cursor.before(placed, sequences.columns, size)
        context = cursor.block_table.shape[1] * size
        masks = metadata.paged_masks(self.plan.groups, placed, self.call.mask, self.shown, context)
        masks = [each.whole() if isinstance(each, Rows) else each for each in masks]
        leaves, form = tree_flatten((arguments, masks))
        copied = [each for each in leaves if isinstance(each, Tensor)]
        places = {id(each): _Passed(i) for i, each in enumerate(passed) if each is not None}

        def run(*tensors: Tensor) -> list[Any]:
            given = iter(tensors)
            own = [next(given) if isinstance(each, Tensor) else each for each in leaves]
            (arguments, masks), cursor = tree_unflatten(own, form), Cursor(*given)
            self._inside = cursor, cursor.placement(placed, size), masks
            try:
                results, made = tree_flatten(function(arguments), lambda x: id(x) in places)
            finally:
                self._inside, self._step, self._next = None, None, 0
            return [made, *(places.get(id(each), each) for each in results)]

        others = [... if isinstance(each, Tensor) else each for each in leaves]
        described = repr((form, others, [each is None for each in passed]))
        carried = Carried(cursor.tensors(), _advanced)
        with sequences.pool.lock:
            held = (*self._held(), *held, described)
            made, *results = self._replayer(run, copied, held, placed.lengths, carried)
            for member in self.plan.members:
                self.reservation.close(member.layer.index)
        return tree_unflatten([passed[x.place] if type(x) is _Passed else x for x in results], made)
