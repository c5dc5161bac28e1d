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
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import packcall

# Each is told of a file of the user's just before it is loaded: a module, a library or a model. It gets its stamp too.
listeners: list[Callable[[str, tuple[int, ...]], object]] = []
# As they were imported, once `remember_imports` has been called.
_imported: dict[str, bytes] = {}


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
    get_code = SourceFileLoader.get_code

    def get_chosen_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        path = os.path.abspath(self.path)
        if not is_users_source(path):
            return get_code(self, fullname)
        announce(path)
        on_disk = _read(path)
        chosen = choose(path, on_disk)
        if chosen is None or chosen == on_disk:
            return get_code(self, fullname)
        # For tracebacks, and for compilers that read a function's source.
        lines = importlib.util.decode_source(chosen).splitlines(keepends=True)
        linecache.cache[self.path] = len(chosen), None, lines, self.path
        return self.source_to_code(chosen, self.path)

    SourceFileLoader.get_code = get_chosen_code  # type: ignore[assignment, method-assign]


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
