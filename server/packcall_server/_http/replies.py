"""The forms that a result can take, and the choice among them by `Accept`."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from packcall._errors import LimitExceeded, Unavailable
from packcall._values.problems import quoted, type_name
from packcall.v1.exchange_pb2 import Timings
from packcall_server._formats import images, tensor_files
from packcall_server._formats.files import JSON as JSON
from packcall_server._formats.files import NPY as NPY
from packcall_server._formats.files import SAFETENSORS as SAFETENSORS
from packcall_server._formats.json_form import to_json
from packcall_server._formats.tensor_files import DoesNotFit
from packcall_server._http import errors, views

NDJSON = "application/x-ndjson"
EVENTS = "text/event-stream"
PNG = "image/png"
BYTES = "application/octet-stream"
TEXT = "text/plain"
# The page's own, and no part of the contract.
VIEW = "application/x-packcall-view"

# As text, a tensor takes ten times its own memory, and its writing holds up the whole process.
_MOST_JSON_ELEMENTS = 1 << 24
_BYTES_PER_JSON_ELEMENT = 72
# A result that is this small is not lost to a server that is busy.
_FEW_ELEMENTS = 1 << 16
_QUALITY = re.compile(r";\s*q=(\d*\.?\d+)")


@dataclass(frozen=True)
class Form:
    media_type: str
    write: Callable[[Any], bytes]
    stream: Stream | None = None


@dataclass(frozen=True)
class Stream:
    """A generator's items, and what stands around them."""

    item: Form
    opening: bytes = b""
    separator: bytes = b""
    end: Callable[[Timings], bytes] = lambda timings: b""
    # It has a place for the error's JSON.
    failure: bytes = b"%s"
    # Whether the last line tells how it ended. If not, only a missing last chunk can tell of a failure.
    has_trailer: bool = False


def server_timing(timings: Timings) -> bytes:
    phases = timings.receive_seconds, timings.queue_seconds, timings.run_seconds
    return b"receive;dur=%.3f, queue;dur=%.3f, run;dur=%.3f" % tuple(1e3 * seconds for seconds in phases)


def _json(value: Any) -> bytes:
    return to_json(value).encode()


def _line(value: Any) -> bytes:
    return _json(value) + b"\n"


def _make_room(value: Any, media_type: str, reserve: Callable[[int], None]) -> None:
    """For writing it in that form. `reserve` may refuse."""
    if media_type in (JSON, NDJSON, EVENTS) and not isinstance(value, int | float | str):
        count = views.count_elements(value)
        with contextlib.suppress(LimitExceeded, Unavailable):
            if count <= _MOST_JSON_ELEMENTS:
                return reserve(count * _BYTES_PER_JSON_ELEMENT) if count > _FEW_ELEMENTS else None
        advice = f"accept {NPY} or {SAFETENSORS}, or for a generator's items call over gRPC or /ws"
        raise errors.NotAcceptable(f"{count} elements are too many for JSON; {advice}")


def _npy(value: Any) -> bytes:
    return tensor_files.to_npy(images.pixels(value) if images.is_image(value) else value)


def _bytes(value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray):
        raise DoesNotFit(f"the result is of type {type_name(value)}, not bytes")
    return bytes(value)


def _text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise DoesNotFit(f"the result is of type {type_name(value)}, not str")
    return value.encode(errors="backslashreplace")


_LINES = Stream(Form(NDJSON, _line))
_ARRAY = Stream(Form(JSON, _line), opening=b"[", separator=b",", end=lambda timings: b"]")
# A browser drops what it has buffered of a broken reply, so these two always end well.
_EVENTS = Stream(
    Form(EVENTS, lambda value: b"data: %s\n" % _line(value)), failure=b"event: error\ndata: %s\n", has_trailer=True
)
_VIEWS = Stream(
    Form(VIEW, functools.partial(views.message, "item")),
    end=lambda timings: b'{"end": "%s"}\n' % server_timing(timings),
    has_trailer=True,
)
_ANY = Form(JSON, _json, _LINES)
_PNG = Form(PNG, images.to_png)
_FORMS = {
    JSON: Form(JSON, _json, _ARRAY),
    NDJSON: Form(NDJSON, _line, _LINES),
    EVENTS: Form(EVENTS, _EVENTS.item.write, _EVENTS),
    NPY: Form(NPY, _npy),
    SAFETENSORS: Form(SAFETENSORS, tensor_files.to_safetensors),
    PNG: _PNG,
    BYTES: Form(BYTES, _bytes),
    TEXT: Form(f"{TEXT}; charset=utf-8", _text),
}
_OFFERED = ", ".join(_FORMS)
_FORMS |= {
    "*/*": _ANY,
    "application/*": _ANY,
    "image/*": _PNG,
    VIEW: Form(VIEW, functools.partial(views.message, "result"), _VIEWS),
}


@functools.lru_cache(maxsize=64)
def accepted(header: str) -> tuple[Form, ...]:
    """The forms that an `Accept` header allows, the best first."""
    ranked = []
    for entry in (header.strip() or "*/*").lower().split(","):
        form = _FORMS.get(entry.partition(";")[0].strip())
        quality = float(match[1]) if (match := _QUALITY.search(entry)) else 1.0
        if form is not None and quality > 0:
            ranked.append(((-quality, form is _ANY), form))
    if not ranked:
        raise errors.NotAcceptable(f"no result is given as {quoted(header)}; accept one of {_OFFERED}")
    return tuple(dict.fromkeys(form for _, form in sorted(ranked, key=lambda pair: pair[0])))


def write(value: Any, forms: Sequence[Form], reserve: Callable[[int], None]) -> tuple[str, bytes]:
    """The media type and the bytes, in the first form that holds the value."""
    reasons = []
    for form in forms:
        try:
            _make_room(value, form.media_type, reserve)
            return form.media_type, form.write(value)
        except (DoesNotFit, errors.NotAcceptable) as reason:
            reasons.append(f"cannot answer in {form.media_type}: {reason}")
    raise errors.NotAcceptable("; ".join(reasons))


def stream_for(forms: Sequence[Form]) -> Stream:
    for form in forms:
        if form.stream is not None:
            return form.stream
    raise errors.NotAcceptable(f"a generator's items come only as {NDJSON}, {EVENTS} or {JSON}; accept one of those")
