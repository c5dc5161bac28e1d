"""The ASGI application: its paths, and who may ask for them."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from packcall._errors import BadArgument, FunctionNotFound, OutcomeUnknown, PackcallError, Unauthenticated, copy_error
from packcall._values.problems import quoted
from packcall_server._access.identity import Identity
from packcall_server._access.tokens import Access
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._http import calls, errors, forms, openapi, page_files, queries
from packcall_server._http.exchange import serve_exchange
from packcall_server._http.openpi import serve_openpi
from packcall_server._http.request import HttpRequest
from packcall_server._http.sites import Sites
from packcall_server._transports.streams import Streams

logger = logging.getLogger("packcall.http")

# It is given the request, and the parameters in its path.
Handler = Callable[..., Awaitable[None]]


class App:
    def __init__(self, dispatcher: Dispatcher, streams: Streams, access: Access, grpc_address: str) -> None:
        self._dispatcher = dispatcher
        self._streams = streams
        self._access = access
        self._grpc_address = grpc_address
        self._sites = Sites(dispatcher.settings.http or "", dispatcher.settings.allowed_origins())
        self._routes: list[tuple[str, Callable[[str], Any], Handler, bool]] = []
        self.add("POST", "/call/{name:path}", calls.call)
        self.add("POST", "/spawn/{name:path}", calls.spawn)
        self.add("GET", "/jobs", queries.jobs)
        self.add("GET", "/jobs/{id}", queries.job)
        self.add("DELETE", "/jobs/{id}", queries.cancel_job)
        self.add("GET", "/jobs/{id}/result", calls.job_result)
        self.add("GET", "/calls", queries.calls)
        self.add("DELETE", "/calls/{id}", queries.cancel_call)
        self.add("GET", "/openpi/{name:path}", serve_openpi)
        self.add("GET", "/openapi.json", self._openapi)
        self.add("GET", "/page/functions", self._functions)
        # It checks a token by its own protocol.
        self.add("GET", "/ws", functools.partial(serve_exchange, self._identify), needs_token=False)
        self.add("GET", "/health", _health, needs_token=False)
        self.add("GET", "/healthz", _health, needs_token=False)
        for path, handler in page_files.HANDLERS.items():
            self.add("GET", path, handler, needs_token=False)

    def add(self, method: str, path: str, handler: Handler, needs_token: bool = True) -> None:
        self._routes.append((method, compile_path(path)[0].fullmatch, handler, needs_token))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive, send, self._dispatcher, self._streams)
        failure: PackcallError | None = None
        try:
            try:
                self._sites.check(http.headers)
                await self._route(http)
            except PackcallError as error:
                failure = copy_error(error)
            except Exception:
                logger.exception("a request failed")
                failure = OutcomeUnknown("the server failed to answer; its log says why")
            if failure is not None and not http.has_begun_reply:
                await http.refuse(failure)
        finally:
            http.close()

    def _route(self, http: HttpRequest) -> Awaitable[None]:
        path, method = http.scope["path"], http.scope["method"].replace("HEAD", "GET")
        if (method, path) == ("GET", "/") and "upgrade" in http.headers:
            if http.settings.openpi is None:
                raise FunctionNotFound("no WebSocket is at /; connect to /openpi/NAME, or serve with --openpi NAME")
            path = f"/openpi/{http.settings.openpi}"
        allowed = []
        for route_method, matches, handler, needs_token in self._routes:
            if match := matches(path):
                if route_method == method:
                    if needs_token:
                        http.identity = self._identify(http.headers.get("authorization"))
                    return handler(http, *match.groups())
                allowed.append(route_method)
        if not allowed:
            advice = "start the server with --mcp" if path == "/mcp" else "a function is at /call/NAME"
            raise FunctionNotFound(f"nothing is at {quoted(path)}; {advice}")
        wrong_method = BadArgument(f"{quoted(path)} takes {' or '.join(allowed)}, not {method}")
        return http.refuse(errors.with_status(405, wrong_method), [(b"allow", ", ".join(allowed).encode())])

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

    async def _openapi(self, http: HttpRequest) -> None:
        needs_token = not self._access.is_open_to_all
        await http.reply_json(await asyncio.to_thread(openapi.document, http.functions(), needs_token))

    async def _functions(self, http: HttpRequest) -> None:
        await http.reply_json(
            {
                "functions": await asyncio.to_thread(forms.describe, http.functions()),
                "grpc": self._grpc_address,
                "tls": bool(http.settings.tls_cert),
                "caller": http.identity.name,
                "admin": http.identity.rights.admin,
            }
        )


async def _health(http: HttpRequest) -> None:
    await http.reply_json({"state": http.dispatcher.state.value}, 200 if http.dispatcher.is_ready else 503)
