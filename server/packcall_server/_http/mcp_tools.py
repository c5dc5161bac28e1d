"""A function as a tool: how it is described, and one call of it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import types

from packcall._errors import BadArgument, Cancelled, PackcallError
from packcall._values.decode import Importer
from packcall._values.encode import Exporter
from packcall.v1.exchange_pb2 import Timings
from packcall_server._dispatch.conversation import Conversation, Signal, pending
from packcall_server._formats import codec
from packcall_server._http import openapi
from packcall_server._http.arguments import Body
from packcall_server._http.mcp_content import MOST_CHARACTERS, MOST_PICTURES, Excerpt, result_of
from packcall_server._http.payloads import ReceivedReply
from packcall_server._http.schemas import DEFINITIONS, Schema, schemas_of
from packcall_server._refs.exporter import ResultExporter
from packcall_server._registry.served import Routine

_REPORT_CHARACTERS = 1000
_REPORT_SECONDS = 0.05

# How far a call has come, of how much, and its report as text.
Progress = tuple[float, float | None, str]


def describe(name: str, routine: Routine) -> types.Tool:
    schemas = schemas_of(routine)
    schema = openapi.keywords_schema(schemas)
    if _needs_positions(routine):
        items = [schemas.arguments[each.name] for each in schemas.parameters.positional]
        row = {"type": "array", "items": schemas.of_argument(len(items))} | ({"prefixItems": items} if items else {})
        schema = {"type": "object", "properties": {"args": row}, "additionalProperties": False}
    if schemas.definitions:
        schema = schema | {"$defs": schemas.definitions}
    description = routine.signature.describe().doc or str(routine.signature)
    return types.Tool(name=name, description=description, input_schema=_with_own_definitions(schema))


def _needs_positions(routine: Routine) -> bool:
    """A tool's arguments have names, so those of such a function come as one list, `args`."""
    parameters = routine.signature.parameters
    if any(each.name not in parameters.by_name for each in parameters.positional):
        return True
    return parameters.more_args is not None and not parameters.by_name and parameters.more_kwargs is None


def _with_own_definitions(schema: Schema) -> Any:
    text = json.dumps(schema).replace(f'"$ref": "{DEFINITIONS}', '"$ref": "#/$defs/')
    return json.loads(text)


class ToolCall(Conversation):
    """A generator's items are gathered in a list, and it is stopped once they are more than a model can read."""

    is_duplex = is_large = True
    # The result, if it was stopped so.
    cut_short: types.CallToolResult | None = None

    def __init__(self, routine: Routine, message: bytes, wants_progress: bool) -> None:
        self._routine = routine
        self._message = message
        self._items: list[Any] | None = None
        self._characters = self._pictures = 0
        self._wants_progress = wants_progress
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._report: Progress = (0.0, None, "")
        self._sent_report: Progress = self._report

    def read_arguments(self, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        """From the message itself, since the SDK's parser rounds what a Decimal could hold."""
        body = Body("", self._arguments_in)
        body.data = self._message
        return body.read(self._routine, importer)

    def _arguments_in(self, message: Any) -> Any:
        given = message["params"].get("arguments") or {}
        if not _needs_positions(self._routine):
            return given
        if given.keys() - {"args"} or not isinstance(row := given.get("args", []), list):
            raise BadArgument(f"{self._routine.name} takes its arguments by position, as a list named args")
        return row

    def new_reply(self, exporter: Exporter) -> ReceivedReply:
        return ReceivedReply(exporter, lambda value: value)

    def seal(self, reply: ReceivedReply, timings: Timings) -> types.CallToolResult:
        return result_of(reply.written if self._items is None else self._items)

    def begin_iteration(self) -> None:
        self._items = []

    def await_credit(self) -> None:
        pass

    def send_items(self, reply: ReceivedReply, exporter: ResultExporter, cut_short: bool = False) -> Signal | None:
        assert self._items is not None
        excerpt = Excerpt(reply.written)
        self._characters += len(excerpt.text) + len(", ")
        self._pictures += len(excerpt.pictures)
        is_full = excerpt.is_cut or self._characters > MOST_CHARACTERS or self._pictures > MOST_PICTURES
        if not (is_full and self._items):
            self._items.append(reply.written)
        if not is_full:
            return None
        self.cut_short, refusal = result_of(self._items, was_stopped=True), pending()
        refusal.set_result(Cancelled("the caller can read no more items"))
        return refusal

    def report(self, fields: dict[str, Any]) -> None:
        """MCP's progress must rise. It is the field `progress` or `step`, or else it counts the reports."""
        if not self._wants_progress:
            return
        last, given = self._report[0], _number(fields.get("progress", fields.get("step")))
        least = math.nextafter(last, math.inf) if self._report[2] else -math.inf
        progress = last + 1 if given is None else max(given, least)
        with contextlib.suppress(PackcallError, RuntimeError):  # A value that cannot be sent, or a closed loop.
            text = Excerpt(codec.as_received(fields), _REPORT_CHARACTERS).text
            self._report = progress, _number(fields.get("total")), text
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def send_reports(self, send: Callable[[float, float | None, str], Awaitable[None]]) -> None:
        """Until `end_reports`, and the last for sure."""
        while self._wants_progress or self._report is not self._sent_report:
            await self._has_news.wait()
            if self._wants_progress:
                self._has_news.clear()
            if self._report is not self._sent_report:
                self._sent_report = self._report
                await send(*self._sent_report)
                await asyncio.sleep(_REPORT_SECONDS if self._wants_progress else 0)

    def end_reports(self) -> None:
        self._wants_progress = False
        self._has_news.set()


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    return None
