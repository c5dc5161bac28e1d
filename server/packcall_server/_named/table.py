"""A server's named values: which version a name stands for, and keeping up with a store that others write to."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping

from packcall._errors import NotFound, PackcallError, RemoteError, Unavailable
from packcall._values.manifest import check_name
from packcall._values.problems import quoted
from packcall_server._named.archive import Record
from packcall_server._named.content import Pinned
from packcall_server._named.history import History, HistoryConfig, no_such_name
from packcall_server._named.transfers import Transfers

logger = logging.getLogger("packcall.named")

POLL_SECONDS = 1.0
# After the store has failed, what is already open is served this long without asking it again.
_REST_SECONDS = 10.0
# Callers' floors are remembered, so that their numbers are not given again, but only so far.
_MOST_FLOORS_HEARD = 1024
_HIGHEST_FLOOR_HEARD = 1 << 32


class NameTable:
    """Only `check_floors` and `loaded` never block."""

    def __init__(self, surroundings: HistoryConfig, hooked_names: Callable[[], Iterable[str]]) -> None:
        self.archive = surroundings.archive
        self.room = surroundings.room
        self.transfers = Transfers()
        self._surroundings = surroundings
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
        self.archive.sweep()
        for name in self._hooked_names():
            history = self.history(name, keep=True)
            try:
                with history.turn:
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
        self.in_use.clear()

    def history(self, name: str, *, keep: bool = False) -> History:
        with self._lock:
            if (history := self._histories.get(name)) is None:
                history = self._histories[name] = History(check_name(name), self._surroundings)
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
            elif history.turn.acquire(timeout=-1 if is_unread else POLL_SECONDS if is_behind else 0):
                try:
                    self._catch_up(history, may_fail=not is_unread)
                finally:
                    history.turn.release()
        if history.shown.last:
            self.in_use.add(history)
        return history

    def versions(self, name: str, floor: int, age: float = 0.0) -> tuple[History, tuple[Record, ...]]:
        history = self.current(name, age, floor)
        shown = history.shown
        if shown.last < floor:
            raise self._behind(history, shown.last, floor)
        if not shown.versions:
            raise no_such_name(name)
        return history, shown.versions

    def pin(self, name: str, number: int, floor: int, age: float = POLL_SECONDS) -> Pinned:
        """That version, or for 0 the newest."""
        try:
            return self._pin(name, number, floor, age)
        except NotFound:
            # Another server of the store may have just made it, or removed it.
            return self._pin(name, number, floor, 0.0)

    def check_floors(self, floors: Mapping[str, int]) -> None:
        """Refuse a call that might rely on a hook that has not yet loaded what its caller has seen."""
        for name in self._hooked_names():
            history = self.history(name, keep=True)
            if history.loaded_number < floors.get(name, 0):
                self._wake.set()
                raise self._behind(history, history.loaded_number, floors[name])

    def loaded(self) -> list[Pinned]:
        """What the hooks have swapped in."""
        histories = map(self._histories.get, self._hooked_names())
        return [history.loaded for history in histories if history and history.loaded]

    def _pin(self, name: str, number: int, floor: int, age: float) -> Pinned:
        history, versions = self.versions(name, min(number, floor) if number else floor, age)
        record = next((each for each in versions if each.number == number), None) if number else versions[-1]
        if record is None:
            kept = ", ".join(str(each.number) for each in versions[-16:])
            raise NotFound(f"no version {number} of {quoted(name)}; it has {kept}")
        return history.pin(record)

    def _behind(self, history: History, has: int, floor: int) -> PackcallError:
        heard, name = self._floors_heard, history.name
        if heard.get(name, 0) < floor <= _HIGHEST_FLOOR_HEARD and (name in heard or len(heard) < _MOST_FLOORS_HEARD):
            heard[name] = floor
        return history.behind(has, floor)

    def _catch_up(self, history: History, *, may_fail: bool) -> None:
        if history.read_at > time.monotonic():
            return
        try:
            history.catch_up()
        except PackcallError as error:
            if not may_fail:
                raise
            if history.trouble != (trouble := str(error)):
                logger.warning("cannot bring %s up to date: %s", quoted(history.name), trouble)
            history.trouble = trouble
            if not history.is_hooked:
                history.read_at = time.monotonic() + _REST_SECONDS
        else:
            history.trouble = ""

    def _start_following(self) -> None:
        with self._lock:
            follower, self._follower = self._follower, None
        if follower is not None:
            follower.start()

    def _follow(self) -> None:
        while not self._closed.is_set():
            self.transfers.expire()
            for name in self._hooked_names():
                self._follow_name(name)
            # However many calls are refused meanwhile, the store is asked only so often.
            self._closed.wait(POLL_SECONDS / 20)
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()

    def _follow_name(self, name: str) -> None:
        history = self.history(name, keep=True)
        if history.turn.acquire(blocking=False):
            try:
                self._catch_up(history, may_fail=True)
            finally:
                history.turn.release()
