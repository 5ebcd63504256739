"""`torch_pypto.profile`: swimlanes of the fused ops that run in a block."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch_pypto_kernels.ascend.spec import KernelSpec

from .._executors.ascend.lowering import Kernel
from .._executors.ascend.pypto import cost_model
from .._runtime import events
from .._runtime.timeline import Lane, Level, Span, Timeline, as_level
from .swimlane import files

_NO_SCHEDULER = "no data. No executor reports its scheduler's phases to the host."
_NO_OPS = "no data. No fused op ran."
_CORE_TIMING = {
    "sim": "`sim` spans time the interpreter. The modelled cores are in the files beside this one.",
    "ascend": "`ascend` reports whole ops, not cores. `torch-pypto simulate` models the cores.",
}


def _wait_for(tensor: Tensor) -> None:
    if tensor.device.type not in ("cpu", "meta"):
        torch.get_device_module(tensor.device).synchronize(tensor.device)


class _Recorder:
    """An interceptor that times each op, and notes which op made each of its arguments."""

    def __init__(self) -> None:
        self.timeline = Timeline("Fused ops, measured on the host")
        self.kernels: dict[KernelSpec, Kernel] = {}
        self._origin = time.perf_counter()
        self._threads: dict[int, int] = {}
        self._makers: WeakKeyDictionary[torch.UntypedStorage, Span] = WeakKeyDictionary()

    def _now(self) -> float:
        return (time.perf_counter() - self._origin) * 1e6

    def __call__(self, launch: events.Launch, run: Callable[[], Tensor]) -> Tensor:
        _wait_for(launch.args[0])
        start = self._now()
        out = run()
        _wait_for(out)
        thread = self._threads.setdefault(threading.get_ident(), len(self._threads))
        span = Span(Lane(launch.executor, thread), launch.contract.name, start, self._now())
        self.timeline.spans.append(span)

        call = launch.contract.bind(launch.args)
        makers = (self._makers.get(each.untyped_storage()) for each in call.tensors().values())
        self.timeline.edges += [(maker, span) for maker in dict.fromkeys(makers) if maker]
        for written in (
            out,
            *(t for name, t in call.tensors().items() if name in launch.contract.written),
        ):
            self._makers[written.untyped_storage()] = span
        if launch.executor == "sim" and len(out):
            kernel = cost_model.kernel_for(launch.contract, call)
            self.kernels[kernel.spec] = kernel
        return out

    def finish(self) -> Timeline:
        timeline = self.timeline
        executors = dict.fromkeys(span.lane.group for span in timeline.spans)
        about = [_CORE_TIMING.get(e, f"`{e}` reports whole ops, not cores.") for e in executors]
        timeline.gaps = {Level.CORES: " ".join(about) or _NO_OPS, Level.SCHEDULER: _NO_SCHEDULER}
        for thread in self._threads.values():
            ops = [span for span in timeline.spans if span.lane.number == thread]
            timeline.spans += [
                Span(Lane("PyTorch", thread), "between ops", a.end, b.start, Level.ORCHESTRATION)
                for a, b in pairwise(ops)
            ]
        return timeline


@contextmanager
def profile(folder: str | os.PathLike[str], level: int = 4) -> Iterator[None]:
    """Writes `profile.json`, a Perfetto trace, and `profile.svg` of the ops that run in the block.

    Each op runs to its end before the next starts, so the block is slower than it otherwise is.
    A kernel that `sim` ran is also priced by the cost model, as last called, into its own files.

    Args:
        folder: Made if it is missing.
        level: 0 is off, 1 is timing, 2 adds dispatch and fan-out, 3 scheduler phases and 4
            orchestration phases. Where there is no data for a level, the files say so.
    """
    if not (chosen := as_level(level)):
        yield
        return
    folder = Path(folder).expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    recorder = _Recorder()
    try:
        with events.intercept(recorder):
            yield
    finally:
        files.save(recorder.finish(), chosen, folder, "profile")
    for number, kernel in enumerate(recorder.kernels.values()):
        timeline = cost_model.price(kernel, chosen).timeline
        files.save(timeline, chosen, folder, f"profile-{number}-{kernel.spec.op}")
