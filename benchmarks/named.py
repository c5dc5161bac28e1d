"""Times publishing a named value, and counts its bytes and memory. Prints Markdown. Linux only.

The row `link` runs in a network namespace of its own, shaped to 1 Gbit/s, so it needs root, `unshare`, `ip` and `tc`.
"""

import argparse
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import packcall
from benchmarks.relay import in_background
from benchmarks.rig import Child, listen
from packcall._values.manifest import hash_of
from packcall_server import Registry, Server

MIB = 2**20
TENSORS = 64
KEPT = 2
SHAPING = "ip link set lo up mtu 1500 && tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 20ms"

State = dict[str, np.ndarray]


def weights(size: int) -> State:
    random, elements = np.random.default_rng(0), size // TENSORS // 2
    return {str(n): random.standard_normal(elements, np.float32).astype(ml_dtypes.bfloat16) for n in range(TENSORS)}


def change(state: State, seed: int) -> None:
    """1% of the elements get new bits, unrelated to the old. A training step's compress better."""
    random = np.random.default_rng(seed)
    for tensor in state.values():
        positions = random.choice(tensor.size, tensor.size // 100, replace=False)
        tensor.view(np.uint16)[positions] ^= random.integers(1, 2**16, len(positions), np.uint16)


@contextmanager
def serve() -> Iterator[str]:
    with Server(Registry(), listen="127.0.0.1:0", keep_versions=KEPT, max_stored_bytes=2**40) as server:
        yield server.address


@contextmanager
def connected() -> Iterator[tuple[packcall.Client, int]]:
    with Child("the server", listen, serve) as child, packcall.connect(child.receive(), shared_memory=False) as client:
        client.named("warm").publish(np.zeros(MIB, np.uint8))
        yield client, child.process.pid


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def report(what: str, figures: str, ratio: float, relation: str, bound: float) -> None:
    is_met = ratio < bound if relation == "<" else ratio >= bound
    print(f"| {what} | {figures} | {ratio:.3g} | {relation} {bound} | {'met' if is_met else 'MISSED'} |", flush=True)


def link(size: int, rounds: int) -> None:
    def carried() -> int:
        return int(re.search(r"lo: *(\d+)", Path("/proc/net/dev").read_text())[1])

    state, full, delta, sent = weights(size), [], [], []
    with connected() as (client, _):
        policy = client.named("policy")
        policy.publish(state, delta=True)
        for seed in range(KEPT + rounds):
            change(state, seed)
            before = carried()
            delta.append(seconds(partial(policy.publish, state, delta=True)))
            sent.append(carried() - before)
        assert all(tensor.tobytes() == state[key].tobytes() for key, tensor in policy.fetch(keys=["0", "63"]).items())
        full = [seconds(partial(policy.publish, state)) for _ in range(rounds)]
    slow, quick = statistics.median(full), statistics.median(delta[KEPT:])
    report("bytes on the link for a delta / the value's", f"{max(sent):,} of {size:,}", max(sent) / size, "<", 0.02)
    # Until old versions are dropped, each new one is on memory that the system has yet to touch.
    figures = f"{slow:.2f} s, {quick:.2f} s; the first {KEPT} deltas {statistics.fmean(delta[:KEPT]):.2f} s"
    report("time at 1 Gbit/s: full publish / delta", figures, slow / quick, "≥", 5)


def full(size: int, rounds: int) -> None:
    state, refs, samples = weights(size), [], []
    with connected() as (client, _):
        for _ in range(rounds):
            put = seconds(lambda: refs.append(client.put(state)))
            digest = seconds(lambda: [hash_of(tensor.view(np.uint8)) for tensor in state.values()])
            samples.append((seconds(partial(client.named("policy").publish, state)), put, digest))
            # As a publish does, each put goes beside the last few, so it cannot have their memory.
            if len(refs) > KEPT:
                refs.pop(0).release()
    publish, put, digest = map(statistics.median, zip(*samples, strict=True))
    figures = f"{publish:.2f} s, {put:.2f} s + {digest:.2f} s"
    report("time on loopback: full publish / put and digest", figures, publish / (put + digest), "<", 1.5)


class CuttingRelay:
    """Counts the bytes that go to the server, and closes every connection once, when they reach `cut_at`."""

    def __init__(self, address: str, cut_at: int) -> None:
        self.carried = 0
        self._cut_at = cut_at
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        in_background(partial(self._accept, int(address.rpartition(":")[2])))

    def _accept(self, port: int) -> None:
        while True:
            near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            self._sockets += near, far
            in_background(partial(self._carry, near, far, counts=True))
            in_background(partial(self._carry, far, near, counts=False))

    def _carry(self, source: socket.socket, sink: socket.socket, counts: bool) -> None:
        with suppress(OSError):
            while data := source.recv(MIB):
                with self._lock:
                    before, self.carried = self.carried, self.carried + len(data) * counts
                    for each in self._sockets if before < self._cut_at <= self.carried else ():
                        each.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)


def cut(size: int, rounds: int) -> None:
    with Child("the server", listen, serve) as child:
        relay = CuttingRelay(child.receive(), size * 3 // 4)
        with packcall.connect(relay.address, shared_memory=False, direct=False) as client:
            client.named("policy").publish(weights(size))
    figures = f"{relay.carried:,} of {size:,}"
    report("bytes of an upload cut at 75% / the value's", figures, relay.carried / size, "<", 1.2)


def memory_of(pid: int) -> int:
    """A version is a file in memory, which no process's resident size counts unless it is mapped."""
    files = {}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if "memfd:" in str(descriptor.readlink()):
                status = descriptor.stat()
                files[status.st_ino] = 512 * status.st_blocks  # A file may have several descriptors.
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) + sum(files.values())


def memory(size: int, rounds: int) -> None:
    state, samples, is_over = weights(size), [], threading.Event()
    with connected() as (client, pid):

        def sample() -> None:
            while not is_over.wait(0.005):
                samples.append(memory_of(pid))

        in_background(sample)
        for step in range(KEPT + 4):
            change(state, step)
            client.named("policy").publish(state, delta=step > KEPT)
        is_over.set()
    allowed = (KEPT + 1) * size
    figures = f"{max(samples):,} of {allowed:,}"
    report(f"peak server memory / {KEPT} kept versions and one arriving", figures, max(samples) / allowed, "<", 1.1)


def growth(size: int, rounds: int) -> None:
    def milliseconds(client: packcall.Client, names: list[str]) -> float:
        return 1000 * statistics.median(seconds(partial(client.named(name).publish, 0)) for name in names)

    for what, names in (("names", list(map(str, range(10_000)))), ("kept versions", ["policy"] * 1000)):
        server = Server(Registry(), listen="127.0.0.1:0", keep_versions=1000)
        with server, packcall.connect(server.address) as client:
            first, *_, last = (milliseconds(client, part.tolist()) for part in np.array_split(names, 10))
        figures = f"{last:.2f} ms, {first:.2f} ms"
        report(f"a small publish: the last tenth of {len(names):,} {what} / the first", figures, last / first, "<", 1.5)


ROWS = {row.__name__: row for row in (link, full, cut, memory, growth)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.named", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--mib", type=int, default=1024, help="the value's size")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        print(
            f"| {options.mib} MiB of bfloat16, 1% changed | figures | ratio | target | |\n{'| --- ' * 5}|", flush=True
        )
    for name in options.only:
        if name == "link" and not options.inside:
            again = [sys.executable, "-m", "benchmarks.named", *sys.argv[1:], "--inside", "--only", name]
            subprocess.run(["unshare", "--net", "sh", "-c", f'{SHAPING} && exec "$@"', "sh", *again], check=True)
        else:
            ROWS[name](options.mib * MIB, options.rounds)


if __name__ == "__main__":
    main()
