from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ErrorCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ERROR_CODE_UNSPECIFIED: _ClassVar[ErrorCode]
    ERROR_CODE_UNSUPPORTED_VALUE: _ClassVar[ErrorCode]
    ERROR_CODE_BAD_ARGUMENT: _ClassVar[ErrorCode]
    ERROR_CODE_FUNCTION_NOT_FOUND: _ClassVar[ErrorCode]
    ERROR_CODE_STALE_REF: _ClassVar[ErrorCode]
    ERROR_CODE_LIMIT_EXCEEDED: _ClassVar[ErrorCode]
    ERROR_CODE_UNAUTHENTICATED: _ClassVar[ErrorCode]
    ERROR_CODE_UNAVAILABLE: _ClassVar[ErrorCode]
    ERROR_CODE_REMOTE_ERROR: _ClassVar[ErrorCode]
    ERROR_CODE_OUTCOME_UNKNOWN: _ClassVar[ErrorCode]
    ERROR_CODE_WORKER_CRASHED: _ClassVar[ErrorCode]
    ERROR_CODE_DEADLINE_EXCEEDED: _ClassVar[ErrorCode]
    ERROR_CODE_CANCELLED: _ClassVar[ErrorCode]
    ERROR_CODE_PROTOCOL_ERROR: _ClassVar[ErrorCode]
    ERROR_CODE_NOT_FOUND: _ClassVar[ErrorCode]
    ERROR_CODE_PERMISSION_DENIED: _ClassVar[ErrorCode]
    ERROR_CODE_SUPERSEDED: _ClassVar[ErrorCode]
ERROR_CODE_UNSPECIFIED: ErrorCode
ERROR_CODE_UNSUPPORTED_VALUE: ErrorCode
ERROR_CODE_BAD_ARGUMENT: ErrorCode
ERROR_CODE_FUNCTION_NOT_FOUND: ErrorCode
ERROR_CODE_STALE_REF: ErrorCode
ERROR_CODE_LIMIT_EXCEEDED: ErrorCode
ERROR_CODE_UNAUTHENTICATED: ErrorCode
ERROR_CODE_UNAVAILABLE: ErrorCode
ERROR_CODE_REMOTE_ERROR: ErrorCode
ERROR_CODE_OUTCOME_UNKNOWN: ErrorCode
ERROR_CODE_WORKER_CRASHED: ErrorCode
ERROR_CODE_DEADLINE_EXCEEDED: ErrorCode
ERROR_CODE_CANCELLED: ErrorCode
ERROR_CODE_PROTOCOL_ERROR: ErrorCode
ERROR_CODE_NOT_FOUND: ErrorCode
ERROR_CODE_PERMISSION_DENIED: ErrorCode
ERROR_CODE_SUPERSEDED: ErrorCode

class Error(_message.Message):
    __slots__ = ("code", "message", "kind", "traceback", "builtin", "os_error", "ran", "reason", "finer_code")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    BUILTIN_FIELD_NUMBER: _ClassVar[int]
    OS_ERROR_FIELD_NUMBER: _ClassVar[int]
    RAN_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FINER_CODE_FIELD_NUMBER: _ClassVar[int]
    code: ErrorCode
    message: str
    kind: str
    traceback: str
    builtin: str
    os_error: OsError
    ran: bool
    reason: str
    finer_code: ErrorCode
    def __init__(self, code: _Optional[_Union[ErrorCode, str]] = ..., message: _Optional[str] = ..., kind: _Optional[str] = ..., traceback: _Optional[str] = ..., builtin: _Optional[str] = ..., os_error: _Optional[_Union[OsError, _Mapping]] = ..., ran: bool = ..., reason: _Optional[str] = ..., finer_code: _Optional[_Union[ErrorCode, str]] = ...) -> None: ...

class OsError(_message.Message):
    __slots__ = ("number", "name", "description", "file", "second_file")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    SECOND_FILE_FIELD_NUMBER: _ClassVar[int]
    number: int
    name: str
    description: str
    file: FileName
    second_file: FileName
    def __init__(self, number: _Optional[int] = ..., name: _Optional[str] = ..., description: _Optional[str] = ..., file: _Optional[_Union[FileName, _Mapping]] = ..., second_file: _Optional[_Union[FileName, _Mapping]] = ...) -> None: ...

class FileName(_message.Message):
    __slots__ = ("text", "binary", "file_descriptor")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    FILE_DESCRIPTOR_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    binary: bytes
    file_descriptor: int
    def __init__(self, text: _Optional[bytes] = ..., binary: _Optional[bytes] = ..., file_descriptor: _Optional[int] = ...) -> None: ...
