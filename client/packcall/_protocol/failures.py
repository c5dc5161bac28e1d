"""Errors as messages, and messages as errors."""

from __future__ import annotations

from packcall import _errors as errors
from packcall._protocol.os_errors import read_os_fields, write_os_fields
from packcall._protocol.sink import Sink
from packcall._protocol.source import NO_BODY, Source
from packcall._values.decode import NO_IMPORTS
from packcall._values.encode import Encoder
from packcall.v1 import error_pb2 as pb
from packcall.v1.exchange_pb2 import Failure

_CODES: dict[type[errors.PackcallError], pb.ErrorCode] = {
    errors.UnsupportedValue: pb.ERROR_CODE_UNSUPPORTED_VALUE,
    errors.BadArgument: pb.ERROR_CODE_BAD_ARGUMENT,
    errors.FunctionNotFound: pb.ERROR_CODE_FUNCTION_NOT_FOUND,
    errors.StaleRef: pb.ERROR_CODE_STALE_REF,
    errors.LimitExceeded: pb.ERROR_CODE_LIMIT_EXCEEDED,
    errors.Unauthenticated: pb.ERROR_CODE_UNAUTHENTICATED,
    errors.Unavailable: pb.ERROR_CODE_UNAVAILABLE,
    errors.RemoteError: pb.ERROR_CODE_REMOTE_ERROR,
    errors.OutcomeUnknown: pb.ERROR_CODE_OUTCOME_UNKNOWN,
    errors.WorkerCrashed: pb.ERROR_CODE_WORKER_CRASHED,
    errors.DeadlineExceeded: pb.ERROR_CODE_DEADLINE_EXCEEDED,
    errors.Cancelled: pb.ERROR_CODE_CANCELLED,
    errors.ProtocolError: pb.ERROR_CODE_PROTOCOL_ERROR,
    errors.NotFound: pb.ERROR_CODE_NOT_FOUND,
    errors.PermissionDenied: pb.ERROR_CODE_PERMISSION_DENIED,
    errors.Superseded: pb.ERROR_CODE_SUPERSEDED,
}
_CLASSES = {code: error_class for error_class, code in _CODES.items()}

_FRAME_TEXT_BYTES = 32 << 10


def code_of(error: errors.PackcallError) -> pb.ErrorCode:
    return next((_CODES[base] for base in type(error).__mro__ if base in _CODES), pb.ERROR_CODE_OUTCOME_UNKNOWN)


def write_error(error: errors.PackcallError, message: pb.Error, text_bytes: int, tracebacks: bool) -> bool:
    """Describe `error`, with each text cut to `text_bytes`. Return whether anything was cut."""
    text, traceback = _texts(error, tracebacks)
    message.code = code_of(error)
    message.reason = error.reason
    if error.ran is not None:
        message.ran = error.ran
    message.message = text[:text_bytes].decode(errors="ignore")
    if isinstance(error, errors.RemoteError):
        message.kind = _utf8(error.kind)[:200].decode(errors="ignore")
        message.traceback = traceback[-text_bytes:].decode(errors="ignore")
        message.builtin = errors.nearest_builtin(error)
        write_os_fields(errors.os_fields_of(error), message.os_error, text_bytes // 3)
    return max(len(text), len(traceback)) > text_bytes


def write_failure(error: errors.PackcallError, failure: Failure, tracebacks: bool = True) -> Source:
    if not write_error(error, failure.error, _FRAME_TEXT_BYTES, tracebacks):
        return NO_BODY
    encoder = Encoder(failure.full_text)
    encoder.add_arguments([text.decode() for text in _texts(error, tracebacks)], {})
    return Source(encoder)


def read_error(message: pb.Error, full_text: list[str] | None = None) -> errors.PackcallError:
    text, traceback = full_text or (message.message, message.traceback)
    if message.code == pb.ERROR_CODE_REMOTE_ERROR:
        return errors.remote_error(message.kind, text, traceback, message.builtin, read_os_fields(message.os_error))
    error = (_CLASSES.get(message.finer_code) or _CLASSES.get(message.code, errors.OutcomeUnknown))(text)
    error.reason, error.ran = message.reason, message.ran if message.HasField("ran") else None
    return error


def read_failure(failure: Failure, sink: Sink) -> errors.PackcallError:
    if not failure.HasField("full_text"):
        return read_error(failure.error)
    texts = sink.decoder(NO_IMPORTS).values(sink.payload.values, "full_text")
    if [type(text) for text in texts] != [str, str]:
        return errors.ProtocolError("a failure whose full text is not two texts")
    return read_error(failure.error, texts)


def _texts(error: errors.PackcallError, tracebacks: bool) -> tuple[bytes, bytes]:
    if isinstance(error, errors.RemoteError):
        return _utf8(error.message), _utf8(error.traceback) if tracebacks else b""
    return _utf8(str(error)), b""


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
