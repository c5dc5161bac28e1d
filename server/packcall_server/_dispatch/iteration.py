"""Which results are streamed item by item, and how such a result is stepped and closed."""

from __future__ import annotations

import io
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np

from packcall._errors import UnsupportedValue, capture, undeliverable
from packcall._values.extensions import registration_for
from packcall._values.problems import type_name
from packcall._values.scalars import SCALAR_TYPES
from packcall_server._context import CallState
from packcall_server._runners.runner import Runner

logger = logging.getLogger("packcall.calls")

END = object()
# Checking for these is quicker than asking an abstract class.
PLAIN = SCALAR_TYPES | {list, tuple, dict, np.ndarray}


def is_stream(result: Any, *, is_kept: bool) -> bool:
    """A file is an iterator too, but of the lines after its position, which nobody means by returning one."""
    if not isinstance(result, Iterator | AsyncIterator) or registration_for(result):
        return False
    if not (isinstance(result, io.IOBase) or (hasattr(result, "read") and hasattr(result, "seek"))):
        return True
    if is_kept:
        return False
    advice = "return its bytes, from getvalue() or read(), or `yield from` it to stream its lines"
    raise undeliverable(UnsupportedValue(f"cannot send the file object {type_name(result)} at result; {advice}"))


async def next_item(items: Any, runner: Runner, call: CallState) -> Any:
    if isinstance(items, Iterator):
        return next(items, END)
    return await runner.resolve(anext(items, END), call)


async def close_items(items: Any, runner: Runner, label: str) -> None:
    try:
        if hasattr(items, "aclose"):
            await runner.resolve(items.aclose(), None)
        elif hasattr(items, "close"):
            items.close()
    except BaseException as error:
        logger.error("%s raised while it was being closed\n%s", label, capture(error).traceback)
