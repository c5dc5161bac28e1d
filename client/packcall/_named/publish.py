"""One publish or rollback, to every replica."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
from typing import Any

from packcall._errors import BadArgument, DeadlineExceeded, NotFound, OutcomeUnknown, Unavailable, refused
from packcall._named.batches import each_in_flight
from packcall._named.operations import Operation
from packcall._named.packing import pack
from packcall._named.pieces import Piece, Pieces
from packcall._named.retries import PASSING, Retries
from packcall._named.servers import OneServer, courtesy_seconds, on_each, raise_failures, version_in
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


class Publish(Operation):
    # The value's pieces, or the digest of a version that the replicas have.
    _source: Pieces | str
    _version: Version | None = None
    _is_hooked = False

    async def publish(self, value: Any, delta: bool) -> Version:
        # On the caller's own thread if it blocks, since that is whose CUDA stream has produced the tensors.
        manifest, parts = await self._waiter.offload(lambda: pack(value))

        async def publish(servers: list[OneServer]) -> Version:
            base = self._seen.bases.pop(self._name, {})
            self._source = pieces = Pieces(manifest, parts, base if delta else None)
            try:
                return await self._to_all(servers)
            except BadArgument:
                pieces.base = None  # It may be what is wrong.
                raise
            finally:
                await pieces.finish(is_published=self._version is not None)
                if pieces.base is not None:
                    self._seen.bases[self._name] = pieces.base

        return await self._with_servers(publish)

    async def rollback(self, number: int | str | None, digest: str) -> Version:
        kept = await self.versions()
        chosen = kept[-2:-1] if number is None else [each for each in kept if number in (each.number, *each.tags)]
        if not chosen:
            which = "earlier version" if number is None else f"version {number}"
            numbers = ", ".join(str(version.number) for version in kept)
            raise NotFound(f"no {which} of {quoted(self._name)}; it has {numbers}")
        chosen[0].check_digest(digest)
        self._source = chosen[0].digest
        return await self._with_servers(self._to_all)

    async def _to_all(self, servers: list[OneServer]) -> Version:
        deliveries = {server: _Delivery(server) for server in servers}
        self._deliveries = list(deliveries.values())
        self._last = self._seen.highest_used(self._name)
        self._leading = asyncio.Lock()
        try:
            outcomes = await on_each(servers, lambda server: self._deliver(deliveries[server]))
        finally:
            if self._version is not None:
                self._seen.saw(self._name, self._version.number, self._is_hooked)
        sent = sum(server.bytes_sent for server in servers)
        version = self._version and dataclasses.replace(self._version, bytes_sent=sent)
        raise_failures(f"version {version and version.number} of {quoted(self._name)} is", version, outcomes)
        assert version is not None
        return version

    async def _deliver(self, delivery: _Delivery) -> None:
        try:
            await delivery.retries.run(functools.partial(self._try, delivery))
        except BaseException as error:
            if delivery.retries.has_begun:
                delivery.server.leave("abort", self._name, self._transfer)
            if not isinstance(error, PASSING):
                raise
            if delivery.may_have_committed:
                raise OutcomeUnknown(str(error)) from None
            raise refused(Unavailable(str(error)), error.reason) from None

    async def _try(self, delivery: _Delivery) -> None:
        try:
            if not delivery.may_have_committed:
                missing = await self._begin(delivery)
                if isinstance(self._source, Pieces):
                    await self._upload(delivery, self._source, missing)
            await self._commit(delivery)
        except NotFound as error:
            if isinstance(self._source, str) and not delivery.may_have_committed:
                raise
            delivery.may_have_committed = False
            raise Unavailable(str(error)) from None
        finally:
            delivery.step_aside()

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
                done = sum(each.bytes_done for each in self._deliveries) // len(self._deliveries)
                self._progress.update("send", done, size)

        sent = [size - sum(blocks[number].size for number in missing)]
        batches = (at for at, batch in enumerate(pieces.batches) if not missing.isdisjoint(batch))
        await each_in_flight(batches, send, delivery.server.most_in_flight)

    async def _commit(self, delivery: _Delivery) -> None:
        digest = self._source if isinstance(self._source, str) else await self._source.digest()
        await self._wait_for_the_others(delivery)
        async with self._leading:
            if self._version is None:
                self._version = await self._commit_as(delivery, digest, self._last + 1, exactly=False)
                for each in self._deliveries:
                    each.step_aside()
                    each.retries.is_brief = True
                return
        version = await self._commit_as(delivery, digest, self._version.number, exactly=True)
        if version != self._version:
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
            await asyncio.wait([waiting], timeout=courtesy_seconds(self._deadline))
        finally:
            waiting.cancel()
