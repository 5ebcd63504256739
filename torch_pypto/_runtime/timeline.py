"""What ran where and when, whether modelled or measured."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple


class Level(enum.IntEnum):
    """How much a swimlane holds. Each level adds to the one before."""

    OFF = 0
    CORES = 1
    DISPATCH = 2
    SCHEDULER = 3
    ORCHESTRATION = 4


def as_level(value: object) -> Level:
    if isinstance(value, bool) or not isinstance(value, int) or value not in list(Level):
        raise ValueError(f"the swimlane level is 0, 1, 2, 3 or 4, not {value!r}")
    return Level(value)


class Lane(NamedTuple):
    """One core, scheduler or thread. Lanes of a `group` are drawn together."""

    group: str
    number: int


class Span(NamedTuple):
    """Times are in microseconds. A swimlane below `level` leaves the span out."""

    lane: Lane
    name: str
    start: float
    end: float
    level: Level = Level.CORES


@dataclass
class Timeline:
    """`edges` join a span to one that waited for it. `gaps` say what a level's source lacks.

    `cores` are shown even if they stayed idle.
    """

    title: str
    spans: list[Span] = field(default_factory=list)
    edges: list[tuple[Span, Span]] = field(default_factory=list)
    gaps: dict[Level, str] = field(default_factory=dict)
    cores: list[Lane] = field(default_factory=list)

    def at(self, level: Level) -> "Timeline":
        return Timeline(
            self.title,
            [span for span in self.spans if span.level <= level],
            self.edges if level >= Level.DISPATCH else [],
            {each: gap for each, gap in self.gaps.items() if each <= level},
            self.cores,
        )

    def extend(self, other: "Timeline", delay: float) -> None:
        moved = {s: s._replace(start=s.start + delay, end=s.end + delay) for s in other.spans}
        self.spans += moved.values()
        self.edges += [(moved[a], moved[b]) for a, b in other.edges]
        self.gaps |= other.gaps
        self.cores = other.cores

    def notes(self) -> list[str]:
        return [f"Level {level:d}: {gap}" for level, gap in sorted(self.gaps.items())]

    def lanes(self) -> dict[str, list[Lane]]:
        """By group, in the order in which the groups first appear."""
        groups: dict[str, set[Lane]] = {}
        for lane in (*self.cores, *(span.lane for span in self.spans)):
            groups.setdefault(lane.group, set()).add(lane)
        return {group: sorted(lanes) for group, lanes in groups.items()}
