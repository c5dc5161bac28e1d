"""One worker process, from its start to its death."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from packcall._client import Client
from packcall._io.blocking import run_now
from packcall.v1.service_pb2 import GetStatusRequest, GetStatusResponse
from packcall_server._workers.recipes import Recipe

logger = logging.getLogger("packcall.workers")

_STOP_SECONDS = 5.0


class WorkerProcess:
    """Starts in the background. `on_change` is called when it becomes ready, and when it has died."""

    def __init__(
        self,
        recipe: Recipe,
        orders: dict[str, Any],
        on_change: Callable[[WorkerProcess], None],
        wrap_ref: Callable[..., Any],
    ) -> None:
        self.client: Client | None = None
        # Why it is gone.
        self.fate = ""
        # When the server ran the last hook that this has run again.
        self.hooks_run_at = -1
        self._is_stopping = False
        self._process: subprocess.Popen[bytes] | None = None
        self._supervisor = threading.Thread(
            target=self._supervise, args=[recipe, orders, on_change, wrap_ref], name="packcall-worker", daemon=True
        )
        self._supervisor.start()

    def status(self, deadline: float) -> GetStatusResponse:
        assert self.client is not None
        core = self.client._core
        endpoint = core.session.cluster.directory.current()[0]
        return run_now(
            endpoint.unary(
                "GetStatus", GetStatusRequest(), GetStatusResponse, "worker", core.driver.next_event, deadline
            )
        )

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def stop(self) -> None:
        """Let it close its objects and finish its hooks, for a while."""
        self._is_stopping = True
        if self._process is not None and not self.fate:
            self._process.terminate()
            killer = threading.Timer(_STOP_SECONDS, self.kill)
            killer.daemon = True
            killer.start()

    def wait_for_death(self, seconds: float = _STOP_SECONDS + 1) -> bool:
        self._supervisor.join(seconds)
        return bool(self.fate)

    def _supervise(
        self,
        recipe: Recipe,
        orders: dict[str, Any],
        on_change: Callable[[WorkerProcess], None],
        wrap_ref: Callable[..., Any],
    ) -> None:
        token = secrets.token_urlsafe(24)
        try:
            with recipe() as source:
                report = self._launch({**orders, **source, "token": token, "path": sys.path})
        except OSError as error:
            report = {"error": str(error)}
        if "address" in report:
            client = Client(report["address"], token=token)
            client._core.wrap_ref = functools.partial(wrap_ref, self)
            self.client = client
            on_change(self)
        fate = report.get("error", "")
        if self._process is not None:
            status = self._process.wait()
            fate = fate or (f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}")
            with contextlib.suppress(OSError):
                self._process.communicate()  # Closes our end of its input.
        if not self._is_stopping:
            logger.warning("a worker process ended: %r", fate)
        self.fate = fate
        on_change(self)
        if self.client is not None:
            self.client._core.session.close(patience=0)

    def _launch(self, orders: dict[str, Any]) -> dict[str, str]:
        reading, writing = os.pipe()
        with open(reading, "rb") as reports:
            try:
                self._process = process = subprocess.Popen(
                    [sys.executable, "-m", "packcall_server._worker_main", str(writing)],
                    # Its input stays open and empty: when it closes, however we die, the worker ends.
                    stdin=subprocess.PIPE,
                    pass_fds=[writing],
                    env={name: value for name, value in os.environ.items() if name != "PACKCALL_TOKEN"},
                    # Ctrl-C at a terminal is for the server, which lets calls finish first.
                    start_new_session=True,
                )
            finally:
                os.close(writing)
            assert process.stdin is not None
            if self._is_stopping:
                process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(orders, default=str).encode() + b"\n")
                process.stdin.flush()
            report: dict[str, str] = json.loads(reports.readline() or "{}")
        return report


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
