"""A value's blocks as the pieces that stand for them. Each is hashed and compared once, for all replicas."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from packcall._calls.seen_versions import Base, BaseBlock, place_of
from packcall._named.batches import batched
from packcall._values import patches
from packcall._values.elements import Array, as_bytes
from packcall._values.encode import Part
from packcall._values.manifest import Manifest, hash_of

_BATCHES_AHEAD = 3
_NOTHING = np.empty(0, np.uint8)


class Piece(NamedTuple):
    number: int
    base: bytes
    data: Array


class Pieces:
    """With a base, this patches it as it goes, while each block is still in the processor's cache."""

    def __init__(self, manifest: Manifest, parts: list[Part], base: Base | None) -> None:
        self.manifest = manifest
        self.batches = batched(manifest, range(len(manifest.blocks)))
        self.base = base
        # Those of the blocks that need not be sent.
        self.known_hashes: Collection[bytes] = {block.hash for block in (base or {}).values()}
        self._given = parts
        # Each as its bytes. That may be a copy, so it is made only once a server has found room for the value.
        self._parts = [_NOTHING] * len(parts)
        self._copying = threading.Lock()
        self._places = [place_of(manifest, block) for block in manifest.blocks]
        self._hashes = [b""] * len(manifest.blocks)
        self._made: dict[int, asyncio.Future[list[Piece]]] = {}
        # Two keys that are not plain may have one path.
        self._unique = {place: number for number, place in enumerate(self._places)}

    def whole(self, number: int) -> Piece:
        return Piece(number, b"", self.manifest.blocks[number].of(self._parts))

    async def of(self, batch: int) -> list[Piece]:
        for ahead in range(batch, min(batch + _BATCHES_AHEAD, len(self.batches))):
            if ahead not in self._made:
                self._made[ahead] = asyncio.get_running_loop().run_in_executor(None, self._make, ahead)
        return await asyncio.shield(self._made[batch])

    async def digest(self) -> str:
        for batch in range(len(self.batches)):
            await self.of(batch)
        return self.manifest.digest(self._hashes)

    async def finish(self, is_published: bool) -> None:
        """Stop reading the value, and leave the base as the version that the servers have."""
        made = await asyncio.gather(*self._made.values())
        if self.base is not None:
            settle = self._complete if is_published else self._unpatch
            await asyncio.to_thread(settle, self.base, [piece for pieces in made for piece in pieces])

    def _make(self, batch: int) -> list[Piece]:
        with self._copying:
            for part in {self.manifest.blocks[number].part for number in self.batches[batch]}:
                if self._parts[part] is _NOTHING:
                    self._parts[part] = as_bytes(self._given[part])
        return [self._piece(number) for number in self.batches[batch]]

    def _piece(self, number: int) -> Piece:
        piece = self.whole(number)
        block = piece.data
        self._hashes[number] = block_hash = hash_of(block)
        if block_hash in self.known_hashes:
            piece = Piece(number, block_hash, _NOTHING)
        base, place = self.base, self._places[number]
        if base is None or self._unique[place] != number:
            return piece
        if (old := base.get(place)) is None:
            base[place] = BaseBlock(block_hash, block.copy())
        elif not piece.base:
            width = self.manifest.element_width(self.manifest.blocks[number])
            if (patch := patches.between(old.data, block, width, updates_base=True)) is not None:
                base[place] = BaseBlock(block_hash, old.data)
                return Piece(number, old.hash, np.frombuffer(patch, np.uint8))
        return piece

    def _complete(self, base: Base, pieces: list[Piece]) -> None:
        for place in base.keys() - self._unique.keys():
            del base[place]
        for place, number in self._unique.items():
            if (old := base[place]).hash != self._hashes[number]:
                old.data[:] = self.whole(number).data
                base[place] = BaseBlock(self._hashes[number], old.data)

    def _unpatch(self, base: Base, pieces: list[Piece]) -> None:
        for number, old_hash, patch in pieces:
            if old_hash and len(patch):
                data = base.pop(self._places[number]).data
                patches.Patch(patch.data, len(data)).apply(data)
                base[self._places[number]] = BaseBlock(old_hash, data)
