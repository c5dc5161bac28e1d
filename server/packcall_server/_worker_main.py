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
from types import ModuleType
from typing import Any

from packcall_server._loaders import targets
from packcall_server._registry import Registry
from packcall_server._server import Server, refuse_to_start


class _WorkerServer(Server):
    _in_worker = True


def main() -> None:
    orders = json.loads(sys.stdin.buffer.readline())
    _end_with_parent()
    sys.path[:] = orders["path"]
    with open(int(sys.argv[1]), "w") as reports:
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
    """The module's registry, for its hooks and classes, and one that is sure to have the function."""
    module = _import(orders["module"], orders["file"])
    registries = [value for value in vars(module).values() if isinstance(value, Registry)]
    owners = [registry for registry in registries if orders["name"] in registry._served]
    own = Registry()
    if not owners:
        function = functools.reduce(getattr, orders["qualname"].split("."), module)
        register = own.object if orders["is_class"] else own.function
        register(orders["name"], process=True)(function)
    # Other targets' hooks, which do not run here, may have been the ones to consume some arguments.
    own.init("other arguments")(lambda argv: argv.clear())
    return [*(owners[:1] or registries[:1]), own]


def _import(name: str, file: str) -> ModuleType:
    spec = None if "." in name else importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    main()
