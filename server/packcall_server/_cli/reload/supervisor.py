"""Watching a server's files, and starting it again."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

import watchfiles

from packcall_server._cli.reload.child import CHANNEL_VARIABLE
from packcall_server._cli.signals import StopRequest
from packcall_server._hosting import sources
from packcall_server._hosting.channel import Channel

logger = logging.getLogger("packcall.reload")

_SERVABLE = (".py", ".so", ".onnx")
# Also how soon a change shows on a file system that gives no notice of it, such as a container's mount.
_TICK_MILLISECONDS = 250
_SECONDS_PAST_GRACE = 15.0


class _Child:
    def __init__(self) -> None:
        # As each was when the server read it.
        self.files: dict[str, tuple[int, ...]] = {}
        self.addresses: dict[str, str] = {}
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                pass_fds=[theirs.fileno()],
                env={**os.environ, CHANNEL_VARIABLE: str(theirs.fileno())},
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def begin(self, files: Sequence[str], addresses: dict[str, str]) -> None:
        """It has the last one's files, since it may fail before it gets to the one that is at fault."""
        self.files.update((path, sources.stamp(path)) for path in files)
        self._channel.send(addresses=addresses)

    def changed_files(self) -> list[str]:
        return [path for path, stamp in self.files.copy().items() if sources.stamp(path) != stamp]

    def stop(self, patience: float) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        self.process.kill()
        self.process.wait()
        self._channel.finish()
        self._listener.join()
        self._channel.close()

    def _listen(self) -> None:
        for message in self._channel:
            if "file" in message:
                self.files.setdefault(message["file"], tuple(message["stamp"]))
            else:
                self.addresses = message["addresses"]


class Supervisor:
    def __init__(self, targets: Sequence[str], stop_request: StopRequest) -> None:
        paths = (os.path.abspath(os.path.expanduser(target.rpartition("=")[2])) for target in targets)
        self._target_folders = set(map(os.path.dirname, paths))
        self._patience = stop_request.grace + _SECONDS_PAST_GRACE
        self._stop_request = stop_request
        self._child = _Child()
        self._spare: _Child | None = None
        logging.getLogger("watchfiles").setLevel(logging.WARNING)

    def run(self) -> None:
        """Until a stop is requested."""
        signal.signal(signal.SIGHUP, self._pass_on)  # The stop request's handler calls the one that it displaces.
        self._stop_request.listen()
        addresses: dict[str, str] = {}
        try:
            self._child.begin([], addresses)
            while changed := self._wait_for_change():
                logger.info("%s changed; restarting once running calls have finished", changed)
                old = self._child
                old.stop(self._patience)
                for path in old.changed_files():
                    _forget_bytecode(path)
                addresses |= old.addresses
                if self._spare is not None and self._spare.process.poll() is not None:
                    self._spare = None
                self._child, self._spare = self._spare or _Child(), None
                self._child.begin(list(old.files), addresses)
        finally:
            for child in filter(None, (self._spare, self._child)):
                child.stop(self._patience)

    def _pass_on(self, number: int, frame: object) -> None:
        if self._child.addresses:
            self._child.process.send_signal(number)

    def _wait_for_change(self) -> str | None:
        child, is_down = self._child, False
        while not self._stop_request.is_set():
            folders = self._folders()
            for events in watchfiles.watch(
                *folders,
                recursive=False,
                stop_event=self._stop_request,
                debounce=_TICK_MILLISECONDS,
                rust_timeout=_TICK_MILLISECONDS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                # What it lacked may be a file that it never read.
                new = [path for _, path in events if is_down and path.endswith(_SERVABLE)]
                if changed := child.changed_files() or new:
                    return changed[0]
                if not is_down and (is_down := child.process.poll() is not None):
                    logger.error("the server is down; it starts again when a file changes")
                if self._spare is None and (is_down or child.addresses):
                    self._spare = _Child()
                if self._folders() != folders:
                    break
        return None

    def _folders(self) -> set[str]:
        folders = self._target_folders.union(map(os.path.dirname, self._child.files.copy()))
        return set(filter(os.path.isdir, folders)) or {os.sep}


def _forget_bytecode(path: str) -> None:
    """Python trusts it if the source has the same size, and was written in the same second."""
    if path.endswith(".py"):
        for level in ("", 1, 2):
            with contextlib.suppress(OSError):
                os.remove(importlib.util.cache_from_source(path, optimization=level))
