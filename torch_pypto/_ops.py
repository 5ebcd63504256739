"""Registers the contracts as `torch.ops.pypto.*`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _events, _host
from ._contracts.checks import check, check_gradients
from ._contracts.contract import Arguments, Contract
from ._contracts.registry import CONTRACTS
from ._errors import ExecutorError, announce
from ._executors.choice import Runner, check_name, choose, load
from ._executors.host_queue import flush, state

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
        sizes = check(self.contract, call)
        name, refusal = choose(self.contract, call)
        if refusal is not None and call.executor != "auto":
            raise ExecutorError(refusal.detail)
        announce([refusal] if refusal else [], strict=False)
        if sizes["tokens"] == 0:
            return name, lambda args: self.fake(*args)
        return name, load(name).prepare(self.contract, call, sizes)

    def run(self, *args: Any) -> Tensor:
        if torch.is_grad_enabled():
            check_gradients(self.contract.bind(args))
        signature = _host.signature(args)
        if (plan := self.plans.get(signature)) is None:
            if len(self.plans) >= _MOST_PLANS:
                self.plans.clear()
            plan = self.plans[signature] = self.plan(args)
        executor, runner = plan
        if executor == "cpu" and not _events.interceptors:
            out = runner(args)
        else:
            out = self._at_once(_events.Launch(self.contract, executor, args), runner)
        self._note(args, executor)
        return out

    def queue(self, args: Arguments) -> Tensor | None:
        """A shorter way to `run`, for a call that `cpu` has run before and can queue now."""
        if not state.is_deferring or _events.interceptors or torch.is_grad_enabled():
            return None
        if (out := state.queue.push_planned(self.plans, args)) is not None:
            self._note(args, "cpu")
        return out

    def _note(self, args: Arguments, executor: str) -> None:
        for record in _events.records:
            record.launches.append((self.contract.name, executor))
        torch._C._increment_version(
            [args[i] for i in self.written if i < len(args) and args[i] is not None]
        )

    def fake(self, *args: Any) -> Tensor:
        call = self.contract.bind(args)
        if torch.is_grad_enabled():
            check_gradients(call)
        check_name(call.executor)
        shape, dtype = self.contract.result_type(call, check(self.contract, call))
        return args[0].new_empty(shape, dtype=dtype)

    @staticmethod
    def _at_once(launch: _events.Launch, runner: Runner) -> Tensor:
        def complete() -> Tensor:
            out = runner(launch.args)
            flush()
            return out

        flush()
        run: Callable[[], Tensor] = complete
        for interceptor in _events.interceptors:
            run = partial(interceptor, launch, run)
        return run()


OPS = {name: Op(contract) for name, contract in CONTRACTS.items()}


def launch(name: str, *args: Any) -> Tensor:
    """Calls an op. While ops are queued nothing watches the dispatcher, and it is left out."""
    op = OPS[name]
    if not state.is_deferring or type(args[0]) is not Tensor:
        return op.contract.op(*args)
    out = op.queue(args)
    return op.run(*args) if out is None else out


# torch.library.custom_op would do the same at ten times the cost of each call.
for _name, _op in OPS.items():
    library.define(_op.contract.schema, tags=torch.Tag.pt2_compliant_tag)
    library.impl(_name, _op.run, "CompositeExplicitAutograd")
    library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"pypto::{_name}", _op.fake, lib=library)
