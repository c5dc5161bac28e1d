"""The flags of `packcall serve`, most of them made from the fields of `Settings`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import click

from packcall_server._cli import parsing
from packcall_server._settings import Settings, flag

# For each kind of setting: how to read it, and what to call its value in the help.
_KINDS: dict[str, tuple[Any, str | None]] = {
    "address": (parsing.address, "ADDRESS"),
    "port": (str.strip, "ADDRESS"),
    "file": (click.Path(), "FILE"),
    "name": (click.STRING, "NAME"),
    "store": (click.STRING, "LOCATION"),
    "origins": (click.STRING, "ORIGINS"),
    "switch": (click.BOOL, None),
    "seconds": (parsing.seconds, "SECONDS"),
    "count": (click.INT, "N"),
    "bytes": (parsing.byte_size, "SIZE"),
}


@dataclass(frozen=True)
class Flag:
    """A flag and its variable. click never reads the variable, since early hooks may still change it."""

    name: str
    help: str
    default: Any
    reader: Any = click.BOOL
    metavar: str | None = None

    @property
    def variable(self) -> str:
        return f"PACKCALL_{self.name.upper()}"

    def option(self) -> click.Option:
        on, off = flag(self.name), flag(f"no_{self.name}")
        notes = self.variable if self.default is None else f"{self.variable}; default: {self._default_text()}"
        described = f"{self.help}  [{notes}]"
        if self.reader is click.BOOL:
            return click.Option([f"{on}/{off}"], default=None, help=described)
        return click.Option([on], type=self.reader, metavar=self.metavar, help=described)

    def value(self, given: Mapping[str, Any]) -> Any:
        """The flag if it was given, else the variable unless it is empty, else the default."""
        if given[self.name] is not None:
            return given[self.name]
        if not (text := os.environ.get(self.variable, "").strip()):
            return self.default
        try:
            return click.types.convert_type(self.reader).convert(text, None, None)
        except click.BadParameter as error:
            raise click.BadParameter(error.message, param_hint=self.variable) from None

    def _default_text(self) -> str:
        if self.reader is click.BOOL:
            return "on" if self.default else "off"
        return parsing.format_size(self.default) if self.reader is parsing.byte_size else str(self.default)


def _from_field(field: dataclasses.Field[Any]) -> Flag:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return Flag(field.name, field.metadata["help"], default, *_KINDS[field.metadata["kind"]])


ISOLATE = Flag("isolate", "Run library and model targets in worker processes.", False)
RELOAD = Flag("reload", "Restart when a file of the app changes. Needs the reload extra.", False)
LOG_FORMAT = Flag("log_format", "How to write logs.", "text", click.Choice(["text", "json"], case_sensitive=False))
LOG_LEVEL = Flag(
    "log_level",
    "The least that is logged.",
    "info",
    click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
)
_SETTINGS = [_from_field(field) for field in dataclasses.fields(Settings) if field.metadata]


def options() -> list[click.Parameter]:
    return [each.option() for each in (*_SETTINGS, ISOLATE, RELOAD, LOG_FORMAT, LOG_LEVEL)]


def settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `Server`, from the flags and from the environment as it is now."""
    return {"token": token_variable()} | {each.name: each.value(given) for each in _SETTINGS}


def token_variable() -> str | None:
    return os.environ.get("PACKCALL_TOKEN", "").strip() or None
