"""The named values of a served function's own server, reached with no socket."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from packcall._calls.seen_versions import SeenVersions
from packcall._errors import BadArgument, PackcallError
from packcall._io.loop import LoopDriver
from packcall._io.waiter import Start, T, Waiter, only_waiting, seconds_until, timed_out
from packcall._named.servers import OneServer, Servers
from packcall._remote.named import Named

# Runs a built-in function of named values, given its last name and its arguments. It blocks.
Invoke = Callable[..., Any]


class _InPlace(LoopDriver):
    async def offload(self, work: Callable[[], T]) -> T:
        return work()


class _Direct(OneServer):
    def __init__(self, invoke: Invoke, waiter: Waiter, deadline: float | None) -> None:
        super().__init__(waiter, deadline, "this server")
        self._invoke = invoke

    async def call(self, function: str, *args: Any) -> Any:
        try:
            return await asyncio.wait_for(
                asyncio.to_thread(self._invoke, function, *args), seconds_until(self.deadline)
            )
        except PackcallError:
            raise
        except asyncio.TimeoutError:
            raise timed_out() from None


class _OwnServer(Servers):
    def __init__(self, invoke: Invoke) -> None:
        self.seen = SeenVersions()
        self._invoke = invoke

    def run(self, start: Start, deadline: float | None) -> Any:
        if asyncio._get_running_loop() is not None:
            return start(LoopDriver())
        # `asyncio.run` would change this thread's own loop, and wait for a thread that is past the timeout.
        with only_waiting(), contextlib.closing(asyncio.new_event_loop()) as loop:
            try:
                return loop.run_until_complete(start(_InPlace()))
            finally:
                if left := asyncio.all_tasks(loop):
                    loop.run_until_complete(asyncio.wait(left))

    async def all(self, waiter: Waiter, deadline: float | None) -> list[OneServer]:
        return [_Direct(self._invoke, waiter, deadline)]

    async def ask_any(self, waiter: Waiter, deadline: float | None, function: str, *args: Any) -> Any:
        return await _Direct(self._invoke, waiter, deadline).call(function, *args)

    def watch(self, name: str, timeout: float | None) -> Any:
        raise BadArgument("a served function cannot watch its own server's values; use @app.on_publish")


class OwnNamed(Named):
    def __init__(self, name: str, invoke: Invoke) -> None:
        super().__init__(_OwnServer(invoke), name)
        self.invoke = invoke
