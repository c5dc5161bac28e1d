"""The access file: reading it strictly, and writing an entry of it."""

from __future__ import annotations

import dataclasses
import difflib
import hashlib
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packcall._values.problems import quoted
from packcall_server._access.identity import Patterns, Rights

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TOKEN_KEY = "token_sha256"
_KEYS = (_TOKEN_KEY, *(field.name for field in dataclasses.fields(Rights)))
_NAME = re.compile(r"[\w][\w.@+ -]{0,127}")
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


class Caller(NamedTuple):
    # None stands for the single token.
    name: str | None
    rights: Rights


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def read_access_file(path: str | Path) -> dict[bytes, Caller]:
    """By the digests of their tokens. A ValueError says where the file is wrong."""
    try:
        return parse(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse(text: str) -> dict[bytes, Caller]:
    document = tomllib.loads(text)
    _check_keys(document, ("callers",), "")
    callers: dict[bytes, Caller] = {}
    for name, entry in _table(document.get("callers", {}), "callers").items():
        place = _place(name)
        if not _NAME.fullmatch(name):
            raise ValueError(f"{place}: a name has up to 128 letters, digits, spaces and characters of ._@+-")
        _check_keys(_table(entry, place), _KEYS, f"{place}: ")
        digest = _digest(entry.pop(_TOKEN_KEY, None), f"{place}.{_TOKEN_KEY}")
        if digest in callers:
            raise ValueError(f"{place} has the same token as {_place(callers[digest].name or '')}; give each its own")
        rights = {key: _right(key, value, f"{place}.{key}") for key, value in entry.items()}
        callers[digest] = Caller(name, Rights(**rights))
    return callers


def entry_for(name: str, token: str, rights: Mapping[str, Any]) -> str:
    values = {_TOKEN_KEY: digest_of(token).hex(), **rights}
    return "".join((f"[{_place(name)}]\n", *(f"{key} = {_as_toml(value)}\n" for key, value in values.items())))


def _as_toml(value: object) -> str:
    """JSON spells these strings, lists, numbers and booleans as TOML does."""
    return json.dumps(value, ensure_ascii=False)


def _place(name: str) -> str:
    return f"callers.{name if _BARE_KEY.fullmatch(name) else _as_toml(name)}"


def _table(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be a table, as in [callers.NAME]")
    return value


def _check_keys(table: Mapping[str, Any], known: tuple[str, ...], place: str) -> None:
    for key, value in table.items():
        if key in known:
            continue
        if place and isinstance(value, dict):
            advice = 'a name with a dot needs quotes, as in [callers."a.b"]'
        elif near := difflib.get_close_matches(key, known, 1, 0.5):
            advice = f"did you mean {near[0]}?"
        else:
            advice = f"there are {', '.join(known)}"
        raise ValueError(f"{place}unknown key {quoted(key)}; {advice}")


def _digest(value: object, place: str) -> bytes:
    # The value is not shown: it may be the token itself.
    if not (isinstance(value, str) and re.fullmatch(r"[0-9a-fA-F]{64}", value.strip())):
        raise ValueError(f"{place} must be the token's SHA-256, as 64 hexadecimal digits; `packcall token` makes one")
    if (digest := bytes.fromhex(value.strip())) in (digest_of(""), digest_of("\n")):
        raise ValueError(f"{place} is the SHA-256 of no token at all; was a variable empty?")
    return digest


def _right(key: str, value: object, place: str) -> Any:
    if key in ("admin", "upload"):
        if not isinstance(value, bool):
            raise ValueError(f"{place} must be true or false, with no quotes")
    elif key.startswith("max_"):
        if type(value) is not int or value < 0:
            raise ValueError(f"{place} must be a whole number, 0 or more; leave it out for no quota")
    elif isinstance(value, list) and all(isinstance(each, str) and each and each == each.strip() for each in value):
        return Patterns(value)
    else:
        raise ValueError(f'{place} must be a list of patterns with no spaces around them, as in ["team*"]')
    return value
