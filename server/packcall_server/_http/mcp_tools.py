"""A function as a tool: how it is described, and one call of it."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Mapping
from typing import Any, cast

from mcp import types

from packcall._errors import BadArgument, Cancelled, PackcallError
from packcall._values.decode import Importer
from packcall._values.encode import Exporter
from packcall.v1.exchange_pb2 import Timings
from packcall_server._dispatch.call import GONE, Request
from packcall_server._dispatch.conversation import Conversation, Signal, pending
from packcall_server._formats import codec
from packcall_server._http import errors
from packcall_server._http.arguments import Body
from packcall_server._http.expectations import once_for_each
from packcall_server._http.mcp_content import MOST_CHARACTERS, MOST_PICTURES, Excerpt, result_of
from packcall_server._http.payloads import ReceivedReply, refuse_objects
from packcall_server._http.request import HttpRequest
from packcall_server._http.schemas import Schemas
from packcall_server._refs.exporter import ResultExporter
from packcall_server._registry.served import Routine

_REPORT_CHARACTERS = 1000


def describe(routines: Mapping[str, Routine]) -> list[types.Tool]:
    return [types.Tool(name=name, **_describe(routine)) for name, routine in routines.items()]


@once_for_each
def _describe(routine: Routine) -> dict[str, Any]:
    schemas = Schemas(routine, "#/$defs/")
    if _needs_positions(routine):
        row = schemas.row()
        row["items"] = row["items"] or {}  # Not every model takes `false` for a schema.
        schema = {"type": "object", "properties": {"args": row}, "additionalProperties": False}
    else:
        schema = schemas.keywords()
    if schemas.definitions:
        schema["$defs"] = schemas.definitions
    return {"description": routine.signature.describe().doc or str(routine.signature), "input_schema": schema}


def _needs_positions(routine: Routine) -> bool:
    """A tool's arguments have names, so those of such a function come as one list, `args`."""
    parameters = routine.signature.parameters
    if any(each.name not in parameters.by_name for each in parameters.positional):
        return True
    return parameters.more_args is not None and not parameters.by_name and parameters.more_kwargs is None


class ToolCall(Conversation):
    """A generator's items are gathered in a list, and it is stopped once they are more than a model can read."""

    is_duplex = is_large = True
    # How far the call has come, of how much, and its newest report as text.
    progress: tuple[float, float | None, str] | None = None
    _routine: Routine
    _items: list[Any] | None = None
    _characters = _pictures = 0
    # The result, if it was stopped so.
    _cut_short: types.CallToolResult | None = None

    def __init__(self, http: HttpRequest, message: bytes, wants_progress: bool) -> None:
        self._http = http
        self._message = message
        self._wants_progress = wants_progress

    async def run(self, name: str, abandoned: asyncio.Future[None]) -> types.CallToolResult:
        def abort(abandoned: object) -> None:
            call.abort(Cancelled(GONE))

        http = self._http
        try:
            with http.admitted(Request(name, wire_size=len(self._message), transport="mcp")) as call:
                refuse_objects(call)
                self._routine = call.callee.routine
                abandoned.add_done_callback(abort)
                try:
                    return cast(types.CallToolResult, (await http.dispatcher.run(call, self))[0])
                except PackcallError:
                    if self._cut_short is None:
                        raise
                    return self._cut_short
                finally:
                    abandoned.remove_done_callback(abort)
        except PackcallError as error:
            text = Excerpt(errors.describe(error, http.settings.tracebacks)).text
            return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)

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
        self._cut_short, refusal = result_of(self._items, was_stopped=True), pending()
        refusal.set_result(Cancelled("the caller can read no more items"))
        return refusal

    def report(self, fields: dict[str, Any]) -> None:
        """MCP's progress must rise. It is the field `progress` or `step`, or else it counts the reports."""
        if not self._wants_progress:
            return
        last, given = self.progress[0] if self.progress else None, _number(fields.get("progress", fields.get("step")))
        least = -math.inf if last is None else math.nextafter(last, math.inf)
        number = (last or 0.0) + 1 if given is None else max(given, least)
        with contextlib.suppress(PackcallError):  # A value that cannot be sent.
            text = Excerpt(codec.as_received(fields), _REPORT_CHARACTERS).text
            self.progress = number, _number(fields.get("total")), text


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    return None
