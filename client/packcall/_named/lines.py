"""Calls to the built-in functions of named values: to any replica, or by a Line to one."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from packcall._calls.call import Call, Target
from packcall._calls.core import ClientCore
from packcall._calls.options import CallStats, Options
from packcall._calls.readiness import wait_for_server
from packcall._cluster.replica import Replica
from packcall._errors import DeadlineExceeded, PackcallError, PartlyDone, StaleRef, Unavailable, copy_error
from packcall._io.keeper_work import errand
from packcall._io.waiter import Waiter, deadline_after
from packcall._protocol import names
from packcall._values.manifest import Version
from packcall._values.problems import quoted

# How long replicas that answer wait for those that do not.
_COURTESY_SECONDS = 2.0
_FAREWELL_SECONDS = 5.0
_PLAIN = Options()

# The loop holds its tasks only weakly.
_farewells: set[asyncio.Task[None]] = set()


def new_call(
    core: ClientCore,
    waiter: Waiter,
    function: str,
    deadline: float | None,
    replica: Replica | None = None,
    options: Options = _PLAIN,
) -> Call:
    call = Call(core, waiter, Target(names.NAMED_PREFIX + function, replica=replica), options, deadline)
    return call


async def answer_to(call: Call, *args: Any) -> Any:
    try:
        call.encoder.add_arguments(args, {})
        await call.start()
        result = await call.decode_result((await call.receive())[1])
        await call.succeed()
        return result
    except BaseException as error:
        call.close(error)
        raise


def courtesy_seconds(deadline: float | None) -> float:
    return _COURTESY_SECONDS if deadline is None else min(_COURTESY_SECONDS, (deadline - time.monotonic()) / 4)


def version_in(name: str, fields: dict[str, Any]) -> Version:
    return Version(name, fields["number"], fields["digest"], fields["size"], fields["time"])


class Line:
    """To the replica at one address, or whichever takes its place there."""

    def __init__(
        self, core: ClientCore, waiter: Waiter, deadline: float | None, address: str, found: Replica | PackcallError
    ) -> None:
        self.waiter = waiter
        self.deadline = deadline
        self.address = address
        self.bytes_sent = 0
        self._core = core
        self._found = found
        self._was_tried = False

    async def call(self, function: str, *args: Any) -> Any:
        if isinstance(self._found, PackcallError) and self._was_tried:
            await self._look_again()
        self._was_tried = True
        with contextlib.suppress(StaleRef):
            return await self._call(function, args, self.deadline)
        await self._look_again()
        try:
            return await self._call(function, args, self.deadline)
        except StaleRef:
            raise Unavailable(f"the server at {self.address} keeps changing") from None

    def call_later(self, function: str, *args: Any) -> None:
        """For what only frees the server's memory sooner, and must not hold up the caller."""

        async def call() -> None:
            with contextlib.suppress(PackcallError):
                await self._call(function, args, deadline_after(_FAREWELL_SECONDS))

        _farewells.add(task := asyncio.ensure_future(call()))
        task.add_done_callback(_farewells.discard)

    async def _call(self, function: str, args: Sequence[Any], deadline: float | None) -> Any:
        if isinstance(self._found, PackcallError):
            raise copy_error(self._found)
        call = new_call(self._core, self.waiter, function, deadline, self._found, Options(on_stats=self._count))
        try:
            return await answer_to(call, *args)
        except Unavailable as error:
            # Other calls are aimed at a replica only by their refs.
            raise Unavailable(str(error).replace("that holds this ref", f"at {self.address}")) from None

    def _count(self, stats: CallStats) -> None:
        self.bytes_sent += stats.bytes_sent

    async def _look_again(self) -> None:
        found = await _find(self._core, self.waiter, self.deadline)
        gone = Unavailable(f"no server answers at {self.address}")
        self._found = next((each for address, each in found if address == self.address), gone)


async def lines_to_all(core: ClientCore, waiter: Waiter, deadline: float | None) -> list[Line]:
    """In the order of their addresses, those that do not answer included."""
    started_at = time.perf_counter()
    while True:
        core.session.check_usable()
        found = await _find(core, waiter, deadline)
        if any(isinstance(each, Replica) for _, each in found):
            return [Line(core, waiter, deadline, *each) for each in found]
        error = next(each for _, each in found if isinstance(each, PackcallError))
        may_come = isinstance(error, Unavailable)
        if not (may_come and await wait_for_server(core.session, error, started_at, waiter, deadline)):
            raise copy_error(error)


async def _find(core: ClientCore, waiter: Waiter, deadline: float | None) -> list[tuple[str, Replica | PackcallError]]:
    cluster = core.session.cluster
    while True:
        try:
            up, down = await errand(cluster.find_all, waiter, deadline_after(courtesy_seconds(deadline)))
            break
        except DeadlineExceeded:
            if up := cluster.up:
                silent = {each.address for each in cluster.directory.current()} - {each.endpoint.address for each in up}
                down = {address: Unavailable(f"{address} does not answer") for address in silent}
                break
            if courtesy_seconds(deadline) <= 0:
                raise
    found: list[tuple[str, Replica | PackcallError]] = [(replica.endpoint.address, replica) for replica in up]
    return sorted([*found, *down.items()], key=lambda each: each[0])


def outcome_of(
    name: str, version: Version | None, lines: list[Line], errors: list[PackcallError | None]
) -> PackcallError | None:
    """What to raise for a publish, or with no version for a delete."""
    failed = {line.address: error for line, error in zip(lines, errors, strict=True) if error is not None}
    done = [line.address for line, error in zip(lines, errors, strict=True) if error is None]
    if not (done and failed):
        # What a server said tells more than a failure to reach one.
        return min(failed.values(), key=lambda error: isinstance(error, Unavailable), default=None)
    what = f"{quoted(name)} was deleted on" if version is None else f"version {version.number} of {quoted(name)} is on"
    reasons = "; ".join(f"{address} ({type(error).__name__}: {error})" for address, error in failed.items())
    partly = PartlyDone(f"{what} {', '.join(done)}, but not on {reasons}")
    partly.version, partly.done, partly.failed = version, done, failed
    return partly
