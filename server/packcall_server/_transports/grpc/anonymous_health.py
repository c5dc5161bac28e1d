"""Health checks from callers with no token.

Such a request must be read, and gRPC buffers a message whole, up to the port's limit, once a read has begun. So only a
few are read at a time, and none for long.
"""

from __future__ import annotations

import asyncio
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest

from packcall._errors import LimitExceeded, PackcallError, ProtocolError, Unavailable
from packcall._protocol import framing
from packcall_server._transports.grpc.status import Context, rpc_handler, set_status

HEALTH_MESSAGE_BYTES = 4096
_READ_SECONDS = 3.0
_READS_AT_ONCE = 2


class AnonymousHealth:
    def __init__(self) -> None:
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    def guard(self, handler: Any) -> Any:
        """Wrap the handler of Check or Watch."""

        async def handle(context: Context) -> None:
            try:
                request = await asyncio.wait_for(self._read(context), _READ_SECONDS)
            except asyncio.TimeoutError:
                set_status(context, Unavailable(f"the health check was not read within {_READ_SECONDS:g} s"))
            except PackcallError as error:
                set_status(context, error)
            else:
                # Watch writes its own answers.
                if (response := await (handler.unary_unary or handler.unary_stream)(request, context)) is not None:
                    await context.write(response)

        return rpc_handler(handle, response_serializer=handler.response_serializer)

    async def _read(self, context: Context) -> HealthCheckRequest:
        async with self._reads:
            data = await context.read()
        if not isinstance(data, bytes):
            raise ProtocolError("a request with no message")
        if (size := len(data)) > HEALTH_MESSAGE_BYTES:
            del data  # The traceback would keep it.
            raise LimitExceeded(f"a health check of {size} bytes; the most is {HEALTH_MESSAGE_BYTES}")
        return framing.parse(HealthCheckRequest, data)
