"""The memory of a process that is ours alone: `packcall serve`, or a worker."""

from __future__ import annotations

import ctypes
import itertools
import os
import platform
import threading
import time

from packcall import _resources
from packcall._values import buffers

_M_ARENA_MAX = -8
_SECONDS_BETWEEN_TRIMS = 5


def keep_small() -> None:
    glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    is_chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    if glibc is not None and not is_chosen:
        # It makes up to eight for each of the host's cores, whatever the cgroup, and each keeps what it once needed.
        glibc.mallopt(_M_ARENA_MAX, max(2, _resources.cpu_count()))
    threading.Thread(target=_give_back_for_ever, args=[glibc], name="packcall-heap", daemon=True).start()


def _give_back_for_ever(glibc: ctypes.CDLL | None) -> None:
    for second in itertools.count(1):
        time.sleep(1)
        buffers.drop_idle()
        if glibc is not None and second % _SECONDS_BETWEEN_TRIMS == 0:
            glibc.malloc_trim(ctypes.c_size_t(0))
