"""One publish or rollback, to every replica. This runs on an event loop."""

from __future__ import annotations

import asyncio
import dataclasses
import secrets
from collections.abc import Callable
from typing import Any

from packcall._calls.seen_versions import SeenVersions
from packcall._errors import (
    BadArgument,
    DeadlineExceeded,
    NotFound,
    OutcomeUnknown,
    PackcallError,
    Unavailable,
    copy_error,
    refused,
)
from packcall._named.batches import each_in_flight, side_by_side
from packcall._named.pieces import Piece, Pieces
from packcall._named.retries import PASSING, Retries
from packcall._named.servers import OneServer, courtesy_seconds, raise_failures, version_in
from packcall._values.manifest import Version, split_hashes
from packcall._values.problems import quoted


class _Delivery:
    """The publish, as far as one replica goes."""

    def __init__(self, server: OneServer) -> None:
        self.server = server
        self.retries = Retries(server.waiter, server.deadline)
        self.bytes_done = 0
        self.may_have_committed = False
        # Each is also set if it runs into trouble.
        self.has_begun = asyncio.Event()
        self.has_tried_to_commit = asyncio.Event()

    def step_aside(self) -> None:
        self.has_begun.set()
        self.has_tried_to_commit.set()


class Publish:
    """`source` is the value's pieces, or the digest of a version that the replicas have."""

    def __init__(
        self,
        name: str,
        source: Pieces | str,
        servers: list[OneServer],
        seen: SeenVersions,
        on_progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> None:
        self.version: Version | None = None
        self._name = name
        self._source = source
        self._deliveries = [_Delivery(server) for server in servers]
        self._seen = seen
        self._on_progress = on_progress
        self._transfer = secrets.token_urlsafe(16)
        self._last = seen.highest_used(name)
        self._leading = asyncio.Lock()
        self._is_hooked = False

    async def run(self) -> Version:
        try:
            errors = await side_by_side(map(self._deliver, self._deliveries))
        finally:
            if self.version is not None:
                self._seen.saw(self._name, self.version.number, self._is_hooked)
        servers = [delivery.server for delivery in self._deliveries]
        sent = sum(server.bytes_sent for server in servers)
        version = self.version and dataclasses.replace(self.version, bytes_sent=sent)
        raise_failures(f"version {version and version.number} of {quoted(self._name)} is", version, servers, errors)
        assert version is not None
        return version

    async def _deliver(self, delivery: _Delivery) -> PackcallError | None:
        is_done = False
        try:
            while not is_done:
                if (error := await self._try(delivery)) is None:
                    is_done = True
                else:
                    delivery.step_aside()
                    await delivery.retries.pause(error, is_brief=self.version is not None)
            return None
        except PASSING as error:
            if delivery.may_have_committed:
                return OutcomeUnknown(str(error))
            return refused(Unavailable(str(error)), error.reason)
        except PackcallError as error:
            return copy_error(error)
        finally:
            delivery.step_aside()
            if not is_done and delivery.retries.has_begun:
                delivery.server.call_later("abort", self._name, self._transfer)

    async def _try(self, delivery: _Delivery) -> PackcallError | None:
        """Return an error that may pass."""
        try:
            if not delivery.may_have_committed:
                missing = await self._begin(delivery)
                if isinstance(self._source, Pieces):
                    await self._upload(delivery, self._source, missing)
            await self._commit(delivery)
        except PASSING as error:
            return copy_error(error)
        except NotFound as error:
            if isinstance(self._source, str) and not delivery.may_have_committed:
                raise
            delivery.may_have_committed = False
            return Unavailable(str(error))
        return None

    async def _begin(self, delivery: _Delivery) -> set[int]:
        source, server = self._source, delivery.server
        if isinstance(source, str):
            state = await server.call("restore", self._name, self._transfer, source)
        else:
            wants_hashes = source.base is not None and not source.known_hashes
            state = await server.call("begin", self._name, self._transfer, source.manifest.tree, wants_hashes)
            source.known_hashes = source.known_hashes or set(split_hashes(state["hashes"]))
        if not any(each.may_have_committed for each in self._deliveries):
            self._last = max(self._last, state["last"])
        delivery.retries.has_begun = True
        delivery.has_begun.set()
        return set(state["missing"])

    async def _upload(self, delivery: _Delivery, pieces: Pieces, missing: set[int]) -> None:
        blocks, size = pieces.manifest.blocks, pieces.manifest.size

        async def write(some: list[Piece]) -> Any:
            return await delivery.server.call("write", self._name, self._transfer, [list(piece) for piece in some])

        async def send(batch: int) -> None:
            wanted = [piece for piece in await pieces.of(batch) if piece.number in missing]
            if lacking := await write(wanted):
                await write([pieces.whole(number) for number in lacking])
            missing.difference_update(pieces.batches[batch])
            sent[0] += sum(blocks[piece.number].size for piece in wanted)
            if sent[0] > delivery.bytes_done:
                delivery.bytes_done = sent[0]
                delivery.retries.progressed()
                self._on_progress(sum(each.bytes_done for each in self._deliveries) // len(self._deliveries), size)

        sent = [size - sum(blocks[number].size for number in missing)]
        batches = (at for at, batch in enumerate(pieces.batches) if not missing.isdisjoint(batch))
        await each_in_flight(batches, send, delivery.server.most_in_flight)

    async def _commit(self, delivery: _Delivery) -> None:
        digest = self._source if isinstance(self._source, str) else await self._source.digest()
        await self._wait_for_the_others(delivery)
        async with self._leading:
            if self.version is None:
                self.version = await self._commit_as(delivery, digest, self._last + 1, exactly=False)
                for each in self._deliveries:
                    each.step_aside()
                return
        version = await self._commit_as(delivery, digest, self.version.number, exactly=True)
        if version != self.version:
            raise BadArgument(f"a conflict: this replica committed it as version {version.number}")

    async def _commit_as(self, delivery: _Delivery, digest: str, number: int, exactly: bool) -> Version:
        was_unknown, delivery.may_have_committed = delivery.may_have_committed, True
        try:
            answer = await delivery.server.call("commit", self._name, self._transfer, digest, number, exactly)
        except Unavailable:
            delivery.may_have_committed = was_unknown
            raise
        except (OutcomeUnknown, DeadlineExceeded, asyncio.CancelledError):
            self._seen.may_have_used(self._name, number)
            raise
        self._is_hooked |= answer["hooked"]
        return version_in(self._name, answer["version"])

    async def _wait_for_the_others(self, delivery: _Delivery) -> None:
        """Publishers that all commit to the same replica first cannot give one number to two values."""

        async def wait() -> None:
            for other in self._deliveries:
                await other.has_begun.wait()
            for earlier in self._deliveries[: self._deliveries.index(delivery)]:
                await earlier.has_tried_to_commit.wait()

        waiting = asyncio.ensure_future(wait())
        try:
            await asyncio.wait([waiting], timeout=courtesy_seconds(delivery.server.deadline))
        finally:
            waiting.cancel()
