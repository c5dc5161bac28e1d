"""What a parameter expects, as far as the reading of JSON, text and files depends on it.

HTTP makes these of a function's annotations, and the command line of the server's listing, so both read alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# By a class's name in a listing, or that of a base class. Binding makes each "text" of a str.
KINDS_OF_CLASSES = {
    name: kind
    for kind, names in {
        "None": "None NoneType",
        "bool": "bool numpy.bool numpy.bool_",
        "int": "int numpy.integer",
        "float": "float numpy.floating",
        "complex": "complex numpy.complexfloating",
        "str": "str pydantic.SecretStr",
        "bytes": "bytes bytearray",
        "decimal": "decimal.Decimal",
        "timedelta": "datetime.timedelta pandas.Timedelta",
        "text": "datetime.datetime datetime.date datetime.time pandas.Timestamp uuid.UUID dtype numpy.dtype "
        "torch.dtype Engine packcall.Engine torch.device Path pathlib.PurePath os.PathLike",
        "image": "PIL.Image",
        "table": "pandas.DataFrame polars.DataFrame pyarrow.Table",
    }.items()
    for name in names.split()
}
FILE_KINDS = frozenset(("tensor", "image", "bytes"))
TEXT_KINDS = frozenset(("str", "text", "decimal", "timedelta"))


@dataclass(frozen=True, eq=False)
class Option:
    """One member of a union.

    Besides those of classes, the kinds are "any", "other" (class), "tensor", "choice" (of `values`), "list" (of the one
    part), "tuple" (an item for each part, or `fields`), "dict" (from one part to the other) and "record" (of `fields`).
    """

    kind: str
    parts: Sequence[Expected] = ()
    fields: Mapping[str, Expected] = field(default_factory=dict)
    values: Sequence[Any] = ()
    # Of a tensor: that its elements are text.
    is_text: bool = False
    # Of a record: the fields' names, by the aliases that only results have.
    names: Mapping[str, str] = field(default_factory=dict)


class Expected:
    """Its options are made on first use, since they may contain it."""

    def __init__(self, make_options: Callable[[], list[Option]]) -> None:
        self._make_options = make_options

    @functools.cached_property
    def options(self) -> list[Option]:
        return self._make_options()

    @functools.cached_property
    def besides_none(self) -> list[Option]:
        return [each for each in self.options if each.kind != "None"]

    @functools.cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(each.kind for each in self.besides_none)

    @functools.cached_property
    def holds_decimals(self) -> bool:
        return any("decimal" in each.kinds for each in self.within(set()))

    @property
    def takes_none(self) -> bool:
        return any(each.kind == "None" or None in each.values for each in self.options)

    @property
    def takes_only_text(self) -> bool:
        return bool(self.kinds) and all(
            each.kind in TEXT_KINDS or {*map(type, each.values)} - {type(None)} == {str} for each in self.besides_none
        )

    @property
    def item(self) -> Expected | None:
        """What each item is, if this is nothing but a list."""
        return self.besides_none[0].parts[0] if [each.kind for each in self.besides_none] == ["list"] else None

    def within(self, seen: set[Expected]) -> Iterator[Expected]:
        """Itself and all that it contains, each once."""
        if self not in seen:
            seen.add(self)
            yield self
            for option in self.options:
                for inner in (*option.parts, *option.fields.values()):
                    yield from inner.within(seen)


ANYTHING = Expected(lambda: [Option("any")])


def record(
    fields: Mapping[str, Expected], aliases: Mapping[str, Sequence[Sequence[Any]]], result_names: Mapping[str, str]
) -> Option:
    """A field may come under its name, under any alias that pydantic reads, or under the one that a result has."""
    paths: list[tuple[Sequence[Any], Expected]] = [([name], expected) for name, expected in fields.items()]
    read = _by_first_step(paths + [(path, fields[name]) for name, others in aliases.items() for path in others])
    names = {alias: name for name, alias in result_names.items() if alias not in read}
    return Option("record", fields=read | {alias: fields[name] for alias, name in names.items()}, names=names)


def _by_first_step(paths: list[tuple[Sequence[Any], Expected]]) -> dict[Any, Expected]:
    def inside(step: Any) -> list[Option]:
        fields = _by_first_step([(path[1:], expected) for path, expected in paths if path[0] == step])
        count = 1 + max((key for key in fields if isinstance(key, int)), default=-1)
        return [Option("tuple", [fields.get(index, ANYTHING) for index in range(count)], fields)]

    deep = {path[0]: Expected(functools.partial(inside, path[0])) for path, _ in paths if len(path) > 1}
    return deep | {path[0]: expected for path, expected in paths if len(path) == 1}
