"""One name, as this server shows it.

A version is shown only when it is committed and this server's hooks have taken it. Whatever changes what is shown
holds the name's turn. Readers hold nothing: they see one immutable Index or the next.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from packcall._errors import (
    BadArgument,
    NotFound,
    OutcomeUnknown,
    PackcallError,
    Unavailable,
    capture,
    copy_error,
    nearest_builtin,
    remote_error,
)
from packcall._values.manifest import HIGHEST_NUMBER
from packcall._values.problems import quoted
from packcall_server._named.archive import Archive, Index, Record
from packcall_server._named.capacity import Capacity
from packcall_server._named.content import Content, Pinned
from packcall_server._named.transfers import Transfer

logger = logging.getLogger("packcall.named")

_USUAL_KEEP = 4

# Prepares a version, and returns what swaps it in.
Hook = Callable[[Pinned], Callable[[], object]]


@dataclass(frozen=True)
class HistoryConfig:
    archive: Archive
    room: Capacity
    keep: int | None
    hooks_of: Callable[[str], Sequence[Hook]]


class History:
    def __init__(self, name: str, surroundings: HistoryConfig) -> None:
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
        self.turn = threading.Lock()
        self.changed = threading.Condition()
        self._with = surroundings
        self._archive = surroundings.archive
        self._contents: dict[str, Content] = {}
        self._opening = threading.Lock()
        self._refusal: tuple[int, PackcallError] | None = None

    @property
    def is_hooked(self) -> bool:
        return bool(self._with.hooks_of(self.name))

    @property
    def loaded_number(self) -> int:
        return self.loaded.version.number if self.loaded else 0

    def pin(self, record: Record) -> Pinned:
        return Pinned(record.version(self.name), self.content(record))

    def behind(self, has: int, floor: int) -> Unavailable:
        why = self.trouble or "it gets that from the store or the next publish"
        if self._refusal is not None and self._refusal[0] >= floor:
            why = f"its hook refused version {self._refusal[0]} ({self._refusal[1]})"
        return Unavailable(
            f"this replica is behind on {quoted(self.name)}: it has {f'version {has}' if has else 'no version'}, "
            f"and the caller has seen version {floor}; {why}"
        )

    def content(self, record: Record) -> Content:
        """Its digest is checked when it is first opened, and again if its file has been touched."""
        content = self._contents.get(record.file)
        if content is None or not content.is_untouched():
            with self._opening:
                content = self._contents.get(record.file)
                if content is None or not content.is_untouched():
                    self._contents[record.file] = content = self._open(record)
        return content

    def find_block(self, block_hash: bytes) -> tuple[Content, int] | None:
        """Among the newest version, and the others that happen to be open."""
        for _ in range(2):
            for content in reversed(list(self._contents.values())):
                if (number := content.block_numbers.get(block_hash)) is not None and content.is_untouched():
                    return content, number
            newest = self.shown.newest
            if newest is None or newest.file in self._contents or self.newest_content() is None:
                break
        return None

    def newest_content(self) -> Content | None:
        """None if it is damaged, since it is only wanted to save bytes."""
        with contextlib.suppress(PackcallError):
            return self.content(newest) if (newest := self.shown.newest) else None
        return None

    def catch_up(self) -> None:
        """Show what the store has. Needs the turn."""
        self._adopt(self._archive.read(self.name))

    def commit(self, transfer: Transfer | None, publish: str, digest: str, number: int, exactly: bool) -> Record:
        """Needs the turn."""
        with self._discarding_on_refusal(transfer):
            while True:
                index = self._archive.read_to_publish(self.name) if transfer else self._archive.read(self.name)
                if earlier := next((record for record in index.versions if record.publish == publish), None):
                    return self._commit_again(index, earlier, transfer, digest)
                if transfer is None:
                    raise NotFound(f"no such publish of {quoted(self.name)}: it ended, or predates a restart")
                record = self._next_record(index, transfer, publish, number, exactly)
                pinned = Pinned(record.version(self.name), transfer.content)
                swaps = self._prepare(pinned)
                keep = self._with.keep or index.keep or max(_USUAL_KEEP, len(index.versions))
                versions = (*index.versions, record)[-keep:]
                if new := self._archive.replace(index, record.number, versions, self._with.keep):
                    break
        for dropped in (each for each in index.versions if each not in versions):
            logger.info("dropped version %d of %s, to keep %d", dropped.number, quoted(self.name), keep)
        self.last, self.read_at = record.number, time.monotonic()
        self._contents[record.file] = transfer.content
        try:
            self._swap(swaps, pinned)
            self._show(new)
        finally:
            self._archive.discard(index.files - new.files)
        return record

    def delete(self) -> None:
        """Needs the turn."""
        while True:
            index = self._archive.read(self.name)
            if not index.versions:
                self._adopt(index)
                raise no_such_name(self.name)
            if new := self._archive.replace(index, max(index.last, self.last), ()):
                self._adopt(new)
                return self._archive.discard(index.files)

    def _next_record(self, index: Index, transfer: Transfer, publish: str, number: int, exactly: bool) -> Record:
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
            if self._archive.blobs.is_durable:
                self._archive.blobs.put_file(key, content.file)
            transfer.file = key
        return Record(number, content.digest, content.manifest.size, time.time(), transfer.file, publish)

    def _commit_again(self, index: Index, record: Record, transfer: Transfer | None, digest: str) -> Record:
        """It was committed by a call whose answer was lost, or by another server of this store."""
        if record.digest != digest:
            raise BadArgument(f"this transfer was committed as version {record.number}, with another digest")
        if transfer is not None and (transfer.file == record.file or not self._archive.blobs.is_local):
            self._contents.setdefault(record.file, transfer.content)
        if transfer is not None and transfer.file:
            self._archive.discard({transfer.file} - index.files)
        self._adopt(index)
        return record

    @contextlib.contextmanager
    def _discarding_on_refusal(self, transfer: Transfer | None) -> Iterator[None]:
        try:
            yield
        except (Unavailable, OutcomeUnknown):
            raise  # The publisher will try again.
        except PackcallError:
            if transfer is not None and transfer.file:
                with contextlib.suppress(PackcallError):
                    self._archive.discard({transfer.file} - self._archive.read(self.name).files)
                transfer.draft = None  # A repeated commit may be waiting for its turn.
            raise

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
                self._show(self.shown)
                raise
        self._show(index)

    def _prepare(self, pinned: Pinned) -> list[Callable[[], object]]:
        try:
            return [hook(pinned) for hook in self._with.hooks_of(self.name)]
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
        self._show(self.shown)
        raise copy_error(self._refusal[1])

    def _show(self, index: Index) -> None:
        with self.changed:
            self.shown = index
            self.changed.notify_all()
        for file in set(self._contents) - index.files:
            self._contents.pop(file, None)

    def _open(self, record: Record) -> Content:
        blobs = self._archive.blobs
        what = f"version {record.number} of {quoted(self.name)}"
        give_back = self._with.room.take(0)
        try:
            file = blobs.open_file(record.file)
        except PackcallError:
            give_back()
            raise
        if file is None:
            give_back()
            if record.file in self._archive.read(self.name).files:
                raise Unavailable(f"{what} is damaged: {record.file} is missing from {blobs.location}")
            raise NotFound(f"{what} is no longer kept")
        try:
            with blobs.explaining():
                content = Content.open(file, give_back)
                content.verify(record.digest)
        except ValueError as error:
            raise Unavailable(f"{what} is damaged: {error} ({record.file} in {blobs.location})") from None
        return content


def no_such_name(name: str) -> NotFound:
    return NotFound(f"no value named {quoted(name)}")
