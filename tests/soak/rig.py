"""The soak test's processes, and the faults that it deals them.

The first server and the first process of clients are never ended, so that their memory can be followed throughout.
"""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.soak.relay import CrowdRelay
from tests.support import ROOT, ServerProcess

# Each client has threads of gRPC's. With hundreds of those, a process does little but hand the global lock around.
_CLIENTS_PER_PROCESS = 16
# Longer than an operation may take, so that a job which is not found was lost.
_JOB_SECONDS = 100


class ClientProcess:
    def __init__(self, count, seed, pause, addresses, http_address, log):
        # Otherwise a server's one loop would get no more of the cores than each of the clients' many threads.
        command = ["nice", sys.executable, "-m", "tests.soak.clients", *map(str, (count, seed, pause)), *addresses]
        # grpcio's fork handlers abort some children of a process whose other threads are opening or closing channels.
        environment = {**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "0", "SOAK_HTTP": http_address}
        with open(log, "ab") as errors:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, cwd=ROOT, env=environment
            )
        self.pid = self.process.pid
        self.was_killed = False
        self.progress = {"done": {}, "bytes": 0}
        self.reports = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def kill(self):
        self.was_killed = True
        self.process.kill()
        self.wait(60)

    def wait(self, seconds):
        self.process.wait(seconds)
        self._reader.join()

    def _read(self):
        for line in self.process.stdout:
            # A killed process may leave half a line.
            if line.endswith(b"\n"):
                report = json.loads(line)
                if report["kind"] == "progress":
                    self.progress = report
                else:
                    self.reports.append(report)


class Rig(contextlib.ExitStack):
    """Two servers on one store, each behind a relay, and the clients of both."""

    def __init__(self, folder, clients, rate, seed):
        super().__init__()
        self.folder = Path(folder)
        self.journal = self.folder / "journal"
        # Short, so that leases expire during the run, but not so short that renewing them is most of the load.
        self.lease_seconds = max(10, clients // 6)
        self.problems = []
        # The name of each fault, and when it began and ended.
        self.faults = []
        self.all_clients = []
        self._pause = clients / rate
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        processes = max(2, -(-clients // _CLIENTS_PER_PROCESS))
        self._shares = [len(range(index, clients, processes)) for index in range(processes)]
        self._faults = itertools.cycle(
            [self.cut_link, self.kill_clients, self.restart_server, self.cut_link, self.kill_server]
        )

    def start(self):
        self.servers = [self._new_server() for _ in range(2)]
        self._relays = [CrowdRelay(server.address, server.direct_address) for server in self.servers]
        self.clients = [self._new_clients(share) for share in self._shares]

    def deal_fault(self):
        fault, began = next(self._faults), time.time()
        fault()
        self.faults.append((fault.__name__, began, time.time()))

    def cut_link(self):
        self._random.choice(self._relays).cut_after_freezing(self._random.uniform(0, 0.5))

    def kill_clients(self):
        index = self._random.randrange(1, len(self.clients))
        self.clients[index].kill()
        self.clients[index] = self._new_clients(self._shares[index])

    def restart_server(self):
        if status := self.servers[1].stop():
            self.problems.append(f"a server exited with {status} on SIGTERM")
        self._replace_server()

    def kill_server(self):
        self.servers[1].stop(signal.SIGKILL)
        self._replace_server()

    def _replace_server(self):
        old = self.servers[1]
        self.servers[1] = self._new_server("--listen", old.address, "--direct-listen", old.direct_address)

    def _new_server(self, *flags):
        arguments = ["tests.soak.served", "--lease-seconds", self.lease_seconds, *flags]
        arguments += ["--store", self.folder / "store", "--job-seconds", _JOB_SECONDS, "--http", "127.0.0.1:0"]
        log = self.folder / f"server-{next(self._numbers)}.log"
        server = ServerProcess([*arguments, "--metrics", "127.0.0.1:0"], log, {"SOAK_JOURNAL": str(self.journal)})
        self.callback(server.stop, signal.SIGKILL)
        return server.wait_until_ready()

    def _new_clients(self, count):
        addresses = [relay.address for relay in self._relays]
        http_address = re.search(r"http://([\d.:]+)", self.servers[0].log)[1]
        log = self.folder / "clients.log"
        process = ClientProcess(count, self._random.random(), self._pause, addresses, http_address, log)
        self.callback(process.process.kill)
        self.all_clients.append(process)
        return process
