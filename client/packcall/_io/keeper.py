"""The process's two background loops.

`KEEPER` opens links, renews leases and pumps parked links. It runs no user code, and the user's threads hand it all
that takes a lock written in Python, gRPC's included: a KeyboardInterrupt can leave such a lock held for good.
`SUBMITTED` runs the calls of the blocking client's `submit`, and with them the user's observers.
"""

from __future__ import annotations

import _thread
import asyncio
import collections
import contextvars
import selectors
import threading
from collections.abc import Callable
from typing import Any

from packcall._io import forks
from packcall._io.waiter import Work

# Unlike an epoll, a poll has nothing in the kernel that a forked child would share.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class BackgroundLoop:
    def __init__(self, name: str) -> None:
        self._name = name
        self._start_afresh()
        forks.in_child(self._forget_parents)

    def later(self, chore: Callable[..., object], *args: Any) -> None:
        """Chores run in order. This takes no lock, so a finalizer may call it, and an interrupt may land in it."""
        self._chores.append((chore, args))
        if self.loop is not None:
            self.loop.call_soon_threadsafe(self._do_chores, context=self._context)
        elif not self._claimed.locked():
            _thread.start_new_thread(self._start, ())

    def spawn(self, work: Work[Any]) -> asyncio.Task[Any]:
        """On the loop: start a task, and hold it until it ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def aside(self, work: Callable[[], object]) -> None:
        """Run something that may block, or free a user's objects, on a thread of its own."""
        self.later(_start_thread, [work])

    def is_here(self) -> bool:
        return self.loop is not None and asyncio._get_running_loop() is self.loop

    def _start_afresh(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._chores: collections.deque[tuple[Callable[..., object], tuple[Any, ...]]] = collections.deque()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._claimed = threading.Lock()
        self._context = contextvars.Context()

    def _forget_parents(self) -> None:
        forks.abandon((self.loop, self._chores, self._tasks))
        self._start_afresh()

    def _start(self) -> None:
        if self._claimed.acquire(blocking=False):
            threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        self.loop = loop = asyncio.SelectorEventLoop(_Selector())
        loop.call_soon(self._do_chores, context=self._context)
        while True:
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # From a user's observer. Other calls still need the loop.
                continue

    def _do_chores(self) -> None:
        assert self.loop is not None
        while self._chores:
            chore, args = self._chores.popleft()
            self.loop.call_soon(chore, *args)


def _start_thread(holder: list[Callable[[], object]]) -> None:
    """The work is taken out of the list on its own thread, so that it is also freed there."""
    try:
        threading.Thread(target=lambda: holder.pop()(), name="packcall-aside", daemon=True).start()
    except RuntimeError:  # There is no thread to be had, and somebody may be waiting for this.
        holder.pop()()


KEEPER = BackgroundLoop("packcall-keeper")
SUBMITTED = BackgroundLoop("packcall-submit")
