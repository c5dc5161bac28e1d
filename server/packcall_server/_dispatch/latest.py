"""`latest`: of one client's calls to one function, a newer one takes the place of those that have not begun."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from packcall._errors import Superseded
from packcall_server._dispatch.call import Call
from packcall_server._runners.queue import Queue

_REMEMBERED_SERIES = 4096


@dataclass
class _Series:
    # The highest rank whose arguments have arrived.
    newest: int = 0
    calls: set[Call] = field(default_factory=set)


class LatestCalls:
    """Hold the queue's lock for all but `add`."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        # A series outlasts its calls, since the network may hold an old one back until the newest has ended.
        self._series: collections.OrderedDict[tuple[str | None, ...], _Series] = collections.OrderedDict()

    def add(self, call: Call) -> None:
        key = _key(call)
        with self._queue.lock:
            self._series.setdefault(key, _Series()).calls.add(call)
            self._series.move_to_end(key)
            if len(self._series) > _REMEMBERED_SERIES and not next(iter(self._series.values())).calls:
                self._series.popitem(last=False)
            elif len(self._series) > _REMEMBERED_SERIES:
                self._series.move_to_end(next(iter(self._series)))

    def count_replaced_by(self, call: Call) -> int:
        """Those that wait, or have just been dropped. If a quota refused this one for them, a stale call would run."""
        older = self._series.get(_key(call), _Series()).calls & call.identity.calls
        return sum(not each.has_run and (each.waits_at is not None or each.error is not None) for each in older)

    def arrive(self, call: Call) -> None:
        series, rank = self._series[_key(call)], call.request.latest
        if rank < series.newest:
            raise _superseded()
        series.newest = rank
        for older in [other for other in series.calls if other.request.latest < rank]:
            if self._queue.drop(older, _superseded()) and older.received_at:
                call.waits_since = older.waits_since or older.received_at

    def remove(self, call: Call) -> None:
        if (series := self._series.get(_key(call))) is not None:
            series.calls.discard(call)


def _key(call: Call) -> tuple[str | None, ...]:
    return call.request.lease, call.request.function, call.request.ref, call.identity.name


def _superseded() -> Superseded:
    return Superseded("a newer call from this client took this one's place; the function did not run")
