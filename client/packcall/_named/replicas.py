"""A client's calls to the built-in functions of named values: to any replica, or to one."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from packcall._calls.call import Target
from packcall._calls.core import ClientCore
from packcall._calls.invoke import invoke
from packcall._calls.options import CallStats, Options
from packcall._calls.readiness import wait_for_server
from packcall._cluster.replica import Replica
from packcall._errors import DeadlineExceeded, PackcallError, StaleRef, Unavailable, copy_error
from packcall._io.keeper_work import on_keeper
from packcall._io.waiter import Start, Waiter, deadline_after
from packcall._named.servers import OneServer, Servers, courtesy_seconds
from packcall._named.watch import WatchFeed
from packcall._protocol import names


class _OneReplica(OneServer):
    """The replica at one address, or whichever takes its place there."""

    def __init__(
        self, core: ClientCore, waiter: Waiter, deadline: float | None, address: str, found: Replica | PackcallError
    ) -> None:
        super().__init__(waiter, deadline, address)
        self._core = core
        self._found = found
        self._was_tried = False

    async def call(self, function: str, *args: Any) -> Any:
        if isinstance(self._found, PackcallError) and self._was_tried:
            await self._look_again()
        self._was_tried = True
        with contextlib.suppress(StaleRef):
            return await self._call(function, args)
        await self._look_again()
        try:
            return await self._call(function, args)
        except StaleRef:
            raise Unavailable(f"the server at {self.address} keeps changing") from None

    async def _call(self, function: str, args: tuple[Any, ...]) -> Any:
        if isinstance(self._found, PackcallError):
            raise copy_error(self._found)
        target, options = Target(names.NAMED_PREFIX + function, replica=self._found), Options(on_stats=self._count)
        try:
            return await invoke(self._core, target, options, args, {}, self.deadline, self.waiter)
        except Unavailable as error:
            if error.reason == names.QUOTA:
                self.most_in_flight = 1
            # Other calls are aimed at a replica only by their refs.
            error.args = (str(error).replace("that holds this ref", f"at {self.address}"),)
            raise

    def _count(self, stats: CallStats) -> None:
        self.bytes_sent += stats.bytes_sent

    async def _look_again(self) -> None:
        found = await _find(self._core, self.waiter, self.deadline)
        gone = Unavailable(f"no server answers at {self.address}")
        self._found = next((each for address, each in found if address == self.address), gone)


class Replicas(Servers):
    def __init__(self, core: ClientCore) -> None:
        self._core = core
        self.seen, self.timeout, self.wants_torch = core.named, core.session.timeout, core.session.wants_torch

    def __reduce__(self) -> Any:
        return Replicas, (self._core,)

    def run(self, start: Start, deadline: float | None) -> Any:
        return self._core.driver.run(start, deadline)

    async def all(self, waiter: Waiter, deadline: float | None) -> list[OneServer]:
        core, started_at = self._core, time.perf_counter()
        while True:
            core.session.check_usable()
            found = await _find(core, waiter, deadline)
            if any(isinstance(each, Replica) for _, each in found):
                return [_OneReplica(core, waiter, deadline, *each) for each in found]
            error = next(each for _, each in found if isinstance(each, PackcallError))
            may_come = isinstance(error, Unavailable)
            if not (may_come and await wait_for_server(core.session, error, started_at, waiter, deadline)):
                raise copy_error(error)

    async def ask_any(self, waiter: Waiter, deadline: float | None, function: str, *args: Any) -> Any:
        return await invoke(self._core, Target(names.NAMED_PREFIX + function), Options(), args, {}, deadline, waiter)

    def watch(self, name: str, timeout: float | None) -> Any:
        return self._core.driver.iterate(WatchFeed(self._core, name, timeout))


async def _find(core: ClientCore, waiter: Waiter, deadline: float | None) -> list[tuple[str, Replica | PackcallError]]:
    cluster = core.session.cluster
    while True:
        try:
            up, down = await on_keeper(cluster.find_all, waiter, deadline_after(courtesy_seconds(deadline)))
            break
        except DeadlineExceeded:
            up, endpoints = cluster.up, set(cluster.directory.current())
            silent = endpoints - {each.endpoint for each in up}
            # It may be this process that is slow, whichever replica showed it.
            if up and not (deadline is None and any(each.was_slow_lately for each in endpoints)):
                down = {each.address: Unavailable(f"{each.address} does not answer") for each in silent}
                break
            if courtesy_seconds(deadline) <= 0:
                raise
    found: list[tuple[str, Replica | PackcallError]] = [(replica.endpoint.address, replica) for replica in up]
    return sorted([*found, *down.items()], key=lambda each: each[0])
