"""What a method of a named value does. It reaches replicas side by side, so both clients do that on an event loop."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from packcall._calls.options import Options, Progress
from packcall._calls.progress import ProgressReporter
from packcall._errors import NotFound
from packcall._io.blocking import BlockingDriver
from packcall._io.waiter import Start, T, Waiter, Work, deadline_after
from packcall._named.servers import OneServer, Outcomes, Servers, on_each, raise_failures, version_in
from packcall._values.manifest import Version
from packcall._values.problems import quoted


class _InTheBackground:
    """What the blocking client submits to its loop."""

    def __init__(self, start: Start, deadline: float | None, stop: Callable[[], None]) -> None:
        self.run, self.deadline, self.stop = start, deadline, stop

    def while_awaited(self, to_its_end: bool) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    async def wait_for_turn(self, waiter: Waiter) -> None:
        pass


class Operation:
    """It is used once: `run` is given one of its public coroutines, or of a subclass's."""

    _waiter: Waiter

    def __init__(self, servers: Servers, name: str, timeout: float | None, progress: Progress = None) -> None:
        options = Options(servers.timeout if timeout is None else timeout, progress)
        self._servers = servers
        self._name = name
        self._seen = servers.seen
        self._deadline = deadline_after(options.timeout)
        self._progress = ProgressReporter(progress or (lambda done, total: None))
        self._transfer = secrets.token_urlsafe(16)

    def run(self, method: Callable[..., Work[Any]], *args: Any) -> Any:
        async def start(waiter: Waiter) -> Any:
            self._waiter = waiter
            return await method(self, *args)

        return self._servers.run(start, self._deadline)

    async def delete(self) -> None:
        outcomes = await self._remove("delete")
        lasts = [outcome for _, outcome in outcomes if isinstance(outcome, int)]
        if lasts or any(isinstance(outcome, NotFound) for _, outcome in outcomes):
            self._seen.forget(self._name, max(lasts, default=0))
        raise_failures(f"{quoted(self._name)} was deleted", None, outcomes)

    async def tag(self, tag: str, number: int, digest: str) -> Version:
        outcomes = await self._ask_all("tag", tag, number, digest)
        version = next((version_in(self._name, fields) for _, fields in outcomes if isinstance(fields, dict)), None)
        raise_failures(f"version {number} of {quoted(self._name)} is tagged {quoted(tag)}", version, outcomes)
        assert version is not None
        return version

    async def untag(self, tag: str) -> None:
        outcomes = await self._remove("untag", tag)
        raise_failures(f"the tag {quoted(tag)} of {quoted(self._name)} was removed", None, outcomes)

    async def versions(self) -> list[Version]:
        answer = await self._ask_any("versions", self._seen.floor(self._name))
        kept = [version_in(self._name, fields) for fields in answer["versions"]]
        self._seen.saw(self._name, kept[-1].number, answer["hooked"])
        return kept

    async def names(self) -> Any:
        """Those that begin with this one."""
        return await self._ask_any("list")

    async def _remove(self, function: str, *args: Any) -> Outcomes:
        outcomes = await self._ask_all(function, *args)
        if all(isinstance(outcome, Exception) for _, outcome in outcomes):
            return outcomes
        # Replicas that share a store find it gone already.
        return [(address, None if isinstance(outcome, NotFound) else outcome) for address, outcome in outcomes]

    async def _ask_any(self, function: str, *args: Any) -> Any:
        return await self._servers.ask_any(self._waiter, self._deadline, function, self._name, *args)

    async def _ask_all(self, function: str, *args: Any) -> Outcomes:
        return await self._with_servers(
            lambda servers: on_each(servers, lambda server: server.call(function, self._name, *args))
        )

    async def _with_servers(self, work: Callable[[list[OneServer]], Work[T]]) -> T:
        async def start(waiter: Waiter) -> T:
            with contextlib.closing(self._progress):
                return await work(await self._servers.all(waiter, self._deadline))

        if not isinstance(self._waiter, BlockingDriver):
            return await start(self._waiter)
        future: Future[T] = self._waiter.submit(_InTheBackground(start, self._deadline, self._stop))
        try:
            return future.result()
        finally:
            future.cancel()
            del future  # The error's traceback holds this frame.

    def _stop(self) -> None:
        """The blocking caller is leaving, perhaps before the work has ended."""
