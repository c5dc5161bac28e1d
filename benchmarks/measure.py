"""Runs rows in interleaved rounds, so that a slow spell of the machine falls on every peer alike."""

import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.peers import PEERS
from benchmarks.rig import Setup, rig
from benchmarks.rows import Case, Figure, Row
from benchmarks.workloads import Samples, Workload


@dataclass(frozen=True)
class Spread:
    """The median of all of a figure's samples, and the lowest and highest of its rounds' medians."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, rounds: list[list[float]]) -> "Spread":
        medians = [statistics.median(samples) for samples in rounds]
        return cls(statistics.median(sample for samples in rounds for sample in samples), min(medians), max(medians))


@dataclass(frozen=True)
class Result:
    row: Row
    figures: dict[Figure, Spread]


class Rigs(ExitStack):
    """Starts each rig at its first turn, and stops them all on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._running: dict[Setup, Callable[[Workload], Samples]] = {}

    def turn(self, setup: Setup, workload: Workload) -> Samples:
        if setup not in self._running:
            self._running[setup] = self.enter_context(rig(setup))
            self.callback(self._running.pop, setup)
        return self._running[setup](workload)


def measure(rows: Iterable[Row], rounds: int | None) -> Iterator[Result]:
    """A row that fails has no figures, and does not stop the rest."""
    with Rigs() as kept:
        for row in rows:
            try:
                figures = measure_cases(row.cases, rounds or row.rounds, row.fresh, kept)
            except ChildProcessError as error:
                print(f"{row.title}: {error}", file=sys.stderr)
                figures = {}
                kept.close()
            yield Result(row, figures)


def measure_cases(cases: list[Case], rounds: int, fresh: bool, kept: Rigs) -> dict[Figure, Spread]:
    samples: dict[Figure, list[list[float]]] = defaultdict(list)
    order = list(cases)
    shuffler = random.Random(0)
    with Rigs() as for_row:
        for _ in range(rounds):
            for setup, workload in order:
                with Rigs() as for_turn:
                    rigs = for_turn if fresh else kept if PEERS[setup.peer].slow_to_start else for_row
                    for name, values in rigs.turn(setup, workload).items():
                        samples[setup.peer, name].append(values)
            shuffler.shuffle(order)  # Nobody always follows the same peer.
    return {figure: Spread.of(values) for figure, values in samples.items()}
