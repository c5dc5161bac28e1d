"""A client's life: its cluster, the thread that keeps its leases, and its end."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable

from packcall._cluster.cluster import Cluster, closed_error
from packcall._errors import PackcallError
from packcall.v1 import service_pb2 as pb

_TICK_SECONDS = 0.25
# Releases that come together, as from one run of the collector, share an RPC.
_GATHER_SECONDS = 0.02
_CLOSE_SECONDS = 2.0
_EXIT_SECONDS = 0.3

_running: weakref.WeakSet[Session] = weakref.WeakSet()
_inherited_grpc = False


class Session:
    def __init__(self, cluster: Cluster, timeout: float | None, wants_torch: bool) -> None:
        self.cluster = cluster
        self.timeout = timeout
        self.wants_torch = wants_torch
        self.call_numbers = itertools.count(1)
        self._chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        # Takes no lock and makes no RPC, so a finalizer may call it.
        self.later = self._chores.put
        self._lock = threading.Lock()
        self._is_running = False
        self._is_inherited = False

    def check_usable(self) -> None:
        if self._is_running and not self.cluster.is_closed:
            return
        self.refuse_if_forked()
        with self._lock:
            if self.cluster.is_closed:
                raise closed_error()
            if not self._is_running:
                self._is_running = True
                _running.add(self)
                threading.Thread(target=self._keep_house, name="packcall-leases", daemon=True).start()

    def refuse_if_forked(self) -> None:
        if _inherited_grpc:
            raise _forked_error()

    def close(self, patience: float = _CLOSE_SECONDS) -> None:
        if self._is_inherited:
            return
        with self._lock:
            if self.cluster.is_closed:
                return
            self.cluster.close_streams()
            _running.discard(self)
            self.later(lambda: None)
            replicas = self.cluster.replicas()
            leased = [replica for replica in replicas if replica.lease.may_hold_refs]
            answers: queue.SimpleQueue[object] = queue.SimpleQueue()
            for replica in leased:
                request = pb.CloseLeaseRequest(lease=replica.lease.id)
                # A call is often abandoned because its server is frozen, so that alone is worth little waiting.
                timeout = patience if replica.lease.is_open else _EXIT_SECONDS
                replica.start_unary("CloseLease", request, pb.CloseLeaseResponse, timeout, answers.put)
            for _ in leased:
                answers.get()
            for replica in replicas:
                replica.stop_sharing()
            self.cluster.directory.close()

    def _keep_house(self) -> None:
        while not self.cluster.is_closed:
            tick = min([_TICK_SECONDS, *(replica.lease.seconds / 8 for replica in self.cluster.replicas())])
            self._do_chores(max(tick, _GATHER_SECONDS))
            with contextlib.suppress(PackcallError):  # Closed meanwhile.
                self._maintain()

    def _do_chores(self, patience: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._chores.get(timeout=patience)()
            time.sleep(_GATHER_SECONDS)
            for _ in range(self._chores.qsize()):
                self._chores.get_nowait()()

    def _maintain(self) -> None:
        if not self.cluster.is_closed:
            for replica in self.cluster.replicas():
                replica.lease.maintain(replica.start_unary)
            self.cluster.maintain()


@atexit.register
def _close_all() -> None:
    for session in list(_running):
        session.close(_EXIT_SECONDS)


def _forked_error() -> PackcallError:
    return PackcallError(
        "this process was forked from one with an open packcall client, and gRPC does not survive that; "
        "start processes with multiprocessing's 'spawn' method, and connect in each"
    )


def _disown_all() -> None:
    """In a forked child: the channels would hang, and the refs are the parent's."""
    global _inherited_grpc
    for session in list(_running):
        session._is_running, session._is_inherited, _inherited_grpc = False, True, True
        session.cluster.disown(_forked_error())
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
