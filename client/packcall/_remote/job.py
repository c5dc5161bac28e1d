"""A call that goes on without its caller."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import Any

from typing_extensions import Self

from packcall._calls.core import ClientCore
from packcall._calls.options import check_timeout
from packcall._io.blocking import run_now
from packcall._io.loop import LoopDriver
from packcall._io.waiter import Start
from packcall._jobs import finding


class Job:
    """What `spawn` and `client.job` return. Another process needs only its `id`. With asyncio, await its methods."""

    def __init__(self, core: ClientCore, job_id: str) -> None:
        if not isinstance(job_id, str):
            raise TypeError(f"a job's id is a str, not {type(job_id).__name__}")
        self._core = core
        self.id = job_id.encode(errors="replace").decode().strip().lstrip("\ufeff")

    def status(self) -> Any:
        """Return its state, which is "waiting", "running", "done", "failed" or "cancelled", and its times."""
        return ask(self._core, functools.partial(finding.status, self._core, self.id))

    def result(self, timeout: float | None = None) -> Any:
        """Return its result, or raise its error. If it has not ended within `timeout`, raise TimeoutError."""
        check_timeout(timeout)
        return ask(self._core, functools.partial(finding.result, self._core, self.id, timeout))

    def cancel(self) -> Any:
        """End it. Return False if it had ended in some other way."""
        return ask(self._core, functools.partial(finding.cancel, self._core, self.id))

    def __await__(self) -> Generator[Any, None, Self]:
        """So that `client.job(id)` may be awaited like the rest. That gives the job, and not its result."""
        yield from ()
        return self

    def __repr__(self) -> str:
        return f"<packcall.Job {self.id}>"


def ask(core: ClientCore, start: Start) -> Any:
    """Unlike a call, it takes none of an asyncio client's places, so a job can be cancelled while those are full."""
    work = start(core.driver)
    return work if isinstance(core.driver, LoopDriver) else run_now(work)
