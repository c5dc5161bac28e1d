"""The flags of `packcall serve`, most of them made from the fields of `Settings`."""

from __future__ import annotations

import dataclasses
import difflib
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from packcall_server._cli import parsing
from packcall_server._settings import Settings, flag

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# How alike a variable's name must be to one of ours, past the prefix, to be taken for a slip.
_NEAR_MISS = 0.8
# What Kubernetes and Docker set for a service whose name starts with packcall.
_SERVICE_LINK = re.compile(r"(\w+_)?(SERVICE_(HOST|PORT)\w*|PORT(_\d+_\w+)?)")
# By what the help calls a value. Any other is text.
_READERS: dict[str | None, Any] = {
    None: click.BOOL,
    "ADDRESS": parsing.address,
    "[HOST]:PORT": str.strip,
    "FILE": click.Path(),
    "SECONDS": parsing.seconds,
    "N": click.INT,
    "SIZE": parsing.byte_size,
    "FORMAT": click.Choice(["text", "json"], case_sensitive=False),
    "LEVEL": click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
}


class Flag(click.Option):
    """click gives it neither its variable, which early hooks may still change, nor its default."""

    def __init__(self, name: str, default: Any, takes: str | None, description: str) -> None:
        self.variable, self._fallback = f"PACKCALL_{name.upper()}", default
        notes = self.variable if default is None else f"{self.variable}; default: {_shown(default, takes)}"
        spelling = flag(name) if takes else f"{flag(name)}/{flag(f'no_{name}')}"
        reader = _READERS.get(takes, click.STRING)
        super().__init__([spelling], type=reader, metavar=takes, default=None, help=f"{description}  [{notes}]")

    def value(self, given: Mapping[str, Any]) -> Any:
        """The flag if it was given, else the variable unless it is empty, else the file's, else the default."""
        if given[self.name] is not None:
            return given[self.name]
        if text := os.environ.get(self.variable, "").strip():
            return self._read(text, self.variable)
        return (given["config"] or {}).get(self.name, self._fallback)

    def from_file(self, value: object, file: Path) -> Any:
        where = f"{self.name.replace('_', '-')} in {file}"
        if self.metavar == "ORIGINS" and isinstance(value, list):
            value = ",".join(map(str, value))
        if type(value) not in ((bool,) if self.is_flag else (str, int, float)) or value == "":
            wanted = "true or false" if self.is_flag else "what its flag takes, as text or a number"
            raise click.BadParameter(f"{value!r} is not {wanted}", param_hint=where)
        if self.metavar in ("FILE", "LOCATION") and "://" not in str(value):
            value = file.absolute().parent / os.path.expanduser(str(value))
        return self._read(str(value), where)

    def _read(self, text: str, where: str) -> Any:
        try:
            return self.type.convert(text, None, None)
        except click.BadParameter as error:
            raise click.BadParameter(error.message, param_hint=where) from None


def _shown(default: Any, takes: str | None) -> str:
    if takes is None:
        return "on" if default else "off"
    return parsing.format_size(default) if takes == "SIZE" else str(default)


def _from_field(field: dataclasses.Field[Any]) -> Flag:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return Flag(field.name, default, field.metadata["takes"], field.metadata["help"])


ISOLATE = Flag("isolate", False, None, "Run library and model targets in worker processes.")
RELOAD = Flag("reload", False, None, "Restart when a file of the app changes. Needs the reload extra.")
LOG_FORMAT = Flag("log_format", "text", "FORMAT", "How to write logs: text or json.")
LOG_LEVEL = Flag("log_level", "info", "LEVEL", "The least that is logged: debug, info, warning or error.")
_SETTINGS = [_from_field(field) for field in dataclasses.fields(Settings) if field.metadata]
_FLAGS = {each.name: each for each in (*_SETTINGS, ISOLATE, RELOAD, LOG_FORMAT, LOG_LEVEL)}


def options() -> list[click.Parameter]:
    config = click.Option(
        ["--config"],
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        callback=lambda context, option, file: file and _read_file(file),
        envvar="PACKCALL_CONFIG",
        help="Take flags from this TOML file, where a flag or a variable does not set them.  [PACKCALL_CONFIG]",
    )
    return [config, *_FLAGS.values()]


def settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `Server`, from the flags and from the environment as it is now."""
    return {"token": token_variable()} | {each.name: each.value(given) for each in _SETTINGS}


def token_variable() -> str | None:
    return os.environ.get("PACKCALL_TOKEN", "").strip() or None


def refuse_near_misses(others: Iterable[str]) -> None:
    """A misspelt variable would be ignored, and the server might serve in clear. `others` are ours too."""
    known = {"PACKCALL_TOKEN", "PACKCALL_CONFIG", *others, *(each.variable for each in _FLAGS.values())}
    ours = [each.removeprefix("PACKCALL_") for each in known]
    for variable, text in os.environ.items():
        prefix, name = variable[:9].upper(), variable[9:].upper()
        if prefix != "PACKCALL_" or variable in known or not text.strip() or _SERVICE_LINK.fullmatch(name):
            continue
        is_a_guard = {"TLS", "SSL", "CERT", "AUTH", "TOKEN", "ACCESS"}.intersection(name.split("_"))
        stem = re.sub("_(FILE|PATH|DIR|ADDR|ADDRESS)$", "", name)
        if is_a_guard or any(difflib.get_close_matches(each, ours, cutoff=_NEAR_MISS) for each in (name, stem)):
            advice = _near_names(name, ours, "PACKCALL_")
            raise click.UsageError(f"the variable {variable} is not one of packcall's{advice}")


def _read_file(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"cannot read {file} as TOML: {error}") from None
    values = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _FLAGS:
            advice = _near_names(key.lower(), [each.replace("_", "-") for each in _FLAGS])
            raise click.BadParameter(f"{file} has the key {key!r}, which is no flag{advice}")
        if name in values:
            raise click.BadParameter(f"{file} sets {flag(name)} twice")
        values[name] = _FLAGS[name].from_file(value, file)
    return values


def _near_names(name: str, names: Collection[str], prefix: str = "") -> str:
    near = difflib.get_close_matches(name, names, cutoff=0.5)
    return f"; did you mean {' or '.join(prefix + each for each in near)}?" if near else ""
