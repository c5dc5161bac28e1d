"""The built-in functions that publish and fetch named values. docs/named-protocol.md specifies them."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packcall._errors import (
    BadArgument,
    LimitExceeded,
    NotFound,
    OutcomeUnknown,
    PackcallError,
    Unavailable,
    copy_error,
)
from packcall._io.waiter import timed_out
from packcall._protocol import names
from packcall._values import patches
from packcall._values.decode import ValueLimits
from packcall._values.elements import Array
from packcall._values.manifest import Manifest, Version
from packcall._values.problems import quoted
from packcall_server._access.identity import NAMED_RIGHTS
from packcall_server._context import CarriedError, current_state
from packcall_server._dispatch.dispatch import Dispatcher, State
from packcall_server._named.content import Draft
from packcall_server._named.history import History
from packcall_server._named.in_calls import NamedValues
from packcall_server._named.table import POLL_SECONDS, NameTable
from packcall_server._named.transfers import STALE_SECONDS, Transfer, publish_id

_MOST_READ_BYTES = 64 << 20
_LONGEST_WATCH_SECONDS = 10.0
# How soon a call that waits notices that it was cancelled, or that the server is stopping.
_GLANCE_SECONDS = 0.2

Pieces = list[tuple[int, bytes, bytes | NDArray[np.uint8]]]
Wanted = list[tuple[int, bytes]]
Numbers = list[int]
Names = list[str]


def add_named_functions(dispatcher: Dispatcher, named: NamedValues) -> None:
    functions = NamedFunctions(named.shelf, dispatcher.limits, lambda: dispatcher.state is State.SERVING)
    for name, right in NAMED_RIGHTS.items():
        function = getattr(functions, name.removeprefix(names.NAMED_PREFIX))
        dispatcher.callees.add_builtin(
            name, _guarded(function, None if function == functions.list else right), makes_ref=False
        )


def _guarded(function: Callable[..., Any], right: str | None) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any) -> Any:
        try:
            if right is not None:
                current_state().identity.check_named(right, args[0])
            return function(*args)
        except PackcallError as error:
            raise CarriedError(copy_error(error)) from None

    return guarded


class NamedFunctions:
    def __init__(self, shelf: NameTable, limits: ValueLimits, is_serving: Callable[[], bool]) -> None:
        self._shelf = shelf
        self._transfers = shelf.transfers
        self._limits = limits
        self._is_serving = is_serving

    def begin(self, name: str, transfer: str, tree: bytes, wants_hashes: bool, /) -> dict[str, Any]:
        history = self._shelf.current(name)
        upload = self._transfers.find(name, transfer)
        if upload is None:
            # If the store cannot take it, say so before the bytes are sent.
            self._shelf.archive.check_writable(name)
            draft = self._new_draft(Manifest(tree))
            upload = self._transfers.add(name, transfer, Transfer(draft.content, draft))
        if upload.draft is None or upload.content.manifest.tree != tree:
            raise BadArgument("this transfer was begun with another value")
        newest = history.newest_content() if wants_hashes else None
        hashes = b"".join(newest.hashes) if newest else b""
        return {"last": history.last, "missing": upload.draft.missing(), "hashes": hashes}

    def write(self, name: str, transfer: str, pieces: Pieces, /) -> Numbers:
        history, draft = self._shelf.history(name), self._transfers.get(name, transfer).draft
        if draft is None:
            raise BadArgument("this transfer takes no blocks")
        lacking, written = [], set()
        for number, base, given in pieces:
            # A few bytes of patch can stand for a block's worth of work.
            if number in written:
                raise BadArgument(f"block {number} comes twice")
            written.add(number)
            _check_wanted()
            data = np.frombuffer(given, np.uint8) if isinstance(given, bytes) else given.ravel()
            if not base:
                draft.write(number, data)
            elif (found := history.find_block(base)) is None:
                lacking.append(number)
            else:
                draft.write_patched(number, *found, data)
        return lacking

    def restore(self, name: str, transfer: str, digest: str, /) -> dict[str, Any]:
        history = self._shelf.current(name)
        record = next((each for each in reversed(history.shown.versions) if each.digest == digest), None)
        if record is None:
            raise NotFound(f"no version of {quoted(name)} with the digest {quoted(digest)}")
        if self._transfers.find(name, transfer) is None:
            self._transfers.add(name, transfer, Transfer(history.content(record), file=record.file))
        return {"last": history.last, "missing": [], "hashes": b""}

    def commit(self, name: str, transfer: str, digest: str, number: int, exactly: bool, /) -> dict[str, Any]:
        upload = self._transfers.find(name, transfer)
        if upload is not None and upload.is_fetch:
            raise BadArgument("this transfer is a fetch")
        history = self._shelf.history(name, keep=upload is not None)
        if upload is not None and upload.draft is not None and not upload.content.digest:
            upload.draft.finish(self._limits)
        try:
            if upload is not None and upload.content.digest != digest:
                raise BadArgument(
                    f"what arrived has the digest {upload.content.digest}, not {quoted(digest)}; "
                    "was the value changed while it was being published?"
                )
            with _turn_of(history):
                record = history.commit(upload, publish_id(transfer), digest, number, exactly)
        except PackcallError as error:
            if not isinstance(error, Unavailable | OutcomeUnknown) and not current_state().cancelled:
                self._transfers.end(name, transfer)
            raise
        self._transfers.end(name, transfer)
        return {"version": _described(record.version(name)), "hooked": history.is_hooked}

    def abort(self, name: str, transfer: str, /) -> None:
        self._transfers.end(name, transfer)

    def delete(self, name: str, /) -> int:
        history = self._shelf.history(name)
        with _turn_of(history):
            history.delete()
        return history.last

    def versions(self, name: str, floor: int, /) -> dict[str, Any]:
        history, records = self._shelf.versions(name, floor)
        return {"versions": [_described(record.version(name)) for record in records], "hooked": history.is_hooked}

    def watch(self, name: str, after: int, seconds: float, /) -> dict[str, Any]:
        end = time.monotonic() + min(_LONGEST_WATCH_SECONDS, seconds)
        with current_state().stepping_aside():
            while True:
                history = self._shelf.current(name, POLL_SECONDS)
                with history.changed:
                    newer = [record.version(name) for record in history.shown.versions if record.number > after]
                    if newer or not (time.monotonic() < end and self._is_serving()):
                        return {"versions": list(map(_described, newer)), "hooked": history.is_hooked}
                    history.changed.wait(_GLANCE_SECONDS)
                _check_wanted()

    def open(self, name: str, transfer: str, number: int, floor: int, /) -> dict[str, Any]:
        earlier = self._transfers.find(name, transfer)
        if earlier is not None and not earlier.is_fetch:
            raise BadArgument("this transfer is a publish")
        pinned = self._shelf.pin(name, number, floor, age=0.0)
        self._transfers.end(name, transfer)
        self._transfers.add(name, transfer, Transfer(pinned.content))
        return {
            "version": _described(pinned.version),
            "hooked": self._shelf.history(name).is_hooked,
            "tree": pinned.content.manifest.tree,
            "hashes": b"".join(pinned.content.hashes),
        }

    def read(self, name: str, transfer: str, wanted: Wanted, /) -> Any:
        history, fetch = self._shelf.history(name), self._transfers.get(name, transfer)
        content, blocks = fetch.content, fetch.content.manifest.blocks
        if not fetch.is_fetch or not all(0 <= number < len(blocks) for number, _ in wanted):
            raise BadArgument(f"a block that this transfer does not have; it has {len(blocks)}")
        if sum(blocks[number].size for number, _ in wanted) > _MOST_READ_BYTES:
            raise LimitExceeded(f"one call reads at most {_MOST_READ_BYTES} bytes of blocks")
        pieces: Pieces = []
        for number, base in wanted:
            block, patch = content.block(number), None
            if base and (found := history.find_block(base)) and len(old := found[0].block(found[1])) == len(block):
                patch = patches.between(old, block, content.manifest.element_width(blocks[number]))
            pieces.append((number, b"", block) if patch is None else (number, base, _as_array(patch)))
        return [list(piece) for piece in pieces]

    def close(self, name: str, transfer: str, /) -> None:
        fetch = self._transfers.find(name, transfer)
        if fetch is not None and fetch.is_fetch:
            self._transfers.end(name, transfer)

    def _new_draft(self, manifest: Manifest) -> Draft:
        try:
            return Draft(manifest, self._shelf.archive.blobs, self._shelf.room)
        except LimitExceeded:
            # A publisher that was killed has left its room taken.
            if not self._transfers.expire(STALE_SECONDS):
                raise
        return Draft(manifest, self._shelf.archive.blobs, self._shelf.room)

    def list(self, prefix: str, /) -> Names:
        readable = current_state().identity.rights.read
        return [name for name in self._shelf.archive.names(prefix) if name in readable]


def _as_array(data: bytes) -> Array:
    return np.frombuffer(data, np.uint8)


def _described(version: Version) -> dict[str, Any]:
    return {"number": version.number, "digest": version.digest, "size": version.size, "time": version.time}


def _check_wanted() -> None:
    if (call := current_state()).cancelled:
        raise copy_error(call.error or timed_out())


@contextlib.contextmanager
def _turn_of(history: History) -> Iterator[None]:
    """Its place in the pool is lent meanwhile, since a hook may take long, or call this server."""
    with current_state().stepping_aside():
        while not history.turn.acquire(timeout=_GLANCE_SECONDS):
            _check_wanted()
        try:
            yield
        finally:
            history.turn.release()
