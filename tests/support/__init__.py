"""What the tests share: waiting for a condition, and servers in processes of their own."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MIB = 1 << 20


def wait_until(condition, seconds=20):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.01)
    return value


def on_link(client, link):
    """Return the client once its calls take this link. Until a lane is proven, they go by gRPC."""
    stats = []
    echo = client.function("packcall.fetch").options(on_stats=stats.append, timeout=30)
    wait_until(lambda: echo(None) or stats[-1].transport == link)
    return client


class ServerProcess:
    """`packcall serve` with these arguments, on a free port unless they name one."""

    def __init__(self, arguments, log, env=None):
        self._log = Path(log)
        command = [sys.executable, "-m", "packcall_server", "serve", "--listen", "127.0.0.1:0", *map(str, arguments)]
        with open(log, "wb") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, cwd=ROOT, env={**os.environ, **(env or {})}
            )
        self.pid = self.process.pid

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_until_ready(self):
        def announcement():
            assert self.process.poll() is None, self.log
            return re.search(r'listening on ([^\s"]+)', self.log)

        self.address = wait_until(announcement, 60)[1]
        lane = re.search(r'the direct lane is at ([^\s"]+)', self.log)
        self.direct_address = lane and lane[1]
        return self

    def stop(self, signal_number=signal.SIGTERM):
        """Return the exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(60)
