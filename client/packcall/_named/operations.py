"""What each method of a named value does. They move blocks side by side, so both clients run them on an event loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from packcall._calls.options import Options, Progress
from packcall._calls.progress import ProgressReporter
from packcall._errors import BadArgument, NotFound, PackcallError, copy_error
from packcall._io.waiter import Waiter, Work, deadline_after
from packcall._named.batches import side_by_side
from packcall._named.fetch import Fetch, FetchRequest
from packcall._named.packing import pack
from packcall._named.pieces import Pieces
from packcall._named.publish import Publish
from packcall._named.servers import OneServer, Servers, raise_failures, version_in
from packcall._values.manifest import Version
from packcall._values.problems import quoted


class Operation:
    """Each public method is given to `run`."""

    _waiter: Waiter

    def __init__(self, servers: Servers, name: str, timeout: float | None, progress: Progress = None) -> None:
        self._options = Options(servers.timeout if timeout is None else timeout, progress)
        self._servers = servers
        self._name = name
        self._seen = servers.seen
        self._deadline = deadline_after(self._options.timeout)
        self._fetch: Fetch | None = None

    def run(self, method: Callable[..., Work[Any]], *args: Any) -> Any:
        async def start(waiter: Waiter) -> Any:
            self._waiter = waiter
            return await method(self, *args)

        return self._servers.run(start, self._deadline)

    async def publish(self, value: Any, delta: bool) -> Any:
        # On the caller's own thread if it blocks, since that is whose CUDA stream has produced the tensors.
        manifest, parts = await self._waiter.offload(lambda: pack(value))

        async def publish(servers: list[OneServer]) -> Version:
            base = self._seen.bases.pop(self._name, {})
            pieces = Pieces(manifest, parts, base if delta else None)
            with self._progress("send") as on_progress:
                publish = Publish(self._name, pieces, servers, self._seen, on_progress)
                try:
                    return await publish.run()
                except BadArgument:
                    pieces.base = None  # It may be what is wrong.
                    raise
                finally:
                    await pieces.finish(is_published=publish.version is not None)
                    if pieces.base is not None:
                        self._seen.bases[self._name] = pieces.base

        return await self._with_servers(publish)

    async def rollback(self, number: int | str | None, digest: str) -> Any:
        kept = await self.versions()
        chosen = kept[-2:-1] if number is None else [each for each in kept if number in (each.number, *each.tags)]
        if not chosen:
            which = "earlier version" if number is None else f"version {number}"
            numbers = ", ".join(str(version.number) for version in kept)
            raise NotFound(f"no {which} of {quoted(self._name)}; it has {numbers}")
        chosen[0].check_digest(digest)
        return await self._with_servers(
            lambda servers: Publish(self._name, chosen[0].digest, servers, self._seen).run()
        )

    async def fetch(self, version: int | str, digest: str, keys: list[Any] | None, out: Any, delta: bool) -> Any:
        async def fetch(servers: list[OneServer]) -> Any:
            base = self._seen.bases.pop(self._name, {}) if delta else None
            request = FetchRequest(self._name, version, digest, keys, out, self._servers.wants_torch, base)
            with self._progress("receive") as on_progress:
                self._fetch = Fetch(request, servers, self._seen, on_progress)
                try:
                    return await self._fetch.run()
                finally:
                    self._fetch = None
                    if base is not None:
                        self._seen.bases[self._name] = base

        return await self._with_servers(fetch)

    async def delete(self) -> None:
        try:
            await self._remove(f"{quoted(self._name)} was deleted", "delete")
        except NotFound:
            self._seen.forget(self._name, 0)
            raise

    async def tag(self, tag: str, number: int, digest: str) -> Version:
        servers, answers, errors = await self._ask_all("tag", tag, number, digest)
        version = version_in(self._name, answers[0]) if answers else None
        raise_failures(f"version {number} of {quoted(self._name)} is tagged {quoted(tag)}", version, servers, errors)
        assert version is not None
        return version

    async def untag(self, tag: str) -> None:
        await self._remove(f"the tag {quoted(tag)} of {quoted(self._name)} was removed", "untag", tag)

    async def versions(self) -> list[Version]:
        answer = await self._ask("versions", self._name, self._seen.floor(self._name))
        kept = [version_in(self._name, fields) for fields in answer["versions"]]
        self._seen.saw(self._name, kept[-1].number, answer["hooked"])
        return kept

    async def names(self) -> Any:
        """Those that begin with this one."""
        return await self._ask("list", self._name)

    async def _remove(self, what: str, function: str, *args: Any) -> None:
        servers, answers, errors = await self._ask_all(function, *args)
        if answers:  # Replicas that share a store find it gone already.
            errors = [None if isinstance(error, NotFound) else error for error in errors]
            if function == "delete":
                self._seen.forget(self._name, max(answers))
        raise_failures(what, None, servers, errors)

    async def _ask(self, function: str, *args: Any) -> Any:
        return await self._servers.ask_any(self._waiter, self._deadline, function, *args)

    async def _ask_all(self, function: str, *args: Any) -> Any:
        """Return the servers, the answers that came, and each server's error or None."""
        answers = []

        async def ask(server: OneServer) -> PackcallError | None:
            try:
                answers.append(await server.call(function, self._name, *args))
            except PackcallError as error:
                return copy_error(error)
            return None

        async def ask_all(servers: list[OneServer]) -> Any:
            return servers, answers, await side_by_side(map(ask, servers))

        return await self._with_servers(ask_all)

    async def _with_servers(self, work: Callable[[list[OneServer]], Work[Any]]) -> Any:
        async def start(waiter: Waiter) -> Any:
            return await work(await self._servers.all(waiter, self._deadline))

        return await self._servers.on_a_loop(self._waiter, start, self._deadline, self._stop)

    def _stop(self) -> None:
        if (fetch := self._fetch) is not None:
            fetch.stop()

    @contextlib.contextmanager
    def _progress(self, direction: str) -> Iterator[Callable[[int, int], object]]:
        reporter = ProgressReporter(self._options.progress or (lambda done, total: None))
        with contextlib.closing(reporter):
            yield lambda done, total: reporter.update(direction, done, total)
