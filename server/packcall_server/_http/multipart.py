"""A multipart/form-data body, cut into its parts."""

from __future__ import annotations

from dataclasses import dataclass, field

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from packcall._errors import BadArgument, LimitExceeded

MOST_PARTS = 1000


@dataclass
class Part:
    name: str
    # None for a field that is not a file.
    filename: str | None
    media_type: str
    data: bytes


@dataclass
class _Reader:
    parts: list[Part] = field(default_factory=list)
    headers: list[list[bytes]] = field(default_factory=list)
    pieces: list[memoryview] = field(default_factory=list)
    is_whole: bool = False

    def add_to_header(self, index: int, text: bytes) -> None:
        self.headers[-1][index] += text

    def end_part(self) -> None:
        if len(self.parts) == MOST_PARTS:
            raise LimitExceeded(f"the form has more than {MOST_PARTS} parts")
        headers = {name.lower(): value for name, value in self.headers}
        _, options = parse_options_header(headers.get(b"content-disposition"))
        media_type, _ = parse_options_header(headers.get(b"content-type"))
        if b"name" not in options:
            raise ValueError("a part has no name")
        filename = options[b"filename"].decode(errors="replace") if b"filename" in options else None
        self.parts.append(Part(options[b"name"].decode(), filename, media_type.decode().lower(), b"".join(self.pieces)))
        self.headers, self.pieces = [], []

    def end(self) -> None:
        self.is_whole = True


def read_parts(body: bytes, content_type: str) -> list[Part]:
    reader = _Reader()
    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise ValueError("its Content-Type names no boundary")
        MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: reader.headers.append([b"", b""]),
                "on_header_field": lambda data, start, end: reader.add_to_header(0, data[start:end]),
                "on_header_value": lambda data, start, end: reader.add_to_header(1, data[start:end]),
                "on_part_data": lambda data, start, end: reader.pieces.append(memoryview(data)[start:end]),
                "on_part_end": reader.end_part,
                "on_end": reader.end,
            },
        ).write(body)
        if not reader.is_whole:
            raise ValueError("it ends before its last boundary")
    except ValueError as error:
        raise BadArgument(f"the body is not multipart/form-data: {error}") from None
    return reader.parts
