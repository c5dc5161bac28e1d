"""A listing's types as Python annotations. Each is put together from the texts here, never from a server's."""

from __future__ import annotations

import re
from collections.abc import Mapping

from packcall.v1 import service_pb2 as pb
from packcall_server._cli.stubs import text

ANY = "_t.Any"

_BUILTINS = ("bool", "bytearray", "bytes", "complex", "float", "frozenset", "int", "set", "slice", "str")
# The builtins that the annotations name, and that a function of the same name would hide in its class.
HIDEABLE = frozenset((*_BUILTINS, "dict", "list", "property", "tuple"))

# What may be sent, and what arrives. {0} and {1} are the parts.
_FORMS = {
    **{name: (name, name) for name in ("None", *_BUILTINS)},
    "int": ("_Int", "int"),
    "float": ("_Float", "float"),
    "bool": ("_Bool", "bool"),
    "bytes": ("bytes | bytearray", "bytes"),
    "bytearray": ("bytes | bytearray", "bytearray"),
    "dtype": (ANY, "_np.dtype[_t.Any]"),
    "Engine": ("_packcall.Engine | str", "_packcall.Engine"),
    "Path": ("_pathlib.PurePath | str", "_pathlib.Path"),
    "function": ("_t.Callable[..., _t.Any]", "_packcall.Function"),
    "datetime.datetime": ("_datetime.datetime | str", "_datetime.datetime"),
    "datetime.date": ("_datetime.date | str", "_datetime.date"),
    "datetime.time": ("_datetime.time | str", "_datetime.time"),
    "datetime.timedelta": ("_datetime.timedelta | float", "_datetime.timedelta"),
    "decimal.Decimal": ("_decimal.Decimal | str | float", "_decimal.Decimal"),
    "uuid.UUID": ("_uuid.UUID | str", "_uuid.UUID"),
    "PIL.Image": ("_Image.Image | _Tensor", "_Image.Image"),
    "pandas.DataFrame": ("_Table", "_pandas.DataFrame"),
    "pyarrow.Table": ("_Table", "_pyarrow.Table"),
    "list": ("_t.Sequence[{0}]", "list[{0}]"),
    "sequence": ("_t.Sequence[{0}]", "_t.Sequence[{0}]"),
    "tuple of": ("_t.Sequence[{0}]", "tuple[{0}, ...]"),
    "iterable": ("_t.Iterable[{0}] | _t.AsyncIterable[{0}]", "_t.Iterable[{0}]"),
    "set": ("_t.Sequence[{0}] | _t.AbstractSet[{0}]", "set[{0}]"),
    "frozenset": ("_t.Sequence[{0}] | _t.AbstractSet[{0}]", "frozenset[{0}]"),
    "dict": ("_t.Mapping[{0}, {1}]", "dict[{0}, {1}]"),
}
_SCALAR_CLASSES = re.compile(r"u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


class Annotations:
    def __init__(self, records: Mapping[str, pb.RecordInfo], names: text.Names, tensors: str) -> None:
        # The class of each served class's proxy, for the blocking client and for asyncio.
        self.proxies: dict[tuple[str, bool], str] = {}
        self._records = records
        self._names = names
        self._tensors = tensors
        self._typed_dicts: dict[tuple[str, bool], str] = {}

    def write(self, kind: pb.Type, is_result: bool, is_async: bool | None) -> str:
        """`is_async` is None inside a record, which both clients share."""
        if kind.kind == "dict" and not is_result and len(kind.parts) == 2:
            # A Mapping's keys are invariant, so those that may be sent in several forms must be left open.
            keys = self.write(kind.parts[0], True, is_async) if kind.parts[0].kind in ("str", "int") else ANY
            return _FORMS["dict"][0].format(keys, self.write(kind.parts[1], False, is_async))
        parts = [self.write(part, is_result, is_async) for part in kind.parts]
        if kind.kind in ("list", "tuple of") and parts == ["str"] and not is_result:
            return "list[str] | tuple[str, ...]"  # A str is a Sequence[str] too, and the likeliest mistake.
        if kind.kind in _FORMS:
            return _FORMS[kind.kind][is_result].format(*parts, ANY, ANY)
        match kind.kind:
            case "union":
                return ANY if ANY in parts or not parts else " | ".join(dict.fromkeys(parts))
            case "tuple":
                return f"tuple[{', '.join(parts) or '()'}]" + ("" if is_result else " | list[_t.Any]")
            case "iterator" if is_result and is_async is not None:
                return f"{'_AsyncStream' if is_async else '_Stream'}[{[*parts, ANY][0]}]"
            case "iterator" if not is_result:
                return "_t.Sequence[{0}] | _t.Iterator[{0}] | _t.AsyncIterator[{0}]".format([*parts, ANY][0])
            case "tensor":
                return self._tensor(kind.name) if is_result else "_Tensor"
            case "literal" | "enum" if values := [*filter(None, map(text.constant, kind.values))]:
                literal = f"_t.Literal[{', '.join(source for source, _ in values)}]"
                return literal if is_result or kind.kind == "literal" else f"{literal} | _enum.Enum"
            case "object" if is_async is not None:
                return self.proxies.get((kind.name, is_async), ANY)
            case "record" if kind.name in self._records:
                name = self._typed_dict(kind.name, is_result)
                return f"{name} | _Instance" if self._records[kind.name].is_class and not is_result else name
        return ANY

    def typed_dicts(self) -> list[str]:
        """The definitions of those that were used, and of those that they use."""
        definitions: list[str] = []
        while len(definitions) < len(self._typed_dicts):
            for (record, is_result), name in list(self._typed_dicts.items())[len(definitions) :]:
                lines = [self._field(self._records[record], each, is_result) for each in self._records[record].fields]
                definitions.append(f"{name} = _t.TypedDict({text.string(name)}, {{\n{''.join(lines)}}})")
        return definitions

    def _field(self, record: pb.RecordInfo, field: pb.RecordField, is_result: bool) -> str:
        # Read-only, so that a result passes for an argument whose fields may also take other forms.
        annotation = f"_tx.ReadOnly[{text.string(self.write(field.type, is_result, None))}]"
        is_optional = field.is_optional and not (is_result and record.is_class)
        key = field.result_name if is_result and field.result_name else field.name
        return f"    {text.string(key)}: {f'_tx.NotRequired[{annotation}]' if is_optional else annotation},\n"

    def _typed_dict(self, record: str, is_result: bool) -> str:
        if (record, is_result) not in self._typed_dicts:
            name = record.rpartition(".")[2]
            self._typed_dicts[record, is_result] = self._names.new(f"{name}Result" if is_result else name)
        return self._typed_dicts[record, is_result]

    def _tensor(self, dtype: str) -> str:
        if self._tensors == "torch":
            return "_torch.Tensor"
        scalar = f"_np.{dtype}" if _SCALAR_CLASSES.fullmatch(dtype) else "_np.bool_" if dtype == "bool" else ANY
        return f"_npt.NDArray[{scalar}]"
