"""A call that goes on without its caller."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any

from typing_extensions import Self

from packcall._calls.core import ClientCore
from packcall._calls.options import check_timeout
from packcall._io.blocking import run_now
from packcall._io.waiter import Work
from packcall._jobs import finding
from packcall.v1.service_pb2 import GetJobResponse


class Job:
    """What `spawn` and `client.job` return. Another process needs only its `id`. With asyncio, await its methods."""

    def __init__(self, core: ClientCore, job_id: str) -> None:
        if not isinstance(job_id, str):
            raise TypeError(f"a job's id is a str, not {type(job_id).__name__}")
        self._core = core
        self.id = job_id.encode(errors="replace").decode().strip().lstrip("\ufeff")

    def status(self) -> Any:
        """Return its state, which is "waiting", "running", "done", "failed" or "cancelled", and its times."""
        return self._ask(finding.status)

    def result(self, timeout: float | None = None) -> Any:
        """Return its result, or raise its error. If it has not ended within `timeout`, raise TimeoutError."""
        check_timeout(timeout)
        return self._ask(finding.result, timeout)

    def watch(self) -> Any:
        """Yield its newest report whenever there is another, until it ends. With asyncio, use `async for`."""
        return self._reports() if self._core.is_blocking else self._async_reports()

    def logs(self) -> Any:
        """Return the end of what it has printed and logged, if it was spawned with logs=True."""
        return self._ask(finding.logs)

    def cancel(self) -> Any:
        """End it. Return False if it had ended in some other way."""
        return self._ask(finding.cancel)

    def _ask(self, question: Callable[..., Work[Any]], *args: Any) -> Any:
        """Unlike a call, it takes none of an asyncio client's places, so it can cancel a job while those are full."""
        work = question(self._core, self.id, *args)
        return run_now(work) if self._core.is_blocking else work

    def _reports(self) -> Iterator[dict[str, Any] | None]:
        seen = GetJobResponse()
        while not seen.job.ended:
            last, seen = seen, next_change(self, seen)
            if seen.job.report != last.job.report:
                yield finding.report_in(seen.job)

    async def _async_reports(self) -> AsyncIterator[dict[str, Any] | None]:
        seen = GetJobResponse()
        while not seen.job.ended:
            last, seen = seen, await next_change(self, seen)
            if seen.job.report != last.job.report:
                yield finding.report_in(seen.job)

    def __await__(self) -> Generator[Any, None, Self]:
        """So that `client.job(id)` may be awaited like the rest. That gives the job, and not its result."""
        yield from ()
        return self

    def __repr__(self) -> str:
        return f"<packcall.Job {self.id}>"


def next_change(job: Job, seen: GetJobResponse, with_logs: bool = False) -> Any:
    return job._ask(finding.next_change, seen, with_logs)
