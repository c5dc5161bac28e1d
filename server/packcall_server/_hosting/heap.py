"""The C heap of a process that is ours alone: `packcall serve`, or a worker."""

from __future__ import annotations

import ctypes
import os
import platform

from packcall import _resources

_M_ARENA_MAX = -8


def limit_arenas() -> None:
    """glibc makes up to eight for each of the host's cores, whatever the cgroup, and each keeps what it once needed."""
    is_chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_chosen:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(2, _resources.cpu_count()))
