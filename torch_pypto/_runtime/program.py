"""Runs a list of op calls, and returns when all their results are there.

A layer's weights push the interpreter out of the processor's caches, so Python between two layers
runs several times slower than the same Python in a row. On `cpu` the calls are therefore checked
first, and then walked by one team of threads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _host
from . import events, masks
from .dispatch import OPS, Op, note
from .errors import ExecutorError
from .shared import Shared, SharingArguments

# Is given a way to make a call, and its arguments. It may name another executor in them.
Fallback = Callable[[Callable[..., Tensor], str, list[Any]], Tensor]


class Call(NamedTuple):
    """`links` are (position, index): that argument is the result of that earlier call.

    `then` turns the op's result into the call's. With `in_blocks`, a mask is a `masks.Rows`.
    `residual` is added last: a tensor, or the index of an earlier call.
    """

    op: str
    args: list[Any]
    links: Sequence[tuple[int, int]] = ()
    shared: Shared | None = None
    then: Callable[[Tensor], Tensor] | None = None
    in_blocks: bool = False
    residual: Tensor | int | None = None

    def finish(self, out: Tensor, results: Sequence[Tensor]) -> Tensor:
        out = out if self.then is None else self.then(out)
        residual = results[self.residual] if isinstance(self.residual, int) else self.residual
        return out if residual is None else (residual + out).to(residual.dtype)


def _alone(name: str, args: list[Any], shared: Shared | None, fallback: Fallback | None) -> Tensor:
    op = OPS[name]

    def launch(*args: Any) -> Tensor:
        if shared is None or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
            return op.contract.op(*args)
        sharing = SharingArguments(args)
        sharing.shared = shared
        if not torch._C._autograd._profiler_enabled():
            return op.launch(sharing)
        with torch.profiler.record_function(f"pypto::{name}"):
            return op.launch(sharing)

    return launch(*args) if fallback is None else fallback(launch, name, args)


def _in_blocks(name: str, args: list[Any], fallback: Fallback | None) -> Tensor:
    return masks.in_blocks(OPS[name].contract, args, lambda x: _alone(name, x, Shared(), fallback))


def _is_observed() -> bool:
    """Whether something needs to see each op finish."""
    return bool(
        events.interceptors
        or torch._C._len_torch_dispatch_stack()
        or torch._C._autograd._profiler_enabled()
        or torch._C._is_tracing()
    )


def run(calls: Sequence[Call], fallback: Fallback | None = None) -> list[Tensor]:
    """Fills in the calls' `args` as it goes."""
    results: list[Tensor] = []
    batch, added = _host.Batch(), list[tuple[Op, list[Any]]]()

    def flush() -> None:
        note(added, "cpu")
        added.clear()
        batch.run(torch.get_num_threads())

    batches = not _is_observed()
    for call in calls:
        name, args, links, shared, then, in_blocks, residual = call
        is_final = then is None and residual is None
        for position, index in links:
            args[position] = results[index]
        out = None
        if batches and not in_blocks and args[0].is_cpu:
            try:
                out = OPS[name].add_to(batch, tuple(args))
            except ExecutorError:
                if fallback is None:
                    raise
        if out is not None:
            added.append((OPS[name], args))
        if added and (out is None or not is_final):
            flush()
        if in_blocks:
            out = _in_blocks(name, args, fallback)
        elif out is None:
            out = _alone(name, args, shared, fallback)
        results.append(out if is_final else call.finish(out, results))
    if added:
        flush()
    return results


def trace(calls: Sequence[Call], fallback: Fallback) -> list[Tensor]:
    """`run` for torch.compile, which puts each op in its graph."""
    results: list[Tensor] = []
    for call in calls:
        for position, index in call.links:
            call.args[position] = results[index]
        out = fallback(getattr(torch.ops.pypto, call.op).default, call.op, call.args)
        results.append(call.finish(out, results))
    return results
