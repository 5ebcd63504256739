"""`mode="reduce-overhead"`: captures a step in a device graph, and replays it.

Nothing here is particular to a device: `torch.npu` and `torch.cuda` have the same interface.
"""

import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _host
from . import events
from .errors import ExecutorError, FusionWarning, Reason, Refusal
from .shared import upload

# torch.compile's modes, and whether each replays graphs.
MODES = {
    "default": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}
_MOST_GRAPHS = 16  # each holds some of a card's few streams
PAGED_AND_COMPILED = "on a PagedCache only `patch` replays, in a model that is not compiled"

Function = Callable[..., Sequence[Any]]


def is_asked_by(mode: str | None) -> bool:
    if mode is not None and mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}: the modes are {', '.join(MODES)}")
    return mode is not None and MODES[mode]


def refusal(why: str) -> Refusal:
    return Refusal(Reason.TRACE, f"the decode step is not replayed from a graph, because {why}")


def _warn(why: str) -> None:
    warnings.warn(str(refusal(why)), FusionWarning, stacklevel=2)


class Carried(NamedTuple):
    """Inputs that a graph keeps on the device, and itself advances to the next step's.

    `values` are this step's, on the host. Only those that the graph does not hold are uploaded.
    `advance` runs on either side. It returns a tensor itself or a new one, and never a view.
    """

    values: Sequence[Tensor] = ()
    advance: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list


_NOTHING = Carried()


@dataclass
class Capture:
    graph: Any
    inputs: list[Tensor]
    carried: list[Tensor]
    known: Sequence[Tensor] = ()  # on the host: what `carried` holds, once earlier work has run
    outputs: Sequence[Any] = ()
    launches: list[tuple[str, str]] = field(default_factory=list)
    # Set by an executor, and given the graph and the host's lengths before each replay.
    # It may raise ExecutorError.
    refresh: Callable[[Any, Tensor | None], None] | None = None


class _StaleError(Exception):
    """A graph could not be brought up to date for this step, of which nothing has run."""


class _State(threading.local):
    capture: Capture | None = None


_state = _State()
_capturing = threading.Lock()  # a process can make one capture at a time


def capturing() -> Capture | None:
    """The capture that this thread is making."""
    return _state.capture


class Replayer:
    """The graphs of one function, which share their memory.

    A call runs as it is the first time, which also compiles its kernels, and is captured when it
    comes again. A graph holds addresses and no tensors of the caller's, so it keeps no weights or
    cache alive, and serves whichever tensors lie at those addresses.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._captures: OrderedDict[Hashable, Capture] = OrderedDict()
        self._seen: deque[Hashable] = deque(maxlen=_MOST_GRAPHS)
        self._misses = 0
        self._lock = threading.Lock()
        self._latest: Any = None  # the stream of the latest replay

    def __call__(
        self,
        function: Function,
        copied: Sequence[Tensor],
        held: tuple[Any, ...],
        lengths: Tensor | None = None,
        carried: Carried = _NOTHING,
    ) -> Sequence[Any]:
        """`function(*copied, *carried.values)`, with the latter on the device.

        `held` is all else that it uses: tensors, numbers, strings and None. `lengths` are the
        step's, on the host.
        """
        addresses = [each.data_ptr() for each in held if isinstance(each, Tensor)]
        forms = [(each.shape, each.dtype) for each in (*copied, *carried.values)]
        key = _host.signature(held), *forms, *addresses

        def plain() -> Sequence[Any]:
            return function(*copied, *(upload(each, self._device) for each in carried.values))

        with self._lock:
            if key not in self._captures and key not in self._seen:
                return self._first(key, plain)
            with self._module.device(self._device):
                # An interceptor must see each op run.
                if events.interceptors or self._module.is_current_stream_capturing():
                    return plain()
                try:
                    return self._again(key, function, copied, lengths, carried)
                except _StaleError as error:
                    _warn(str(error))
                    return plain()

    def _first(self, key: Hashable, plain: Function) -> Sequence[Any]:
        with events.record() as record:
            results = plain()
        if any(executor == "reference" for _, executor in record.launches):
            _warn("the reference executor reads lengths on the host")
            return results
        self._seen.append(key)
        self._misses += 1
        if self._misses == _MOST_GRAPHS:
            _warn(
                "its sizes or addresses keep changing, as those of a DynamicCache do: "
                "use a PagedCache or a StaticCache"
            )
        return results

    def _again(
        self,
        key: Hashable,
        function: Function,
        copied: Sequence[Tensor],
        lengths: Tensor | None,
        carried: Carried,
    ) -> Sequence[Any]:
        self._misses = 0
        if was_captured := key in self._captures:
            self._captures.move_to_end(key)
        else:
            self._captures[key] = self._capture(function, copied, carried)
            if len(self._captures) > _MOST_GRAPHS:
                self._captures.popitem(last=False)  # capturing has waited for its replays
        results = self._replay(self._captures[key], copied, lengths, carried)
        for record in events.records if was_captured else ():  # a capture records them itself
            record.launches.extend(self._captures[key].launches)
        return results

    @cached_property
    def _side(self) -> Any:
        """The stream of all captures."""
        return self._module.Stream(self._device)

    def _capture(self, function: Function, copied: Sequence[Tensor], carried: Carried) -> Capture:
        with torch.inference_mode(False):  # a later step may be outside that mode
            inputs = [torch.empty_like(tensor) for tensor in copied]
            own = [torch.empty_like(tensor, device=self._device) for tensor in carried.values]
        graph = getattr(self._module, f"{self._device.type.upper()}Graph")()
        capture = Capture(graph, inputs, own)
        pool = next((other.graph.pool() for other in self._captures.values()), None)
        with (
            _capturing,
            # Where a capture cannot begin, `graph` leaves its stream as the current one.
            self._module.stream(self._side),
            self._module.graph(graph, pool, self._side, capture_error_mode="thread_local"),
            events.record() as record,
        ):
            _state.capture = capture
            try:
                capture.outputs = function(*inputs, *own)
                for target, value in zip(own, carried.advance(own), strict=True):
                    if value is not target:
                        target.copy_(value)
            finally:
                _state.capture = None
        capture.launches = record.launches
        return capture

    def _replay(
        self, capture: Capture, copied: Sequence[Tensor], lengths: Tensor | None, carried: Carried
    ) -> list[Any]:
        stream = self._module.current_stream()
        if self._latest is not None and self._latest != stream:
            stream.wait_stream(self._latest)  # which may still be using the graphs' memory
        self._latest = stream
        for target, source in zip(capture.inputs, copied, strict=True):
            target.copy_(source)
        known, capture.known = capture.known, ()  # unknown, if this is interrupted
        for index, (target, value) in enumerate(zip(capture.carried, carried.values, strict=True)):
            if not (known and torch.equal(known[index], value)):
                target.copy_(value.pin_memory(), non_blocking=True)
        if capture.refresh is not None:
            try:
                capture.refresh(capture.graph, lengths)
            except ExecutorError as error:
                raise _StaleError(error) from None
        capture.graph.replay()
        capture.known = carried.advance(carried.values)
        # The next replay overwrites the graph's own.
        return [each.clone() if isinstance(each, Tensor) else each for each in capture.outputs]
