"""Standard output as on a terminal, wherever it goes. A server's would otherwise wait in a buffer for hours."""

from __future__ import annotations

import ctypes
import io
import os
import sys

_C_LINE_BUFFERED = 1


def flush_each_line() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    if sys.platform == "linux" and not os.environ.get("PYTHONUNBUFFERED"):
        # A kernel's printf, which its crash would take with it.
        libc = ctypes.CDLL(None)
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _C_LINE_BUFFERED, ctypes.c_size_t(0))
