"""Lines of JSON between a process and one that it started."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from typing import Any


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.set_inheritable(False)
        end.settimeout(None)  # Users' code may have set a default.
        self._end = end
        self._lines = end.makefile("rb")
        # By process, since a fork may come while another thread sends.
        self._turns: dict[int, threading.RLock] = {}

    def send(self, **message: Any) -> None:
        """To a peer that is gone, nothing is sent."""
        line = json.dumps(message, default=repr, skipkeys=True).encode() + b"\n"
        with self._turns.setdefault(os.getpid(), threading.RLock()), contextlib.suppress(OSError):
            self._end.sendall(line)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Until either side says that it has finished."""
        with contextlib.suppress(OSError):
            for line in self._lines:
                try:
                    message = json.loads(line)
                except ValueError:  # Cut by its sender's death, or by a forked child's line.
                    continue
                yield message

    def finish(self) -> None:
        """What has arrived can still be read. Unlike `close`, this holds whoever else has the socket."""
        with contextlib.suppress(OSError):
            self._end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._lines.close()
        self._end.close()
