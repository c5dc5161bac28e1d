"""The processes behind a figure.

The client has a process of its own, as each server has, so that no peer runs with another's threads, heap or imports.
A process ends when its pipe closes, so none outlives the run.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.peers import PEERS
from benchmarks.relay import relay
from benchmarks.workloads import Samples, Session, Workload

# Far more than any turn needs. It turns a hang into an error.
PATIENCE_SECONDS = 180


@dataclass(frozen=True)
class Setup:
    peer: str
    replicas: int = 1
    # Seconds each way through the relay. None means no relay.
    delay: float | None = None


class Child:
    """A process that runs `main(pipe, *args)`."""

    def __init__(self, name: str, main: Callable[..., None], *args: object) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=run_until_closed, args=(main, far_end, *args), name=name)
        self.process.start()
        far_end.close()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *error: object) -> None:
        self.pipe.close()
        self.process.join(timeout=10)
        self.process.kill()
        self.process.join()

    def receive(self) -> Any:
        if not self.pipe.poll(PATIENCE_SECONDS):
            raise ChildProcessError(f"{self.process.name} did not answer in {PATIENCE_SECONDS} s")
        try:
            return self.pipe.recv()
        except EOFError:
            raise ChildProcessError(f"{self.process.name} failed") from None


def run_until_closed(main: Callable[..., None], pipe: Connection, *args: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    with suppress(BrokenPipeError, EOFError):
        main(pipe, *args)


def listen(pipe: Connection, serve: Callable[[], AbstractContextManager[str]]) -> None:
    with serve() as address:
        pipe.send(address)
        pipe.poll(None)


def take_turns(pipe: Connection, peer: str, server_pid: int) -> None:
    connect = PEERS[peer].client_class()  # Imports while the servers do.
    session = Session(partial(connect, pipe.recv()), server_pid)
    try:
        session.clients(1)
        pipe.send("connected")
        while True:
            pipe.send(pipe.recv().turn(session))
    finally:
        session.close()


@contextmanager
def rig(setup: Setup) -> Iterator[Callable[[Workload], Samples]]:
    """Starts the servers and the client, and yields a function that gives the client one turn at a workload."""
    with ExitStack() as stack:

        def start(role: str, main: Callable[..., None], *args: object) -> Child:
            return stack.enter_context(Child(f"the {setup.peer} {role}", main, *args))

        servers = [start("server", listen, PEERS[setup.peer].serve) for _ in range(setup.replicas)]
        client = start("client", take_turns, setup.peer, servers[0].process.pid)
        addresses = [server.receive() for server in servers]
        if setup.delay is not None:
            (address,) = addresses
            addresses = [start("relay", listen, partial(relay, address, setup.delay)).receive()]
        client.pipe.send(addresses if setup.replicas > 1 else addresses[0])
        client.receive()

        def signal_pollers(number: int) -> None:
            """A peer that polls while it is idle would take a core from whoever has the next turn."""
            for child in (client, *servers) if PEERS[setup.peer].polls_when_idle else ():
                with suppress(ProcessLookupError):
                    os.kill(child.process.pid, number)

        def turn(workload: Workload) -> Samples:
            signal_pollers(signal.SIGCONT)
            client.pipe.send(workload)
            samples: Samples = client.receive()
            signal_pollers(signal.SIGSTOP)
            return samples

        stack.callback(signal_pollers, signal.SIGCONT)
        yield turn
