"""One worker process, from its start to its death."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from packcall._calls import queries
from packcall._calls.call import Target
from packcall._calls.core import ClientCore
from packcall._calls.options import Options
from packcall._cluster.config import Config
from packcall._io.blocking import BLOCKING, BlockingDriver, run_now
from packcall._remote.function import Function
from packcall.v1.service_pb2 import ListCallsRequest, ListCallsResponse
from packcall_server._hosting import logs
from packcall_server._hosting.channel import Channel
from packcall_server._workers.launch import Launcher
from packcall_server._workers.loans import Loans
from packcall_server._workers.recipes import Recipe

logger = logging.getLogger("packcall.workers")

_STOP_SECONDS = 5.0
_SECONDS_TO_SAVE_FILES = 0.5
# What has been done before, by the server or another worker, may take this much more, and this many times as long.
_SPARE_SECONDS, _SPARE_FACTOR = 20.0, 4
_FIRST_START_SECONDS = 3600.0


class WorkerProcess:
    """Starts in the background. `on_change` is called when it becomes ready, and when it has died."""

    def __init__(
        self,
        recipe: Recipe,
        launcher: Launcher,
        on_change: Callable[[WorkerProcess], None],
        wrap_ref: Callable[..., Any],
    ) -> None:
        self.client: ClientCore | None = None
        # Why it is gone.
        self.fate = ""
        # When the server ran the last hook that this has run again.
        self.hooks_run_at = -1
        # The version of each named value that its hooks have loaded.
        self.loaded: dict[str, int] = {}
        self.loans = Loans()
        # The functions that have run to their end here.
        self.warm: set[str] = set()
        self._launcher = launcher
        self._is_stopping = False
        self._killed_because = ""
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._supervisor = threading.Thread(
            target=self._supervise, args=[recipe, on_change, wrap_ref], name="packcall-worker", daemon=True
        )
        try:
            self._supervisor.start()
        except RuntimeError as error:
            self.fate = str(error)

    def kill(self, why: str = "") -> None:
        """It gets a moment to save what its finished calls have written to open files."""
        self._killed_because = self._killed_because or why
        if self._process is None or self._channel is None:
            return
        if self.client is not None:
            self._channel.send(die=True)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_SECONDS_TO_SAVE_FILES)
        self._process.kill()

    @contextlib.contextmanager
    def killed_if_it_hangs(self, doing: str, usual_seconds: float | None) -> Iterator[None]:
        """For work that no caller's timeout may end, since a new worker would only have to start it over."""
        seconds = _FIRST_START_SECONDS if usual_seconds is None else _SPARE_SECONDS + _SPARE_FACTOR * usual_seconds
        killer = self._kill_in(seconds, f"was killed after {seconds:.0f} s in {doing}")
        try:
            yield
        finally:
            killer.cancel()

    def stop(self) -> None:
        """Let it close its objects and finish its hooks, for a while."""
        self._is_stopping = True
        if self.client is None or self._channel is None:
            self.kill()
        elif not self.fate:
            self._channel.send(stop=True)
            self._kill_in(_STOP_SECONDS, "")

    def _kill_in(self, seconds: float, why: str) -> threading.Timer:
        killer = threading.Timer(seconds, self.kill, [why])
        killer.daemon = True
        with contextlib.suppress(RuntimeError):  # Python is exiting, which ends the worker anyway.
            killer.start()
        return killer

    def wait_for_death(self, seconds: float = _STOP_SECONDS + 2) -> bool:
        if not self.fate:
            self._supervisor.join(seconds)
        return bool(self.fate)

    def _supervise(self, recipe: Recipe, on_change: Callable[[WorkerProcess], None], wrap: Callable[..., Any]) -> None:
        fate = ""
        try:
            with recipe() as source, self.killed_if_it_hangs("its start", self._launcher.slowest_start):
                fate = self._start(source, wrap)
            if self.client is not None:
                on_change(self)
                self._listen()
        except Exception as error:
            fate = f"{type(error).__name__}: {error}"
        if self._process is not None:
            status = self._reap(self._process, at_once=self.client is None or bool(fate))
            fate = fate or self._killed_because
            fate = fate or (f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}")
        if self._channel is not None:
            self._channel.close()
        if not self._is_stopping:
            logger.warning("a worker process ended: %r", fate)
        self.fate = fate
        on_change(self)
        if self.client is not None:
            self.client.session.close_soon(patience=0)
        self.loans = Loans()

    def function(self, target: Target, options: Options) -> Function:
        assert self.client is not None
        return Function(self.client, target, options)

    def function_names(self) -> list[str]:
        assert self.client is not None
        return [function.name for function in run_now(queries.functions(self.client, BLOCKING))]

    def list_calls(self, request: ListCallsRequest, timeout: float) -> Any:
        """Its answer, or its error."""
        assert self.client is not None
        answers = run_now(queries.ask_each(self.client, "ListCalls", request, ListCallsResponse, timeout, BLOCKING))
        return answers.popitem()[1]

    def _start(self, source: dict[str, Any], wrap_ref: Callable[..., Any]) -> str:
        """Return what the worker says went wrong."""
        began_at = time.monotonic()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            self._process = self._launcher.start(theirs.fileno())
        threading.Thread(target=self._watch, args=[self._process, self._channel], daemon=True).start()
        if self._is_stopping:
            self.kill()
        self._channel.send(**self._launcher.orders(), **source)
        report = self._listen()
        if not report or "error" in report:
            return str(report.get("error", ""))
        self._launcher.slowest_start = max(self._launcher.slowest_start or 0, time.monotonic() - began_at)
        config = Config((report["address"],), report.get("token"), only_lane=bytes.fromhex(report.get("lane", "")))
        self.client = ClientCore(config, BlockingDriver, functools.partial(wrap_ref, self))
        return ""

    def _listen(self) -> dict[str, Any]:
        """Until it has started or failed to, or has gone."""
        for message in self._channel or ():
            if "record" in message:
                with contextlib.suppress(Exception):  # A filter of the user's must not end the worker.
                    logs.replay(message)
            elif "imported" in message:
                self._launcher.note_import(message["imported"], message["text"])
            else:
                return message
        return {}

    def _watch(self, process: subprocess.Popen[bytes], channel: Channel) -> None:
        """Its children may hold the channel open, and they end with it."""
        process.wait()
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        channel.finish()

    def _reap(self, process: subprocess.Popen[bytes], *, at_once: bool) -> int:
        if at_once:
            process.kill()
        status = process.wait()
        assert process.stdin is not None
        process.stdin.close()
        return status


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
