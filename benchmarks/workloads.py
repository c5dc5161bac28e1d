"""What a client does in one turn.

A turn warms up, then measures. Making the input, checking the result and freeing it are outside the timed part.
"""

import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from benchmarks.peers import Array

T = TypeVar("T")

# The measurements of one turn, by the name of what was measured.
Samples: TypeAlias = dict[str, list[float]]


class Session:
    """A process's clients, which stay connected from one turn to the next."""

    def __init__(self, connect: Callable[[], Any], server_pid: int) -> None:
        self.server_pid = server_pid
        self._connect = connect
        self._clients: list[Any] = []

    @property
    def client(self) -> Any:
        return self.clients(1)[0]

    def clients(self, count: int) -> list[Any]:
        while len(self._clients) < count:
            self._clients.append(self._connect())
        return self._clients[:count]

    def close(self) -> None:
        for client in self._clients:
            client.close()


class Workload(Protocol):
    def turn(self, session: Session) -> Samples: ...


class WrongResult(Exception):
    pass


def expect(right: object, what: str) -> None:
    if not right:
        raise WrongResult(what)


def timed(function: Callable[..., T], *args: object) -> tuple[float, T]:
    start = perf_counter()
    result = function(*args)
    return perf_counter() - start, result


def repeat(once: Callable[[], float], calls: int, warm_up: bool = True) -> list[float]:
    """The other peers have run since this one's last turn, so it first makes a tenth as many calls again."""
    for _ in range(max(1, calls // 10) if warm_up else 0):
        once()
    return [once() for _ in range(calls)]


def at_once(clients: Sequence[Any], job: Callable[[Any, int], T]) -> tuple[float, list[T]]:
    """Runs `job(client, index)` in one thread for each client, and times the lot."""
    with ThreadPoolExecutor(len(clients)) as threads:
        return timed(lambda: list(threads.map(job, clients, itertools.count())))


def distinct_floats(nbytes: int) -> Array:
    return np.arange(nbytes // 4, dtype=np.uint32).view(np.float32)


def alter(array: Array) -> None:
    """Changes every page, so that bytes left in a reused buffer cannot pass for the next answer."""
    array.view(np.uint32)[::1024] += 1


def expect_same(result: Array, sent: Array) -> None:
    expect(result.dtype == sent.dtype and result.shape == sent.shape, f"got {result.dtype} {result.shape}")
    block = 2**16  # A large temporary would disturb the heap that the next call uses.
    for begin in range(0, sent.size, block):
        part = slice(begin, begin + block)
        expect(np.array_equal(result[part].view(np.uint32), sent[part].view(np.uint32)), f"elements {part} differ")


@dataclass(frozen=True)
class Add:
    name: str
    calls: int

    def turn(self, session: Session) -> Samples:
        add = session.client.add

        def once() -> float:
            seconds, result = timed(add, 1, 2)
            expect(result == 3, f"1 + 2 gave {result!r}")
            return seconds

        return {self.name: repeat(once, self.calls)}


@dataclass(frozen=True)
class Echo:
    name: str
    nbytes: int
    calls: int
    in_place: bool = False
    # Off where one call takes seconds, and a warm-up changes nothing but the length of the run.
    warm_up: bool = True

    def turn(self, session: Session) -> Samples:
        array = distinct_floats(self.nbytes)
        out = np.empty_like(array) if self.in_place else None
        echo = session.client.echo if out is None else partial(session.client.echo_into, out=out)

        def once() -> float:
            alter(array)
            seconds, result = timed(echo, array)
            expect_same(result if out is None else out, array)
            return seconds

        return {self.name: repeat(once, self.calls, self.warm_up)}


@dataclass(frozen=True)
class EchoDict:
    name: str
    tensors: int
    nbytes_each: int
    calls: int

    def turn(self, session: Session) -> Samples:
        whole = distinct_floats(self.tensors * self.nbytes_each)
        sent = {f"layer{index}.weight": part.copy() for index, part in enumerate(np.split(whole, self.tensors))}

        def once() -> float:
            for tensor in sent.values():
                alter(tensor)
            seconds, result = timed(session.client.echo, sent)
            expect(list(result) == list(sent), "the keys differ")
            for key, tensor in sent.items():
                expect_same(result[key], tensor)
            return seconds

        return {self.name: repeat(once, self.calls)}


@dataclass(frozen=True)
class AddFromMany:
    """Seconds until every client has made its calls."""

    name: str
    clients: int
    calls_each: int

    def turn(self, session: Session) -> Samples:
        clients, numbers = session.clients(self.clients), range(self.calls_each)
        at_once(clients, lambda client, index: client.add(index, 0))
        seconds, sums = at_once(clients, lambda client, index: [client.add(index, number) for number in numbers])
        expect(sums == [[index + number for number in numbers] for index in range(self.clients)], "wrong sums")
        return {self.name: [seconds]}


@dataclass(frozen=True)
class Sleep:
    """Seconds for each call, with threads that share one client and outnumber what the replicas can run."""

    name: str
    seconds: float
    threads: int
    calls: int

    def turn(self, session: Session) -> Samples:
        sleep = partial(session.client.call, "sleep", self.seconds)
        with ThreadPoolExecutor(self.threads) as threads:
            list(threads.map(sleep, range(self.threads)))
            seconds, tags = timed(lambda: list(threads.map(sleep, range(self.calls))))
        expect(tags == list(range(self.calls)), "a caller got another's answer")
        return {self.name: [seconds / self.calls]}


def sum_of_pages(array: Array) -> int:
    """A check of what arrived that is far quicker than its sending."""
    return int(array.view(np.uint32)[::1024].sum(dtype=np.uint64))


def pieces_of(array: Array, nbytes_each: int) -> Iterator[Array]:
    return iter(np.split(array, array.nbytes // nbytes_each))


@dataclass(frozen=True)
class Send:
    """Seconds to send an array one way: whole, or as a stream of pieces."""

    name: str
    nbytes: int
    nbytes_each: int | None = None

    def turn(self, session: Session) -> Samples:
        array = distinct_floats(self.nbytes)

        def once() -> float:
            alter(array)
            sent = pieces_of(array, self.nbytes_each) if self.nbytes_each else [array]
            seconds, total = timed(session.client.call, "sum_pages", sent)
            expect(total == sum_of_pages(array), "the sums differ")
            return seconds

        return {self.name: repeat(once, 2)}


@dataclass(frozen=True)
class UploadStream:
    """How far each end's peak memory grows, in bytes."""

    nbytes: int
    nbytes_each: int

    def turn(self, session: Session) -> Samples:
        array = distinct_floats(self.nbytes)
        client, server, total = peak_growth(session, "sum_pages", pieces_of(array, self.nbytes_each))
        expect(total == sum_of_pages(array), "the sums differ")
        return {"client streams": [client], "server is streamed": [server]}


@dataclass(frozen=True)
class Upload:
    """How far each end's peak memory grows, in bytes."""

    nbytes: int

    def turn(self, session: Session) -> Samples:
        array = distinct_floats(self.nbytes)
        client, server, checksum = peak_growth(session, "checksum", array)
        expect(checksum == zlib.crc32(array.data), "the checksums differ")
        return {"client sends": [client], "server receives": [server]}


@dataclass(frozen=True)
class Download:
    """How far each end's peak memory grows, in bytes."""

    nbytes: int

    def turn(self, session: Session) -> Samples:
        checksum = session.client.call("hold", self.nbytes)
        client, server, array = peak_growth(session, "take")
        expect(array.nbytes == self.nbytes, f"got {array.nbytes} bytes")
        expect(checksum == zlib.crc32(array.data), "the checksums differ")
        return {"server sends": [server], "client receives": [client]}


def peak_growth(session: Session, function: str, *args: object) -> tuple[int, int, Any]:
    """Makes one call. Returns the growth of the client's peak resident size, the server's, and the result."""
    session.client.add(1, 2)
    pids = os.getpid(), session.server_pid
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Lowers the peak to the present size.
    before = [peak_bytes(pid) for pid in pids]
    result = session.client.call(function, *args)
    client, server = (peak_bytes(pid) - start for pid, start in zip(pids, before, strict=True))
    return client, server, result


def peak_bytes(pid: int) -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024
