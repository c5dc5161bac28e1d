"""`packcall serve`."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import click

from packcall_server import Server
from packcall_server._cli import logs, server_flags
from packcall_server._cli.parsing import CommandWithTail
from packcall_server._cli.signals import StopRequest
from packcall_server._loaders import targets
from packcall_server._registry.hooks import HookError, Startup

_log = logging.getLogger("packcall.serve")

_WIND_DOWN_SECONDS = 0.5


@click.command(cls=CommandWithTail, params=server_flags.options())
@click.argument("names", nargs=-1, metavar="TARGET... [-- ARGV...]")
def serve(names: Sequence[str], tail: list[str], **given: Any) -> None:
    """Serve functions until SIGTERM or Ctrl-C.

    A TARGET is app.py or package.module, either with an optional :attribute, or kernels.so or model.onnx.
    Several merge, in order. The words after -- go to init hooks.
    """
    stop_request = StopRequest()
    with contextlib.ExitStack() as shutdown:
        try:
            with stop_request.interrupting():
                server = _start(names, tail, given, shutdown)
        except (targets.TargetError, HookError, OSError, ValueError, KeyboardInterrupt) as error:
            if not stop_request.signal_name:
                raise click.ClickException(_explain(error)) from None
        if not stop_request.signal_name:
            _log.info("listening on %s", server.address)
            stop_request.wait()
        _log.info("stopping on %s", stop_request.signal_name)
    _exit_past_running_calls()


def _explain(error: BaseException) -> str:
    if isinstance(error, HookError) and isinstance(error.__cause__, Exception):
        return f"{error}\n{targets.users_traceback(error.__cause__)}"
    return str(error)


def _start(names: Sequence[str], argv: list[str], given: Mapping[str, Any], shutdown: contextlib.ExitStack) -> Server:
    if not names and not server_flags.settings(given)["allow_upload"]:
        raise click.UsageError("name a TARGET to serve, such as app.py, or pass --allow-upload")
    isolate = server_flags.ISOLATE.value(given)
    # Two targets may be one registry, as when a module adds functions to another's.
    registries = list(dict.fromkeys(targets.load(name, isolate=isolate) for name in names))
    startup = Startup([registry._hooks for registry in registries], argv)
    shutdown.callback(startup.shut_down)
    startup.run_early()
    logs.configure(server_flags.LOG_FORMAT.value(given), server_flags.LOG_LEVEL.value(given))
    server = Server(*registries, **server_flags.settings(given))
    shutdown.callback(server.stop)
    server._start(startup)
    return server


def _exit_past_running_calls() -> None:
    """Python's usual exit aborts the process if a thread then returns from C++, as from onnxruntime or torch."""
    deadline = time.monotonic() + _WIND_DOWN_SECONDS
    while _a_server_thread_runs():
        if time.monotonic() > deadline:
            _log.warning("exiting while functions that outlasted --grace still run")
            try:
                atexit._run_exitfuncs()
                sys.stdout.flush()
            finally:
                os._exit(0)
        time.sleep(0.01)


def _a_server_thread_runs() -> bool:
    others = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
    modules = (frame.f_globals.get("__name__", "") for top in others for frame, _ in traceback.walk_stack(top))
    return any(module.startswith("packcall_server.") for module in modules)
