"""`/mcp`: the Model Context Protocol's streamable HTTP, by the official SDK.

The SDK keeps no sessions here, so any replica can answer any request. The revisions of 2025 cancel a call by its
request's id, which is unique only to one client, so `initialize` still gives out a session's id, to tell them apart.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import secrets
from dataclasses import dataclass, field
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Message, Send

from packcall import _tracing
from packcall._errors import BadArgument, Cancelled, LimitExceeded, PackcallError, copy_error
from packcall._values.problems import quoted
from packcall._version import __version__
from packcall_server._access.identity import Identity
from packcall_server._dispatch.budget import Claim
from packcall_server._dispatch.call import GONE, Request
from packcall_server._dispatch.dispatch import Dispatcher
from packcall_server._http import errors, mcp_tools, replies
from packcall_server._http.mcp_content import Excerpt
from packcall_server._http.payloads import NEEDS_A_CLIENT
from packcall_server._http.request import HttpRequest
from packcall_server._transports.streams import Streams

_SCOPE_KEY = "packcall.mcp"
_SESSION_HEADER = "mcp-session-id"
# The SDK's own limit. It parses a body on the server's loop.
_MOST_BODY_BYTES = 4 << 20
# A cancellation or an `initialize` is smaller.
_SMALL_BYTES = 64 << 10


@dataclass(eq=False)
class _Post:
    """One message from a client, until it has been answered."""

    http: HttpRequest
    identity: Identity
    body: bytes
    # Its JSON-RPC id, which for a large message is known only once the SDK has read it.
    id: object
    abandoned: asyncio.Future[None] = field(default_factory=asyncio.Future)

    def abandon(self) -> None:
        self.abandoned.cancel()


class Mcp:
    def __init__(self, dispatcher: Dispatcher, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._streams = streams
        server = Server("packcall", version=__version__, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        self._manager = StreamableHTTPSessionManager(server, stateless=True)
        self._is_running = asyncio.Event()
        self._posts: set[_Post] = set()

    async def run(self) -> None:
        """Until it is cancelled."""
        async with self._manager.run():
            self._is_running.set()
            await asyncio.Future()

    async def serve(self, http: HttpRequest, identity: Identity, send: Send) -> None:
        with contextlib.closing(Claim(self._dispatcher.budget)) as claim:
            # As a query, since a server that is full or draining must still hear a cancellation.
            with self._streams.admitted_for_queries():
                body = await _read(http, claim)
            message = _peek(body)
            method, params = message.get("method"), message.get("params")
            if method == "notifications/cancelled" and isinstance(params, dict):
                self._cancel(identity, http.headers.get(_SESSION_HEADER), params.get("requestId"))
                return await http.reply(202, replies.JSON, b"")
            post = http.scope[_SCOPE_KEY] = _Post(http, identity, body, message.get("id"))
            self._posts.add(post)
            try:
                with self._streams.admitted():
                    await self._pass_to_sdk(post, send, opens_session=method == "initialize")
            finally:
                post.abandon()
                self._posts.remove(post)
                del http.scope[_SCOPE_KEY]

    async def _pass_to_sdk(self, post: _Post, send: Send, opens_session: bool) -> None:
        http, unread, is_lost = post.http, [post.body], asyncio.Event()

        async def receive() -> Message:
            if unread:
                return {"type": "http.request", "body": unread.pop()}
            await is_lost.wait()
            return {"type": "http.disconnect"}

        async def send_in_time(message: Message) -> None:
            if opens_session and not http.has_begun_reply:
                message["headers"] = [*message["headers"], (_SESSION_HEADER.encode(), secrets.token_hex(16).encode())]
            http.has_begun_reply = True
            http.expect_reader(len(message.get("body", b"")))
            await send(message)
            http.connection.seconds_left = math.inf

        def lose() -> None:
            post.abandon()
            is_lost.set()

        http.connection.watch(lose)
        await self._is_running.wait()
        if not http.connection.is_closing():
            await self._manager.handle_request(http.scope, receive, send_in_time)

    def _cancel(self, identity: Identity, session: str | None, request_id: object) -> None:
        for post in self._posts if session and request_id is not None else ():
            if (post.identity, post.http.headers.get(_SESSION_HEADER), post.id) == (identity, session, request_id):
                post.abandon()

    async def _list_tools(self, context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        served = self._dispatcher.callees.served_for(_post_of(context).identity).items()
        tools = (mcp_tools.describe(name, each.routine) for name, each in served if not each.is_class)
        return types.ListToolsResult(tools=await asyncio.to_thread(lambda: list(tools)))

    async def _call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        try:
            return await self._call(context, params)
        except PackcallError as error:
            text = Excerpt(errors.describe(error, self._dispatcher.settings.tracebacks)).text
            return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)

    async def _call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        post, dispatcher = _post_of(context), self._dispatcher
        request = Request(params.name, wire_size=len(post.body), identity=post.identity, transport="mcp")
        request.trace_context = _tracing.context_in(post.http.headers.items())
        call = dispatcher.admit(request)
        conversation = mcp_tools.ToolCall(call.callee.routine, post.body, "progress_token" in (context.meta or ()))

        def abort(abandoned: object) -> None:
            call.abort(Cancelled(GONE))

        post.id = context.request_id
        post.abandoned.add_done_callback(abort)
        reporter = asyncio.create_task(conversation.send_reports(context.session.report_progress))
        failure: PackcallError | None = Cancelled(GONE)
        try:
            if call.callee.makes_ref:
                raise BadArgument(f"{quoted(params.name)} makes an object: {NEEDS_A_CLIENT}")
            result, _ = await dispatcher.run(call, conversation)
            failure = None
        except PackcallError as error:
            result = conversation.cut_short
            failure = None if result else copy_error(error)
        finally:
            post.abandoned.remove_done_callback(abort)
            dispatcher.finish(call, failure)
            conversation.end_reports()
        await reporter
        if result is None and failure is not None:
            raise copy_error(failure)
        return result  # type: ignore[no-any-return]


def _post_of(context: ServerRequestContext[Any]) -> _Post:
    assert context.request is not None
    post: _Post = context.request.scope[_SCOPE_KEY]
    return post


async def _read(http: HttpRequest, claim: Claim) -> bytes:
    claimed = 0

    def grow(size: int) -> None:
        nonlocal claimed
        if size > _MOST_BODY_BYTES:
            raise LimitExceeded(f"a message of MCP may have {_MOST_BODY_BYTES} bytes, and this has {size} or more")
        if size > claimed:
            claim.add(size - claimed)
            claimed = size

    grow(http.declared_size())
    return await http.read(grow)


def _peek(body: bytes) -> dict[str, Any]:
    """A small message. The SDK says what is wrong with any other."""
    with contextlib.suppress(ValueError, RecursionError):
        if len(body) <= _SMALL_BYTES and isinstance(message := json.loads(body), dict):
            return message
    return {}
