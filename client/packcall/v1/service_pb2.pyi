from packcall.v1 import error_pb2 as _error_pb2
from packcall.v1 import exchange_pb2 as _exchange_pb2
from packcall.v1 import value_pb2 as _value_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ParameterKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PARAMETER_KIND_UNSPECIFIED: _ClassVar[ParameterKind]
    PARAMETER_KIND_POSITIONAL_ONLY: _ClassVar[ParameterKind]
    PARAMETER_KIND_KEYWORD_ONLY: _ClassVar[ParameterKind]
    PARAMETER_KIND_VAR_POSITIONAL: _ClassVar[ParameterKind]
    PARAMETER_KIND_VAR_KEYWORD: _ClassVar[ParameterKind]
PARAMETER_KIND_UNSPECIFIED: ParameterKind
PARAMETER_KIND_POSITIONAL_ONLY: ParameterKind
PARAMETER_KIND_KEYWORD_ONLY: ParameterKind
PARAMETER_KIND_VAR_POSITIONAL: ParameterKind
PARAMETER_KIND_VAR_KEYWORD: ParameterKind

class CallRequest(_message.Message):
    __slots__ = ("function", "args", "kwargs", "ref", "lease", "keep", "metadata", "floors", "job", "logs")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FloorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    ARGS_FIELD_NUMBER: _ClassVar[int]
    KWARGS_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    FLOORS_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    function: str
    args: _containers.RepeatedCompositeFieldContainer[_value_pb2.Value]
    kwargs: _containers.RepeatedCompositeFieldContainer[_value_pb2.Keyword]
    ref: str
    lease: str
    keep: bool
    metadata: _containers.ScalarMap[str, str]
    floors: _containers.ScalarMap[str, int]
    job: _exchange_pb2.JobRequest
    logs: bool
    def __init__(self, function: _Optional[str] = ..., args: _Optional[_Iterable[_Union[_value_pb2.Value, _Mapping]]] = ..., kwargs: _Optional[_Iterable[_Union[_value_pb2.Keyword, _Mapping]]] = ..., ref: _Optional[str] = ..., lease: _Optional[str] = ..., keep: bool = ..., metadata: _Optional[_Mapping[str, str]] = ..., floors: _Optional[_Mapping[str, int]] = ..., job: _Optional[_Union[_exchange_pb2.JobRequest, _Mapping]] = ..., logs: bool = ...) -> None: ...

class CallResponse(_message.Message):
    __slots__ = ("result", "lease", "lease_seconds", "versions")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    result: _value_pb2.Value
    lease: str
    lease_seconds: float
    versions: _containers.RepeatedCompositeFieldContainer[_value_pb2.NamedVersion]
    def __init__(self, result: _Optional[_Union[_value_pb2.Value, _Mapping]] = ..., lease: _Optional[str] = ..., lease_seconds: _Optional[float] = ..., versions: _Optional[_Iterable[_Union[_value_pb2.NamedVersion, _Mapping]]] = ...) -> None: ...

class ListFunctionsRequest(_message.Message):
    __slots__ = ("function", "ref", "lease", "after")
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    function: str
    ref: str
    lease: str
    after: str
    def __init__(self, function: _Optional[str] = ..., ref: _Optional[str] = ..., lease: _Optional[str] = ..., after: _Optional[str] = ...) -> None: ...

class ListFunctionsResponse(_message.Message):
    __slots__ = ("functions", "more")
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    functions: _containers.RepeatedCompositeFieldContainer[FunctionInfo]
    more: bool
    def __init__(self, functions: _Optional[_Iterable[_Union[FunctionInfo, _Mapping]]] = ..., more: bool = ...) -> None: ...

class FunctionInfo(_message.Message):
    __slots__ = ("name", "doc", "parameters", "returns", "result", "is_class", "methods", "records")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    IS_CLASS_FIELD_NUMBER: _ClassVar[int]
    METHODS_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    doc: str
    parameters: _containers.RepeatedCompositeFieldContainer[Parameter]
    returns: str
    result: Type
    is_class: bool
    methods: _containers.RepeatedCompositeFieldContainer[FunctionInfo]
    records: _containers.RepeatedCompositeFieldContainer[RecordInfo]
    def __init__(self, name: _Optional[str] = ..., doc: _Optional[str] = ..., parameters: _Optional[_Iterable[_Union[Parameter, _Mapping]]] = ..., returns: _Optional[str] = ..., result: _Optional[_Union[Type, _Mapping]] = ..., is_class: bool = ..., methods: _Optional[_Iterable[_Union[FunctionInfo, _Mapping]]] = ..., records: _Optional[_Iterable[_Union[RecordInfo, _Mapping]]] = ...) -> None: ...

class Type(_message.Message):
    __slots__ = ("kind", "parts", "values", "name")
    KIND_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    kind: str
    parts: _containers.RepeatedCompositeFieldContainer[Type]
    values: _containers.RepeatedCompositeFieldContainer[_value_pb2.Value]
    name: str
    def __init__(self, kind: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[Type, _Mapping]]] = ..., values: _Optional[_Iterable[_Union[_value_pb2.Value, _Mapping]]] = ..., name: _Optional[str] = ...) -> None: ...

class RecordInfo(_message.Message):
    __slots__ = ("name", "fields", "is_class")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    IS_CLASS_FIELD_NUMBER: _ClassVar[int]
    name: str
    fields: _containers.RepeatedCompositeFieldContainer[RecordField]
    is_class: bool
    def __init__(self, name: _Optional[str] = ..., fields: _Optional[_Iterable[_Union[RecordField, _Mapping]]] = ..., is_class: bool = ...) -> None: ...

class RecordField(_message.Message):
    __slots__ = ("name", "type", "is_optional", "aliases", "result_name")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    IS_OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    RESULT_NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: Type
    is_optional: bool
    aliases: _containers.RepeatedCompositeFieldContainer[FieldAlias]
    result_name: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[_Union[Type, _Mapping]] = ..., is_optional: bool = ..., aliases: _Optional[_Iterable[_Union[FieldAlias, _Mapping]]] = ..., result_name: _Optional[str] = ...) -> None: ...

class FieldAlias(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: _containers.RepeatedCompositeFieldContainer[_value_pb2.Value]
    def __init__(self, steps: _Optional[_Iterable[_Union[_value_pb2.Value, _Mapping]]] = ...) -> None: ...

class Parameter(_message.Message):
    __slots__ = ("name", "kind", "annotation", "default_text", "default_value", "type")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    ANNOTATION_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_TEXT_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: ParameterKind
    annotation: str
    default_text: str
    default_value: _value_pb2.Value
    type: Type
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[ParameterKind, str]] = ..., annotation: _Optional[str] = ..., default_text: _Optional[str] = ..., default_value: _Optional[_Union[_value_pb2.Value, _Mapping]] = ..., type: _Optional[_Union[Type, _Mapping]] = ...) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ("runtime", "version", "protocol_version", "limits", "engines", "hooks", "artifacts", "job_scope")
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    ENGINES_FIELD_NUMBER: _ClassVar[int]
    HOOKS_FIELD_NUMBER: _ClassVar[int]
    ARTIFACTS_FIELD_NUMBER: _ClassVar[int]
    JOB_SCOPE_FIELD_NUMBER: _ClassVar[int]
    runtime: str
    version: str
    protocol_version: int
    limits: _containers.ScalarMap[str, int]
    engines: _containers.RepeatedCompositeFieldContainer[EngineInfo]
    hooks: _containers.RepeatedCompositeFieldContainer[HookInfo]
    artifacts: _containers.RepeatedCompositeFieldContainer[ArtifactInfo]
    job_scope: str
    def __init__(self, runtime: _Optional[str] = ..., version: _Optional[str] = ..., protocol_version: _Optional[int] = ..., limits: _Optional[_Mapping[str, int]] = ..., engines: _Optional[_Iterable[_Union[EngineInfo, _Mapping]]] = ..., hooks: _Optional[_Iterable[_Union[HookInfo, _Mapping]]] = ..., artifacts: _Optional[_Iterable[_Union[ArtifactInfo, _Mapping]]] = ..., job_scope: _Optional[str] = ...) -> None: ...

class EngineInfo(_message.Message):
    __slots__ = ("engine", "name", "memory_bytes")
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    engine: _value_pb2.Engine
    name: str
    memory_bytes: int
    def __init__(self, engine: _Optional[_Union[_value_pb2.Engine, _Mapping]] = ..., name: _Optional[str] = ..., memory_bytes: _Optional[int] = ...) -> None: ...

class HookInfo(_message.Message):
    __slots__ = ("name", "description", "early", "state")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    EARLY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    early: bool
    state: str
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., early: bool = ..., state: _Optional[str] = ...) -> None: ...

class ArtifactInfo(_message.Message):
    __slots__ = ("name", "kind", "sha256")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    sha256: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., sha256: _Optional[str] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("state", "leases", "refs", "stored_bytes", "running_calls", "queued_calls", "streams", "inflight_bytes", "direct_streams")
    STATE_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    REFS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_CALLS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_CALLS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    INFLIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIRECT_STREAMS_FIELD_NUMBER: _ClassVar[int]
    state: str
    leases: int
    refs: int
    stored_bytes: int
    running_calls: int
    queued_calls: int
    streams: int
    inflight_bytes: int
    direct_streams: int
    def __init__(self, state: _Optional[str] = ..., leases: _Optional[int] = ..., refs: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., running_calls: _Optional[int] = ..., queued_calls: _Optional[int] = ..., streams: _Optional[int] = ..., inflight_bytes: _Optional[int] = ..., direct_streams: _Optional[int] = ...) -> None: ...

class RenewLeaseRequest(_message.Message):
    __slots__ = ("lease", "replica", "more_leases")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    MORE_LEASES_FIELD_NUMBER: _ClassVar[int]
    lease: str
    replica: str
    more_leases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lease: _Optional[str] = ..., replica: _Optional[str] = ..., more_leases: _Optional[_Iterable[str]] = ...) -> None: ...

class RenewLeaseResponse(_message.Message):
    __slots__ = ("lease_seconds", "closed_leases")
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_LEASES_FIELD_NUMBER: _ClassVar[int]
    lease_seconds: float
    closed_leases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, lease_seconds: _Optional[float] = ..., closed_leases: _Optional[_Iterable[str]] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("lease", "refs", "abandoned", "replica")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REFS_FIELD_NUMBER: _ClassVar[int]
    ABANDONED_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    lease: str
    refs: _containers.RepeatedScalarFieldContainer[str]
    abandoned: _containers.RepeatedCompositeFieldContainer[AbandonedCall]
    replica: str
    def __init__(self, lease: _Optional[str] = ..., refs: _Optional[_Iterable[str]] = ..., abandoned: _Optional[_Iterable[_Union[AbandonedCall, _Mapping]]] = ..., replica: _Optional[str] = ...) -> None: ...

class AbandonedCall(_message.Message):
    __slots__ = ("number", "payloads_received")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PAYLOADS_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    number: int
    payloads_received: int
    def __init__(self, number: _Optional[int] = ..., payloads_received: _Optional[int] = ...) -> None: ...

class ReleaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class CloseLeaseRequest(_message.Message):
    __slots__ = ("lease", "replica")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    lease: str
    replica: str
    def __init__(self, lease: _Optional[str] = ..., replica: _Optional[str] = ...) -> None: ...

class CloseLeaseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class JobInfo(_message.Message):
    __slots__ = ("id", "function", "key", "state", "created", "started", "ended", "error", "report")
    ID_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    id: str
    function: str
    key: str
    state: str
    created: float
    started: float
    ended: float
    error: _error_pb2.Error
    report: _value_pb2.Value
    def __init__(self, id: _Optional[str] = ..., function: _Optional[str] = ..., key: _Optional[str] = ..., state: _Optional[str] = ..., created: _Optional[float] = ..., started: _Optional[float] = ..., ended: _Optional[float] = ..., error: _Optional[_Union[_error_pb2.Error, _Mapping]] = ..., report: _Optional[_Union[_value_pb2.Value, _Mapping]] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("id", "logs")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    id: str
    logs: bool
    def __init__(self, id: _Optional[str] = ..., logs: bool = ...) -> None: ...

class GetJobResponse(_message.Message):
    __slots__ = ("job", "replica", "logs", "logged")
    JOB_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    LOGGED_FIELD_NUMBER: _ClassVar[int]
    job: JobInfo
    replica: str
    logs: str
    logged: int
    def __init__(self, job: _Optional[_Union[JobInfo, _Mapping]] = ..., replica: _Optional[str] = ..., logs: _Optional[str] = ..., logged: _Optional[int] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: JobInfo
    def __init__(self, job: _Optional[_Union[JobInfo, _Mapping]] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobInfo]
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobInfo, _Mapping]]] = ...) -> None: ...

class ListCallsRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ListCallsResponse(_message.Message):
    __slots__ = ("calls", "left_out")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    calls: _containers.RepeatedCompositeFieldContainer[CallInfo]
    left_out: int
    def __init__(self, calls: _Optional[_Iterable[_Union[CallInfo, _Mapping]]] = ..., left_out: _Optional[int] = ...) -> None: ...

class CallInfo(_message.Message):
    __slots__ = ("id", "function", "caller", "client", "state", "age_seconds", "bytes", "is_job", "transport", "stack")
    ID_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_JOB_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    id: str
    function: str
    caller: str
    client: str
    state: str
    age_seconds: float
    bytes: int
    is_job: bool
    transport: str
    stack: _containers.RepeatedCompositeFieldContainer[Frame]
    def __init__(self, id: _Optional[str] = ..., function: _Optional[str] = ..., caller: _Optional[str] = ..., client: _Optional[str] = ..., state: _Optional[str] = ..., age_seconds: _Optional[float] = ..., bytes: _Optional[int] = ..., is_job: bool = ..., transport: _Optional[str] = ..., stack: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("file", "line", "function", "text")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    text: str
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., text: _Optional[str] = ...) -> None: ...

class ClearCallerRequest(_message.Message):
    __slots__ = ("caller",)
    CALLER_FIELD_NUMBER: _ClassVar[int]
    caller: str
    def __init__(self, caller: _Optional[str] = ...) -> None: ...

class ClearCallerResponse(_message.Message):
    __slots__ = ("refs", "jobs")
    REFS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    refs: int
    jobs: int
    def __init__(self, refs: _Optional[int] = ..., jobs: _Optional[int] = ...) -> None: ...

class CancelCallRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelCallResponse(_message.Message):
    __slots__ = ("call",)
    CALL_FIELD_NUMBER: _ClassVar[int]
    call: CallInfo
    def __init__(self, call: _Optional[_Union[CallInfo, _Mapping]] = ...) -> None: ...

class ListHoldersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListHoldersResponse(_message.Message):
    __slots__ = ("holders", "left_out")
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    holders: _containers.RepeatedCompositeFieldContainer[HolderInfo]
    left_out: int
    def __init__(self, holders: _Optional[_Iterable[_Union[HolderInfo, _Mapping]]] = ..., left_out: _Optional[int] = ...) -> None: ...

class HolderInfo(_message.Message):
    __slots__ = ("caller", "client", "refs", "bytes", "silent_seconds")
    CALLER_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    REFS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    caller: str
    client: str
    refs: int
    bytes: int
    silent_seconds: float
    def __init__(self, caller: _Optional[str] = ..., client: _Optional[str] = ..., refs: _Optional[int] = ..., bytes: _Optional[int] = ..., silent_seconds: _Optional[float] = ...) -> None: ...
