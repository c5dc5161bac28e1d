"""A call's outcome: its result, or an iterator over a generator's items."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from packcall._calls.call import Call, Target
from packcall._calls.core import ClientCore, Waiter
from packcall._calls.options import Options
from packcall._errors import Cancelled, ProtocolError

_BACKLOG_ITEMS = 16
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
    call = Call(core, waiter, target, options, deadline)
    try:
        call.encoder.add_arguments(args, kwargs)
        await call.start()
        kind, sink = await call.receive()
        if kind == "iteration":
            return core.driver.iterate(GeneratorFeed(call, core.driver), core)
        if kind != "result":
            raise ProtocolError("the server sent items for a call that is not a generator")
        result = await call.decode_result(sink)
        call.succeed()
        return result
    except BaseException as error:
        call.close(error)
        raise


def iterator_closed() -> Cancelled:
    return Cancelled("the iterator was closed")


class GeneratorFeed:
    """Reads a generator's items, and gives credit for more only as they are taken."""

    def __init__(self, call: Call, waiter: Waiter) -> None:
        self._call: Call | None = call
        # A submitted call began on another thread than the one that reads it.
        call.waiter = waiter
        self._credit = 0

    async def more(self) -> list[Any]:
        call = self._call
        if call is None:
            return []
        try:
            # As with a local generator, nothing runs before the first item is asked for.
            self._top_up(call, 1)
            kind, sink = await call.receive()
            if kind == "result":
                if sink.payload.values:
                    raise ProtocolError("the server ended an iteration with a value")
                self._call = None
                call.succeed()
                return []
            self._credit -= 1
            if kind != "items":
                raise ProtocolError("the server began an iteration twice")
            item = await call.decode_result(sink)
            self._top_up(call, min(_BACKLOG_ITEMS, _BACKLOG_BYTES // sink.decoded_size))
            return [item]
        except BaseException as error:
            self._call = None
            call.close(error)
            raise

    def interrupt(self) -> None:
        if (call := self._call) is not None:
            call.interrupt(iterator_closed())

    def close(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            call.close(iterator_closed())

    def _top_up(self, call: Call, backlog: int) -> None:
        if self._credit <= backlog // 2 and self._credit < backlog:
            call.grant(backlog - self._credit)
            self._credit = backlog
