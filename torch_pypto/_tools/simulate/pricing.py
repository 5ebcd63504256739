"""A workload's modelled cycles beside its streaming floor."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..._executors.ascend.npu.chips import CUBE_CORES, DEFAULT_CHIP
from ..._executors.ascend.pypto import cost_model
from ..._executors.ascend.pypto.reports import CYCLES_PER_MICROSECOND, Tasks
from ..._runtime.timeline import Level, Timeline
from .workload import Workload

_BYTES_PER_CYCLE = 32  # for each cube core: 1.38 TB/s with 24
_PRODUCTS_PER_CYCLE = 4096  # for each cube core, in 16 bits
_MEASURED_BYTES_PER_CYCLE = 1_236_000 / CYCLES_PER_MICROSECOND  # pypto-lib's copy on a card


class Stage(NamedTuple):
    """`cycles` run from the end of the stage before to the end of this one's last task."""

    name: str
    cycles: int
    floor_cycles: int


def _capped(stages: list[Stage]) -> int:
    return sum(max(stage.cycles, stage.floor_cycles) for stage in stages)


@dataclass(frozen=True)
class Simulation:
    """Of one layer, or of one of each kind."""

    workload: Workload
    stages: list[Stage]
    timeline: Timeline
    bytes_per_cycle: int
    layer_cycles: int  # of all the layers, each capped
    layer_floors: int
    tasks: Tasks

    @property
    def cycles(self) -> int:
        return sum(stage.cycles for stage in self.stages)

    @property
    def floor_cycles(self) -> int:
        return sum(stage.floor_cycles for stage in self.stages)

    @property
    def capped_cycles(self) -> int:
        """The model does not limit the memory's bandwidth. Here no stage beats its own floor."""
        return _capped(self.stages)

    @property
    def layers(self) -> int:
        return sum(each.layers for each in (self.workload, *self.workload.others))

    @property
    def ms_per_token(self) -> float | None:
        """Every layer's capped cycles over its floor, and all bytes at the measured rate."""
        if not self.workload.whole or self.workload.stage_products:
            return None
        size = self.layer_floors * self.bytes_per_cycle + self.workload.head_bytes
        streaming = size / min(self.bytes_per_cycle, _MEASURED_BYTES_PER_CYCLE)
        return (self.layer_cycles - self.layer_floors + streaming) / CYCLES_PER_MICROSECOND / 1000

    def figures(self) -> dict[str, Any]:
        return {
            "modelled": True,
            "cycles": self.cycles,
            "floor_cycles": self.floor_cycles,
            "ratio": self.cycles / self.floor_cycles,
            "capped_cycles": self.capped_cycles,
            "tasks": self.tasks.tasks,
            "task_graphs": self.tasks.graphs,
            "stages": [stage._asdict() for stage in self.stages],
            "layers": self.layers,
            "ms_per_token": self.ms_per_token,
        }


def _end_of(label: str, timeline: Timeline) -> int:
    last = max(span.end for span in timeline.spans if span.name == label)
    return round(last * CYCLES_PER_MICROSECOND)


def _stages(workload: Workload, ends: list[int], cores: int) -> list[Stage]:
    stages: list[Stage] = []
    reached = 0
    for (name, size), last in zip(workload.stage_bytes.items(), ends, strict=True):
        end = max(last, reached)
        streaming = -(-size // (_BYTES_PER_CYCLE * cores))
        multiplying = workload.stage_products.get(name, 0) // (_PRODUCTS_PER_CYCLE * cores)
        stages.append(Stage(name, end - reached, max(streaming, multiplying)))
        reached = end
    return stages


def _price(
    workload: Workload, level: Level, keep: cost_model.Keep | None, cores: int
) -> tuple[list[Stage], Timeline, Tasks]:
    timeline, cycles, tasks = Timeline(""), 0, Tasks()
    ends, keeps = [], [keep] * len(workload.kernels)
    if keep is not None and workload.by_kernel:  # several may be of one op
        keeps = [_within(keep, name) for name in workload.stage_bytes]
    for kernel, kept in zip(workload.kernels, keeps, strict=True):
        spec = replace(kernel.spec, cube_cores=cores)
        price = cost_model.price(kernel._replace(spec=spec), level, kept)
        timeline.extend(price.timeline, cycles / CYCLES_PER_MICROSECOND)
        cycles, tasks = cycles + price.cycles, tasks.plus(price.tasks)
        ends.append(cycles)
    if not workload.by_kernel:
        ends = [*(_end_of(name, timeline) for name in list(workload.stage_bytes)[:-1]), cycles]
    return _stages(workload, ends, cores), timeline, tasks


def _within(keep: cost_model.Keep, name: str) -> cost_model.Keep:
    keep.folder.mkdir(exist_ok=True)
    return keep._replace(folder=keep.folder / name)


def simulate(
    workload: Workload,
    title: str,
    level: Level = Level.OFF,
    keep: cost_model.Keep | None = None,
    chip: str = DEFAULT_CHIP,
) -> Simulation:
    """A kernel starts in the cycle in which the one before ends: a launch itself is not priced."""
    cores = CUBE_CORES[chip]
    title += "" if chip == DEFAULT_CHIP else f", on the {cores} cube cores of an {chip}"
    timeline, layer_cycles = Timeline(f"{title}: {cost_model.CAVEAT}"), 0
    stages, floors, tasks = list[Stage](), 0, Tasks()
    for each in (workload, *workload.others):
        kept = _within(keep, each.kind) if keep is not None and each.kind else keep
        own, spans, more = _price(each, level, kept, cores)
        timeline.extend(spans, sum(stage.cycles for stage in stages) / CYCLES_PER_MICROSECOND)
        stages += [x._replace(name=f"{each.kind}: {x.name}") if each.kind else x for x in own]
        layer_cycles += each.layers * _capped(own)
        floors += each.layers * sum(stage.floor_cycles for stage in own)
        tasks = tasks.plus(more)
    return Simulation(
        workload, stages, timeline, _BYTES_PER_CYCLE * cores, layer_cycles, floors, tasks
    )
