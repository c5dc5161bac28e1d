"""`/ws`: Exchange's frames as the binary messages of a WebSocket."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Callable

from packcall._errors import BadArgument, PackcallError
from packcall._protocol import failures
from packcall._protocol.framing import MAX_FRAME_BYTES
from packcall.v1.exchange_pb2 import ExchangeResponse
from packcall_server._access.identity import Identity
from packcall_server._http.request import HttpRequest
from packcall_server._http.websocket import WebSocket
from packcall_server._transports.message_link import MessageLink

_FOR_CALLS, _FOR_QUERIES, _TOKEN_PREFIX = "packcall.v1", "packcall.v1.queries", "packcall.bearer."


async def serve_exchange(identify: Callable[[str | None], Identity], http: HttpRequest) -> None:
    """A browser shows a script nothing of a refused handshake, so a refusal is a frame in place of Hello."""
    offered = [each.strip() for each in http.headers.get("sec-websocket-protocol", "").split(",")]
    chosen = next((each for each in offered if each in (_FOR_CALLS, _FOR_QUERIES)), None)
    if chosen is None:
        raise BadArgument(f"/ws takes a WebSocket with the subprotocol {_FOR_CALLS} or {_FOR_QUERIES}")
    socket, streams = WebSocket(http, MAX_FRAME_BYTES, chosen), http.streams
    link = MessageLink("websocket", socket.receive, socket.send, lambda error: isinstance(error, ConnectionError))
    socket.on_closed = lambda: link.close(is_orderly=False)
    try:
        identity = identify(_authorization(offered) or http.headers.get("authorization"))
        with streams.admitted() if chosen == _FOR_CALLS else streams.admitted_for_queries():
            await link.serve(streams, identity, takes_calls=chosen == _FOR_CALLS)
    except PackcallError as error:
        frame = ExchangeResponse()
        failures.write_failure(error, frame.failure, False)
        with contextlib.suppress(ConnectionError):
            await socket.send(frame.SerializeToString())
    finally:
        socket.close()


def _authorization(offered: list[str]) -> str | None:
    """The list of subprotocols is the only header that a browser lets a script set."""
    for each in offered:
        if each.startswith(_TOKEN_PREFIX):
            with contextlib.suppress(ValueError):
                return "Bearer " + base64.urlsafe_b64decode(each.removeprefix(_TOKEN_PREFIX) + "==").decode("ascii")
    return None
