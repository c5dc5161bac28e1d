"""A child that a function forks has a copy of its call, which it must never answer."""

from __future__ import annotations

import functools
import logging
import os
import sys
import traceback
from typing import NoReturn

from packcall_server._context import running_call

logger = logging.getLogger("packcall.calls")


def end_child(error: BaseException | None) -> NoReturn:
    """The child has left the function, which for it is the end of the script."""
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
    finally:
        os._exit(code or 0 if isinstance(code, int | None) else 1)


def _in_child() -> None:
    if (call := running_call.get(None)) is not None:
        call.is_in_forked_child = True


def _in_parent() -> None:
    is_grpc_at_risk = "grpc" in sys.modules and os.environ.get("GRPC_ENABLE_FORK_SUPPORT") not in ("0", "false")
    if is_grpc_at_risk and running_call.get(None) is not None:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "a function has forked, and gRPC's fork handlers abort some such children; "
        "start this program with GRPC_ENABLE_FORK_SUPPORT=0, or serve the function with process=True"
    )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child, after_in_parent=_in_parent)
