"""One call to a built-in function of named values."""

from __future__ import annotations

from typing import Any

from packcall._calls.call import Call, Target
from packcall._calls.core import ClientCore
from packcall._calls.options import Options
from packcall._cluster.replica import Replica
from packcall._io.waiter import Waiter
from packcall._protocol import names

_PLAIN = Options()


def new_call(
    core: ClientCore,
    waiter: Waiter,
    function: str,
    deadline: float | None,
    replica: Replica | None = None,
    options: Options = _PLAIN,
) -> Call:
    return Call(core, waiter, Target(names.NAMED_PREFIX + function, replica=replica), options, deadline)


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
