"""The registries of one server, seen as one. Where two have a name, the later one's stands."""

from __future__ import annotations

import difflib
import itertools
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from packcall._errors import FunctionNotFound
from packcall._values.problems import quoted
from packcall.v1.service_pb2 import ArtifactInfo, HookInfo
from packcall_server._registry.hooks import Hooks
from packcall_server._registry.publish_hooks import PublishHook
from packcall_server._registry.registry import BaseRegistry, check_replacement
from packcall_server._registry.served import Served


class Catalog:
    def __init__(self, registries: Sequence[BaseRegistry]) -> None:
        for registry in registries:
            if not isinstance(registry, BaseRegistry):
                raise TypeError(f"a Server serves a Registry, not {type(registry).__name__}")
        self.registries = list(dict.fromkeys(registries))
        # What a server has made of each name. It is replaced whenever a function is added.
        self.found: dict[str, Any] = {}
        for earlier, later in itertools.combinations(self.registries, 2):
            for name, served in later._served.items():
                if name in earlier._served and not served.override:
                    _refuse_namesake_file(earlier._served[name], served)
                # Each target's own `f` has that module's name, so only a shared function passes as a redefinition.
                check_replacement(earlier._served.get(name), served)

    def open(self) -> None:
        for registry in self.registries:
            registry._catalogs.add(self)

    def close(self) -> None:
        for registry in self.registries:
            registry._catalogs.discard(self)

    def find(self, name: str, may_suggest: Callable[[str], bool] | None = None) -> Served:
        for registry in reversed(self.registries):
            if (served := registry._served.get(name)) is not None:
                return served
        raise not_found("function", name, filter(may_suggest, self.all()))

    def all(self) -> dict[str, Served]:
        return {name: served for registry in self.registries for name, served in registry._served.copy().items()}

    def hooks_of(self, served: Served) -> Hooks:
        """The hooks of the registry that has, or had, this function."""
        return next(registry for registry in reversed(self.registries) if served.name in registry._served)._hooks

    def class_of(self, cls: type) -> Served | None:
        """The served class that `cls` is, or derives from."""
        for registry in reversed(self.registries):
            for base in cls.__mro__ if registry._classes else ():
                if (served := registry._classes.get(base)) is not None:
                    return served
        return None

    def has_classes(self) -> bool:
        return any(registry._classes for registry in self.registries)

    def is_object(self, value: object) -> bool:
        return self.class_of(type(value)) is not None

    def hooks(self) -> list[HookInfo]:
        return [hook for registry in self.registries for hook in registry._hooks.describe()]

    def hooked_names(self) -> set[str]:
        return {name for registry in self.registries for name in registry._hooks.on_publish.by_name}

    def publish_hooks(self, name: str) -> list[PublishHook]:
        return [hook for registry in self.registries for hook in registry._hooks.on_publish.by_name.get(name, ())]

    def artifacts(self) -> list[ArtifactInfo]:
        return [artifact for registry in self.registries for artifact in list(registry._artifacts.values())]


def _refuse_namesake_file(earlier: Served, later: Served) -> None:
    """The command line has no override=, and whoever names two files wants both."""
    files = [vars(each.function)["_file"] for each in (earlier, later) if hasattr(each.function, "_worker_target")]
    if files:
        both = " and ".join(map(str, files)) if len(files) > 1 else f"{files[0]} and a Python function"
        example = shlex.quote(f"other={files[-1]}")
        raise ValueError(f"{both} would both be served as {later.name!r}; give one a name of its own, as in {example}")


def not_found(what: str, name: str, known: Iterable[str]) -> FunctionNotFound:
    known = list(known)
    near = [other for other in known if other.endswith(f".{name}")][:3]
    near += [other for other in difflib.get_close_matches(name[:256], known) if other not in near]
    advice = f"; did you mean {' or '.join(map(quoted, near))}?" if near else ""
    return FunctionNotFound(f"no {what} named {quoted(name)}{advice}")
