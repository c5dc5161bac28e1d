"""Workloads for what a median of one caller does not show."""

import os
import resource
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from benchmarks.relay import Direction, relay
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
class AddApart:
    """With a pause before each call, as in a control loop, so that every thread has gone to sleep."""

    name: str
    pause: float
    calls: int

    def turn(self, session: Session) -> Samples:
        add = session.client.add

        def once() -> float:
            time.sleep(self.pause)
            seconds, result = timed(add, 1, 2)
            expect(result == 3, f"1 + 2 gave {result!r}")
            return seconds

        return {self.name: repeat(once, self.calls)}


def cpu_seconds(pid: int) -> float:
    """Of all its threads. The clock is the one that Linux's clock_getcpuclockid gives."""
    return time.clock_gettime(~pid << 3 | 2)


@dataclass(frozen=True)
class CpuAtRate:
    """The CPU seconds of both ends for each call."""

    name: str
    calls_a_second: int
    calls: int

    def turn(self, session: Session) -> Samples:
        add, pids = session.client.add, (os.getpid(), session.server_pid)
        add(1, 2)
        before, start = sum(map(cpu_seconds, pids)), time.perf_counter()
        for number in range(self.calls):
            time.sleep(max(0, start + number / self.calls_a_second - time.perf_counter()))
            expect(add(number, 1) == number + 1, "a wrong sum")
        return {self.name: [(sum(map(cpu_seconds, pids)) - before) / self.calls]}


@dataclass(frozen=True)
class Recovery:
    """Seconds until a 30 Hz loop is answered again, after its connections go silent while new ones work."""

    name: str
    most_seconds: float

    def turn(self, session: Session) -> Samples:
        answers: list[float] = []
        directions: list[Direction] = []
        with (
            relay(session.client.address, 0, directions) as address,
            closing(type(session.client)(address)) as client,
        ):
            add = client.add.options(latest=True, timeout=0.3)
            for direction in directions:
                direction.is_silent = True
            start = time.perf_counter()
            while not answers and time.perf_counter() - start < self.most_seconds:
                add.submit(1, 2).add_done_callback(lambda call: call.exception() or answers.append(time.perf_counter()))
                time.sleep(1 / 30)
        return {self.name: [answers[0] - start if answers else self.most_seconds]}


@contextmanager
def busy_threads(count: int, most_seconds: float) -> Iterator[None]:
    """They stop by themselves, since they may starve the thread that would stop them."""
    until = time.monotonic() + most_seconds

    def spin() -> None:
        while time.monotonic() < until:
            pass

    with ThreadPoolExecutor(count) as threads:
        for _ in range(count):
            threads.submit(spin)
        yield
        until = 0


@dataclass(frozen=True)
class IdleClients:
    """Clients that each hold a ref, in one process: at rest, and then beside four busy Python threads."""

    clients: int
    seconds: float

    def turn(self, session: Session) -> Samples:
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        with ExitStack() as clients:

            def connect() -> Any:
                return clients.enter_context(session.client.connect_again())

            refs = [connect().put(number) for number in range(self.clients)]
            time.sleep(2)
            before = time.process_time()
            time.sleep(self.seconds)
            idle = (time.process_time() - before) / self.seconds
            with busy_threads(4, 3 * self.seconds):
                time.sleep(self.seconds)
                first_call, result = timed(lambda: connect().call("add", 1, 2))
            expect(result == 3 and [ref.fetch() for ref in refs] == list(range(self.clients)), "a wrong result")
        return {"CPU in each idle second": [idle], "a new client's first call": [first_call]}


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
