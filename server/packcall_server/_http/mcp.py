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
from starlette.types import Message

from packcall._version import __version__
from packcall_server._dispatch.budget import Claim
from packcall_server._http import mcp_tools, replies
from packcall_server._http.request import HttpRequest

_SCOPE_KEY = "packcall.mcp"
_SESSION_HEADER = "mcp-session-id"
# The SDK's own limit. It parses a body on the server's loop.
_MOST_BODY_BYTES = 4 << 20
# A cancellation or an `initialize` is smaller.
_SMALL_BYTES = 64 << 10
_REPORT_SECONDS = 0.05


@dataclass(eq=False)
class _Post:
    """One message from a client, until it has been answered."""

    http: HttpRequest
    body: bytes
    # Its JSON-RPC id, which for a large message is known only once the SDK has read it.
    id: object
    abandoned: asyncio.Future[None] = field(default_factory=asyncio.Future)


class Mcp:
    def __init__(self) -> None:
        server = Server("packcall", version=__version__, on_list_tools=_list_tools, on_call_tool=_call_tool)
        self._manager = StreamableHTTPSessionManager(server, stateless=True)
        self._is_running = asyncio.Event()
        self._posts: set[_Post] = set()

    async def run(self) -> None:
        """Until it is cancelled."""
        async with self._manager.run():
            self._is_running.set()
            await asyncio.Future()

    async def serve(self, http: HttpRequest) -> None:
        http.limit = min(http.limit, (_MOST_BODY_BYTES, "the most for a message of MCP"))
        with contextlib.closing(Claim(http.dispatcher.budget)) as claim:
            # As a query, since a server that is full or draining must still hear a cancellation.
            with http.streams.admitted_for_queries():
                claim.add(http.declared_size())
                body = await http.read(claim.add)
            message = _peek(body)
            method, params = message.get("method"), message.get("params")
            if method == "notifications/cancelled" and isinstance(params, dict):
                self._cancel(http, params.get("requestId"))
                return await http.reply(202, replies.JSON, b"")
            post = http.scope[_SCOPE_KEY] = _Post(http, body, message.get("id"))
            self._posts.add(post)
            try:
                with http.streams.admitted():
                    await self._pass_to_sdk(post, opens_session=method == "initialize")
            finally:
                post.abandoned.cancel()
                self._posts.remove(post)
                del http.scope[_SCOPE_KEY]

    async def _pass_to_sdk(self, post: _Post, opens_session: bool) -> None:
        http, unread = post.http, [post.body]

        async def receive() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await http.receive()

        async def send_in_time(message: Message) -> None:
            if opens_session and not http.has_begun_reply:
                message["headers"] = [*message["headers"], (_SESSION_HEADER.encode(), secrets.token_hex(16).encode())]
            http.has_begun_reply = True
            http.expect_reader(len(message.get("body", b"")))
            await http.send(message)
            http.connection.seconds_left = math.inf

        http.connection.watch(post.abandoned.cancel)
        await self._is_running.wait()
        if not http.connection.is_closing():
            await self._manager.handle_request(http.scope, receive, send_in_time)

    def _cancel(self, http: HttpRequest, request_id: object) -> None:
        session = http.headers.get(_SESSION_HEADER)
        for post in self._posts if session and request_id is not None else ():
            is_its_own = post.http.identity == http.identity and post.http.headers.get(_SESSION_HEADER) == session
            if is_its_own and post.id == request_id:
                post.abandoned.cancel()


async def _list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
    tools = await asyncio.to_thread(mcp_tools.describe, _post_of(context).http.functions())
    return types.ListToolsResult(tools=tools)


async def _call_tool(context: ServerRequestContext[Any], params: types.CallToolRequestParams) -> types.CallToolResult:
    post, wants_progress = _post_of(context), "progress_token" in (context.meta or ())
    post.id = context.request_id
    tool_call = mcp_tools.ToolCall(post.http, post.body, wants_progress)
    running = asyncio.create_task(tool_call.run(params.name, post.abandoned))
    has_ended, sent = not wants_progress, None
    while not has_ended:
        has_ended = bool((await asyncio.wait([running], timeout=_REPORT_SECONDS))[0])
        if (progress := tool_call.progress) is not None and progress is not sent:
            await context.session.report_progress(*(sent := progress))
    return await running


def _post_of(context: ServerRequestContext[Any]) -> _Post:
    assert context.request is not None
    post: _Post = context.request.scope[_SCOPE_KEY]
    return post


def _peek(body: bytes) -> dict[str, Any]:
    """A small message. The SDK says what is wrong with any other."""
    with contextlib.suppress(ValueError, RecursionError):
        if len(body) <= _SMALL_BYTES and isinstance(message := json.loads(body), dict):
            return message
    return {}
