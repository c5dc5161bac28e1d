"""Linux's files in memory. Some builds of Python lack their function and constants, so these come from libc."""

from __future__ import annotations

import ctypes
import errno
import os

_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_NO_MORE_SEALS, _NO_SHRINKING, _NO_GROWING = 1, 2, 4


def create(name: str) -> int:
    try:
        memfd_create = ctypes.CDLL(None, use_errno=True).memfd_create
    except (AttributeError, TypeError):  # macOS's and Windows's.
        raise OSError(errno.ENOSYS, "this system has no memfd_create") from None
    descriptor: int = memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def fix_size(descriptor: int, size: int) -> None:
    """Otherwise another process could shrink the file, and kill those that map it with SIGBUS."""
    import fcntl

    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, _ADD_SEALS, _NO_SHRINKING | _NO_GROWING | _NO_MORE_SEALS)


def has_fixed_size(descriptor: int, size: int) -> bool:
    import fcntl

    seals = _NO_SHRINKING | _NO_GROWING
    return fcntl.fcntl(descriptor, _GET_SEALS) & seals == seals and os.fstat(descriptor).st_size == size
