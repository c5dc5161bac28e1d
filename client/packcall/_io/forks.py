"""What a forked child does with what it inherits."""

from __future__ import annotations

import ctypes
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

S = TypeVar("S", bound=socket.socket)

BEGUN_IN_PARENT = "this call was begun before the fork, and goes on in the parent alone"

_USUAL_STACK_BYTES, _SHIFT_BYTES = 8 << 20, 576

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def in_child(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def not_inherited(sock: S) -> S:
    """A copy in a child would keep a connection open, or a port bound, after we have closed it."""
    _sockets.add(sock)
    return sock


def abandon(inherited: object) -> None:
    """Never free this. Its clean-up would wait for threads that are not here, or reach the parent's connections."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def shift_thread_stacks() -> None:
    """Make new threads' stacks a little larger than the parent's, so that nothing on them has the address it had there.

    glibc gives them the stacks of threads that did not come along. gRPC still points to its poller on one of those, and
    aborts the process if a new poller comes to lie at the same address.
    """
    if sys.platform == "linux":
        import resource

        usual = threading.stack_size() or max(resource.getrlimit(resource.RLIMIT_STACK)[0], _USUAL_STACK_BYTES)
        threading.stack_size(usual + _SHIFT_BYTES)


@in_child
def _close_sockets() -> None:
    for sock in list(_sockets):
        sock.close()
