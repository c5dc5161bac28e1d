"""What each method of a named value does. They move blocks side by side, so both clients run them on an event loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from packcall._calls.core import ClientCore
from packcall._calls.options import Options, Progress
from packcall._calls.progress import ProgressReporter
from packcall._errors import BadArgument, NotFound, PackcallError, copy_error
from packcall._io.loop import LoopDriver
from packcall._io.waiter import Start, Waiter, Work, deadline_after
from packcall._named.batches import side_by_side
from packcall._named.fetch import Fetch, FetchRequest
from packcall._named.lines import Line, answer_to, lines_to_all, new_call, outcome_of, version_in
from packcall._named.packing import pack
from packcall._named.pieces import Pieces
from packcall._named.publish import Publish
from packcall._values.manifest import Version
from packcall._values.problems import quoted


class _OnALoop:
    """What the blocking client submits to the loop in the background."""

    def __init__(self, start: Start, deadline: float | None, stop: Callable[[], None]) -> None:
        self.run, self.deadline, self.stop = start, deadline, stop

    async def wait_for_turn(self, waiter: Waiter) -> None:
        pass


class Operation:
    """Each public method is given to `run`."""

    _waiter: Waiter

    def __init__(self, core: ClientCore, name: str, timeout: float | None, progress: Progress = None) -> None:
        self._options = Options(core.session.timeout if timeout is None else timeout, progress)
        self._core = core
        self._name = name
        self._knowledge = core.named
        self._deadline = deadline_after(self._options.timeout)
        self._fetch: Fetch | None = None

    def run(self, method: Callable[..., Work[Any]], *args: Any) -> Any:
        async def start(waiter: Waiter) -> Any:
            self._waiter = waiter
            return await method(self, *args)

        return self._core.driver.run(start, self._deadline)

    async def publish(self, value: Any, delta: bool) -> Any:
        # On the caller's own thread if it blocks, since that is whose CUDA stream has produced the tensors.
        manifest, parts = await self._waiter.offload(lambda: pack(value))

        async def publish(lines: list[Line]) -> Version:
            base = self._knowledge.bases.pop(self._name, {})
            pieces = Pieces(manifest, parts, base if delta else None)
            with self._progress("send") as on_progress:
                publish = Publish(self._name, pieces, lines, self._knowledge, on_progress)
                try:
                    return await publish.run()
                except BadArgument:
                    pieces.base = None  # It may be what is wrong.
                    raise
                finally:
                    await pieces.finish(is_published=publish.version is not None)
                    if pieces.base is not None:
                        self._knowledge.bases[self._name] = pieces.base

        return await self._with_lines(publish)

    async def rollback(self, number: int | None) -> Any:
        kept = await self.versions()
        chosen = kept[-2:-1] if number is None else [version for version in kept if version.number == number]
        if not chosen:
            which = "earlier version" if number is None else f"version {number}"
            numbers = ", ".join(str(version.number) for version in kept)
            raise NotFound(f"no {which} of {quoted(self._name)}; it has {numbers}")
        return await self._with_lines(lambda lines: Publish(self._name, chosen[0].digest, lines, self._knowledge).run())

    async def fetch(self, number: int, keys: list[Any] | None, out: Any, delta: bool) -> Any:
        async def fetch(lines: list[Line]) -> Any:
            base = self._knowledge.bases.pop(self._name, {}) if delta else None
            request = FetchRequest(self._name, number, keys, out, self._core.session.wants_torch, base)
            with self._progress("receive") as on_progress:
                self._fetch = Fetch(request, lines, self._knowledge, on_progress)
                try:
                    return await self._fetch.run()
                finally:
                    self._fetch = None
                    if base is not None:
                        self._knowledge.bases[self._name] = base

        return await self._with_lines(fetch)

    async def delete(self) -> Any:
        numbers = []

        async def delete_on(line: Line) -> PackcallError | None:
            try:
                numbers.append(await line.call("delete", self._name))
            except PackcallError as error:
                return copy_error(error)
            return None

        async def delete(lines: list[Line]) -> None:
            errors = await side_by_side(map(delete_on, lines))
            if numbers or all(isinstance(error, NotFound) for error in errors):
                self._knowledge.forget(self._name, max(numbers, default=0))
            if numbers:  # Replicas that share a store find it gone already.
                errors = [None if isinstance(error, NotFound) else error for error in errors]
            if error := outcome_of(self._name, None, lines, errors):
                raise copy_error(error)

        return await self._with_lines(delete)

    async def versions(self) -> list[Version]:
        answer = await self._ask("versions", self._name, self._knowledge.floor(self._name))
        kept = [version_in(self._name, fields) for fields in answer["versions"]]
        self._knowledge.saw(self._name, kept[-1].number, answer["hooked"])
        return kept

    async def names(self) -> Any:
        """Those that begin with this one."""
        return await self._ask("list", self._name)

    async def _ask(self, function: str, *args: Any) -> Any:
        return await answer_to(new_call(self._core, self._waiter, function, self._deadline), *args)

    async def _with_lines(self, work: Callable[[list[Line]], Work[Any]]) -> Any:
        async def start(waiter: Waiter) -> Any:
            return await work(await lines_to_all(self._core, waiter, self._deadline))

        if isinstance(self._waiter, LoopDriver):
            return await start(self._waiter)
        future = self._core.driver.submit(_OnALoop(start, self._deadline, self._stop))
        try:
            return future.result()
        finally:
            future.cancel()
            del future  # The error's traceback holds this frame.

    def _stop(self) -> None:
        if (fetch := self._fetch) is not None:
            fetch.stop()

    @contextlib.contextmanager
    def _progress(self, direction: str) -> Iterator[Callable[[int, int], object]]:
        reporter = ProgressReporter(self._options.progress or (lambda done, total: None))
        with contextlib.closing(reporter):
            yield lambda done, total: reporter.update(direction, done, total)
