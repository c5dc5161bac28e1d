"""Keyed calls to two replicas on one store, while their links are cut and the servers are killed.

    python -m tests.soak.keys --calls 10000

It fails if a function ran twice, a result is wrong, or a call ended unknown though no server was killed while it ran
there. Each run leaves a line in a file, which outlives the servers.
"""

import argparse
import asyncio
import collections
import concurrent.futures
import contextlib
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import packcall
from tests.jobs.served import lines
from tests.support import ServerProcess
from tests.support.relay import Relay

_CALLERS = 8
_CUT_SECONDS = 0.3


class Replica:
    def __init__(self, folder, name, direct):
        self._log = folder / f"{name}.log"
        self._flags = ["tests/jobs/served.py", "--store", folder / "store", "--direct" if direct else "--no-direct"]
        self.server = ServerProcess(self._flags, self._log).wait_until_ready()
        lane = self.server.direct_address
        self._flags += ["--listen", self.server.address, *(["--direct-listen", lane] if lane else [])]
        self.relay = Relay(self.server.address, sys.platform == "linux" and lane)

    def restart(self):
        self.server = ServerProcess(self._flags, self._log)
        self.server.wait_until_ready()

    def close(self):
        self.relay.__exit__()
        self.server.stop(signal.SIGKILL)


class Soak:
    def __init__(self, replicas, ledger, calls, kills):
        self.replicas, self.ledger, self.calls = replicas, ledger, calls
        self.outcomes = {}
        # By a call's number, when it began and ended. By a killed server's pid, the moments around its death.
        self.spans, self.deaths = {}, {}
        self.counts = collections.Counter()
        self.is_over = threading.Event()
        self._kill_at = [calls * (index + 1) // (kills + 1) for index in range(kills)]
        self._numbers = iter(range(calls))

    def cut(self):
        while not self.is_over.wait(random.uniform(0, 2 * _CUT_SECONDS)):
            random.choice(self.replicas).relay.cut()
            self.counts["cuts"] += 1

    def kill(self):
        for index, count in enumerate(self._kill_at):
            while len(self.outcomes) < count:
                if self.is_over.wait(0.01):
                    return
            replica = self.replicas[index % len(self.replicas)]
            pid, before = replica.server.pid, time.monotonic()
            replica.server.stop(signal.SIGKILL)
            self.deaths[pid] = before, time.monotonic()
            replica.restart()

    async def call(self, client):
        """With the blocking client, this never suspends."""
        is_async = isinstance(client, packcall.aio.Client)
        for number in self._numbers:
            note, began = client.function("note_with_pid").options(key=f"call {number}"), time.monotonic()
            while number not in self.outcomes:
                try:
                    outcome = note(self.ledger, str(number), number % 7 / 200, 20_000 if number % 50 == 0 else 1)
                    self.outcomes[number] = (await outcome if is_async else outcome)["label"]
                except packcall.Unavailable:
                    self.counts["refused, and tried again"] += 1
                    await asyncio.sleep(0.02) if is_async else time.sleep(0.02)
                except packcall.PackcallError as error:
                    self.outcomes[number] = error
            self.spans[number] = began, time.monotonic()

    def faults(self):
        ran_at = collections.defaultdict(list)
        for line in lines(self.ledger):
            label, pid = line.split()
            ran_at[int(label)].append(int(pid))
        for number in range(self.calls):
            outcome, pids = self.outcomes[number], ran_at[number]
            if len(pids) > 1:
                yield f"call {number} ran {len(pids)} times"
            if isinstance(outcome, packcall.OutcomeUnknown):
                self.counts["unknown, as their server was killed"] += 1
                began, ended = self.spans[number]
                deaths = [death for pid, death in self.deaths.items() if pid in pids or not pids]
                if not any(began <= after and before <= ended for before, after in deaths):
                    yield f"call {number} ended unknown, and its server was not killed: {outcome}"
            elif not pids or outcome != f"{number} {pids[0]}":
                yield f"call {number} ran at {pids}, and ended in {outcome!r}"


def run(folder, calls, kills, direct):
    """Return the faults, and counts of what happened."""
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(contextlib.closing(Replica(folder, name, direct))) for name in "ab"]
        soak = Soak(replicas, str(folder / "ledger"), calls, kills)
        addresses = [replica.relay.address for replica in replicas]
        client = stack.enter_context(packcall.connect(addresses, shared_memory=False, wait=120))

        async def call_on_a_loop():
            async with packcall.aio.connect(addresses, shared_memory=False, wait=120) as aio_client:
                await asyncio.gather(*(soak.call(aio_client) for _ in range(_CALLERS // 2)))

        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(_CALLERS))
        stack.callback(soak.is_over.set)
        dealers = [threads.submit(soak.cut), threads.submit(soak.kill)]
        works = [call_on_a_loop(), *(soak.call(client) for _ in range(_CALLERS // 2))]
        for caller in [threads.submit(asyncio.run, work) for work in works]:
            caller.result()
        soak.is_over.set()
        for dealer in dealers:
            dealer.result()
        faults = list(soak.faults())
        carried = sum((replica.relay.carried for replica in replicas), collections.Counter())
        soak.counts["seconds of the slowest call"] = round(max(end - began for began, end in soak.spans.values()))
        return faults, {"calls": calls, "kills": len(soak.deaths), **soak.counts, "bytes by link": dict(carried)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.keys", description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--kills", type=int, help="by default, one for each 1,000 calls, and at least two")
    parser.add_argument("--direct", action=argparse.BooleanOptionalAction, default=True, help="or over gRPC alone")
    arguments = parser.parse_args()
    kills = max(2, arguments.calls // 1000) if arguments.kills is None else arguments.kills
    with tempfile.TemporaryDirectory(prefix="packcall-keys-") as folder:
        faults, counts = run(Path(folder), arguments.calls, kills, arguments.direct)
    print(*(f"{name}: {count}" for name, count in counts.items()), *faults[:50], f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
