"""Registers the contracts as `torch.ops.pypto.*`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _host
from .._ops.checks import check, check_gradients, check_tangents
from .._ops.contract import Arguments, Contract
from .._ops.families import CONTRACTS
from . import events
from .choice import OR_ANOTHER, Runner, check_name, choose, load
from .errors import ExecutorError, Refusal, announce

_MOST_PLANS = 256  # a growing cache has a new signature at every step

library = torch.library.Library("pypto", "DEF")


class Op:
    """Checks a signature and chooses its executor once; later calls only look it up."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self.written = [contract.names.index(name) for name in contract.written]
        self.plans: dict[bytes, tuple[str, Runner]] = {}

    def plan(self, args: Arguments) -> tuple[str, Runner]:
        call = self.contract.bind(args)
        sizes, asked = check(self.contract, call), call.executor
        call.executor = asked.removesuffix(OR_ANOTHER)

        def refuse(refusals: list[Refusal]) -> None:
            if asked != "auto" and not asked.endswith(OR_ANOTHER):
                raise ExecutorError(refusals[0].detail)
            announce(refusals, strict=False)

        name = choose(self.contract, call, refuse)
        if sizes["tokens"] == 0:
            return name, lambda args: self.fake(*args)
        return name, load(name).prepare(self.contract, call, sizes)

    def _planned(self, args: Arguments) -> tuple[str, Runner]:
        signature = _host.signature(args)
        if (plan := self.plans.get(signature)) is None:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            plan = self.plans[signature] = self.plan(args)
        return plan

    def run(self, *args: Any) -> Tensor:
        return self.launch(args)

    def launch(self, args: Arguments) -> Tensor:
        if torch.is_grad_enabled():
            check_gradients(self.contract.bind(args))
        if forward_ad._current_level >= 0:
            check_tangents(self.contract.bind(args))
        executor, runner = self._planned(args)
        run: Callable[[], Tensor] = partial(runner, args)
        for interceptor in events.interceptors:
            run = partial(interceptor, events.Launch(self.contract, executor, args), run)
        out = run()
        note([(self, args)], executor)
        return out

    def add_to(self, batch: _host.Batch, args: Arguments) -> Tensor | None:
        """Checks the call and returns its result, which `batch.run` fills. Only `cpu` can.

        The caller has to `note` it.
        """
        if (out := batch.add_planned(self.plans, args)) is None:
            if not isinstance(runner := self._planned(args)[1], _host.Launcher):
                return None
            out = batch.add(runner, args)
        return out

    def fake(self, *args: Any) -> Tensor:
        call = self.contract.bind(args)
        if torch.is_grad_enabled():
            check_gradients(call)
        check_name(call.executor.removesuffix(OR_ANOTHER))
        shape, dtype = self.contract.result_type(call, check(self.contract, call))
        return args[0].new_empty(shape, dtype=dtype)


def note(calls: Sequence[tuple[Op, Sequence[Any]]], executor: str) -> None:
    """Tells the records of these launches, and autograd of what they write."""
    for record in events.records:
        record.launches.extend((op.contract.name, executor) for op, _ in calls)
    written = [args[i] for op, args in calls for i in op.written if i < len(args)]
    torch._C._increment_version([each for each in written if each is not None])


OPS = {name: Op(contract) for name, contract in CONTRACTS.items()}


# torch.library.custom_op would do the same at ten times the cost of each call.
for _name, _op in OPS.items():
    library.define(_op.contract.schema, tags=torch.Tag.pt2_compliant_tag)
    library.impl(_name, _op.run, "CompositeExplicitAutograd")
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"pypto::{_name}", _op.fake, lib=library)
