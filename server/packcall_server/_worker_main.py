"""A worker process: reads its orders, loads what they name, and serves it to the process that started it."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from packcall_server import _heap
from packcall_server._loaders import targets
from packcall_server._registry import Registry
from packcall_server._server import Server, refuse_to_start
from packcall_server._workers.recipes import RUN_INIT


class _WorkerServer(Server):
    _in_worker = True


def main() -> None:
    orders = json.loads(sys.stdin.buffer.readline())
    _heap.limit_arenas()
    _end_with_parent()
    sys.path[:] = orders["path"]
    with open(int(sys.argv[1]), "w") as reports:
        sys.argv[:] = orders.get("sys_argv", sys.argv)
        try:
            with refuse_to_start():
                registries = (
                    [targets.load(orders["artifact"], isolate=False)] if "artifact" in orders else _load(orders)
                )
            argv = [] if "artifact" in orders else orders["argv"]
            server = _WorkerServer(
                *registries, argv=argv, listen="127.0.0.1:0", token=orders["token"], **orders["limits"]
            )
            server.start()
        except BaseException as error:
            is_explained = isinstance(error, targets.TargetError)
            print(
                json.dumps({"error": str(error.__cause__ or error) if is_explained else traceback.format_exc()}),
                file=reports,
                flush=True,
            )
            os._exit(1)
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.stop, args=[0]).start())
        print(json.dumps({"address": server.address}), file=reports)
    server.wait()


def _end_with_parent() -> None:
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        import fcntl

        # The kernel kills us when the pipe closes, even while a stuck function holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, name="packcall-lifeline", daemon=True).start()


def _load(orders: dict[str, Any]) -> list[Registry]:
    """The function's registry, for its hooks and classes, and one that is sure to have the function."""
    *_, module = [_import(name, file) for name, file in orders["modules"]]
    nearby = _registries_in([module])
    owners = [each for each in nearby + _registries_in(sys.modules.copy().values()) if orders["name"] in each._served]
    registry, own = next(iter(owners + nearby), Registry()), Registry()
    if not owners:
        function = functools.reduce(getattr, orders["qualname"].split("."), module)
        register = own.object if orders["is_class"] else own.function
        register(orders["name"], process=True)(function)
    # Other targets' hooks, which do not run here, may have been the ones to consume some arguments.
    own.init("other arguments")(lambda argv: argv.clear())

    @own.function(RUN_INIT)
    def run_init(name: str, argv: list[str]) -> None:
        if name in registry._hooks.functions():
            registry.run_init(name, argv)

    return [registry, own]


def _registries_in(modules: Iterable[Any]) -> list[Registry]:
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    # isinstance would wake other libraries' lazy proxies.
    return [value for value in values if issubclass(type(value), Registry)]


def _import(name: str, file: str) -> ModuleType:
    is_loaded = name in sys.modules and targets.came_from(sys.modules[name], Path(file))
    spec = None if "." in name or is_loaded else importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    main()
