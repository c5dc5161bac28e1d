"""One fetch, from whichever replica has the version."""

from __future__ import annotations

import asyncio
import functools
import random
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packcall._calls.seen_versions import Base, BaseBlock, place_of
from packcall._errors import NotFound, PackcallError, ProtocolError, Unavailable, copy_error
from packcall._named import into
from packcall._named.batches import batched, each_in_flight, on_a_thread
from packcall._named.operations import Operation
from packcall._named.retries import PASSING, Retries
from packcall._named.servers import OneServer, courtesy_seconds, version_in
from packcall._values import buffers, interop, patches
from packcall._values.decode import Importer, span_of
from packcall._values.elements import Array
from packcall._values.manifest import Manifest, Version, hash_of, segments, split_hashes
from packcall._values.problems import quoted


@dataclass(frozen=True)
class FetchRequest:
    # A tag, or a number, of which 0 is the newest.
    version: int | str
    # What it must have, or "".
    digest: str
    keys: Sequence[Any] | None
    out: Any
    delta: bool


class _Assembly:
    """The version's blocks, each checked before it is put in its place. Its methods run on threads."""

    def __init__(self, request: FetchRequest, base: Base, version: Version, tree: bytes, hashes: bytes) -> None:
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
        self._base = base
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
            if self._request.delta:
                self._base[place] = BaseBlock(self._hashes[number], data)

    def stop(self) -> None:
        """From its return on, nothing is written to the caller's tensors."""
        with self._lock:
            self._is_stopped = True

    def value(self, wants_torch: bool) -> Any:
        importer = Importer()
        importer.wants_torch = wants_torch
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


class Fetch(Operation):
    _assembly: _Assembly | None = None

    async def fetch(self, request: FetchRequest) -> Any:
        self._request = request
        return await self._with_servers(self._from_any)

    def _stop(self) -> None:
        if self._assembly is not None:
            self._assembly.stop()

    async def _from_any(self, servers: list[OneServer]) -> Any:
        self._base = self._seen.bases.pop(self._name, {}) if self._request.delta else {}
        self._retries = Retries(servers[0].waiter, self._deadline)
        self._open_at: set[OneServer] = set()
        try:
            assembly = await self._retries.run(functools.partial(self._try_each, random.sample(servers, len(servers))))
            value = await on_a_thread(assembly.value, self._servers.wants_torch)
        finally:
            self._assembly = None  # An error's traceback holds this object.
            closing = [server.leave("close", self._name, self._transfer) for server in self._open_at]
            if self._request.delta:
                self._seen.bases[self._name] = self._base
        # Until they have ended, they count against the caller's max_calls.
        await asyncio.wait(closing, timeout=courtesy_seconds(self._deadline))
        return value

    async def _try_each(self, servers: list[OneServer]) -> _Assembly:
        errors: list[PackcallError] = []
        for server in servers:
            try:
                opened = None if server in self._open_at else await self._open(server)
            except (NotFound, *PASSING) as error:
                errors.append(copy_error(error))
                continue
            try:
                if opened is not None:
                    await self._take_up(opened)
                return await self._download(server)
            except PASSING as error:
                errors.append(copy_error(error))
        # Once a replica has had the version, it is worth waiting for. Until then, "not found" is believed.
        likeliest = PASSING if self._retries.has_begun else NotFound
        raise copy_error(next((error for error in errors if isinstance(error, likeliest)), errors[0]))

    async def _open(self, server: OneServer) -> Any:
        number = self._assembly.version.number if self._assembly else self._request.version
        opened = await server.call("open", self._name, self._transfer, number, self._seen.floor(self._name))
        self._open_at.add(server)
        if self._assembly is None:
            version_in(self._name, opened["version"]).check_digest(self._request.digest)
        self._retries.has_begun = True
        return opened

    async def _take_up(self, opened: Any) -> None:
        version = version_in(self._name, opened["version"])
        self._seen.saw(version.name, version.number, opened["hooked"])
        if self._assembly is None:
            tree, hashes = opened["tree"], opened["hashes"]
            self._assembly = await on_a_thread(_Assembly, self._request, self._base, version, tree, hashes)
        elif self._assembly.version != version:
            raise NotFound(f"version {version.number} of {quoted(version.name)} was replaced while it was fetched")

    async def _download(self, server: OneServer) -> _Assembly:
        assembly = self._assembly
        assert assembly is not None

        async def read(batch: list[int]) -> None:
            if wanted := await on_a_thread(assembly.wanted, batch):
                pieces = await server.call("read", self._name, self._transfer, wanted)
                await on_a_thread(assembly.receive, wanted, pieces)
            self._retries.progressed()
            self._progress.update("receive", assembly.size - assembly.left, assembly.size)

        try:
            await each_in_flight(batched(assembly.manifest, sorted(assembly.missing)), read, server.most_in_flight)
        except NotFound as error:
            self._open_at.remove(server)
            raise Unavailable(str(error)) from None
        return assembly
