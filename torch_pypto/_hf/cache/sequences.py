"""Which pages and slots hold each sequence of a batch, and where a step's tokens go."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from .pool import PagePool

# Layers that need only the latest tokens keep this many more, which `crop` can give back.
RING_SLACK = 64
Rings = dict[int, list[Tensor]]


class Placement(NamedTuple):
    """A step whose pages are reserved. It counts once it is committed."""

    batch: int
    tokens: int  # of each sequence
    real: Tensor | None  # like Sequences.real, with the new columns
    totals: list[int]  # each sequence's tokens afterwards
    slots: Tensor  # from here on the ops' arguments, on the host
    block_table: Tensor
    lengths: Tensor
    states_from: Tensor | None = None
    states_to: Tensor | None = None


def locate(table: Tensor, totals: Tensor, counted: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The slots and lengths of a step's tokens, on any device. `counted` is false for padding."""
    lengths = totals[:, None] + counted.cumsum(1, dtype=torch.int32)
    position = (lengths - 1).clamp(min=0)
    slots = table.gather(1, position.long() // size) * size + position % size
    return slots.where(counted, -1).flatten(), lengths.flatten()


class Sequences:
    """transformers counts columns, padding included. Pages hold the real tokens only.

    A recurrent state is never written where it lies. A step puts the next one in a free slot, so
    copies and beams can share a slot, and a step that does not complete has changed nothing.

    Call every method under the pool's lock.
    """

    origin: str | None = None  # the file that its first tokens came from

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.columns = 0
        self.real: Tensor | None = None  # bool [batch, columns], or None if there is no padding
        self.totals: list[int] = []
        self.tables: list[list[int]] = []
        self.states: dict[int, list[int]] = {}  # each sequence's slot, after that many columns
        self.rings: Rings = {}  # by layer, each [batch, capacity, width]
        self.peak = 0  # the most columns that the rings were written up to
        self._may_share = False  # a last page, which must then be copied before it is written
        pool.holders.add(self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.pool.holders.add(self)

    def fork(self) -> "Sequences":
        """Another batch of the same pages."""
        other = Sequences(self.pool)
        other.adopt(self, range(len(self.tables)))
        return other

    def select(self, rows: Sequence[int]) -> None:
        self.adopt(self, rows)

    def adopt(self, source: "Sequences", rows: Sequence[int]) -> None:
        self._may_share = source._may_share = True
        self.origin = source.origin if rows else None
        with torch.inference_mode(False):  # they may outlive the mode
            rings = {i: [x[list(rows)] for x in held] for i, held in source.rings.items() if rows}
        self.rings, self.states, self.peak, self.tables, self.totals, self.columns, self.real = (
            rings,
            {n: [slots[row] for row in rows] for n, slots in source.states.items() if rows},
            source.peak if rows else 0,
            [list(source.tables[row]) for row in rows],
            [source.totals[row] for row in rows],
            source.columns,
            None if source.real is None else source.real[list(rows)],
        )

    def crop(self, columns: int) -> None:
        if columns == 0:
            self.select([])
        if self.rings and columns < self.peak - RING_SLACK:
            raise ValueError(
                f"this model keeps only a window of its tokens, so the cache can be cropped to "
                f"{self.peak - RING_SLACK} tokens or to none, and not to {columns}"
            )
        if self.states and columns not in self.states:
            kept = ", ".join(str(n) for n in sorted(self.states) if n <= self.columns)
            raise ValueError(
                f"this model has a recurrent state, so the cache can be cropped to {kept} tokens "
                f"or to none, and not to {columns}: copy the cache where you will return to, or "
                "call activate_past_recording before the steps that you may take back"
            )
        real = None if self.real is None or not columns else self.real[:, :columns]
        totals = [columns] * len(self.tables) if real is None else real.sum(1).tolist()
        self._may_share, self.real, self.totals, self.columns = True, real, totals, columns
        self._trim()
        self._forget_states()

    def _forget_states(self) -> None:
        self.states = {n: slots for n, slots in self.states.items() if n == self.columns}

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.pool.page_size)

    def _trim(self) -> None:
        for table, total in zip(self.tables, self.totals, strict=True):
            del table[self._pages_for(total) :]
        if self.states:
            self.states = {n: slots for n, slots in self.states.items() if n <= self.columns}

    def _reserve_states(self, batch: int, tokens: int, undoable: int) -> tuple[Tensor, Tensor]:
        kept = min(undoable + 1, tokens)
        fresh = self.pool.find_slots(batch * kept)
        self.states = self.states | {self.columns + tokens - j: fresh[j::kept] for j in range(kept)}
        sources = self.states[self.columns] if self.columns else [-1] * batch
        return _indices(sources), _indices(fresh).view(batch, kept)

    def _reserve(self, totals: list[int]) -> None:
        """Gives each sequence pages of its own for its new tokens."""
        rows = list(zip(self.tables, self.totals, totals, strict=True))
        missing = [self._pages_for(after) - len(table) for table, _, after in rows]
        if not self._may_share and not any(missing):
            return
        held, shared = self.pool.held(), []
        for table, before, after in rows:
            # The last holder of a page that the others are leaving keeps it.
            if after > before and before % self.pool.page_size and held[table[-1]] > 1:
                held[table[-1]] -= 1
                shared.append(table)
        fresh = iter(self.pool.find(len(shared) + sum(missing), held))
        for table, page in zip(shared, fresh, strict=False):
            self.pool.copy(table[-1], page)
            table[-1] = page
        for table, count in zip(self.tables, missing, strict=True):
            table.extend(islice(fresh, count))
        self._may_share &= any(after == before for _, before, after in rows)

    def place(self, batch: int, tokens: int, new: Tensor | None, undoable: int = 0) -> Placement:
        """`new` is a bool [batch, tokens] that is false for padding, or None.

        The states before each of the last `undoable` tokens get slots too.
        """
        self._trim()  # what an interrupted step reserved
        if not self.columns:
            self.tables, self.totals = [[] for _ in range(batch)], [0] * batch
            self.rings, self.peak = {}, 0
        if batch != len(self.tables):
            raise ValueError(
                f"the cache holds {len(self.tables)} sequences, and the batch has {batch}"
            )
        added = [tokens] * batch if new is None else new.sum(1).tolist()
        totals = [before + count for before, count in zip(self.totals, added, strict=True)]
        self._reserve(totals)

        size, width = self.pool.page_size, max(1, *map(len, self.tables))
        table = _indices([row + [0] * (width - len(row)) for row in self.tables])
        if new is None and tokens == 1:
            lengths = _indices(totals)
            slots = _indices(
                [row[-1] * size + n % size for row, n in zip(self.tables, self.totals, strict=True)]
            )
        else:
            counted = _all_real(batch, tokens) if new is None else new
            slots, lengths = locate(table, _indices(self.totals), counted, size)
        real = None
        if new is not None or self.real is not None:
            parts = ((self.real, self.columns), (new, tokens))
            real = torch.cat(
                [_all_real(batch, n) if part is None else part for part, n in parts], 1
            )
        states = self._reserve_states(batch, tokens, undoable) if self.pool.has_states else ()
        return Placement(batch, tokens, real, totals, slots, table, lengths, *states)

    def commit(self, step: Placement, rings: Rings | None = None, records: bool = False) -> None:
        """If it `records`, earlier states are kept until the next `crop`."""
        self.columns, self.real, self.totals, self.rings, self.peak = (
            self.columns + step.tokens,
            step.real,
            step.totals,
            self.rings if rings is None else rings,
            max(self.peak, self.columns + step.tokens),
        )
        if self.states and not records:
            self._forget_states()


def _indices(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def _all_real(batch: int, columns: int) -> Tensor:
    return torch.ones(batch, columns, dtype=torch.bool, device="cpu")
