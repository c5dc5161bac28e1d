"""`packcall serve`."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import click

from packcall._errors import Unavailable
from packcall_server import Server
from packcall_server._cli import connection, server_flags
from packcall_server._cli.parsing import CommandWithTail
from packcall_server._cli.reload.child import Supervised, find_supervisor
from packcall_server._cli.signals import StopRequest
from packcall_server._hosting import exits, logs, sources, stdout
from packcall_server._loaders import targets
from packcall_server._registry.hooks import HookError
from packcall_server._server.server import new_startup, start_after_early_hooks
from packcall_server._workers import launch

_log = logging.getLogger("packcall.serve")


@click.command(cls=CommandWithTail, params=server_flags.options())
@click.argument("names", nargs=-1, metavar="TARGET... [-- ARGV...]")
def serve(names: Sequence[str], tail: list[str], **given: Any) -> None:
    """Serve functions until SIGTERM or Ctrl-C.

    A TARGET is app.py or package.module, either with an optional :attribute, or kernels.so or model.onnx.
    NAME=model.onnx serves a file under another name. Several merge, in order. The words after -- go to init hooks.
    """
    server_flags.refuse_near_misses(connection.VARIABLES)
    if not names and not any(server_flags.settings(given)[name] for name in ("allow_upload", "store")):
        raise click.UsageError("name a TARGET to serve, such as app.py, or pass --store or --allow-upload")
    supervised = find_supervisor()
    if supervised is None and server_flags.RELOAD.value(given):
        return _supervise(names, given)
    stop_request = StopRequest()
    with contextlib.ExitStack() as shutdown:
        try:
            with stop_request.interrupting():
                server = _start(names, tail, given, stop_request, supervised, shutdown)
        except (targets.TargetError, HookError, Unavailable, OSError, ValueError, KeyboardInterrupt) as error:
            if not stop_request.signal_name:
                raise click.ClickException(_explain(error)) from None
        if not stop_request.signal_name:
            _log.info("listening on %s", server.address)
            stop_request.wait(server.reload_credentials)
        _log.info("stopping on %s", stop_request.signal_name)
    exits.exit_past_running_calls()


def _explain(error: BaseException) -> str:
    if isinstance(error, HookError) and isinstance(error.__cause__, Exception):
        return f"{error}\n{targets.users_traceback(error.__cause__)}"
    if isinstance(error, targets.TargetError) and isinstance(error.__cause__, SystemExit):
        return f"{error}\nIf it reads sys.argv, its options go after --, for an init hook to consume."
    return str(error)


def _start(
    names: Sequence[str],
    argv: list[str],
    given: Mapping[str, Any],
    stop_request: StopRequest,
    supervised: Supervised | None,
    shutdown: contextlib.ExitStack,
) -> Server:
    isolate = server_flags.ISOLATE.value(given)
    sys.argv[:] = [*(names or sys.argv)[:1], *argv]
    stdout.flush_each_line()
    exits.save_files_at_exit()
    sources.remember_imports()
    launch.remember_directory()
    _configure_logs(given)
    with stop_request.importing():
        # Two targets may be one registry, as when a module adds functions to another's.
        registries = list(dict.fromkeys(targets.load(name, isolate=isolate) for name in names))
    startup = new_startup(registries, argv)
    shutdown.callback(startup.shut_down)
    startup.run_early()
    _configure_logs(given)  # Again, since early hooks may have set the variables.
    server_flags.refuse_near_misses(connection.VARIABLES)
    settings = server_flags.settings(given)
    stop_request.grace = settings["grace"]
    server = Server(*registries, **(supervised.on_the_same_ports(settings) if supervised else settings))
    shutdown.callback(server.stop)
    start_after_early_hooks(server, startup)
    logs.join_the_apps_handlers()
    if supervised:
        supervised.report_ready(server)
    return server


def _supervise(names: Sequence[str], given: Mapping[str, Any]) -> None:
    try:
        from packcall_server._cli.reload.supervisor import Supervisor
    except ModuleNotFoundError:
        advice = "install packcall with its `reload` extra, or run: pip install watchfiles"
        raise click.ClickException(f"--reload needs a file watcher; {advice}") from None
    _configure_logs(given)
    stop_request = StopRequest()
    stop_request.grace = server_flags.settings(given)["grace"]
    try:
        Supervisor(names, stop_request).run()
    except OSError as error:
        raise click.ClickException(f"cannot reload: {error}") from None


def _configure_logs(given: Mapping[str, Any]) -> None:
    logs.configure(server_flags.LOG_FORMAT.value(given), server_flags.LOG_LEVEL.value(given))
