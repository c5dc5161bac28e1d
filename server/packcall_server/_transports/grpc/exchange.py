"""packcall.v1.PackcallService/Exchange."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import grpc

from packcall._errors import PackcallError
from packcall._io.grpc_link import passing
from packcall._protocol import names
from packcall.v1.exchange_pb2 import LaneOffer
from packcall_server._access.identity import Identity
from packcall_server._access.tokens import Access
from packcall_server._transports.grpc.auth import header
from packcall_server._transports.grpc.status import Context, set_status
from packcall_server._transports.message_link import MessageLink
from packcall_server._transports.streams import Streams

# The offer for a caller that dialled this address, if there is one.
OfferLane = Callable[[Identity, str], LaneOffer | None]


async def serve_exchange(streams: Streams, access: Access, offer_lane: OfferLane, context: Context) -> None:
    async def receive() -> bytes | None:
        message = await context.read()
        return None if message is grpc.aio.EOF else passing(message)

    metadata = context.invocation_metadata()
    try:
        identity = access.identify(header(metadata, "authorization"))
        dialled = header(metadata, names.DIALLED_HEADER)
        with streams.admitted():
            link = MessageLink(names.GRPC, receive, lambda message: context.write(passing(message)), _is_from_grpc)
            await link.serve(streams, identity, offer_lane(identity, dialled) if dialled else None)
    except PackcallError as error:
        set_status(context, error)
    except asyncio.CancelledError:
        pass  # The client cancelled. Left in the task, the exception would keep the stream until a collection.


def _is_from_grpc(error: BaseException) -> bool:
    return isinstance(error, grpc.aio.BaseError) or type(error).__module__.startswith("grpc")
