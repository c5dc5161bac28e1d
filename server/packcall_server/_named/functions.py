"""The built-in functions that publish and fetch named values. docs/named-protocol.md specifies them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packcall._errors import (
    BadArgument,
    Cancelled,
    DeadlineExceeded,
    LimitExceeded,
    NotFound,
    OutcomeUnknown,
    PackcallError,
    Unavailable,
)
from packcall._protocol import names
from packcall._values import patches
from packcall._values.decode import ValueLimits
from packcall._values.manifest import Version, check_tag
from packcall._values.problems import quoted
from packcall_server._access.identity import NAMED_RIGHTS, Identity
from packcall_server._named.content import Draft
from packcall_server._named.files import GLANCE_SECONDS
from packcall_server._named.index import Entry
from packcall_server._named.table import POLL_SECONDS, NameTable
from packcall_server._named.transfers import STALE_SECONDS, Transfer, publish_id

_MOST_READ_BYTES = 64 << 20
_LONGEST_WATCH_SECONDS = 10.0

Pieces = list[tuple[int, bytes, bytes | NDArray[np.uint8]]]
Wanted = list[tuple[int, bytes]]
Numbers = list[int]
Names = list[str]


class NamedFunctions:
    """As one caller has them."""

    def __init__(
        self,
        table: NameTable,
        limits: ValueLimits,
        caller: Identity,
        check_wanted: Callable[[], None] = lambda: None,
        is_serving: Callable[[], bool] = lambda: True,
    ) -> None:
        self._table = table
        self._files = table.files
        self._transfers = table.transfers
        self._limits = limits
        self._caller = caller
        self._check_wanted = check_wanted
        self._is_serving = is_serving

    def invoke(self, function: str, *args: Any) -> Any:
        right = NAMED_RIGHTS[names.NAMED_PREFIX + function]
        if function != "list":
            self._caller.check_named(right, args[0])
        return getattr(self, function)(*args)

    def begin(self, name: str, transfer: str, tree: bytes, wants_hashes: bool, /) -> dict[str, Any]:
        history = self._table.current(name)
        upload = self._transfers.find(name, transfer)
        if upload is None:
            # If the store cannot take it, say so before the bytes are sent.
            self._table.archive.check_writable(history.shown)
            draft = self._new_draft(tree)
            upload = self._transfers.add(name, transfer, Transfer(draft.content, self._caller.name, draft))
        if upload.draft is None or upload.content.manifest.tree != tree:
            raise BadArgument("this transfer was begun with another value")
        newest = self._files.open_if_whole(name, history.shown.newest) if wants_hashes else None
        hashes = b"".join(newest.seal.hashes) if newest else b""
        return {"last": history.last, "missing": upload.draft.missing(), "hashes": hashes}

    def write(self, name: str, transfer: str, pieces: Pieces, /) -> Numbers:
        history, draft = self._table.history(name), self._transfers.get(name, transfer).draft
        if draft is None:
            raise BadArgument("this transfer takes no blocks")
        lacking, written = [], set()
        for number, base, given in pieces:
            # A few bytes of patch can stand for a block's worth of work.
            if number in written:
                raise BadArgument(f"block {number} comes twice")
            written.add(number)
            self._check_wanted()
            data = np.frombuffer(given, np.uint8) if isinstance(given, bytes) else given.ravel()
            if not base:
                draft.write(number, data)
            elif (block := self._files.find_block(history.shown, base)) is None:
                lacking.append(number)
            else:
                if len(data):
                    patches.Patch(data.data, len(block)).apply(block)
                draft.write(number, block)
        return lacking

    def restore(self, name: str, transfer: str, digest: str, /) -> dict[str, Any]:
        history = self._table.current(name)
        entry = next((each for each in reversed(history.shown.versions) if each.digest == digest), None)
        if entry is None:
            raise NotFound(f"no version of {quoted(name)} with the digest {quoted(digest)}")
        if self._transfers.find(name, transfer) is None:
            self._transfers.add(
                name, transfer, Transfer(self._files.open(name, entry), self._caller.name, file=entry.file)
            )
        return {"last": history.last, "missing": [], "hashes": b""}

    def commit(self, name: str, transfer: str, digest: str, number: int, exactly: bool, /) -> dict[str, Any]:
        upload = self._transfers.find(name, transfer)
        if upload is not None and upload.is_fetch:
            raise BadArgument("this transfer is a fetch")
        history = self._table.history(name, keep=upload is not None)
        if upload is not None and upload.draft is not None and not upload.content.seal.digest:
            upload.draft.finish(self._limits)
        try:
            if upload is not None and upload.content.seal.digest != digest:
                raise BadArgument(
                    f"what arrived has the digest {upload.content.seal.digest}, not {quoted(digest)}; "
                    "was the value changed while it was being published?"
                )
            with history.locked(self._check_wanted):
                entry = history.commit(upload, publish_id(transfer), digest, number, exactly)
        except PackcallError as error:
            # A call that was cut or cancelled may be repeated.
            if not isinstance(error, Unavailable | OutcomeUnknown | Cancelled | DeadlineExceeded):
                self._transfers.end(name, transfer)
            raise
        self._transfers.end(name, transfer)
        return {"version": _described(entry), "hooked": history.is_hooked}

    def abort(self, name: str, transfer: str, /) -> None:
        self._transfers.end(name, transfer)

    def delete(self, name: str, /) -> int:
        history = self._table.history(name)
        with history.locked(self._check_wanted):
            history.delete()
        return history.last

    def tag(self, name: str, tag: str, number: int, digest: str, /) -> dict[str, Any]:
        history = self._table.history(name)
        with history.locked(self._check_wanted):
            return _described(history.tag(check_tag(tag), number, digest))

    def untag(self, name: str, tag: str, /) -> None:
        history = self._table.history(name)
        with history.locked(self._check_wanted):
            history.untag(tag)

    def versions(self, name: str, floor: int, /) -> dict[str, Any]:
        index = self._table.index(name, floor, self._caller)
        index.find(0)
        versions = {entry.number: _described(entry) for entry in index.versions}
        for tag, number in sorted(index.tags.items()):
            versions.get(number, {}).setdefault("tags", []).append(tag)
        return {"versions": list(versions.values()), "hooked": self._table.history(name).is_hooked}

    def watch(self, name: str, after: int, seconds: float, /) -> dict[str, Any]:
        end = time.monotonic() + min(_LONGEST_WATCH_SECONDS, seconds)
        while True:
            history = self._table.current(name, POLL_SECONDS)
            with history.changed:
                newer = [_described(entry) for entry in history.shown.versions if entry.number > after]
                if newer or not (time.monotonic() < end and self._is_serving()):
                    return {"versions": newer, "hooked": history.is_hooked}
                history.changed.wait(GLANCE_SECONDS)
            self._check_wanted()

    def open(self, name: str, transfer: str, number: int | str, floor: int, /) -> dict[str, Any]:
        earlier = self._transfers.find(name, transfer)
        if earlier is not None and not earlier.is_fetch:
            raise BadArgument("this transfer is a publish")
        pinned = self._table.pin(name, number, "", floor, self._caller, age=0.0)
        self._transfers.end(name, transfer)
        self._transfers.add(name, transfer, Transfer(pinned.content, self._caller.name))
        return {
            "version": _described(pinned.version),
            "hooked": self._table.history(name).is_hooked,
            "tree": pinned.content.manifest.tree,
            "hashes": b"".join(pinned.content.seal.hashes),
        }

    def read(self, name: str, transfer: str, wanted: Wanted, /) -> Any:
        history, fetch = self._table.history(name), self._transfers.get(name, transfer)
        content, blocks = fetch.content, fetch.content.manifest.blocks
        if not fetch.is_fetch or not all(0 <= number < len(blocks) for number, _ in wanted):
            raise BadArgument(f"a block that this transfer does not have; it has {len(blocks)}")
        if sum(blocks[number].size for number, _ in wanted) > _MOST_READ_BYTES:
            raise LimitExceeded(f"one call reads at most {_MOST_READ_BYTES} bytes of blocks")
        pieces = []
        for number, base in wanted:
            block, patch = content.block(number), None
            if base and (old := self._files.find_block(history.shown, base)) is not None and len(old) == len(block):
                patch = patches.between(old, block, content.manifest.element_width(blocks[number]))
            pieces.append([number, b"", block] if patch is None else [number, base, np.frombuffer(patch, np.uint8)])
        return pieces

    def close(self, name: str, transfer: str, /) -> None:
        fetch = self._transfers.find(name, transfer)
        if fetch is not None and fetch.is_fetch:
            self._transfers.end(name, transfer)

    def _new_draft(self, tree: bytes) -> Draft:
        try:
            return self._files.new_draft(tree, self._caller)
        except LimitExceeded:
            # A publisher that was killed has left its room taken.
            if not self._transfers.expire(STALE_SECONDS):
                raise
        return self._files.new_draft(tree, self._caller)

    def list(self, prefix: str, /) -> Names:
        return [name for name in self._table.archive.names(prefix) if name in self._caller.rights.read]


def _described(version: Entry | Version) -> dict[str, Any]:
    return {"number": version.number, "digest": version.digest, "size": version.size, "time": version.time}
