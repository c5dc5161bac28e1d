"""--health-listen. A child process answers, since here threads that run pure Python would keep a check waiting."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packcall_server._hosting import forks

logger = logging.getLogger("packcall.serve")

# A server whose loop has not run for this long is frozen, and neither alive nor ready.
SILENT_SECONDS = 20.0
_HEARTBEAT_SECONDS = 1.0
_START_SECONDS = 60.0


class HealthPort:
    """It belongs to the server's loop, which is what its heartbeats vouch for."""

    def __init__(self, address: str, options: Sequence[tuple[str, Any]], statuses: dict[str, int]) -> None:
        program = Path(__file__).with_name("health_child.py")
        self._child = subprocess.Popen(
            [sys.executable, program, json.dumps([address, options, SILENT_SECONDS, statuses])],
            # When its input closes, however we die, it ends.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._child.stdin is not None and self._child.stdout is not None
        self._input, self._output = self._child.stdin, self._child.stdout
        forks.keep_from_children(self._input)
        os.set_blocking(self._input.fileno(), False)
        self._statuses = statuses
        self._heartbeats = asyncio.create_task(self._beat())

    async def port(self) -> int:
        """Wait until it listens. Raises OSError if it does not."""
        loop, has_spoken = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._output.fileno(), has_spoken.set)
        try:
            await asyncio.wait_for(has_spoken.wait(), _START_SECONDS)
            return int(os.read(self._output.fileno(), 16))
        except (asyncio.TimeoutError, ValueError):
            raise OSError("the process that answers there did not start") from None
        finally:
            loop.remove_reader(self._output.fileno())

    def show(self, statuses: dict[str, int]) -> None:
        self._statuses = statuses
        with contextlib.suppress(OSError):
            os.write(self._input.fileno(), json.dumps(statuses).encode() + b"\n")

    def close(self) -> None:
        self._heartbeats.cancel()
        with self._child:
            self._child.kill()

    async def _beat(self) -> None:
        while self._child.poll() is None:
            self.show(self._statuses)
            await asyncio.sleep(_HEARTBEAT_SECONDS)
        logger.error("the process that answers --health-listen has ended, with the status %d", self._child.returncode)
