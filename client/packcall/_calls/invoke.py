"""A call's outcome: its result, or an iterator over a generator's items."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from packcall._calls.call import Call, Target, cancelled
from packcall._calls.core import ClientCore
from packcall._calls.job_call import JobCall
from packcall._calls.options import Options
from packcall._calls.reading import Reading, current_reader, declare_readings, open_readings
from packcall._errors import Cancelled, PackcallError, ProtocolError
from packcall._io.keeper import SUBMITTED
from packcall._io.waiter import Waiter, enclosing_call

_USUAL_AHEAD, _MOST_AHEAD = 16, 4096
_BACKLOG_BYTES = 32 << 20


async def invoke(
    core: ClientCore,
    target: Target,
    options: Options,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    deadline: float | None,
    waiter: Waiter,
) -> Any:
    call = (Call if options.key is None else JobCall)(core, waiter, target, options, deadline)
    try:
        call.add_arguments(args, kwargs)
        if open_readings:
            call.declare(declare_readings(core.session, waiter))
        if target.handle is not None and target.handle.line:
            call.join_line()
            await call.wait_for_turn()
        return await conduct(call, core)
    except BaseException as error:
        call.close(error)
        raise


async def conduct(call: Call, core: ClientCore) -> Any:
    await call.start()
    kind, sink = await call.receive()
    if kind == "iteration":
        return core.driver.iterate(GeneratorFeed(call, core))
    if kind != "result":
        raise ProtocolError(f"the server sent {kind} for a call that is not a generator")
    result = await call.decode_result(sink)
    await call.succeed()
    return result


class SubmittedCall:
    """Its arguments are read at once, but for the memory of large tensors. What that fails with comes by its future."""

    def __init__(self, core: ClientCore, deadline: float | None) -> None:
        self.deadline = deadline
        self._core = core
        self._call: Call | None = None
        self._errors: list[Exception] = []

    def prepare(self, target: Target, options: Options, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            kind = Call if options.key is None else JobCall
            self._call = call = kind(self._core, self._core.driver, target, options, self.deadline)
            call.add_arguments(args, kwargs)
            call.join_line()
        except Exception as error:
            if self._call is not None:
                self._call.close(error)
            # Its traceback would hold the arguments for as long as the future lives.
            self._errors.append(error.with_traceback(None))
            error.__context__ = None

    @contextlib.contextmanager
    def while_awaited(self, to_its_end: bool) -> Iterator[None]:
        call, readings = self._call, open_readings and declare_readings(self._core.session, self._core.driver)
        outer = enclosing_call.get(None) if to_its_end else None
        callers = "" if outer is None or outer.is_over else outer.chain(True)
        if call is None or not (readings or callers):
            yield
            return
        try:
            SUBMITTED.later(call.declare, list(readings), callers)
            yield
        finally:
            SUBMITTED.later(call.declare, [])

    async def wait_for_turn(self, waiter: Waiter) -> None:
        if self._errors:
            raise self._errors.pop()
        assert self._call is not None
        self._call.waiter = waiter
        try:
            await self._call.wait_for_turn()
        except PackcallError as error:
            self._call.close(error)
            raise

    async def run(self, waiter: Waiter) -> Any:
        assert self._call is not None
        try:
            return await conduct(self._call, self._core)
        except BaseException as error:
            self._call.close(error)
            raise

    def stop(self) -> None:
        if self._call is not None:
            self._call.stop(cancelled())


def iterator_closed() -> Cancelled:
    return Cancelled("the iterator was closed")


class GeneratorFeed:
    """Reads a generator's items, and gives credit for more only as they are taken."""

    def __init__(self, call: Call, core: ClientCore) -> None:
        self._call: Call | None = call
        self._reading = Reading(core.session, call.header.number, current_reader(call.waiter))
        open_readings.add(self._reading)
        # A submitted call began on another thread than the one that reads it.
        call.waiter = core.driver
        self._ahead = min(call.message.ahead, _MOST_AHEAD) if call.message.HasField("ahead") else _USUAL_AHEAD
        self._credit = 0
        self._bytes_to_grant = _BACKLOG_BYTES

    async def more(self) -> list[Any]:
        call = self._call
        if call is None:
            return []
        try:
            self._note_reader(call)
            # As with a local generator, nothing runs before the first item is asked for.
            self._top_up(call, 1)
            kind, sink = await call.receive()
            if kind == "result":
                if sink.payload.values:
                    raise ProtocolError("the server ended an iteration with a value")
                await call.succeed()
                self._end()
                return []
            self._credit -= 1
            if sink.size:
                self._bytes_to_grant += sink.size
                call.park()  # Small items wait in the socket. Large ones are read while the caller works.
            item = await call.decode_result(sink)
            # Credit in bytes bounds only bodies, so that in items follows their size too.
            self._top_up(call, min(self._ahead, _BACKLOG_BYTES // sink.decoded_size))
            return [item]
        except BaseException as error:
            call.close(error)
            self._end()
            raise

    def interrupt(self) -> None:
        if (call := self._call) is not None:
            call.stop(iterator_closed())

    def close(self) -> None:
        if (call := self._call) is not None:
            call.close(iterator_closed())
            self._end()

    def _end(self) -> None:
        self._call = None
        open_readings.discard(self._reading)

    def _note_reader(self, call: Call) -> None:
        reading, reader = self._reading, current_reader(call.waiter)
        if reading.was_declared and reading.reader != reader:
            self._grant(call, 1)  # This takes back what the last reader said.
        reading.reader, reading.was_declared = reader, False

    def _top_up(self, call: Call, backlog: int) -> None:
        items = max(0, backlog - self._credit) if self._credit <= backlog // 2 else 0
        if items or self._bytes_to_grant >= _BACKLOG_BYTES // 4:
            self._grant(call, items)

    def _grant(self, call: Call, items: int) -> None:
        call.grant(items, self._bytes_to_grant)
        self._credit += items
        self._reading.credit += items
        self._bytes_to_grant = 0
