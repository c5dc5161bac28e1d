"""How much memory and CPU, and how many files, this process may use: the machine's, or less inside a cgroup."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_ASSUMED_MEMORY = 8 << 30
# Of a system that states no limit, or one that it would not grant.
_OPEN_MAX_ON_MACOS, _PLENTY = 10240, 1 << 20


@functools.cache
def memory_bytes() -> int:
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
    settings = (_read(folder, "memory.max", "memory.limit_in_bytes") for folder in _cgroup_folders("memory"))
    return min([machine, *(int(words[0]) for words in settings if words and words[0].isdigit())])


@functools.cache
def cpu_count() -> int:
    machine = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    settings = (_read(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for folder in _cgroup_folders("cpu"))
    quotas = [int(words[0]) / int(words[1]) for words in settings if len(words) == 2 and words[0].isdigit()]
    return math.ceil(min([machine, *quotas]))


def open_files() -> tuple[int, int]:
    """The soft limit, and the most that it can be raised to."""
    if sys.platform == "win32":
        return _PLENTY, _PLENTY
    import resource

    soft, hard = (each if 0 < each < _PLENTY else _PLENTY for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    return soft, max(soft, min(hard, _OPEN_MAX_ON_MACOS)) if sys.platform == "darwin" else hard


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup, version 1 or 2, and its ancestors, whose limits bind too."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _read(folder: Path, *names: str) -> list[str]:
    words: list[str] = []
    for name in names:
        with contextlib.suppress(OSError):
            words += (folder / name).read_text().split()
    return words
