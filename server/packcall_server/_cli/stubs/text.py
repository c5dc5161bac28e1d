"""The only ways for a server's text into a module: as a name that is made safe, or inside a string."""

from __future__ import annotations

import keyword
import math
import re
import unicodedata
from collections.abc import Iterable

from packcall.v1.value_pb2 import Value


def is_plain_name(name: str) -> bool:
    """Whether Python reads it as itself, in a class too."""
    is_mangled = name.startswith("__") or unicodedata.normalize("NFKC", name) != name
    return name.isidentifier() and not keyword.iskeyword(name) and not is_mangled


class Names:
    """Gives out the names of one scope. None begins with an underscore: those are the module's own."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)

    def new(self, wanted: str) -> str:
        name = wanted if is_plain_name(wanted) else re.sub(r"[^0-9A-Za-z]+", "_", wanted)
        if not name[:1].isalpha():
            name = name.lstrip("_") + "_" if name.lstrip("_")[:1].isalpha() else f"n{name}"
        first, count = name, 1
        while name in self.taken or not is_plain_name(name):
            name, count = f"{first}_{count if count > 1 else ''}", count + 1
        self.taken.add(name)
        return name

    def for_all(self, wanted: Iterable[str]) -> dict[str, str]:
        """A name that is fine as it is never loses its place to one that had to be changed."""
        in_order = sorted(wanted, key=lambda name: not (is_plain_name(name) and name[0] != "_"))
        return {name: self.new(name) for name in in_order}


def string(text: str) -> str:
    return f'"{_escaped(text, "")}"'


def docstring(text: str, indent: str) -> str:
    first, *rest = _escaped(text, "\n").split("\n")
    lines = [f'{indent}"""{first}', *(indent + line if line else "" for line in rest)]
    return "\n".join(lines) + (f'\n{indent}"""' if rest else '"""')


def constant(value: Value) -> tuple[str, str] | None:
    """A plain value's source, and its type's."""
    match value.WhichOneof("kind"):
        case "none":
            return "None", "None"
        case "boolean":
            return repr(value.boolean), "bool"
        case "int64":
            return repr(value.int64), "int"
        case "float64" if math.isfinite(value.float64):
            return repr(value.float64), "float"
        case "text":
            return string(value.text), "str"
    return None


def _escaped(text: str, kept: str) -> str:
    def escape(character: str) -> str:
        if character in '"\\':
            return "\\" + character
        return character if character.isprintable() or character in kept else ascii(character)[1:-1]

    return "".join(map(escape, text))
