"""Workloads for what a median of one caller does not show."""

import statistics
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks.workloads import Samples, Session, at_once, distinct_floats, expect, repeat, timed


@dataclass(frozen=True)
class AddOnLoop:
    """Timed inside one coroutine, as an asyncio program makes its calls."""

    name: str
    calls: int

    def turn(self, session: Session) -> Samples:
        return {self.name: session.client.time_adds(self.calls)}


@dataclass(frozen=True)
class AddBeside:
    """The 99th percentile of `add`, while a thread of the same client keeps the server at something else."""

    name: str
    load: Literal["nothing", "transfer", "python"]
    calls: int

    def turn(self, session: Session) -> Samples:
        client, is_over = session.client, threading.Event()
        array = distinct_floats(64 << 20)
        loads: dict[str, Callable[[], object]] = {
            "nothing": is_over.wait,
            "transfer": lambda: client.echo(array),
            "python": lambda: client.call("spin", 0.2),
        }

        def keep_loading() -> None:
            while not is_over.is_set():
                loads[self.load]()

        loader = threading.Thread(target=keep_loading)
        loader.start()
        try:
            seconds = repeat(lambda: timed(client.add, 1, 2)[0], self.calls)
        finally:
            is_over.set()
            loader.join()
        return {self.name: [statistics.quantiles(seconds, n=100)[-1]]}


@dataclass(frozen=True)
class AddFromThreads:
    """Seconds for each call, when this many threads share one client."""

    name: str
    threads: int
    calls: int

    def turn(self, session: Session) -> Samples:
        clients, numbers = [session.client] * self.threads, range(self.calls // self.threads)
        at_once(clients, lambda client, index: client.call("nap", 0.05))
        seconds, sums = at_once(clients, lambda client, index: [client.add(index, number) for number in numbers])
        expect(sums == [[index + number for number in numbers] for index in range(self.threads)], "wrong sums")
        return {self.name: [seconds / (self.threads * len(numbers))]}


@dataclass(frozen=True)
class EchoValue:
    """An echo of `make(size)` through the function of this name."""

    name: str
    function: str
    make: Callable[[int], object]
    size: int
    calls: int

    def turn(self, session: Session) -> Samples:
        value = self.make(self.size)

        def once() -> float:
            seconds, result = timed(session.client.call, self.function, value)
            expect(result == value, "the value differs")
            return seconds

        return {self.name: repeat(once, self.calls)}


def ints(count: int) -> list[int]:
    return list(range(count))


_START = """
import sys, time
start = time.perf_counter()
import packcall
imported = time.perf_counter()
assert packcall.connect(sys.argv[1]).call("add", 1, 2) == 3
print(imported - start, time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Start:
    """In a new interpreter."""

    def turn(self, session: Session) -> Samples:
        output = subprocess.run([sys.executable, "-c", _START, session.client.address], capture_output=True, check=True)
        imported, called = map(float, output.stdout.split())
        return {"`import packcall`": [imported], "that, and a first call": [called]}
