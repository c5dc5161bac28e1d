"""What a worker is told to load."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from packcall_server._registry.hooks import Hooks
from packcall_server._registry.served import Served, is_importable

# Entered while a worker starts, and again for each one that replaces it.
Recipe = Callable[[], contextlib.AbstractContextManager[dict[str, Any]]]

UPLOAD_STEM = "uploaded"
# Functions that every worker of Python code serves.
RUN_INIT = "(run an init hook)"
RUN_PUBLISH = "(load a named value)"
# One that every worker serves.
CHANGES = "(changes to stored values)"
# What a worker calls the server's __main__.
SCRIPT = "__mp_main__"


def artifact_of(served: Served) -> str | None:
    """The library or model that the function comes from, whose functions share one worker."""
    target: str | None = getattr(served.function, "_worker_target", None)
    return target


def for_served(served: Served, hooks: Hooks) -> Recipe:
    if (artifact := artifact_of(served)) is not None:
        return lambda: contextlib.nullcontext({"artifact": artifact})
    functions = *hooks.functions().values(), *hooks.on_publish.functions(), served.function
    source = {
        "modules": [_home(each) for each in functions if is_importable(each)],
        "policy": dataclasses.asdict(served.policy),
        "qualname": served.function.__qualname__,
        "name": served.name,
        "is_class": served.is_class,
    }
    return lambda: contextlib.nullcontext(source)


def _home(function: Callable[..., Any]) -> tuple[str, str]:
    """The name and file of its module."""
    module = sys.modules[function.__module__]
    return module.__spec__.name if module.__spec__ else SCRIPT, str(Path(module.__file__ or "").absolute())


def for_upload(library: bytes) -> Recipe:
    @contextlib.contextmanager
    def on_disk() -> Iterator[dict[str, Any]]:
        # The client's name for the file is never part of a path.
        with tempfile.TemporaryDirectory(prefix="packcall-") as folder:
            path = Path(folder, f"{UPLOAD_STEM}.so")
            path.write_bytes(library)
            yield {"artifact": str(path)}

    return on_disk
