"""One fetch, from whichever replica has the version. This runs on an event loop."""

from __future__ import annotations

import asyncio
import random
import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from packcall._calls.seen_versions import Base, BaseBlock, SeenVersions, place_of
from packcall._errors import NotFound, PackcallError, ProtocolError, Unavailable, copy_error
from packcall._named import into
from packcall._named.batches import batched, each_in_flight, on_a_thread
from packcall._named.retries import PASSING, Retries
from packcall._named.servers import OneServer, courtesy_seconds, version_in
from packcall._values import buffers, interop, patches
from packcall._values.decode import Importer, span_of
from packcall._values.elements import Array
from packcall._values.manifest import Manifest, Version, hash_of, segments, split_hashes
from packcall._values.problems import quoted


@dataclass(frozen=True)
class FetchRequest:
    name: str
    # A tag, or a number, of which 0 is the newest.
    version: int | str
    # What it must have, or "".
    digest: str
    keys: Sequence[Any] | None
    out: Any
    wants_torch: bool
    base: Base | None


class _Assembly:
    """The version's blocks, each checked before it is put in its place. Its methods run on threads."""

    def __init__(self, request: FetchRequest, version: Version, tree: bytes, hashes: bytes) -> None:
        self.version = version
        self.manifest = manifest = Manifest(tree)
        self._request = request
        self._hashes = split_hashes(hashes)
        if len(self._hashes) != len(manifest.blocks) or manifest.digest(self._hashes) != version.digest:
            raise ProtocolError(f"version {version.number} of {quoted(version.name)} does not match its digest")
        self._root = manifest.root if request.keys is None else into.select(manifest.root, request.keys, version)
        self._parts = self._allocate()
        self.missing = {number for number, block in enumerate(manifest.blocks) if block.part in self._parts}
        self.size = self.left = sum(manifest.blocks[number].size for number in self.missing)
        self._lock = threading.Lock()
        self._is_stopped = False
        self._base = {} if request.base is None else request.base
        for place in self._base.keys() - {place_of(manifest, block) for block in manifest.blocks}:
            del self._base[place]

    def wanted(self, numbers: list[int]) -> list[list[Any]]:
        """Put in place what the base has already, and say what to ask for."""
        wanted = []
        for number in numbers:
            old = self._base.get(place_of(self.manifest, self.manifest.blocks[number]))
            if old is not None and old.hash == self._hashes[number] and hash_of(old.data) == old.hash:
                self._place(number, old.data)
            else:
                wanted.append([number, old.hash if old is not None and old.hash != self._hashes[number] else b""])
        return wanted

    def receive(self, wanted: list[list[Any]], pieces: list[Any]) -> None:
        if [piece[0] for piece in pieces] != [number for number, _ in wanted]:
            raise ProtocolError("the server sent other blocks than were asked for")
        for number, base, given in pieces:
            data = interop.to_numpy(given)
            place = place_of(self.manifest, self.manifest.blocks[number])
            old = self._base.pop(place, None)
            if base and old is not None:
                patches.Patch(data.data, len(old.data)).apply(old.data)
                data = old.data
            if hash_of(data) != self._hashes[number]:
                what = f"version {self.version.number} of {quoted(self.version.name)}"
                raise ProtocolError(f"block {number} of {what} is damaged: it does not match its hash")
            self._place(number, data)
            if self._request.base is not None:
                self._base[place] = BaseBlock(self._hashes[number], data)

    def stop(self) -> None:
        """From its return on, nothing is written to the caller's tensors."""
        with self._lock:
            self._is_stopped = True

    def value(self) -> Any:
        importer = Importer()
        importer.wants_torch = self._request.wants_torch
        parts = [(self.manifest.parts[number], data) for number, data in self._parts.items()]
        value = self.manifest.decode(self._root, parts, importer)
        with self._lock:
            return value if self._request.out is None or self._is_stopped else into.filled(self._request.out, value)

    def _place(self, number: int, data: Array) -> None:
        block = self.manifest.blocks[number]
        with self._lock:
            if not self._is_stopped:
                self._parts[block.part][block.start : block.start + block.size] = data
                self.missing.remove(number)
                self.left -= block.size

    def _allocate(self) -> dict[int, Array]:
        request, parts = self._request, self.manifest.parts
        numbers = {part.span: number for number, part in enumerate(parts)}
        hashes: list[list[bytes]] = [[] for _ in parts]
        for block, block_hash in zip(self.manifest.blocks, self._hashes, strict=True):
            hashes[block.part].append(block_hash)
        memory: dict[int, Array] = {}
        if request.out is not None:
            hashes_of = {part.span: each for part, each in zip(parts, hashes, strict=True)}
            for span, data in into.memory_in(request.out, self._root, request.keys is not None, hashes_of):
                memory.setdefault(numbers[span], data)
        for _, _, segment in segments(self._root):
            if (number := numbers[span_of(segment)]) not in memory:
                memory[number] = buffers.allocate(parts[number].size)
        return memory


class Fetch:
    def __init__(
        self,
        request: FetchRequest,
        servers: list[OneServer],
        seen: SeenVersions,
        on_progress: Callable[[int, int], object],
    ) -> None:
        self._request = request
        self._servers = random.sample(servers, len(servers))
        self._seen = seen
        self._on_progress = on_progress
        self._transfer = secrets.token_urlsafe(16)
        self._retries = Retries(servers[0].waiter, servers[0].deadline)
        self._assembly: _Assembly | None = None
        self._open_at: set[OneServer] = set()

    async def run(self) -> Any:
        try:
            while (error := await self._try_each()) is not None:
                await self._retries.pause(error)
        finally:
            closing = [server.call_later("close", self._request.name, self._transfer) for server in self._open_at]
        assert self._assembly is not None
        value = await on_a_thread(self._assembly.value)
        # Until they have ended, they count against the caller's max_calls.
        await asyncio.wait(closing, timeout=courtesy_seconds(self._servers[0].deadline))
        return value

    def stop(self) -> None:
        if self._assembly is not None:
            self._assembly.stop()

    async def _try_each(self) -> PackcallError | None:
        """Return an error that may pass."""
        errors: list[PackcallError] = []
        for server in self._servers:
            try:
                opened = None if server in self._open_at else await self._open(server)
            except (NotFound, *PASSING) as error:
                errors.append(copy_error(error))
                continue
            try:
                if opened is not None:
                    await self._take_up(opened)
                await self._download(server)
                return None
            except PASSING as error:
                errors.append(copy_error(error))
        passing = [error for error in errors if isinstance(error, PASSING)]
        if not passing or (len(passing) < len(errors) and not self._retries.has_begun):
            raise copy_error(next(error for error in errors if isinstance(error, NotFound)))
        return passing[0]

    async def _open(self, server: OneServer) -> Any:
        name = self._request.name
        number = self._assembly.version.number if self._assembly else self._request.version
        opened = await server.call("open", name, self._transfer, number, self._seen.floor(name))
        self._open_at.add(server)
        if self._assembly is None:
            version_in(name, opened["version"]).check_digest(self._request.digest)
        self._retries.has_begun = True
        return opened

    async def _take_up(self, opened: Any) -> None:
        version = version_in(self._request.name, opened["version"])
        self._seen.saw(version.name, version.number, opened["hooked"])
        if self._assembly is None:
            self._assembly = await on_a_thread(_Assembly, self._request, version, opened["tree"], opened["hashes"])
        elif self._assembly.version != version:
            raise NotFound(f"version {version.number} of {quoted(version.name)} was replaced while it was fetched")

    async def _download(self, server: OneServer) -> None:
        assembly = self._assembly
        assert assembly is not None

        async def read(batch: list[int]) -> None:
            if wanted := await on_a_thread(assembly.wanted, batch):
                pieces = await server.call("read", self._request.name, self._transfer, wanted)
                await on_a_thread(assembly.receive, wanted, pieces)
            self._retries.progressed()
            self._on_progress(assembly.size - assembly.left, assembly.size)

        try:
            await each_in_flight(batched(assembly.manifest, sorted(assembly.missing)), read, server.most_in_flight)
        except NotFound as error:
            self._open_at.remove(server)
            raise Unavailable(str(error)) from None
