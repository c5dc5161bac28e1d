"""A form's body, cut into its parts."""

from __future__ import annotations

import io
import math
import urllib.parse
from typing import IO, Any, NamedTuple

from python_multipart import FormParser
from python_multipart.multipart import File, parse_options_header

from packcall._errors import BadArgument, LimitExceeded
from packcall_server._formats import files

MOST_PARTS = 1000


class Part(NamedTuple):
    name: str
    content: IO[bytes]
    file_format: str | None = None
    is_file: bool = False


def read_parts(body: bytes, content_type: str) -> list[Part]:
    parts: list[Part] = []
    ends: list[bool] = []

    def add(part: Any) -> None:
        _check_count(len(parts) + 1)
        filename = (part.file_name or b"").decode(errors="replace") if isinstance(part, File) else ""
        if isinstance(part, File) and not (filename or part.size):
            return  # What a browser sends for a file that was not chosen.
        content = part.file_object if isinstance(part, File) else io.BytesIO(part.value)
        content.seek(0)
        media_type = parse_options_header(part.content_type)[0].decode().lower()
        file_format = files.format_of(filename, media_type)
        is_file = bool(filename) or (file_format != files.JSON and (isinstance(part, File) or bool(file_format)))
        parts.append(Part(part.field_name.decode(), content, file_format, is_file))

    try:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
            raise ValueError("its Content-Type names no boundary")
        config = {"MAX_MEMORY_FILE_SIZE": math.inf}
        FormParser("multipart/form-data", add, add, lambda: ends.append(True), boundary, config=config).write(body)
        if not ends:
            raise ValueError("it ends before its last boundary")
    except ValueError as error:
        raise BadArgument(f"the body is not multipart/form-data: {error}") from None
    return parts


def read_urlencoded(body: bytes) -> list[Part]:
    _check_count(body.count(b"&") + 1)
    try:
        pairs = urllib.parse.parse_qsl(body.decode(), keep_blank_values=True, strict_parsing=True, errors="strict")
    except ValueError:
        raise BadArgument("the body is neither JSON nor a form in UTF-8") from None
    return [Part(name, io.BytesIO(text.encode())) for name, text in pairs]


def _check_count(parts: int) -> None:
    if parts > MOST_PARTS:
        raise LimitExceeded(f"the form has more than {MOST_PARTS} parts")
