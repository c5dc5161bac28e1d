"""The bytes of one version, in one open file: first as a draft that blocks are written to, then immutable."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packcall._errors import BadArgument, LimitExceeded, PackcallError, Unavailable
from packcall._values import buffers
from packcall._values.decode import Importer, ValueLimits
from packcall._values.elements import Array
from packcall._values.manifest import Manifest, Version, hash_of
from packcall._values.mappings import PrivateMapping
from packcall_server._named import layout as layouts
from packcall_server._store.blobs import Blobs, File

# About how much memory each byte of a tree takes, once it is parsed.
PARSED_BYTES = 16
_MAP_FIXED = 0x10


class _Pin(PrivateMapping):
    """Keeps its version, and so its charge, for as long as any array is on it."""

    content: Content


class _StoredImporter(Importer):
    def __init__(self, limits: ValueLimits, reserve: Callable[[int], object]) -> None:
        self.limits = limits
        self._reserve = reserve

    def reserve(self, size: int) -> None:
        self._reserve(size)


@dataclass
class Seal:
    """What is known of a file, open or not, whose bytes have been hashed."""

    charge: object = None
    digest: str = ""
    hashes: list[bytes] = field(default_factory=list)
    block_numbers: dict[bytes, int] = field(default_factory=dict)
    # Differs if the file has been written to since.
    stamp: tuple[int, ...] = ()


class Content:
    def __init__(self, file: File, seal: Seal, layout: layouts.Layout | None = None) -> None:
        self.file = file
        self.seal = seal
        self.used_at = time.monotonic()
        self._layout = layout
        weakref.finalize(self, file.close)

    @property
    def layout(self) -> layouts.Layout:
        if (layout := self._layout) is None:
            try:
                layout = self._layout = layouts.read(self.file.fileno())
            except ValueError as error:
                raise Unavailable(f"a version's file was damaged while it was open: {error}") from None
        self.used_at = time.monotonic()
        return layout

    @property
    def manifest(self) -> Manifest:
        return self.layout.manifest

    def drop_layout(self) -> None:
        self._layout = None

    def verify(self, digest: str) -> None:
        """Raise ValueError if the file is damaged."""
        if not self.is_untouched():
            self._layout = layouts.read(self.file.fileno())
            hashes = [hash_of(self.block(number)) for number in range(len(self.manifest.blocks))]
            if self.manifest.digest(hashes) != digest:
                raise ValueError("its bytes do not match its digest")
            self.set_seal(hashes)

    def set_seal(self, hashes: list[bytes]) -> None:
        numbers = {each: number for number, each in enumerate(hashes)}
        self.seal = Seal(self.seal.charge, self.manifest.digest(hashes), hashes, numbers, self._stamp())

    def is_untouched(self) -> bool:
        """Whether nobody has written to the file since it was sealed. Reading a truncated mapping would be fatal."""
        return self._stamp() == self.seal.stamp

    def block(self, number: int) -> Array:
        """A writable copy. What a damaged file lacks reads as zeros, which the digest then gives away."""
        data = buffers.allocate(self.manifest.blocks[number].size)
        data[os.preadv(self.file.fileno(), [data.data], self.offset_of(number)) :] = 0
        return data

    def offset_of(self, number: int) -> int:
        block = self.manifest.blocks[number]
        return self.layout.offsets[block.part] + block.start

    def value(self, limits: ValueLimits, reserve: Callable[[int], object] = lambda size: None) -> Any:
        """Each use has containers and a copy-on-write mapping of its own, so not even native code can change it."""
        manifest, offsets, size = self.layout
        try:
            mapping = _map(self.file.fileno(), size)
        except OSError as error:
            raise LimitExceeded(f"cannot map {size} bytes: {error.strerror}") from None
        mapping.content = self
        parts = []
        for part, offset in zip(manifest.parts, offsets, strict=True):
            data = np.frombuffer(mapping, np.uint8, part.size, offset)
            data.flags.writeable = False
            parts.append((part, data))
        return manifest.decode(manifest.root, parts, _StoredImporter(limits, reserve))

    def _stamp(self) -> tuple[int, ...]:
        status = os.fstat(self.file.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Pinned:
    """Whoever holds this keeps the version's bytes, whatever the store does meanwhile."""

    version: Version
    content: Content


class Draft:
    """Each block is written once, so nothing changes after its hash is taken."""

    def __init__(self, content: Content, header: bytes, blobs: Blobs, charge: object) -> None:
        file, layout = content.file, content.layout
        self.content = content
        self._charge = charge
        self._blobs = blobs
        # Blocks are hashed side by side, but the kernel lets one thread at a time write to a file.
        self._writing = threading.Lock()
        self._hashes: dict[int, bytes] = {}
        disk = os.fstatvfs(file.fileno())
        if disk.f_blocks and (free := disk.f_bfree * disk.f_frsize) < layout.file_size:
            raise LimitExceeded(f"no room in {blobs.location}: it needs {layout.file_size} bytes, and has {free} free")
        self._write_at(memoryview(header), 0)

    def missing(self) -> list[int]:
        return [number for number in range(len(self.content.manifest.blocks)) if number not in self._hashes]

    def write(self, number: int, data: Array) -> None:
        blocks = self.content.manifest.blocks
        if not 0 <= number < len(blocks):
            raise BadArgument(f"block {number} of a value that has {len(blocks)}")
        if len(data) != blocks[number].size:
            raise BadArgument(f"{len(data)} bytes for block {number}, which has {blocks[number].size}")
        block_hash = hash_of(data)
        with self._writing:
            if number not in self._hashes:
                self._write_at(data.data, self.content.offset_of(number))
                self._hashes[number] = block_hash

    def finish(self, limits: ValueLimits) -> None:
        if missing := self.missing():
            raise BadArgument(f"{len(missing)} blocks have not been written, from block {missing[0]} on")
        try:
            self.content.value(limits)
        except LimitExceeded:
            raise
        except PackcallError as error:
            raise BadArgument(f"the value cannot be read: {error}") from None
        self.content.set_seal([self._hashes[number] for number in range(len(self._hashes))])

    def _write_at(self, data: memoryview, offset: int) -> None:
        with self._blobs.explaining():
            while data:
                written = os.pwrite(self.content.file.fileno(), data, offset)
                data, offset = data[written:], offset + written


def _map(descriptor: int, size: int) -> _Pin:
    """Python's own mapping of a file holds a descriptor, so the file is laid over a mapping of nothing."""
    mapping = _Pin(-1, size, access=mmap.ACCESS_COPY)
    address, access = np.frombuffer(mapping, np.uint8).ctypes.data, mmap.PROT_READ | mmap.PROT_WRITE
    if _libc_mmap()(address, size, access, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping


@functools.cache
def _libc_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    function.restype = ctypes.c_void_p
    return function
