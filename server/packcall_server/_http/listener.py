"""The HTTP port, on the server's own loop. The server has the signals and the drain, so uvicorn's is not used."""

from __future__ import annotations

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Coroutine
from typing import cast

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from uvicorn.server import ServerState

from packcall import _addresses
from packcall._io.socket_pump import tune
from packcall_server._access.tls import Certificates
from packcall_server._access.tokens import Access
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._http.app import App
from packcall_server._http.connection import IDLE_SECONDS, Connection
from packcall_server._transports.streams import Streams

logger = logging.getLogger("packcall.http")

_TICK_SECONDS = 0.25
_HANDSHAKE_SECONDS = 10.0
_LAST_WORDS_SECONDS = 0.5
_BACKLOG = 2048
_EXPOSED_HEADERS = ["Location", "Retry-After", "Server-Timing", "Mcp-Session-Id"]


class HttpListener:
    address = ""

    def __init__(
        self,
        dispatcher: Dispatcher,
        streams: Streams,
        access: Access,
        certificates: Certificates | None,
        grpc_address: str,
    ) -> None:
        self._settings = dispatcher.settings
        self._certificates = certificates
        self._state = ServerState()
        self._connections = cast(set[Connection], self._state.connections)
        self._chores: list[Callable[[], Coroutine[None, None, None]]] = [self._keep_time]
        app = App(dispatcher, streams, access, grpc_address)
        if self._settings.mcp:
            self._add_mcp(app)
        origins = self._settings.allowed_origins()
        with_cors = CORSMiddleware(app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=_EXPOSED_HEADERS)
        self._config = uvicorn.Config(
            with_cors if origins else app,
            http=Connection,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self._server: asyncio.Server | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        host, port = _addresses.split(self._settings.http or "")
        context = self._certificates.context() if self._certificates else None
        self._server = await self._accept_on(_bind(host, port), context)
        self.address = _addresses.join(host, self._server.sockets[0].getsockname()[1])
        self._tasks = [asyncio.create_task(chore()) for chore in self._chores]
        logger.info("serving HTTP and the page at %s://%s", "https" if context else "http", self.address)

    async def use_certificates(self, certificates: Certificates) -> None:
        """An asyncio server keeps its context, so another takes over the socket. Connections outlive theirs."""
        if (old := self._server) is not None and old.is_serving():
            self._server = await self._accept_on(old.sockets[0].dup(), certificates.context())
            old.close()

    async def stop(self) -> None:
        if self._server is None:
            return
        self._server.close()
        for connection in self._connections.copy():
            connection.transport.close()
        for _ in range(50):
            await asyncio.sleep(_LAST_WORDS_SECONDS / 50 if self._connections else 0)
        for connection in self._connections.copy():
            connection.transport.abort()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept_on(self, sock: socket.socket, context: ssl.SSLContext | None) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(
            self._connect,
            sock=sock,
            backlog=_BACKLOG,
            ssl=context,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if context else None,
        )

    def _connect(self) -> Connection:
        """Calls count in --max-streams. As many connections again may be idle, and then the oldest give way."""
        if len(self._connections) >= 2 * self._settings.max_streams:
            idle = sorted((each for each in self._connections if not each.request), key=lambda each: each.seconds_left)
            for connection in idle[: 1 + len(idle) // 8]:
                connection.transport.abort()
        return Connection(self._settings.min_upload_rate, self._config, self._state, {})

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for connection in self._connections.copy():
                connection.tick(_TICK_SECONDS)

    def _add_mcp(self, app: App) -> None:
        try:
            from packcall_server._http.mcp import Mcp
        except ImportError as error:
            raise ValueError(f"--mcp needs more than is installed ({error}); install the extra packcall[mcp]") from None
        mcp = Mcp()
        app.add("POST", "/mcp", mcp.serve)
        self._chores.append(mcp.run)


def _bind(host: str, port: int) -> socket.socket:
    """One socket, so that a port of 0 is one port. A name takes its IPv4 address, and `[::]` takes both kinds."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listening = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"cannot serve HTTP on {_addresses.join(host, port)}: {reason}") from None
    tune(listening)  # Its connections inherit this, so the kernel finds a client that has vanished.
    return listening
