"""The ASGI application: its paths, and who may ask for them."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from packcall._errors import OutcomeUnknown, PackcallError, Unauthenticated, copy_error
from packcall._values.problems import quoted
from packcall_server._access.identity import Identity
from packcall_server._access.tokens import Access
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._http import errors, forms, openapi, page_files
from packcall_server._http.calls import Calls
from packcall_server._http.exchange import serve_exchange
from packcall_server._http.openpi import serve_openpi
from packcall_server._http.queries import Queries
from packcall_server._http.request import HttpRequest
from packcall_server._http.sites import Sites
from packcall_server._registry.served import Routine
from packcall_server._transports.streams import Streams

if TYPE_CHECKING:
    from packcall_server._http.mcp import Mcp

logger = logging.getLogger("packcall.http")

# It is given the request, the caller's identity unless its path is open to all, and the parameters in its path.
Handler = Callable[..., Awaitable[None]]


def application(
    dispatcher: Dispatcher, streams: Streams, access: Access, grpc_address: str, mcp: Mcp | None
) -> ASGIApp:
    app = _App(dispatcher, streams, access, grpc_address, mcp)
    if not (origins := dispatcher.settings.allowed_origins()):
        return app
    exposed = ["Location", "Retry-After", "Server-Timing", "Mcp-Session-Id"]
    return CORSMiddleware(app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=exposed)


class _App:
    def __init__(
        self, dispatcher: Dispatcher, streams: Streams, access: Access, grpc_address: str, mcp: Mcp | None
    ) -> None:
        self._dispatcher = dispatcher
        self._access = access
        self._mcp = mcp
        self._openpi = functools.partial(serve_openpi, dispatcher, streams)
        self._grpc_address = grpc_address
        self._sites = Sites(dispatcher.settings.http or "", dispatcher.settings.allowed_origins())
        calls, queries = Calls(dispatcher, streams), Queries(streams)
        # These ask for no token here. `/ws` checks one by its own protocol.
        self._open: dict[str, Handler] = {
            "/health": self._health,
            "/healthz": self._health,
            "/ws": functools.partial(serve_exchange, streams, dispatcher.settings, self._identify),
            **page_files.HANDLERS,
        }
        routes: list[tuple[str, str, Handler]] = [
            ("POST", "/call/{name:path}", calls.call),
            ("POST", "/spawn/{name:path}", calls.spawn),
            ("GET", "/jobs", queries.jobs),
            ("GET", "/jobs/{id}", queries.job),
            ("DELETE", "/jobs/{id}", queries.cancel_job),
            ("GET", "/jobs/{id}/result", calls.job_result),
            ("GET", "/calls", queries.calls),
            ("DELETE", "/calls/{id}", queries.cancel_call),
            ("GET", "/openpi/{name:path}", self._openpi),
            ("GET", "/openapi.json", self._openapi),
            ("GET", "/page/functions", self._functions),
        ]
        self._routes = [(method, compile_path(path)[0].fullmatch, handler) for method, path, handler in routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive, send, self._dispatcher.settings)
        failure: PackcallError | None = None
        try:
            try:
                self._sites.check(http.headers)
                await self._route(http, send)
            except PackcallError as error:
                failure = copy_error(error)
            except Exception:
                logger.exception("a request failed")
                failure = OutcomeUnknown("the server failed to answer; its log says why")
            if failure is not None and not http.has_begun_reply:
                await http.refuse(failure)
        finally:
            http.close()

    def _route(self, http: HttpRequest, send: Send) -> Awaitable[None]:
        path, method = http.scope["path"], http.scope["method"].replace("HEAD", "GET")
        authorization = http.headers.get("authorization")
        if path == "/" and "upgrade" in http.headers:
            if (name := self._dispatcher.settings.openpi) is None:
                raise errors.NoSuchPath("no WebSocket is at /; connect to /openpi/NAME, or serve with --openpi NAME")
            return self._openpi(http, self._identify(authorization), name)
        if path == "/mcp":
            if self._mcp is None:
                raise errors.NoSuchPath("nothing is at /mcp, as the server was started without --mcp")
            if method == "POST":
                return self._mcp.serve(http, self._identify(authorization), send)
        if method == "GET" and path in self._open:
            return self._open[path](http)
        allowed = ["GET"] if path in self._open else ["POST"] if path == "/mcp" else []
        for route_method, matches, handler in self._routes:
            if match := matches(path):
                if route_method == method:
                    return handler(http, self._identify(authorization), *match.groups())
                allowed.append(route_method)
        if not allowed:
            raise errors.NoSuchPath(f"nothing is at {quoted(path)}; a function is at /call/NAME")
        wrong_method = errors.WrongMethod(f"{quoted(path)} takes {' or '.join(allowed)}, not {method}")
        return http.refuse(wrong_method, [(b"allow", ", ".join(allowed).encode())])

    def _identify(self, authorization: str | None) -> Identity:
        try:
            if authorization and authorization[:8].lower() == "api-key ":  # As openpi's client says it.
                authorization = f"Bearer {authorization[8:]}"
            return self._access.identify(authorization)
        except Unauthenticated:
            self._dispatcher.observer.rpc_refused("unauthenticated")
            raise Unauthenticated(
                "the token is missing or wrong; send the header Authorization: Bearer TOKEN"
            ) from None

    async def _health(self, http: HttpRequest) -> None:
        dispatcher = self._dispatcher
        await http.reply_json({"state": dispatcher.state.value}, 200 if dispatcher.is_ready else 503)

    async def _openapi(self, http: HttpRequest, identity: Identity) -> None:
        needs_token = not self._access.is_open_to_all
        await http.reply_json(await asyncio.to_thread(openapi.document, self._callable_by(identity), needs_token))

    async def _functions(self, http: HttpRequest, identity: Identity) -> None:
        def describe(routines: dict[str, Routine]) -> list[dict[str, Any]]:
            return [forms.describe(name, routine) for name, routine in routines.items()]

        await http.reply_json(
            {
                "functions": await asyncio.to_thread(describe, self._callable_by(identity)),
                "grpc": self._grpc_address,
                "tls": bool(self._dispatcher.settings.tls_cert),
                "caller": identity.name,
                "admin": identity.rights.admin,
            }
        )

    def _callable_by(self, identity: Identity) -> dict[str, Routine]:
        served = self._dispatcher.callees.served_for(identity).items()
        return {name: each.routine for name, each in served if not each.is_class}
