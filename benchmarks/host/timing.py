"""Interleaved timing. Bandwidth drifts within a minute, so only ratios within a round count."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from tqdm import trange

clock: Callable[[], float] = time.perf_counter


@dataclass(frozen=True)
class Contender:
    """`reset` is not timed, and undoes `run`."""

    run: Callable[[], object]
    reset: Callable[[], object] = lambda: None

    def seconds(self) -> float:
        start = clock()
        self.run()
        elapsed = clock() - start
        self.reset()
        return elapsed


@dataclass(frozen=True)
class Times:
    """Seconds for each round, by contender."""

    rounds: dict[str, list[float]]

    def quartiles_ms(self, name: str) -> list[float]:
        return [
            1e3 * value for value in statistics.quantiles(self.rounds[name], method="inclusive")
        ]

    def ratio(self, name: str, other: str) -> float | None:
        """The median over rounds of one's time divided by the other's."""
        if other not in self.rounds:
            return None
        pairs = zip(self.rounds[name], self.rounds[other], strict=True)
        return statistics.median(a / b for a, b in pairs)


def interleave(
    contenders: dict[str, Contender], rounds: int, title: str, repeats: int = 3
) -> Times:
    """A round gives each contender `repeats` calls in a row, and keeps their median."""
    times = Times({name: [] for name in contenders})
    for contender in contenders.values():
        contender.seconds()
    for _ in trange(rounds, desc=title, leave=False, disable=None):
        for name, contender in contenders.items():
            times.rounds[name].append(
                statistics.median(contender.seconds() for _ in range(repeats))
            )
    return times
