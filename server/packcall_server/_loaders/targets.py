"""What `packcall serve` is told to serve: a Python file or module, a native library or an ONNX model."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from packcall._values.problems import type_name
from packcall_server._hosting import sources
from packcall_server._loaders.registry import Registry

_LIBRARY = re.compile(r".+\.(so(\.\d+)*|dylib|dll)")
_FORMS = (
    "a target is app.py or package.module, either with an optional :attribute, "
    "or kernels.so or model.onnx, either with an optional NAME= before it"
)
_OWN_PACKAGES = ("packcall.", "packcall_server.", "importlib")


class TargetError(Exception):
    """A target cannot be served. The message is all that the user needs to see."""


def load(target: str, *, isolate: bool) -> Registry:
    """`isolate` puts a library or model in worker processes. Python functions choose for themselves."""
    if target.lower().endswith(".onnx") or _LIBRARY.fullmatch(target):
        return _load_artifact(target, isolate)
    source, colon, attribute = target.rpartition(":")
    if not (colon and attribute.isidentifier()):
        source, attribute = target, ""
    if source.endswith(".py"):
        module = _import_file(source)
    elif all(re.fullmatch(r"[\w-]+", part) for part in source.split(".")):
        module = _import_module(source)
    else:
        raise TargetError(f"cannot serve {target}: {_FORMS}")
    return _find_registry(module, source, attribute)


def _existing_file(name: str) -> Path:
    # Links are not followed, since the name matters: a model cache links model.onnx to a file named by its hash.
    path = Path(os.path.expanduser(name)).absolute()
    if not path.is_file():
        raise TargetError(f"cannot serve {name}: no such file")
    return path


def _load_artifact(target: str, isolate: bool) -> Registry:
    # Folders have "=" in their names too, as in lr=0.1/model.onnx, so the longest part that exists is the file.
    readings = [("", target), *((target[: sign.start()], target[sign.end() :]) for sign in re.finditer("=", target))]
    name, file = next((each for each in readings if os.path.exists(os.path.expanduser(each[1]))), readings[0])
    path, registry = _existing_file(file), Registry()
    try:
        if path.suffix.lower() == ".onnx":
            from packcall_server._loaders import onnx

            onnx.load_model(registry, path, isolate=isolate, name=name)
        else:
            registry.load_library(path, name=name, isolate=isolate)
    except Exception as error:  # Each runtime has errors of its own for a file that it cannot load.
        raise TargetError(f"cannot serve {target}: {error}") from error
    return registry


def _import_file(source: str) -> ModuleType:
    path = _existing_file(source)
    _search_first(str(path.parent))
    # The stem, unless another file has it: a second app.py, or a token.py beside the standard library's.
    stem = path.stem.replace(".", "_")
    digest = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:8]
    name = stem if stem not in sys.modules or came_from(sys.modules[stem], path) else f"{stem}_{digest}"
    if name in sys.modules:
        return sys.modules[name]
    spec = sources.with_chosen_source(importlib.util.spec_from_file_location(name, path))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        with _running_users_code(source):
            spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


def came_from(module: ModuleType, path: Path) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and Path(file).resolve() == path.resolve()


def _import_module(name: str) -> ModuleType:
    _search_first(os.getcwd())
    with _running_users_code(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise TargetError(f"cannot serve {name}: no such module, here or installed; {_FORMS}")


def _search_first(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)


@contextlib.contextmanager
def _running_users_code(source: str) -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise TargetError(f"cannot import {source}: it raised SystemExit: {error}") from error
    except Exception as error:
        raise TargetError(f"cannot import {source}:\n{users_traceback(error)}") from error


def users_traceback(error: BaseException) -> str:
    """A traceback with none of our frames, and none of the import system's."""
    report = traceback.TracebackException.from_exception(error)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    frames = zip(report.stack, modules, strict=False)
    report.stack[:] = [frame for frame, module in frames if not module.startswith(_OWN_PACKAGES)]
    return "".join(report.format()).rstrip()


def _find_registry(module: ModuleType, source: str, attribute: str) -> Registry:
    found = {name: value for name, value in vars(module).items() if isinstance(value, Registry)}
    choices = " or ".join(f"{source}:{name}" for name in found)
    advice = f"try {choices}" if found else "add `app = packcall_server.Registry()`, and decorate with @app.function"
    if attribute:
        if not hasattr(module, attribute):
            raise TargetError(f"{source} has no attribute {attribute}; {advice}")
        if not isinstance(value := getattr(module, attribute), Registry):
            raise TargetError(f"{source}:{attribute} is of type {type_name(value)}, not a Registry; {advice}")
        return value
    if "app" in found:
        return found["app"]
    if len(set(found.values())) != 1:
        raise TargetError(f"{source} has {'several registries' if found else 'no Registry'}; {advice}")
    return next(iter(found.values()))
