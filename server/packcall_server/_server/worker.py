"""A worker process: reads its orders, loads what they name, and serves it to the process that started it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
import queue
import secrets
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from packcall_server._hosting import exits, forks, heap, logs, sources, stdout
from packcall_server._hosting.channel import Channel
from packcall_server._hosting.output import CallOutput
from packcall_server._loaders import targets
from packcall_server._loaders.registry import Registry
from packcall_server._named.for_workers import accept_versions
from packcall_server._registry.registry import add_to, hooks_of, serves
from packcall_server._registry.served import Policy, Served
from packcall_server._server.host import Host
from packcall_server._server.server import Server, new_startup, refuse_to_start
from packcall_server._workers.borrowed import Borrowed
from packcall_server._workers.named_requests import STAND_BY, stand_by
from packcall_server._workers.recipes import CHANGES, RUN_INIT, RUN_PUBLISH, SCRIPT

logger = logging.getLogger("packcall.workers")

_SLOW_START_SECONDS = 30.0
_main_threads_work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()


class _WorkerServer(Server):
    _has_taken_main_thread = False
    # What lets our server in, and nobody else.
    way_in: dict[str, str]

    def _worker_thread(self, work: Callable[[], None]) -> None:
        if self._has_taken_main_thread:  # An object's `close` hangs there.
            return threading.Thread(target=work, name="packcall-worker", daemon=True).start()
        # Only there can a function set a signal handler, and it keeps what the hooks have set for the thread.
        self._has_taken_main_thread = True
        return _main_threads_work.put(work)

    async def _open_listeners(self, host: Host) -> None:
        calls = host.dispatcher.calls
        host.dispatcher.callees.add_builtin(STAND_BY, lambda callback: stand_by(calls, callback), makes_ref=False)
        if sys.platform == "linux":
            self.way_in = {"address": "unix:worker", "lane": (await host.listen_on_lane_alone()).hex()}
        else:  # No other system has the lane's kind of Unix socket.
            await host.listen()
            assert host.grpc is not None
            self.way_in = {"address": host.grpc.address, "token": str(self._settings.token)}


def main() -> None:
    heap.keep_small()
    _end_with_parent()
    _leave_sigterm_to_the_server()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    slow_start = threading.Timer(_SLOW_START_SECONDS, _say_where_it_waits)
    try:
        slow_start.start()
        server = _start(next(iter(channel)), channel)
    except BaseException as error:
        is_explained = isinstance(error, targets.TargetError)
        channel.send(error=str(error.__cause__ or error) if is_explained else traceback.format_exc())
        os._exit(1)
    slow_start.cancel()
    # The last to let go runs the hooks' remainders, and that is to be this thread.
    hooks = new_startup(server._catalog.registries, [])
    hooks.run_normal()

    def stop() -> None:
        try:
            server.stop(0)
        finally:
            _main_threads_work.put(None)

    def obey() -> None:
        for order in channel:
            if "die" in order:
                exits.save_files()
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Thread(target=stop, name="packcall-stop", daemon=True).start()

    threading.Thread(target=obey, name="packcall-orders", daemon=True).start()
    logs.join_the_apps_handlers()
    _leave_sigterm_to_the_server()  # Again, since an import may have taken it.
    channel.send(**server.way_in)
    while work := _main_threads_work.get():
        work()
    hooks.shut_down()
    exits.exit_past_running_calls()


def _start(orders: dict[str, Any], channel: Channel) -> _WorkerServer:
    sys.path[:], sys.argv[:] = orders["path"], orders["sys_argv"]
    stdout.flush_each_line()
    exits.save_files_at_exit()
    CallOutput.has_tracebacks = orders["tracebacks"]
    logs.forward(orders["logging"], lambda message: channel.send(**message))
    sources.choose_sources(functools.partial(_source_to_run, orders["sources"], channel))
    _enter(orders["first_directory"])
    directory = os.stat(".")
    with refuse_to_start():
        registries = [targets.load(orders["artifact"], isolate=False)] if "artifact" in orders else _load(orders)
    own, borrowed = Registry(), Borrowed()
    borrowed.register_types()
    accept_versions(orders["lending_key"])
    own.function(CHANGES)(lambda: borrowed.changes())
    # Other targets' hooks, which do not run here, may have been the ones to consume some arguments.
    own.init("other arguments")(lambda argv: argv.clear())
    server = _WorkerServer(
        *registries, own, argv=orders["argv"], listen="127.0.0.1:0", token=secrets.token_urlsafe(24), **orders["limits"]
    )
    server.start()
    # The server warns if what another loader has read is not what it runs itself.
    for path in filter(orders["sources"].get, sources.loaded_files()):
        channel.send(imported=path, text=(sources.text_of(path) or b"").decode("latin-1"))
    own.function(RUN_PUBLISH)(server._named.load_in_worker)
    if os.path.samestat(directory, os.stat(".")):
        _enter(orders["cwd"])
    return server


def _enter(directory: str | None) -> None:
    if directory is not None:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(directory)


def _source_to_run(texts: dict[str, str | None], channel: Channel, path: str, on_disk: bytes | None) -> bytes | None:
    """The server's own, unless the code itself imports the file once more."""
    if path not in texts and on_disk is not None:
        channel.send(imported=path, text=on_disk.decode("latin-1"))
    text, texts[path] = texts.get(path), None
    if text is None or text.encode("latin-1") == on_disk:
        return on_disk
    logger.warning("%s changed on disk; a new worker process runs it as it was, until the server restarts", path)
    return text.encode("latin-1")


def _say_where_it_waits() -> None:
    frames = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0], limit=4)
    logger.warning("a worker process is still starting after %d s, at:\n%s", _SLOW_START_SECONDS, "".join(frames))


def _leave_sigterm_to_the_server() -> None:
    """systemd sends it to every process, and the server needs its workers while it drains."""
    # SIG_IGN would pass on to the programs that a function runs.
    forks.handle_signal(signal.SIGTERM, lambda *_: None)


def _end_with_parent() -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        import fcntl

        # The kernel kills us and our children when the pipe closes, even while a stuck function holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="packcall-lifeline", daemon=True).start()


def _load(orders: dict[str, Any]) -> list[Registry]:
    """The function's registry, for its hooks and classes, and one that is sure to have the function."""
    *_, module = [_import(name, file) for name, file in orders["modules"]]
    nearby = _registries_in([module])
    owners = [each for each in nearby + _registries_in(sys.modules.copy().values()) if serves(each, orders["name"])]
    registry, own = next(iter(owners + nearby), Registry()), Registry()
    if not owners:
        function: Any = functools.reduce(getattr, orders["qualname"].split("."), module)
        fields: Any = {name: tuple(value) if type(value) is list else value for name, value in orders["policy"].items()}
        add_to(own, Served(orders["name"], function, Policy(**fields), override=False, is_class=orders["is_class"]))

    @own.function(RUN_INIT)
    def run_init(name: str, argv: list[str]) -> None:
        if name in hooks_of(registry).functions():
            registry.run_init(name, argv)

    return [registry, own]


def _registries_in(modules: Iterable[Any]) -> list[Registry]:
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    # isinstance would wake other libraries' lazy proxies.
    return [value for value in values if issubclass(type(value), Registry)]


def _import(name: str, file: str) -> ModuleType:
    is_loaded = name in sys.modules and targets.came_from(sys.modules[name], Path(file))
    spec = None if "." in name or is_loaded else importlib.util.spec_from_file_location(name, file)
    if (spec := sources.with_chosen_source(spec)) is None or spec.loader is None:
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if name == SCRIPT:
        # As multiprocessing has it, so that its children, and pickles, find the script's functions and classes.
        sys.modules["__main__"], module.__spec__ = module, None
    spec.loader.exec_module(module)
    return module
