"""Showing what a call prints and logs."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable

from packcall._text import printable

# True, or a function of whether a text is for standard error, and that text as it came.
Logs = bool | Callable[[bool, str], object]

_CARRIAGE_RETURN = re.compile("\r\n?")
_KEPT = re.compile("([\n\t])")


def deliver(logs: Logs, is_error: bool, text: str) -> None:
    (logs if callable(logs) else show)(is_error, text)


def show(is_error: bool, text: str) -> None:
    """Nothing that a server sends can steer the terminal, or write over what is on it."""
    stream = sys.stderr if is_error else sys.stdout
    if stream is None:
        return
    parts = _KEPT.split(_CARRIAGE_RETURN.sub("\n", text))
    text = "".join(part if _KEPT.fullmatch(part) else printable(part) for part in parts)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError, ValueError):  # A closed stream must not cost the call's result.
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
