"""`options(latest=True)`: the calls of one client to one function, of which only the newest is worth starting."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection

from packcall._cluster.cluster import Cluster
from packcall._cluster.replica import Replica
from packcall._errors import Superseded

_ranks = itertools.count(1)


class Series:
    """It lives for as long as any of its calls."""

    def __init__(self) -> None:
        self.newest = 0
        # Where its last call went. A newer one can replace it only there.
        self.replica: Replica | None = None

    def choose_replica(self, cluster: Cluster, avoid: Collection[Replica]) -> Replica | None:
        return self.replica if self.replica in cluster.up and self.replica not in avoid else cluster.choose(avoid)

    def check_newest(self, rank: int) -> None:
        if rank < self.newest:
            raise Superseded("a newer call took this one's place before it was sent; the function did not run")


_open: weakref.WeakValueDictionary[tuple[int, str, str], Series] = weakref.WeakValueDictionary()


def join_series(session: object, name: str, ref: str) -> tuple[Series, int]:
    """Return the series and the new call's rank in it."""
    series = _open.setdefault((id(session), name, ref), Series())
    series.newest = rank = next(_ranks)
    return series, rank
