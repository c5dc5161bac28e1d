"""Which versions' files are open. One is opened once, and stays so while it is in use and for a moment after."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

from packcall._errors import LimitExceeded, NotFound, PackcallError, Unavailable, refused
from packcall._protocol import names
from packcall._values.elements import Array
from packcall._values.manifest import Manifest
from packcall._values.problems import quoted
from packcall_server._access.identity import Identity
from packcall_server._named import layout as layouts
from packcall_server._named.archive import Archive
from packcall_server._named.content import PARSED_BYTES, Content, Draft, Seal
from packcall_server._named.index import Entry, Index
from packcall_server._refs.table import RefTable

# The longest wait for another call that is changing a name, or opening a file.
_WAIT_SECONDS = 20.0
# How soon a call that waits notices that it was cancelled, or that the server is stopping.
GLANCE_SECONDS = 0.2
_IDLE_SECONDS = 1.0
_MOST_IDLE_FILES = 32
# The server's sockets need descriptors too.
_SHARE_OF_DESCRIPTORS = 0.75
# What the server keeps of a version in memory, beside its file.
_BOOKKEEPING_BYTES = 2048


class VersionFiles:
    def __init__(self, archive: Archive, refs: RefTable) -> None:
        self.archive = archive
        self._blobs = archive.blobs
        self._refs = refs
        self._lock = threading.Lock()
        # Each of these is by the file's key.
        self._seals: dict[str, Seal] = {}
        self._open: weakref.WeakValueDictionary[str, Content] = weakref.WeakValueDictionary()
        self._opening: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
        self._last_used: dict[str, Content] = {}

    def new_draft(self, tree: bytes, publisher: Identity) -> Draft:
        """The parsed tree counts for its publisher while the draft lasts, and so does a version that is in memory."""
        if sys.platform == "win32":
            raise LimitExceeded("named values need a server on Linux or macOS")
        parsed = _Charge(self._refs, len(tree) * PARSED_BYTES, publisher)
        layout, header = layouts.plan(Manifest(tree))
        kept = None if self._blobs.is_durable else _Charge(self._refs, layout.file_size + _BOOKKEEPING_BYTES, publisher)
        content = Content(self._blobs.new_file(), Seal(charge=kept), layout)
        _check_descriptors(content.file.fileno())
        return Draft(content, header, self._blobs, parsed)

    def add(self, key: str, content: Content) -> None:
        """What was just committed needs no checking."""
        with self._lock:
            self._seals.setdefault(key, content.seal)
            self._open.setdefault(key, content)
        if not self._blobs.is_local:
            self._note_use(key, content)

    def forget(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                self._seals.pop(key, None)
                self._last_used.pop(key, None)

    def open(self, name: str, entry: Entry) -> Content:
        """Its digest is checked when it is first opened, and again if its file has been touched."""
        with self._lock:
            opening = self._opening.setdefault(entry.file, threading.Lock())
        with holding(opening, f"it is still reading {entry.file}"):
            content = self._open.get(entry.file)
            if content is None or not content.is_untouched():
                content = self._read(name, entry)
                with self._lock:
                    self._open[entry.file], self._seals[entry.file] = content, content.seal
        self._note_use(entry.file, content)
        return content

    def open_if_whole(self, name: str, entry: Entry | None) -> Content | None:
        """For what is only wanted to save bytes."""
        with contextlib.suppress(PackcallError):
            return None if entry is None else self.open(name, entry)
        return None

    def find_block(self, index: Index, block_hash: bytes) -> Array | None:
        """A writable copy, from the newest version or the others that this server has read or written."""
        for entry in reversed(index.versions):
            seal = self._seals.get(entry.file)
            if block_hash in seal.block_numbers if seal else entry is index.newest:
                content = self.open_if_whole(index.name, entry)
                if content is not None and (number := content.seal.block_numbers.get(block_hash)) is not None:
                    return content.block(number)
        return None

    def rest(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Close the files that are idle. A copy from S3 stays, since it is slow to get again, but not its tree."""
        oldest = time.monotonic() - idle_seconds
        with self._lock:
            for key, content in list(self._open.items()):
                if content.used_at <= oldest:
                    content.drop_layout()
                    if self._blobs.is_local or not idle_seconds:
                        self._last_used.pop(key, None)

    def _note_use(self, key: str, content: Content) -> None:
        content.used_at = time.monotonic()
        with self._lock:
            self._last_used.pop(key, None)
            if key in self._seals:
                self._last_used[key] = content
            if len(self._last_used) > _MOST_IDLE_FILES:
                del self._last_used[next(iter(self._last_used))]

    def _read(self, name: str, entry: Entry) -> Content:
        what, where = f"version {entry.number} of {quoted(name)}", self._blobs.location
        seal = self._seals.get(entry.file) or Seal()
        if (file := self._blobs.open_file(entry.file)) is None:
            if entry.file in self.archive.read(Index(name))[0].files:
                raise Unavailable(f"{what} is damaged: {entry.file} is missing from {where}")
            raise NotFound(f"{what} is no longer kept")
        content = Content(file, seal)
        try:
            with self._blobs.explaining():
                content.verify(entry.digest)
        except ValueError as error:
            raise Unavailable(f"{what} is damaged: {error} ({entry.file} in {where})") from None
        return content


@contextlib.contextmanager
def holding(lock: threading.Lock, why_busy: str, check_wanted: Callable[[], object] = lambda: None) -> Iterator[None]:
    end = time.monotonic() + _WAIT_SECONDS
    while not lock.acquire(timeout=GLANCE_SECONDS):
        check_wanted()
        if time.monotonic() > end:
            raise refused(Unavailable(f"the server is busy: {why_busy}; try again"), names.BUSY)
    try:
        yield
    finally:
        lock.release()


class _Charge:
    """Counts against --max-stored-bytes and a caller's quota for as long as anything holds it."""

    def __init__(self, refs: RefTable, size: int, caller: Identity) -> None:
        try:
            refs.reserve(size, caller)
        except LimitExceeded as error:
            raise LimitExceeded(f"{error}, delete a name or a tag, lower --keep-versions, or use --store") from None
        weakref.finalize(self, refs.unreserve, size, caller)


def _check_descriptors(newest: int) -> None:
    """A new descriptor has the lowest number that is free, so at least that many are open."""
    import resource

    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] * _SHARE_OF_DESCRIPTORS <= newest:
        raise LimitExceeded(f"the server has {newest} files open; raise ulimit -n, or use --store")
