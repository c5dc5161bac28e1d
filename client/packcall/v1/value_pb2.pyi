from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ColumnKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COLUMN_KIND_MIXED: _ClassVar[ColumnKind]
    COLUMN_KIND_NONES: _ClassVar[ColumnKind]
    COLUMN_KIND_NUMBERS: _ClassVar[ColumnKind]
    COLUMN_KIND_TEXTS: _ClassVar[ColumnKind]
    COLUMN_KIND_BINARIES: _ClassVar[ColumnKind]
    COLUMN_KIND_TENSORS: _ClassVar[ColumnKind]
    COLUMN_KIND_LISTS: _ClassVar[ColumnKind]
    COLUMN_KIND_TUPLES: _ClassVar[ColumnKind]
    COLUMN_KIND_DICTS: _ClassVar[ColumnKind]
    COLUMN_KIND_EXTENSIONS: _ClassVar[ColumnKind]

class TypeCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TYPE_CODE_INT: _ClassVar[TypeCode]
    TYPE_CODE_UINT: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT: _ClassVar[TypeCode]
    TYPE_CODE_BFLOAT: _ClassVar[TypeCode]
    TYPE_CODE_COMPLEX: _ClassVar[TypeCode]
    TYPE_CODE_BOOL: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E3M4: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E4M3: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E4M3B11FNUZ: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E4M3FN: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E4M3FNUZ: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E5M2: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E5M2FNUZ: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT8_E8M0FNU: _ClassVar[TypeCode]
    TYPE_CODE_FLOAT4_E2M1FN: _ClassVar[TypeCode]
    TYPE_CODE_TEXT: _ClassVar[TypeCode]
    TYPE_CODE_BYTES: _ClassVar[TypeCode]

class StringStorage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STRING_STORAGE_UNSPECIFIED: _ClassVar[StringStorage]
    STRING_STORAGE_FIXED: _ClassVar[StringStorage]
    STRING_STORAGE_VARIABLE: _ClassVar[StringStorage]

class RefKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REF_KIND_UNSPECIFIED: _ClassVar[RefKind]
    REF_KIND_TENSOR: _ClassVar[RefKind]
    REF_KIND_VALUE: _ClassVar[RefKind]
    REF_KIND_OBJECT: _ClassVar[RefKind]
    REF_KIND_FUNCTION: _ClassVar[RefKind]
COLUMN_KIND_MIXED: ColumnKind
COLUMN_KIND_NONES: ColumnKind
COLUMN_KIND_NUMBERS: ColumnKind
COLUMN_KIND_TEXTS: ColumnKind
COLUMN_KIND_BINARIES: ColumnKind
COLUMN_KIND_TENSORS: ColumnKind
COLUMN_KIND_LISTS: ColumnKind
COLUMN_KIND_TUPLES: ColumnKind
COLUMN_KIND_DICTS: ColumnKind
COLUMN_KIND_EXTENSIONS: ColumnKind
TYPE_CODE_INT: TypeCode
TYPE_CODE_UINT: TypeCode
TYPE_CODE_FLOAT: TypeCode
TYPE_CODE_BFLOAT: TypeCode
TYPE_CODE_COMPLEX: TypeCode
TYPE_CODE_BOOL: TypeCode
TYPE_CODE_FLOAT8_E3M4: TypeCode
TYPE_CODE_FLOAT8_E4M3: TypeCode
TYPE_CODE_FLOAT8_E4M3B11FNUZ: TypeCode
TYPE_CODE_FLOAT8_E4M3FN: TypeCode
TYPE_CODE_FLOAT8_E4M3FNUZ: TypeCode
TYPE_CODE_FLOAT8_E5M2: TypeCode
TYPE_CODE_FLOAT8_E5M2FNUZ: TypeCode
TYPE_CODE_FLOAT8_E8M0FNU: TypeCode
TYPE_CODE_FLOAT4_E2M1FN: TypeCode
TYPE_CODE_TEXT: TypeCode
TYPE_CODE_BYTES: TypeCode
STRING_STORAGE_UNSPECIFIED: StringStorage
STRING_STORAGE_FIXED: StringStorage
STRING_STORAGE_VARIABLE: StringStorage
REF_KIND_UNSPECIFIED: RefKind
REF_KIND_TENSOR: RefKind
REF_KIND_VALUE: RefKind
REF_KIND_OBJECT: RefKind
REF_KIND_FUNCTION: RefKind

class Value(_message.Message):
    __slots__ = ("none", "boolean", "int64", "uint64", "float64", "complex", "text", "binary", "text_segment", "binary_segment", "dtype", "engine", "tensor", "list", "tuple", "dict", "ref", "callback", "extension", "stream", "column")
    NONE_FIELD_NUMBER: _ClassVar[int]
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    INT64_FIELD_NUMBER: _ClassVar[int]
    UINT64_FIELD_NUMBER: _ClassVar[int]
    FLOAT64_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    TEXT_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    BINARY_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_FIELD_NUMBER: _ClassVar[int]
    EXTENSION_FIELD_NUMBER: _ClassVar[int]
    STREAM_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    none: NoneValue
    boolean: bool
    int64: int
    uint64: int
    float64: float
    complex: Complex
    text: str
    binary: bytes
    text_segment: Segment
    binary_segment: Segment
    dtype: DType
    engine: Engine
    tensor: Tensor
    list: Sequence
    tuple: Sequence
    dict: Dict
    ref: Ref
    callback: Callback
    extension: Extension
    stream: Stream
    column: Column
    def __init__(self, none: _Optional[_Union[NoneValue, _Mapping]] = ..., boolean: bool = ..., int64: _Optional[int] = ..., uint64: _Optional[int] = ..., float64: _Optional[float] = ..., complex: _Optional[_Union[Complex, _Mapping]] = ..., text: _Optional[str] = ..., binary: _Optional[bytes] = ..., text_segment: _Optional[_Union[Segment, _Mapping]] = ..., binary_segment: _Optional[_Union[Segment, _Mapping]] = ..., dtype: _Optional[_Union[DType, _Mapping]] = ..., engine: _Optional[_Union[Engine, _Mapping]] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., list: _Optional[_Union[Sequence, _Mapping]] = ..., tuple: _Optional[_Union[Sequence, _Mapping]] = ..., dict: _Optional[_Union[Dict, _Mapping]] = ..., ref: _Optional[_Union[Ref, _Mapping]] = ..., callback: _Optional[_Union[Callback, _Mapping]] = ..., extension: _Optional[_Union[Extension, _Mapping]] = ..., stream: _Optional[_Union[Stream, _Mapping]] = ..., column: _Optional[_Union[Column, _Mapping]] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("kind", "data", "lengths", "columns", "values", "keys", "from_instance", "unset", "pieces")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FROM_INSTANCE_FIELD_NUMBER: _ClassVar[int]
    UNSET_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    kind: ColumnKind
    data: Tensor
    lengths: Tensor
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    values: _containers.RepeatedCompositeFieldContainer[Value]
    keys: _containers.RepeatedScalarFieldContainer[str]
    from_instance: bool
    unset: _containers.RepeatedScalarFieldContainer[str]
    pieces: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, kind: _Optional[_Union[ColumnKind, str]] = ..., data: _Optional[_Union[Tensor, _Mapping]] = ..., lengths: _Optional[_Union[Tensor, _Mapping]] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., keys: _Optional[_Iterable[str]] = ..., from_instance: bool = ..., unset: _Optional[_Iterable[str]] = ..., pieces: _Optional[_Iterable[int]] = ...) -> None: ...

class Stream(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class NoneValue(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Complex(_message.Message):
    __slots__ = ("real", "imag")
    REAL_FIELD_NUMBER: _ClassVar[int]
    IMAG_FIELD_NUMBER: _ClassVar[int]
    real: float
    imag: float
    def __init__(self, real: _Optional[float] = ..., imag: _Optional[float] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Dict(_message.Message):
    __slots__ = ("entries", "from_instance", "unset", "metadata")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    FROM_INSTANCE_FIELD_NUMBER: _ClassVar[int]
    UNSET_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[DictEntry]
    from_instance: bool
    unset: _containers.RepeatedScalarFieldContainer[str]
    metadata: Value
    def __init__(self, entries: _Optional[_Iterable[_Union[DictEntry, _Mapping]]] = ..., from_instance: bool = ..., unset: _Optional[_Iterable[str]] = ..., metadata: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class DictEntry(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: Value
    value: Value
    def __init__(self, key: _Optional[_Union[Value, _Mapping]] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Keyword(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: Value
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("begin", "end")
    BEGIN_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    begin: int
    end: int
    def __init__(self, begin: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...

class DType(_message.Message):
    __slots__ = ("code", "bits", "lanes", "storage", "width")
    CODE_FIELD_NUMBER: _ClassVar[int]
    BITS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    code: TypeCode
    bits: int
    lanes: int
    storage: StringStorage
    width: int
    def __init__(self, code: _Optional[_Union[TypeCode, str]] = ..., bits: _Optional[int] = ..., lanes: _Optional[int] = ..., storage: _Optional[_Union[StringStorage, str]] = ..., width: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "segment")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    segment: Segment
    def __init__(self, dtype: _Optional[_Union[DType, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., segment: _Optional[_Union[Segment, _Mapping]] = ...) -> None: ...

class Engine(_message.Message):
    __slots__ = ("kind", "index")
    KIND_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    kind: str
    index: int
    def __init__(self, kind: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class Ref(_message.Message):
    __slots__ = ("id", "kind", "dtype", "shape", "engine", "type_name", "methods", "named")
    ID_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
    METHODS_FIELD_NUMBER: _ClassVar[int]
    NAMED_FIELD_NUMBER: _ClassVar[int]
    id: str
    kind: RefKind
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    engine: Engine
    type_name: str
    methods: _containers.RepeatedScalarFieldContainer[str]
    named: NamedVersion
    def __init__(self, id: _Optional[str] = ..., kind: _Optional[_Union[RefKind, str]] = ..., dtype: _Optional[_Union[DType, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., engine: _Optional[_Union[Engine, _Mapping]] = ..., type_name: _Optional[str] = ..., methods: _Optional[_Iterable[str]] = ..., named: _Optional[_Union[NamedVersion, _Mapping]] = ...) -> None: ...

class NamedVersion(_message.Message):
    __slots__ = ("name", "number", "hooked", "tag", "digest", "floor")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    HOOKED_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    number: int
    hooked: bool
    tag: str
    digest: str
    floor: int
    def __init__(self, name: _Optional[str] = ..., number: _Optional[int] = ..., hooked: bool = ..., tag: _Optional[str] = ..., digest: _Optional[str] = ..., floor: _Optional[int] = ...) -> None: ...

class Callback(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class Extension(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: Value
    def __init__(self, name: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...
