"""A decoder layer as calls of fused ops: all their arguments but those that a step supplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _host
from ..._ops.checks import check
from ..._ops.contract import Contract
from ..._ops.families.gqa import DECODE_LAYER, PREFILL_LAYER
from ..._ops.families.mla import LIGHTNING_INDEXER
from ..._ops.operands import Kind, Operands
from ..._runtime.errors import DeclinedError, Reason
from ..._runtime.masks import Rows
from ..._runtime.program import Call
from ..._runtime.shared import Shared
from ..cache.layout import LayerLayout
from ..parallel import gather

_MOST_CHECKED = 256
_RESULTS = "hidden", "streams", "query", "attended", "projected"


class Paging(NamedTuple):
    """The ops' arguments that say where a step's tokens are, and what each one sees.

    A mask that is still `Rows` is too large to make whole. `lengths` may then follow from it.
    """

    cos: Tensor | None = None
    sin: Tensor | None = None
    slots: Tensor | None = None
    block_table: Tensor | None = None
    lengths: Tensor | None = None
    query_starts: Tensor | None = None
    mask: Tensor | Rows | None = None
    window: int = 0
    counts: Tensor | None = None
    entry_cos: Tensor | None = None
    entry_sin: Tensor | None = None
    entry_table: Tensor | None = None
    state_table: Tensor | None = None
    state_lengths: Tensor | None = None
    states_from: Tensor | None = None
    states_to: Tensor | None = None
    token_mask: Tensor | None = None


class Stage(NamedTuple):
    """`result` is the argument that later stages know its result as.

    `group` sums it over ranks, or else gathers it: then `gathered` has the widths of its parts.
    """

    contract: Contract
    call: Operands
    result: str = "hidden"
    group: Any = None
    gathered: tuple[int, ...] = ()
    lacks_residual: bool = False


def _summed(group: Any, dtype: torch.dtype, partial_sum: Tensor) -> Tensor:
    if group is not None:
        dist.all_reduce(partial_sum, group=group)
    return partial_sum.to(dtype)


def _then(stage: Stage, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    if stage.gathered:
        return None if stage.group is None else partial(gather, stage.group, stage.gathered)
    is_partial = stage.contract.result.kind is Kind.FLOAT32
    return partial(_summed, stage.group, dtype) if is_partial else None


@cache
def _positions(contract: Contract) -> dict[str, int]:
    return {name: i for i, name in enumerate(contract.names)}


@cache
def _places(contract: Contract, names: tuple[str, ...]) -> list[tuple[int, int]]:
    """(its position among the op's arguments, its index) of each name that the op takes."""
    at = _positions(contract)
    return [(at[name], i) for i, name in enumerate(names) if name in at]


def latest_choice(calls: Sequence[Call]) -> int:
    """Which of the calls is the last to choose tokens, or -1."""
    return next(
        (i for i in reversed(range(len(calls))) if calls[i].op == LIGHTNING_INDEXER.name), -1
    )


class _Template:
    """A stage's arguments, and the positions of those that are still to come."""

    def __init__(self, stage: Stage, contract: Contract, layer: "Layer") -> None:
        at, layout = _positions(contract), layer.layout
        self.op, self.result = contract.name, stage.result
        self.paging = _places(contract, Paging._fields)
        self.caches = _places(contract, tuple(spec.name for spec in layout.specs + layout.states))
        self.selected = at.get("selected") if layer.shares_choice else None
        if self.selected is not None:
            self.caches = [place for place in self.caches if place[0] != at["index_cache"]]
        self.inputs = [(at[x], x) for x in _RESULTS if x in at]
        self.chosen, self.executor = at.get("chosen"), at["executor"]
        self.conv_kernel = at.get("conv_kernel")
        self.then, self.lacks_residual = _then(stage, layout.dtype), stage.lacks_residual
        self.args = list(contract.positional(stage.call))
        last = max([self.executor, self.chosen or 0, *(i for i, _ in self.paging + self.caches)])
        last = max(last, self.selected or 0, len(contract.required.split()) - 1)
        while self.args[-1] is contract.defaults[len(self.args) - 1] and len(self.args) > last + 1:
            self.args.pop()  # each argument costs time at every call
        self.takes_mask = "mask" in at


@dataclass(eq=False)
class Layer:
    """Holds the layer's own weights, and no copies. `shape` is that of one token's input."""

    index: int
    stages: list[Stage]
    layout: LayerLayout
    shape: tuple[int, ...]
    rope_dim: int
    implementation: str  # of attention
    rope: str | None = None  # which of the model's RoPE tables it takes, if there are several
    expert_table: Tensor | None = None  # each token id's experts
    halves_of_rope: bool = False  # it reads only the first half of each table
    complex_rope: bool = False  # its tables are one complex tensor, with an element for each pair
    shares_choice: bool = False  # it attends to the latest indexer's choice, and returns that too
    own_window: int = 0  # what the attention module says, which only flash attention heeds
    decode: list[_Template] = field(init=False)
    prefill: list[_Template] = field(init=False)

    def __post_init__(self) -> None:
        self.decode = [_Template(each, each.contract, self) for each in self.stages]
        self.prefill = self.decode
        if self.stages[0].contract is DECODE_LAYER:
            self.prefill = [_Template(self.stages[0], PREFILL_LAYER, self)]
        self._check()

    @property
    def rate(self) -> int:
        """How many tokens make an entry, or 0 if it does not compress."""
        return self.layout.specs[-1].rate if self.layout.window and self.layout.paged else 0

    @property
    def is_split(self) -> bool:
        return any(stage.group is not None for stage in self.stages)

    @property
    def chooses(self) -> bool:
        return self.stages[0].contract is LIGHTNING_INDEXER

    def takes(self, tables: Any) -> bool:
        """Whether RoPE's tables are of the form that its decoder gives it."""
        wanted = [(3, self.rope_dim, self.layout.dtype)] * 2
        if self.complex_rope:
            tables, wanted = [tables], [(3, self.rope_dim // 2, torch.complex64)]
        if type(tables) not in (tuple, list) or not all(isinstance(x, Tensor) for x in tables):
            return False
        return not self.rope_dim or [(x.dim(), x.shape[-1], x.dtype) for x in tables] == wanted

    def held(self) -> list[Any]:
        """The tensors and scalars that its calls are given at every step."""
        held = [value for stage in self.stages for value in vars(stage.call).values()]
        return [*held, self.expert_table]

    def add_calls(
        self,
        calls: list[Call],
        rows: Tensor,
        executor: str,
        paging: Paging,
        shared: Shared,
        caches: Sequence[Tensor],
        ids: Tensor | None,
        selected: Tensor | None,
    ) -> None:
        """Its input is the result of the last of `calls`, or `rows` if there are none.

        `selected` is the latest choice of tokens from before `calls`.
        """
        made = {"hidden": len(calls) - 1, "streams": len(calls) - 1}
        in_blocks = type(paging.mask) is Rows
        for each in self.decode if paging.query_starts is None else self.prefill:
            args = each.args.copy()
            args[0], args[each.executor] = rows, executor
            for position, i in each.paging:
                args[position] = paging[i]
            for position, i in each.caches:
                args[position] = caches[i]
            if each.chosen is not None and self.expert_table is not None and ids is not None:
                args[each.chosen] = self.expert_table[ids]
            if each.conv_kernel is not None:  # a view that was kept would miss a new `.data`
                args[each.conv_kernel] = args[each.conv_kernel][:, 0]
            links = []
            if each.selected is not None and (chooser := latest_choice(calls)) >= 0:
                links.append((each.selected, chooser))
            elif each.selected is not None:
                args[each.selected] = selected
            for position, name in each.inputs:
                if made[name] < 0:
                    args[position] = rows
                else:
                    links.append((position, made[name]))
            call = Call(each.op, args, links, shared, each.then, in_blocks and each.takes_mask)
            if each.lacks_residual:
                call = call._replace(residual=rows if made["hidden"] < 0 else made["hidden"])
            made[each.result] = len(calls)
            calls.append(call)

    def _check(self) -> None:
        """Declines what the ops would refuse, which the plain model may well run."""
        key = _host.signature(tuple(self.held())), self.layout, self.shape, self.rope_dim
        if key not in _checked:
            self.results()
            if len(_checked) >= _MOST_CHECKED:
                _checked.clear()
            _checked.add(key)

    def results(self) -> list[Tensor]:
        """What each stage returns for one token, on the meta device."""
        found = []
        like = torch.empty(1, *self.shape, dtype=self.layout.dtype, device="meta")
        table, index = like.new_empty(1, self.rope_dim).float(), like.new_empty(1).int()
        paging = Paging(table, table, index, index[None], index, window=self.layout.window)
        if self.rate:
            paging = Paging(*paging[:8], index, table, table, index[None], index[None], index)
        values = {"hidden": like, "streams": like, **paging._asdict()}
        for spec in self.layout.specs:
            values[spec.name] = like.new_empty(1, 1, *filter(None, [spec.heads]), spec.width)
        for name, sizes, dtype in self.layout.states:
            values |= {name: like.new_empty(1, *sizes, dtype=dtype)}
            values |= {"states_from": index, "states_to": index[None]}
        if self.expert_table is not None:
            values["chosen"] = self.expert_table[:1].to("meta")
        for contract, own, result, group, gathered, _ in self.stages:
            call = contract.take(Operands.of(values.items()) | own.map(lambda x: x.to("meta")))
            if call.conv_kernel is not None:
                call.conv_kernel = call.conv_kernel[:, 0]
            if self.shares_choice and "selected" in contract.names:
                call.selected, call.index_cache = index[None], None
            try:
                shape, dtype = contract.result_type(call, check(contract, call))
            except (ValueError, TypeError) as error:
                raise DeclinedError(Reason.PATTERN, f"{contract.name}: {error}") from None
            ranks = dist.get_world_size(group) if gathered and group is not None else 1
            values[result] = like.new_empty(*shape[:-1], shape[-1] * ranks)
            found.append(values[result].to(dtype))
        return found


_checked: set[object] = set()
