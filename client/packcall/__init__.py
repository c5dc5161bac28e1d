"""Call served Python functions and compiled kernels with nested values and tensors of any size."""

from packcall import aio
from packcall._calls.options import CallStats
from packcall._client import Client, connect
from packcall._errors import (
    BadArgument,
    Cancelled,
    DeadlineExceeded,
    FunctionNotFound,
    LimitExceeded,
    NotFound,
    OutcomeUnknown,
    PackcallError,
    PartlyDone,
    PermissionDenied,
    ProtocolError,
    RemoteError,
    StaleRef,
    Superseded,
    Unauthenticated,
    Unavailable,
    UnsupportedValue,
    WorkerCrashed,
)
from packcall._io.credentials import TLS
from packcall._remote.function import Function, Timing
from packcall._remote.job import Job
from packcall._remote.named import Named
from packcall._remote.proxy import Proxy
from packcall._remote.ref import Ref, release
from packcall._values.engine import Engine
from packcall._values.extensions import Extension, register_type
from packcall._values.jpeg import Jpeg
from packcall._values.manifest import Version
from packcall._version import __version__

__all__ = [
    "TLS",
    "BadArgument",
    "CallStats",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "Engine",
    "Extension",
    "Function",
    "FunctionNotFound",
    "Job",
    "Jpeg",
    "LimitExceeded",
    "Named",
    "NotFound",
    "OutcomeUnknown",
    "PackcallError",
    "PartlyDone",
    "PermissionDenied",
    "ProtocolError",
    "Proxy",
    "Ref",
    "RemoteError",
    "StaleRef",
    "Superseded",
    "Timing",
    "Unauthenticated",
    "Unavailable",
    "UnsupportedValue",
    "Version",
    "WorkerCrashed",
    "__version__",
    "aio",
    "connect",
    "register_type",
    "release",
]
