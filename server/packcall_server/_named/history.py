"""One name, as this server shows it.

A version is shown only when it is committed and this server's hooks have taken it. Whatever changes what is shown
holds the name's lock. Readers hold nothing: they see one immutable Index or the next.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from packcall._errors import (
    BadArgument,
    NotFound,
    OutcomeUnknown,
    PackcallError,
    Unavailable,
    capture,
    copy_error,
    nearest_builtin,
    refused,
    remote_error,
)
from packcall._protocol import names
from packcall._values.manifest import HIGHEST_NUMBER
from packcall._values.problems import quoted
from packcall_server._named.content import Pinned
from packcall_server._named.files import VersionFiles, holding
from packcall_server._named.index import Entry, Index, no_such_name
from packcall_server._named.transfers import Transfer

logger = logging.getLogger("packcall.named")

# Prepares a version, and returns what swaps it in.
Hook = Callable[[Pinned], Callable[[], object]]
HooksOf = Callable[[str], Sequence[Hook]]


class History:
    def __init__(self, name: str, files: VersionFiles, keep: int | None, hooks_of: HooksOf) -> None:
        self.name = name
        self.shown = Index(name)
        # The highest number that this server knows of.
        self.last = 0
        # The version that the hooks have swapped in. A worker that starts later needs it, even after a delete.
        self.loaded: Pinned | None = None
        # When the store was last read.
        self.read_at = -math.inf
        # Why that last failed, if it did.
        self.trouble = ""
        self.lock = threading.Lock()
        self.changed = threading.Condition()
        self._files = files
        self._archive = files.archive
        self._blobs = files.archive.blobs
        self._keep = keep
        self._hooks_of = hooks_of
        self._refusal: tuple[int, PackcallError] | None = None

    @property
    def is_hooked(self) -> bool:
        return bool(self._hooks_of(self.name))

    @property
    def loaded_number(self) -> int:
        return self.loaded.version.number if self.loaded else 0

    def pin(self, entry: Entry) -> Pinned:
        return Pinned(entry.version(self.name), self._files.open(self.name, entry))

    def behind(self, has: int, floor: int) -> Unavailable:
        why = self.trouble or "it gets that from the store or the next publish"
        if self._refusal is not None and self._refusal[0] >= floor:
            why = f"its hook refused version {self._refusal[0]} ({self._refusal[1]})"
        text = (
            f"this replica is behind on {quoted(self.name)}: it has {f'version {has}' if has else 'no version'}, "
            f"and the caller has seen version {floor}; {why}"
        )
        return refused(Unavailable(text), names.BEHIND)

    def locked(self, check_wanted: Callable[[], object] = lambda: None) -> contextlib.AbstractContextManager[None]:
        """The methods below need this."""
        return holding(self.lock, f"a hook or the store is still at work on {quoted(self.name)}", check_wanted)

    def catch_up(self) -> None:
        """Show what the store has."""
        self._adopt(self._archive.read(self.shown)[0])

    def commit(self, transfer: Transfer | None, publish: str, digest: str, number: int, exactly: bool) -> Entry:
        """It may have been committed already, by a call whose answer was lost or by another server of this store."""
        prepared: dict[int, list[Callable[[], object]]] = {}

        def add(index: Index) -> Index:
            if index.committed_by(publish):
                return index
            if transfer is None:
                raise NotFound(f"no such publish of {quoted(self.name)}: it ended, or predates a restart")
            entry = self._next_entry(index, transfer, publish, number, exactly)
            prepared.clear()
            prepared[entry.number] = self._prepare(Pinned(entry.version(self.name), transfer.content))
            return index.adding(entry)

        if transfer is not None and not self.shown.last:
            self._archive.create(self.name)
        with self._discarding_if_unused(transfer), self._changing(add) as index:
            entry = index.committed_by(publish)
            assert entry is not None
            if entry.digest != digest:
                raise BadArgument(f"this transfer was committed as version {entry.number}, with another digest")
            # Where files are copies, ours is as good as the one that another server stored.
            if transfer and entry.file in index.files and (transfer.file == entry.file or not self._blobs.is_local):
                self._files.add(entry.file, transfer.content)
            if transfer and entry.number in prepared and entry is index.newest:
                self.last = entry.number
                self._swap(prepared[entry.number], Pinned(entry.version(self.name), transfer.content))
            self._adopt(index)
        return entry

    def tag(self, tag: str, number: int, digest: str) -> Entry:
        return self._retag(lambda index: index.tagging(tag, index.find(number, digest).number)).find(tag)

    def untag(self, tag: str) -> None:
        self._archive.read(self.shown)[0].find(tag)
        self._retag(lambda index: index.untagging(tag))

    def delete(self) -> None:
        if not (index := self._archive.read(self.shown)[0]).versions:
            # An earlier delete may have been cut short.
            self._discard({entry.file for entry in index.dropped})
            self._adopt(index)
            raise no_such_name(self.name)
        with self._changing(lambda index: index.emptied(self.last) if index.versions else index) as index:
            self._adopt(index)

    @contextlib.contextmanager
    def _changing(self, change: Callable[[Index], Index]) -> Iterator[Index]:
        """Yield the index once the store has the change. The files that it dropped go when the block has shown it."""
        leaving: set[Entry] = set()
        while True:
            index, condition = self._archive.read(self.shown)
            if (changed := change(index)) is index:
                break
            wanted = changed.trimmed(self._keep)
            leaving |= set(index.versions).difference(wanted.versions)
            if self._archive.replace(wanted, condition):
                index = wanted
                break
        try:
            yield index
        finally:
            if gone := {entry.number for entry in leaving}.difference(map(attrgetter("number"), index.versions)):
                why = f"to keep {index.keep}" if index.versions else "to delete it"
                logger.info("dropped version %s of %s, %s", ", ".join(map(str, sorted(gone))), quoted(self.name), why)
                self._discard({entry.file for entry in leaving} - index.files)

    @contextlib.contextmanager
    def _discarding_if_unused(self, transfer: Transfer | None) -> Iterator[None]:
        try:
            yield
        except (Unavailable, OutcomeUnknown):
            raise  # The publisher will try again.
        except PackcallError:
            if transfer is not None and transfer.file:
                with contextlib.suppress(PackcallError):
                    self._discard({transfer.file} - self._archive.read(self.shown)[0].files)
                transfer.draft = None  # A repeated commit may be waiting for the lock.
            raise
        if transfer is not None and transfer.file:
            self._discard({transfer.file} - self.shown.files)

    def _discard(self, files: set[str]) -> None:
        self._files.forget(files)
        self._archive.discard(files)

    def _next_entry(self, index: Index, transfer: Transfer, publish: str, number: int, exactly: bool) -> Entry:
        if exactly and index.last >= number:
            raise BadArgument(
                f"a conflict: version {number} of {quoted(self.name)} is taken on this replica, which is at "
                f"{index.last}; replicas that share no --store can have only one publisher at a time"
            )
        number = number if exactly else max(number, index.last + 1, self.last + 1)
        if not 0 < number <= HIGHEST_NUMBER:
            raise BadArgument(f"a version's number is from 1 to {HIGHEST_NUMBER}, not {number}")
        content = transfer.content
        if transfer.draft is None:
            if transfer.file not in index.files:
                raise NotFound(f"the version of {quoted(self.name)} to go back to is no longer kept")
        elif not transfer.file:
            key = self._archive.new_file_key(self.name)
            self._blobs.put_file(key, content.file)
            transfer.file = key
        return Entry(number, content.seal.digest, content.manifest.size, time.time(), transfer.file, publish)

    def _retag(self, change: Callable[[Index], Index]) -> Index:
        """It stands even if the hooks refuse a newer version that it finds in the store."""
        with self._changing(change) as index, contextlib.suppress(PackcallError):
            self._adopt(index)
        return index

    def _adopt(self, index: Index) -> None:
        self.last = max(self.last, index.last)
        self.read_at = time.monotonic()
        newest = index.newest
        if newest is not None and newest.number > self.loaded_number and self.is_hooked:
            if self._refusal is not None and self._refusal[0] == newest.number:
                raise copy_error(self._refusal[1])
            pinned = self.pin(newest)
            try:
                self._swap(self._prepare(pinned), pinned)
            except PackcallError as error:
                self._refusal = newest.number, copy_error(error)
                raise
        with self.changed:
            old, self.shown = self.shown, index
            self.changed.notify_all()
        if old is not index:
            self._files.forget(old.files - index.files)

    def _prepare(self, pinned: Pinned) -> list[Callable[[], object]]:
        try:
            return [hook(pinned) for hook in self._hooks_of(self.name)]
        except BaseException as error:
            refusal = capture(error)
        raise copy_error(refusal)

    def _swap(self, swaps: list[Callable[[], object]], pinned: Pinned) -> None:
        try:
            for swap in swaps:
                swap()
        except BaseException as error:
            cause = capture(error)
        else:
            self.loaded = pinned if swaps else self.loaded
            return
        number = pinned.version.number
        text = f"version {number} is committed, but this replica could not swap it in: {cause.message}"
        self._refusal = number, remote_error(cause.kind, text, cause.traceback, nearest_builtin(cause))
        raise copy_error(self._refusal[1])
