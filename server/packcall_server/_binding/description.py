"""What an annotation says: the part of a converter that the listing, stubs and schemas read, through `describe`."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from packcall_server._binding.tensor_spec import TensorSpec

if TYPE_CHECKING:
    from packcall_server._binding.converter import Converter


class Kind(enum.Enum):
    ANY = enum.auto()
    # An instance of `cls`, such as int, NoneType, datetime, np.float32, np.dtype, Engine or a served class.
    CLASS = enum.auto()
    # One of `choices`. `cls` is the Enum that they are the values of, or None for a Literal.
    CHOICE = enum.auto()
    FUNCTION = enum.auto()
    # Held to `spec`.
    TENSOR = enum.auto()
    # Any number of `parts[0]`, in a `cls`: a list, tuple, set, deque or abstract collection.
    ITEMS = enum.auto()
    # Any number of `parts[0]`, as a stream or a list. `cls` is Iterator, Iterable or one of their kin.
    STREAM = enum.auto()
    # One item for each of `parts`.
    TUPLE = enum.auto()
    # From `parts[0]` to `parts[1]`.
    DICT = enum.auto()
    # Any one of `parts`.
    UNION = enum.auto()
    # Another name for `parts[0]`, which may contain the alias itself.
    ALIAS = enum.auto()
    # These are a `cls` with `fields`, which may contain it again. A pydantic RootModel has the one field "root".
    TYPED_DICT = enum.auto()
    DATACLASS = enum.auto()
    NAMED_TUPLE = enum.auto()
    MODEL = enum.auto()
    ROOT_MODEL = enum.auto()


class Description:
    """One level of an annotation. Its parts and fields describe themselves in turn."""

    kind = Kind.ANY
    cls: Any = None
    parts: Sequence[Converter] = ()
    fields: Mapping[str, Converter] = MappingProxyType({})
    required: Collection[str] = ()
    # Of a model's fields: the other places at which each is read, as keys and indexes, and its other key in a result.
    aliases: Mapping[str, Sequence[Sequence[str | int]]] = MappingProxyType({})
    result_names: Mapping[str, str] = MappingProxyType({})
    choices: Sequence[Any] = ()
    spec = TensorSpec()
