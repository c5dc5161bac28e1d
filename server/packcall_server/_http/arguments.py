"""A request's body into a call's arguments. It is JSON, a form, or one file."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from typing import Any

from packcall._errors import BadArgument, LimitExceeded, UnsupportedValue
from packcall._values.decode import Importer
from packcall._values.problems import ValueProblem, quoted
from packcall_server._formats import files, json_text, json_values
from packcall_server._formats.expected import ANYTHING, Expected
from packcall_server._formats.files import JSON
from packcall_server._http import errors, multipart
from packcall_server._http.expectations import Expectations, expectations_of
from packcall_server._http.multipart import Part
from packcall_server._http.payloads import as_arguments
from packcall_server._http.replies import BYTES, TEXT
from packcall_server._registry.served import Routine

FORM = "multipart/form-data"

# Also what `curl -d` and urllib call any body.
_URLENCODED = "application/x-www-form-urlencoded"
_FIRST_FIELD = re.compile(rb"[\w%.*+-]+=")
# A file is cut out of the body, read, and copied to where the function gets it. Unquoting makes objects of each escape.
_COPIES_OF_FILES, _BYTES_PER_ESCAPE = 2, 256

# Each argument by its position or its keyword.
Arguments = dict[int | str, Any]


class Body:
    """`pick` finds the arguments in JSON that has more than those."""

    __slots__ = ("_content_type", "_media_type", "_pick", "data", "is_json")

    def __init__(self, content_type: str, pick: Callable[[Any], Any] = lambda value: value) -> None:
        self.data, self._pick = b"", pick
        self._content_type = content_type
        self._media_type = media_type = content_type.partition(";")[0].strip().lower()
        self.is_json = media_type in (JSON, "", TEXT, _URLENCODED) or media_type.endswith("+json")
        if not (self.is_json or media_type in (FORM, BYTES) or files.format_of("", media_type)):
            why = f"cannot read a body of {quoted(media_type)}; send {JSON} or {FORM}"
            raise errors.with_status(415, UnsupportedValue(why))

    def read(self, routine: Routine, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        """Only once, so that the bytes live no longer than they must."""
        is_json = self.is_json and not (self._media_type == _URLENCODED and _FIRST_FIELD.match(self.data))
        try:
            args, kwargs = (self._read_json if is_json else self._read_form)(expectations_of(routine), importer)
        except RecursionError:
            raise LimitExceeded(f"the body has nesting past --max-depth ({importer.limits.max_depth})") from None
        self.data = b""
        return as_arguments(args, kwargs, importer)

    def _read_json(self, expected: Expectations, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        value = self._pick(json_text.parse(self.data, "the body", importer, expected.has_decimals)) if self.data else []
        if not isinstance(value, list | dict):
            raise BadArgument("the body must be a JSON object of keywords, or an array of positional arguments")
        if json_values.PLAIN.issuperset(map(type, value if isinstance(value, list) else value.values())):
            return (value, {}) if isinstance(value, list) else ([], value)
        given: Arguments = dict(enumerate(value) if isinstance(value, list) else value)
        return _each(given, lambda key, item: json_values.read(item, expected.at(key), importer))

    def _read_form(self, expected: Expectations, importer: Importer) -> tuple[list[Any], dict[str, Any]]:
        importer.reserve(_COPIES_OF_FILES * len(self.data))
        if self._media_type == FORM:
            parts = multipart.read_parts(self.data, self._content_type)
        elif self._media_type == _URLENCODED:
            importer.reserve(_BYTES_PER_ESCAPE * self.data.count(b"%"))
            parts = multipart.read_urlencoded(self.data)
        else:
            parts = [Part("0", io.BytesIO(self.data), files.format_of("", self._media_type), is_file=True)]
        self.data = b""
        given: Arguments = {}
        for part in parts:
            is_position = part.name.isascii() and part.name.isdigit() and len(part.name) < 10
            key = int(part.name) if is_position and part.name not in expected.parameters.by_name else part.name
            if not _is_left_blank(part, expected.at(key)):
                given.setdefault(key, []).append(part)
            elif (parameter := expected.parameters.at(key)) and parameter.is_required and expected.at(key).takes_none:
                given[key] = [Part(part.name, io.BytesIO(b"null"), JSON)]
        return _each(given, lambda key, its_parts: _read_parts(its_parts, expected.at(key), importer))


def _each(given: Arguments, read: Callable[[int | str, Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    for key, item in given.items():
        try:
            given[key] = read(key, item)
        except ValueProblem as problem:
            problem.within(key)
            raise problem.at("args" if isinstance(key, int) else "kwargs") from None
    kwargs = {key: item for key, item in given.items() if isinstance(key, str)}
    positions = range(len(given) - len(kwargs))
    if any(position not in given for position in positions):
        raise BadArgument("the parts of a form that are named by position must count from 0, with no gap")
    return [given[position] for position in positions], kwargs


def _is_left_blank(part: Part, expected: Expected) -> bool:
    """A browser sends a field that nobody filled in, as empty text."""
    is_empty = not (part.is_file or part.content.read(1))
    part.content.seek(0)
    options = (expected.item or expected).options
    return is_empty and not any(each.kind in ("str", "bytes", "any") or "" in each.values for each in options)


def _read_parts(parts: list[Part], expected: Expected, importer: Importer) -> Any:
    if len(parts) == 1:
        return _read_part(parts[0], expected, importer)
    if expected.item is None and not expected.kinds & {"any", "list", "tuple"}:
        raise ValueProblem(f"{len(parts)} parts of one name", "only a list can have several", BadArgument)
    item = next((each.parts[0] for each in expected.options if each.kind == "list"), ANYTHING)
    return [_read_part(part, item, importer) for part in parts]


def _read_part(part: Part, expected: Expected, importer: Importer) -> Any:
    what = f"the field {quoted(part.name)}"
    if part.file_format == JSON and not part.is_file:
        return json_values.parse(part.content.read(), what, expected, importer)
    if part.is_file or expected.kinds == {"bytes"}:
        return files.read(part.content, part.file_format, expected, importer)
    try:
        text = (data := part.content.read()).decode()
    except UnicodeDecodeError:
        raise ValueProblem("a field that is not UTF-8", "send it as a file", BadArgument) from None
    importer.reserve(len(data) * (2 if data.isascii() else 8))
    return json_values.read_field(text, what, expected, importer)
