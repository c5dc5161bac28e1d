"""What click lacks: quantities, addresses, and the words after `--`."""

from __future__ import annotations

import math
import re
from fractions import Fraction

import click

from packcall import _addresses

_PREFIXES = "KMGT"
_SIZE = re.compile(rf"([0-9]+(?:\.[0-9]+)?) ?(?:([{_PREFIXES}])(I?B?)|B?)")


def byte_size(text: str) -> int:
    """Read a size as GNU tools do: G, Gi and GiB are powers of 1024, and GB is a power of 1000."""
    match = _SIZE.fullmatch(text.strip().upper())
    if match is None or ("." in match[1] and not match[2]):
        raise ValueError(f"{text!r} is not a size; write bytes, or a number and a unit, such as 512MiB or 2G")
    number, prefix, ending = match.groups()
    unit: int = (1000 if ending == "B" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    return int(Fraction(number) * unit)


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{size / 1024**power:.4g} {_PREFIXES[power - 1]}iB" if power else f"{size} B"


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{text!r} is not a number of seconds, such as 30 or 0.5")
    return value


def address(text: str) -> str:
    if not _addresses.is_unix(text):
        _addresses.split(text)
    return text


class CommandWithTail(click.Command):
    """Passes the words after `--` to its function as `tail`. click would mix them into the other arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        tail = args[end + 1 :]
        remaining = super().parse_args(ctx, args[:end])
        ctx.params["tail"] = tail
        return remaining
