"""A server's named values: which version a name stands for, and keeping up with a store that others write to."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping

from packcall._errors import NotFound, PackcallError, RemoteError, Unavailable
from packcall._values.manifest import check_name
from packcall._values.problems import quoted
from packcall_server._access.identity import Identity
from packcall_server._named.content import Pinned
from packcall_server._named.files import VersionFiles
from packcall_server._named.history import History, HooksOf
from packcall_server._named.index import Index
from packcall_server._named.transfers import Transfers
from packcall_server._runners.pool import ThreadPool

logger = logging.getLogger("packcall.named")

POLL_SECONDS = 1.0
# After the store has failed, what is already open is served this long without asking it again.
_REST_SECONDS = 10.0
# Callers' floors are remembered, so that their numbers are not given again, but only so far.
_MOST_FLOORS_HEARD = 1024
_HIGHEST_FLOOR_HEARD = 1 << 32
_IDLE_THREADS = 8


class NameTable:
    """Only `check_floors` and `loaded` never block."""

    def __init__(
        self, files: VersionFiles, keep: int | None, hooks_of: HooksOf, hooked_names: Callable[[], Iterable[str]]
    ) -> None:
        self.archive = files.archive
        self.files = files
        self.transfers = Transfers()
        self._keep = keep
        self._hooks_of = hooks_of
        self._hooked_names = hooked_names
        self._lock = threading.Lock()
        # Asking for a name that does not exist leaves nothing behind.
        self._histories: weakref.WeakValueDictionary[str, History] = weakref.WeakValueDictionary()
        self.in_use: set[History] = set()
        self._floors_heard: dict[str, int] = {}
        self._wake = threading.Event()
        self._closed = threading.Event()
        # Made at the start, and run from when there is something to follow.
        self._follower: threading.Thread | None = None

    def start(self) -> None:
        """Clear scraps, and run each hook on its name's newest version."""
        try:
            self.archive.sweep()
        except Unavailable as error:
            logger.warning("cannot look for scraps: %s", error)
        for name in self._hooked_names():
            history = self.history(name, keep=True)
            try:
                with history.locked():
                    history.catch_up()
            except PackcallError as error:
                where = f"\n{error.traceback.rstrip()}" if isinstance(error, RemoteError) else ""
                raise Unavailable(
                    f"cannot load the newest version of {quoted(name)}: {error}. To go back to an earlier one, "
                    f"run `packcall serve` with this --store and no target, and use `packcall named rollback`{where}"
                ) from None
        self._follower = threading.Thread(target=self._follow, name="packcall-named", daemon=True)
        if self.in_use:
            self._start_following()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self.transfers.expire(0)
        self.files.rest(0)
        self.in_use.clear()

    def history(self, name: str, *, keep: bool = False) -> History:
        with self._lock:
            if (history := self._histories.get(name)) is None:
                history = self._histories[name] = History(check_name(name), self.files, self._keep, self._hooks_of)
        if self._follower is not None:
            self._start_following()
        history.last = max(history.last, self._floors_heard.get(name, 0))
        if keep:
            self.in_use.add(history)
        return history

    def current(self, name: str, age: float = 0.0, floor: int = 0) -> History:
        """Read the store first, unless that was done in the last `age` seconds and reached `floor`."""
        history = self.history(name)
        is_unread, is_behind = history.read_at < 0, history.shown.last < floor
        if is_unread or is_behind or time.monotonic() - history.read_at >= age:
            if history.is_hooked and not is_unread:
                self._wake.set()
            elif is_unread:
                with history.locked():
                    history.catch_up()
            else:
                self._try_catching_up(history, POLL_SECONDS if is_behind else 0)
        if history.shown.last:
            self.in_use.add(history)
        return history

    def index(self, name: str, floor: int, caller: Identity, age: float = 0.0) -> Index:
        history = self.current(name, age, floor)
        if (shown := history.shown).last < floor:
            raise self._behind(history, shown.last, floor, caller)
        return shown

    def pin(self, name: str, wanted: int | str, digest: str, floor: int, caller: Identity, age: float) -> Pinned:
        """By its number or its tag, or for 0 the newest."""
        history, tried = self.history(name), None
        if isinstance(wanted, int) and wanted:
            floor = min(wanted, floor)
        while True:
            index = self.index(name, floor, caller, age)
            if isinstance(wanted, str):
                index = self.archive.read(index)[0]  # No floor tells that a tag has moved.
            try:
                return history.pin(index.find(wanted, digest))
            except NotFound:
                # It may have just been made, or dropped for a newer one.
                if tried is not None and tried.last == index.last:
                    raise
                tried, age = index, 0.0

    def check_floors(self, floors: Mapping[str, int], caller: Identity) -> None:
        """Refuse a call that might rely on a hook that has not yet loaded what its caller has seen."""
        for name in self._hooked_names():
            history, floor = self.history(name, keep=True), floors.get(name, 0)
            if history.loaded_number < floor and (name in caller.rights.read or name in caller.rights.publish):
                is_deleted = (shown := history.shown).last >= floor and not shown.versions
                if not is_deleted:
                    self._wake.set()
                    raise self._behind(history, history.loaded_number, floor, caller)

    def loaded(self) -> list[Pinned]:
        """What the hooks have swapped in."""
        histories = map(self._histories.get, self._hooked_names())
        return [history.loaded for history in histories if history and history.loaded]

    def _behind(self, history: History, has: int, floor: int, caller: Identity) -> PackcallError:
        heard, name = self._floors_heard, history.name
        # After a restart with no store, a reader's word is all that keeps the next version above what it has seen.
        is_believed = name in caller.rights.publish or not (self.archive.blobs.is_durable or history.shown.last)
        has_room = name in heard or len(heard) < _MOST_FLOORS_HEARD
        if is_believed and has_room and heard.get(name, 0) < floor <= _HIGHEST_FLOOR_HEARD:
            heard[name] = floor
        return history.behind(has, floor)

    def _try_catching_up(self, history: History, wait_seconds: float) -> None:
        if history.read_at > time.monotonic() or not history.lock.acquire(timeout=wait_seconds):
            return
        try:
            history.catch_up()
        except PackcallError as error:
            if history.trouble != (trouble := str(error)):
                logger.warning("cannot bring %s up to date: %s", quoted(history.name), trouble)
            history.trouble = trouble
            if not history.is_hooked:
                history.read_at = time.monotonic() + _REST_SECONDS
        else:
            history.trouble = ""
        finally:
            history.lock.release()

    def _start_following(self) -> None:
        with self._lock:
            follower, self._follower = self._follower, None
        if follower is not None:
            follower.start()

    def _follow(self) -> None:
        # A hook that hangs must keep no other name behind.
        threads = ThreadPool(_IDLE_THREADS, "packcall-named", is_elastic=True)
        while not self._closed.is_set():
            self.transfers.expire()
            self.files.rest()
            for name in self._hooked_names():
                with contextlib.suppress(RuntimeError):  # There is no thread to be had just now.
                    threads.submit(functools.partial(self._try_catching_up, self.history(name, keep=True), 0))
            # However many calls are refused meanwhile, the store is asked only so often.
            self._closed.wait(POLL_SECONDS / 20)
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()
        threads.close()
