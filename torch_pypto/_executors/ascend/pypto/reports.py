"""Reads the files that PyPTO's cost model leaves."""

import json
import mmap
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...._runtime.timeline import Lane, Level, Span, Timeline

CYCLES_PER_MICROSECOND = 1800

_RESULTS = "CostModelSimulationOutput/_simulate."
_CORES = {"AIC": "cube cores", "AIV": "vector cores"}
_PHASES = {
    "Dispatch": ("dispatch", Level.DISPATCH),
    "PollingCore": ("poll", Level.SCHEDULER),
    "Resolving": ("resolve", Level.SCHEDULER),
}
_NO_ORCHESTRATION = "no data. The cost model does not time the AI CPU that builds the task graph."

Key = tuple[int, int]  # a batch of tasks, and a task in it


class _Task(NamedTuple):
    root: str
    call: int
    successors: list[Key]


class Tasks(NamedTuple):
    """What the AI CPU has to schedule, and in how many task graphs it builds that."""

    tasks: int = 0
    graphs: int = 0

    def plus(self, other: "Tasks") -> "Tasks":
        return Tasks(self.tasks + other.tasks, self.graphs + other.graphs)


def total_cycles(folder: Path) -> int:
    report = (folder / f"{_RESULTS}stat.report.txt").read_text()
    return int(re.findall(r"Total Cycles\.*: *(\d+)", report)[0])


def _graph(folder: Path) -> dict[Key, _Task]:
    tasks = {}
    heading, *lines = (folder / "dyn_topo.txt").read_text().splitlines()
    first_successor = heading.split(",").index("successors")
    for line in lines:
        batch, task, _, root, call, *_ = fields = line.split(",")
        rest = fields[first_successor:]
        successors = [(int(batch), int(each)) for each in rest if each]
        tasks[int(batch), int(task)] = _Task(root, int(call), successors)
    return tasks


def tasks(folder: Path) -> Tasks:
    graph = _graph(folder)
    return Tasks(len(graph), len({batch for batch, _ in graph}))


def _labels(folder: Path, roots: Iterable[str]) -> dict[tuple[str, int], str]:
    """The semantic label of each call. The file is huge, so only its roots are read."""
    labels = {}
    with (
        (folder / "program.json").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        for root in roots:
            inside = text.find(f'\n   "hash": "{root}"'.encode())
            start, end = text.rfind(b"\n  {", 0, inside), text.find(b"\n  }", inside)
            for call in json.loads(text[start:end] + b"}")["operations"]:
                labels[root, call["opmagic"]] = call.get("semantic_label", {}).get("label")
    return labels


def _span(lane: Lane, name: str, start: int, end: int, level: Level = Level.CORES) -> Span:
    return Span(lane, name, start / CYCLES_PER_MICROSECOND, end / CYCLES_PER_MICROSECOND, level)


def _scheduler_spans(folder: Path) -> Iterator[Span]:
    """A scheduler polls without a break, so polls that touch are joined."""
    trace = json.loads((folder / f"{_RESULTS}pefetto.trace.json").read_bytes())
    found = sorted(
        (event["pid"], kind, event["ts"], event["ts"] + event["dur"])
        for event in trace["traceEvents"]
        if event["ph"] == "X" and (kind := event["name"].partition("_")[0]) in _PHASES
    )
    joined: list[tuple[int, str, int, int]] = []
    for pid, kind, start, end in found:
        if kind == "PollingCore" and joined and joined[-1][:2] == (pid, kind):
            start = joined.pop()[2] if start <= joined[-1][3] + 1 else start
        joined.append((pid, kind, start, end))
    for pid, kind, start, end in joined:
        name, level = _PHASES[kind]
        yield _span(Lane("schedulers", pid - found[0][0]), name, start, end, level)


def timeline(folder: Path, title: str, level: Level) -> Timeline:
    """Tasks are named by their stage. Cores are read at any level."""
    graph = _graph(folder)
    labels = _labels(folder, {task.root for task in graph.values()})
    cores = json.loads((folder / f"{_RESULTS}swim.json").read_bytes())
    spans: dict[Key, Span] = {}
    lanes = []
    for kind, group in _CORES.items():
        for number, core in enumerate(core for core in cores if core["coreType"] == kind):
            lanes.append(Lane(group, number))
            for run in core["tasks"]:
                key = run["seqNo"], run["taskId"]
                name = labels.get(graph[key][:2]) or "other"
                spans[key] = _span(lanes[-1], name, run["execStart"], run["execEnd"])

    def waiting_for(key: Key) -> Iterator[Key]:
        """Looks through the hubs, which join dependencies and run on no core."""
        for successor in graph[key].successors:
            yield from [successor] if successor in spans else waiting_for(successor)

    gaps = {Level.ORCHESTRATION: _NO_ORCHESTRATION}
    found = Timeline(title, list(spans.values()), gaps=gaps, cores=lanes)
    if level >= Level.DISPATCH:
        found.edges = [(spans[a], spans[b]) for a in spans for b in dict.fromkeys(waiting_for(a))]
        found.spans += _scheduler_spans(folder)
    return found
