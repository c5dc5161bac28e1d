"""What an open version takes: a file descriptor and, with no --store, memory."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from packcall._errors import LimitExceeded

# The server's own sockets need descriptors too.
_SHARE_OF_DESCRIPTORS = 4
_ENOUGH_DESCRIPTORS = 1 << 20

# Raises LimitExceeded if there is no room. The collector calls what it returns, on any thread and under any lock.
Reserve = Callable[[int], Callable[[], None]]


class Capacity:
    def __init__(self, reserve: Reserve) -> None:
        self._reserve = reserve
        self._open: set[object] = set()

    def take(self, size: int) -> Callable[[], None]:
        """Return what gives it back."""
        _check_descriptors(len(self._open))
        try:
            unreserve = self._reserve(size)
        except LimitExceeded as error:
            raise LimitExceeded(f"{error}, delete a name, lower --keep-versions, or use --store") from None
        self._open.add(token := object())

        def give_back() -> None:
            self._open.remove(token)
            unreserve()

        return give_back


def _check_descriptors(versions: int) -> None:
    if sys.platform == "win32":
        raise LimitExceeded("named values need a server on Linux or macOS")
    import resource

    wanted = versions * _SHARE_OF_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft <= wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else _ENOUGH_DESCRIPTORS, hard))
        if resource.getrlimit(resource.RLIMIT_NOFILE)[0] <= wanted:
            raise LimitExceeded(f"{versions} versions are open, and each is a file; delete a name, or raise ulimit -n")
