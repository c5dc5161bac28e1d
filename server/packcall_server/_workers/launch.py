"""Starting an interpreter that is like the server's, and like the last one that was started for the same functions."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from packcall_server._hosting import forks, logs, sources

logger = logging.getLogger("packcall.workers")

# The working directory is not on the path, and packcall is the server's own, wherever that came from.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [each for each in sys.argv[2:] if each not in sys.path] + list(filter(None, sys.path)); "
    "from packcall_server._server.worker import main; main()"
)

_first_directory: str | None = None


def remember_directory() -> None:
    """Before users' code runs. A worker runs it again, with any `os.chdir` that it has."""
    global _first_directory
    _first_directory = _current_directory()


def first_directory() -> str | None:
    return _first_directory or _current_directory()


class Launcher:
    """Holds the process and its files as they are now, whatever functions or editors do to them later."""

    def __init__(self, orders: dict[str, Any], files: Iterable[object] = ()) -> None:
        # In seconds, of the workers that have started.
        self.slowest_start: float | None = None
        self._orders = orders | {"path": list(sys.path), "sys_argv": list(sys.argv), "cwd": _current_directory()}
        self._environment = {name: value for name, value in os.environ.items() if name != "PACKCALL_TOKEN"}
        loaded = sources.loaded_files().union(map(str, files))
        texts = {path: sources.text_of(path) for path in loaded if sources.is_users_source(path)}
        self._texts = {path: text.decode("latin-1") for path, text in texts.items() if text is not None}
        # Libraries, models and installed packages, which are too large to hold.
        self._stamps = {path: sources.stamp(path) for path in loaded - self._texts.keys()}

    def orders(self) -> dict[str, Any]:
        return self._orders | {"sources": self._texts.copy(), "logging": logs.settings()}

    def start(self, channel: int) -> subprocess.Popen[bytes]:
        if changed := sorted(path for path, stamp in self._stamps.items() if sources.stamp(path) != stamp):
            _warn_of(changed[0] + (f" and {len(changed) - 1} more" if changed[1:] else ""))
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        roots = dict.fromkeys(map(os.path.dirname, sources.own_folders()))
        process = subprocess.Popen(
            [sys.executable, *flags, "-c", _BOOTSTRAP, str(channel), *roots],
            # Its input stays open and empty: when it closes, however we die, the worker ends.
            stdin=subprocess.PIPE,
            pass_fds=[channel],
            env=self._environment,
            # Ctrl-C at a terminal is for the server, which lets calls finish first. And its children end with it.
            start_new_session=True,
        )
        assert process.stdin is not None
        forks.keep_from_children(process.stdin)
        return process

    def note_import(self, path: str, text: str) -> None:
        """A worker has imported a module that the server has not. Later workers will run the same."""
        sources.announce(path, text.encode("latin-1"))
        if self._texts.setdefault(path, text) != text:
            _warn_of(path)


def _warn_of(files: str) -> None:
    logger.warning("%s changed on disk, so worker processes may run different code; restart the server", files)


def _current_directory() -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return None
