"""An OSError's fields as a message, and back."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Mapping
from typing import Any

from packcall.v1.error_pb2 import OsError

_NUMBERS = {name: number for number, name in errno.errorcode.items()}
_FILES = {"filename": "file", "filename2": "second_file"}


def write_os_fields(fields: Mapping[str, Any], message: OsError, most_bytes: int) -> None:
    """A field that does not fit is left out, since a part of it would be wrong."""
    for name, value in fields.items():
        with contextlib.suppress(ValueError):  # A number past 32 bits, or a text that is not Unicode.
            data = value.encode(errors="surrogateescape") if isinstance(value, str) else value
            if isinstance(data, bytes) and len(data) > most_bytes:
                continue
            if name == "errno":
                message.number, message.name = value, errno.errorcode.get(value, "")
            elif name == "strerror":
                message.description = value
            else:
                kind = {str: "text", bytes: "binary", int: "file_descriptor"}[type(value)]
                setattr(getattr(message, _FILES[name]), kind, data)


def read_os_fields(message: OsError) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if message.HasField("number"):
        fields["errno"] = _NUMBERS.get(message.name, message.number)
    if message.HasField("description"):
        fields["strerror"] = message.description
    for name, field in _FILES.items():
        file = getattr(message, field)
        if kind := file.WhichOneof("kind"):
            fields[name] = file.text.decode(errors="surrogateescape") if kind == "text" else getattr(file, kind)
    return fields
