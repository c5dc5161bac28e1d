"""The files that users' code came from: for workers to run the same, and for --reload to watch."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import linecache
import os
import site
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

import packcall

# Each is told of a file of the user's just before it is loaded: a module, a library or a model. It gets its stamp too.
listeners: list[Callable[[str, tuple[int, ...]], object]] = []
# As they were imported, once `remember_imports` has been called.
_imported: dict[str, bytes] = {}
_choose: Callable[[str, bytes | None], bytes | None] | None = None


def stamp(path: str) -> tuple[int, ...]:
    """What changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_size, status.st_ino


def announce(path: str | os.PathLike[str], loaded: bytes | None = None) -> None:
    """A file that was `loaded` a while ago may have changed since, and then no stamp is its own."""
    path = os.path.abspath(path)
    for listener in listeners:
        now = stamp(path)
        listener(path, now if loaded is None or loaded == _read(path) else (0,))


def is_users_file(path: str) -> bool:
    return not path.startswith(_installed_folders())


def is_users_source(path: str) -> bool:
    return path.endswith(".py") and is_users_file(path)


def loaded_files() -> set[str]:
    # A lazy module would load on any ordinary look at it.
    files = (inspect.getattr_static(module, "__file__", None) for module in sys.modules.copy().values())
    return {os.path.abspath(file) for file in files if isinstance(file, str)}


def text_of(path: str) -> bytes | None:
    """The source that this process runs, as far as it can know."""
    return _imported[path] if path in _imported else _read(path)


def remember_imports() -> None:
    def remember(path: str, text: bytes | None) -> bytes | None:
        if text is not None:
            _imported[path] = text
        return text

    choose_sources(remember)


def choose_sources(choose: Callable[[str, bytes | None], bytes | None]) -> None:
    """From now on, `choose` is given each of the user's modules as it is on disk, and returns the source to run."""
    global _choose
    if _choose is None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
    _choose = choose


def with_chosen_source(spec: ModuleSpec | None) -> ModuleSpec | None:
    loader = spec and spec.loader
    if spec and _choose and type(loader) is SourceFileLoader and is_users_source(os.path.abspath(loader.path)):
        spec.loader = _Loader(loader.name, loader.path)
    return spec


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Not only the path's: an editable install has a finder of its own.
        later = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        return with_chosen_source(next(filter(None, (each.find_spec(name, path, target) for each in later)), None))


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        announce(path := os.path.abspath(self.path))
        on_disk = _read(path)
        chosen = _choose(path, on_disk) if _choose else None
        if chosen is None or chosen == on_disk:
            return super().get_code(fullname)
        # For tracebacks, and for compilers that read a function's source.
        lines = importlib.util.decode_source(chosen).splitlines(keepends=True)
        linecache.cache[self.path] = len(chosen), None, lines, self.path
        return self.source_to_code(chosen, self.path)


def own_folders() -> list[str]:
    return [str(Path(packcall.__file__).parent), str(Path(__file__).parents[1])]


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return None


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    """This runs within an import, so it must not make one, as sysconfig would."""
    folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages(), *own_folders()]
    return tuple(os.path.join(folder, "") for folder in folders)
