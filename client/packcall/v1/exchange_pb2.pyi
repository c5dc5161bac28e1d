from packcall.v1 import error_pb2 as _error_pb2
from packcall.v1 import value_pb2 as _value_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExchangeRequest(_message.Message):
    __slots__ = ("chunk", "shared_chunk", "shared_ack", "heartbeat", "call", "credit", "callback_return", "query", "stream_items", "reading", "first_chunk")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHARED_CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHARED_ACK_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_RETURN_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    STREAM_ITEMS_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: Chunk
    shared_chunk: SharedChunk
    shared_ack: SharedAck
    heartbeat: Heartbeat
    call: Call
    credit: Credit
    callback_return: CallbackReturn
    query: Query
    stream_items: StreamItems
    reading: Reading
    first_chunk: Chunk
    def __init__(self, chunk: _Optional[_Union[Chunk, _Mapping]] = ..., shared_chunk: _Optional[_Union[SharedChunk, _Mapping]] = ..., shared_ack: _Optional[_Union[SharedAck, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., callback_return: _Optional[_Union[CallbackReturn, _Mapping]] = ..., query: _Optional[_Union[Query, _Mapping]] = ..., stream_items: _Optional[_Union[StreamItems, _Mapping]] = ..., reading: _Optional[_Union[Reading, _Mapping]] = ..., first_chunk: _Optional[_Union[Chunk, _Mapping]] = ...) -> None: ...

class ExchangeResponse(_message.Message):
    __slots__ = ("chunk", "shared_chunk", "shared_ack", "heartbeat", "hello", "result", "failure", "iteration", "items", "callback_call", "goodbye", "receipt", "reply", "output", "stream_credit", "report", "first_chunk")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHARED_CHUNK_FIELD_NUMBER: _ClassVar[int]
    SHARED_ACK_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_CALL_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    STREAM_CREDIT_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: Chunk
    shared_chunk: SharedChunk
    shared_ack: SharedAck
    heartbeat: Heartbeat
    hello: Hello
    result: Result
    failure: Failure
    iteration: Iteration
    items: Items
    callback_call: CallbackCall
    goodbye: Goodbye
    receipt: Receipt
    reply: Reply
    output: Output
    stream_credit: StreamCredit
    report: Report
    first_chunk: Chunk
    def __init__(self, chunk: _Optional[_Union[Chunk, _Mapping]] = ..., shared_chunk: _Optional[_Union[SharedChunk, _Mapping]] = ..., shared_ack: _Optional[_Union[SharedAck, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., iteration: _Optional[_Union[Iteration, _Mapping]] = ..., items: _Optional[_Union[Items, _Mapping]] = ..., callback_call: _Optional[_Union[CallbackCall, _Mapping]] = ..., goodbye: _Optional[_Union[Goodbye, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., output: _Optional[_Union[Output, _Mapping]] = ..., stream_credit: _Optional[_Union[StreamCredit, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., first_chunk: _Optional[_Union[Chunk, _Mapping]] = ...) -> None: ...

class Payload(_message.Message):
    __slots__ = ("values", "keywords", "body_size", "tree_size", "repeats")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    KEYWORDS_FIELD_NUMBER: _ClassVar[int]
    BODY_SIZE_FIELD_NUMBER: _ClassVar[int]
    TREE_SIZE_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedCompositeFieldContainer[_value_pb2.Value]
    keywords: _containers.RepeatedCompositeFieldContainer[_value_pb2.Keyword]
    body_size: int
    tree_size: int
    repeats: _containers.RepeatedCompositeFieldContainer[Repeat]
    def __init__(self, values: _Optional[_Iterable[_Union[_value_pb2.Value, _Mapping]]] = ..., keywords: _Optional[_Iterable[_Union[_value_pb2.Keyword, _Mapping]]] = ..., body_size: _Optional[int] = ..., tree_size: _Optional[int] = ..., repeats: _Optional[_Iterable[_Union[Repeat, _Mapping]]] = ...) -> None: ...

class Repeat(_message.Message):
    __slots__ = ("segment", "source")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    segment: _value_pb2.Segment
    source: int
    def __init__(self, segment: _Optional[_Union[_value_pb2.Segment, _Mapping]] = ..., source: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("segment", "data")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    segment: _value_pb2.Segment
    data: bytes
    def __init__(self, segment: _Optional[_Union[_value_pb2.Segment, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "replica", "features", "lease_seconds", "shared_memory", "lane", "job_scope")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    JOB_SCOPE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    replica: str
    features: _containers.RepeatedScalarFieldContainer[str]
    lease_seconds: float
    shared_memory: SharedMemoryOffer
    lane: LaneOffer
    job_scope: str
    def __init__(self, protocol_version: _Optional[int] = ..., replica: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., lease_seconds: _Optional[float] = ..., shared_memory: _Optional[_Union[SharedMemoryOffer, _Mapping]] = ..., lane: _Optional[_Union[LaneOffer, _Mapping]] = ..., job_scope: _Optional[str] = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("number", "function", "ref", "arguments", "timeout_seconds", "lease", "keep", "map", "time_repeat", "trace_context", "caller", "shared_memory", "features", "release", "wants_receipt", "metadata", "latest", "reading", "floors", "job", "logs", "reports", "on_behalf_of")
    class TraceContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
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
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    TIME_REPEAT_FIELD_NUMBER: _ClassVar[int]
    TRACE_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    FLOORS_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    ON_BEHALF_OF_FIELD_NUMBER: _ClassVar[int]
    number: int
    function: str
    ref: str
    arguments: Payload
    timeout_seconds: float
    lease: str
    keep: bool
    map: bool
    time_repeat: int
    trace_context: _containers.ScalarMap[str, str]
    caller: str
    shared_memory: str
    features: _containers.RepeatedScalarFieldContainer[str]
    release: _containers.RepeatedScalarFieldContainer[str]
    wants_receipt: bool
    metadata: _containers.ScalarMap[str, str]
    latest: int
    reading: _containers.RepeatedCompositeFieldContainer[OpenIteration]
    floors: _containers.ScalarMap[str, int]
    job: JobRequest
    logs: bool
    reports: bool
    on_behalf_of: str
    def __init__(self, number: _Optional[int] = ..., function: _Optional[str] = ..., ref: _Optional[str] = ..., arguments: _Optional[_Union[Payload, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., lease: _Optional[str] = ..., keep: bool = ..., map: bool = ..., time_repeat: _Optional[int] = ..., trace_context: _Optional[_Mapping[str, str]] = ..., caller: _Optional[str] = ..., shared_memory: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., release: _Optional[_Iterable[str]] = ..., wants_receipt: bool = ..., metadata: _Optional[_Mapping[str, str]] = ..., latest: _Optional[int] = ..., reading: _Optional[_Iterable[_Union[OpenIteration, _Mapping]]] = ..., floors: _Optional[_Mapping[str, int]] = ..., job: _Optional[_Union[JobRequest, _Mapping]] = ..., logs: bool = ..., reports: bool = ..., on_behalf_of: _Optional[str] = ...) -> None: ...

class JobRequest(_message.Message):
    __slots__ = ("key", "spawn", "timeout_seconds", "scope", "id")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SPAWN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    key: str
    spawn: bool
    timeout_seconds: float
    scope: str
    id: str
    def __init__(self, key: _Optional[str] = ..., spawn: bool = ..., timeout_seconds: _Optional[float] = ..., scope: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("iterations", "caller")
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    iterations: _containers.RepeatedCompositeFieldContainer[OpenIteration]
    caller: str
    def __init__(self, iterations: _Optional[_Iterable[_Union[OpenIteration, _Mapping]]] = ..., caller: _Optional[str] = ...) -> None: ...

class OpenIteration(_message.Message):
    __slots__ = ("number", "credit")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    number: int
    credit: int
    def __init__(self, number: _Optional[int] = ..., credit: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Output(_message.Message):
    __slots__ = ("text", "is_error")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    IS_ERROR_FIELD_NUMBER: _ClassVar[int]
    text: str
    is_error: bool
    def __init__(self, text: _Optional[str] = ..., is_error: bool = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("payload", "timings", "versions")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    payload: Payload
    timings: Timings
    versions: _containers.RepeatedCompositeFieldContainer[_value_pb2.NamedVersion]
    def __init__(self, payload: _Optional[_Union[Payload, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., versions: _Optional[_Iterable[_Union[_value_pb2.NamedVersion, _Mapping]]] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("receive_seconds", "queue_seconds", "run_seconds")
    RECEIVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RUN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    receive_seconds: float
    queue_seconds: float
    run_seconds: float
    def __init__(self, receive_seconds: _Optional[float] = ..., queue_seconds: _Optional[float] = ..., run_seconds: _Optional[float] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("error", "full_text", "timings")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FULL_TEXT_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    error: _error_pb2.Error
    full_text: Payload
    timings: Timings
    def __init__(self, error: _Optional[_Union[_error_pb2.Error, _Mapping]] = ..., full_text: _Optional[_Union[Payload, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ...) -> None: ...

class Iteration(_message.Message):
    __slots__ = ("ahead",)
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    ahead: int
    def __init__(self, ahead: _Optional[int] = ...) -> None: ...

class Items(_message.Message):
    __slots__ = ("payload", "cut_short")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    payload: Payload
    cut_short: bool
    def __init__(self, payload: _Optional[_Union[Payload, _Mapping]] = ..., cut_short: bool = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("items", "bytes")
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    items: int
    bytes: int
    def __init__(self, items: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class StreamCredit(_message.Message):
    __slots__ = ("stream", "items", "bytes", "caller")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    stream: int
    items: int
    bytes: int
    caller: str
    def __init__(self, stream: _Optional[int] = ..., items: _Optional[int] = ..., bytes: _Optional[int] = ..., caller: _Optional[str] = ...) -> None: ...

class StreamItems(_message.Message):
    __slots__ = ("stream", "payload", "end")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    stream: int
    payload: Payload
    end: bool
    def __init__(self, stream: _Optional[int] = ..., payload: _Optional[_Union[Payload, _Mapping]] = ..., end: bool = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("fields",)
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    fields: _value_pb2.Value
    def __init__(self, fields: _Optional[_Union[_value_pb2.Value, _Mapping]] = ...) -> None: ...

class CallbackCall(_message.Message):
    __slots__ = ("number", "callback", "arguments", "caller")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    CALLER_FIELD_NUMBER: _ClassVar[int]
    number: int
    callback: int
    arguments: Payload
    caller: str
    def __init__(self, number: _Optional[int] = ..., callback: _Optional[int] = ..., arguments: _Optional[_Union[Payload, _Mapping]] = ..., caller: _Optional[str] = ...) -> None: ...

class CallbackReturn(_message.Message):
    __slots__ = ("number", "result", "failure")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    number: int
    result: Payload
    failure: Failure
    def __init__(self, number: _Optional[int] = ..., result: _Optional[_Union[Payload, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Goodbye(_message.Message):
    __slots__ = ("calls_started",)
    CALLS_STARTED_FIELD_NUMBER: _ClassVar[int]
    calls_started: int
    def __init__(self, calls_started: _Optional[int] = ...) -> None: ...

class LaneOffer(_message.Message):
    __slots__ = ("port", "socket", "key_id", "key")
    PORT_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    KEY_ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    port: int
    socket: str
    key_id: bytes
    key: bytes
    def __init__(self, port: _Optional[int] = ..., socket: _Optional[str] = ..., key_id: _Optional[bytes] = ..., key: _Optional[bytes] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("method", "request")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    method: str
    request: bytes
    def __init__(self, method: _Optional[str] = ..., request: _Optional[bytes] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("response",)
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    response: bytes
    def __init__(self, response: _Optional[bytes] = ...) -> None: ...

class SharedMemoryOffer(_message.Message):
    __slots__ = ("socket", "ticket", "mapping", "slots", "slot_size")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    MAPPING_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    SLOT_SIZE_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: str
    mapping: str
    slots: int
    slot_size: int
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[str] = ..., mapping: _Optional[str] = ..., slots: _Optional[int] = ..., slot_size: _Optional[int] = ...) -> None: ...

class SharedChunk(_message.Message):
    __slots__ = ("segment", "slot", "stamp")
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    segment: _value_pb2.Segment
    slot: int
    stamp: int
    def __init__(self, segment: _Optional[_Union[_value_pb2.Segment, _Mapping]] = ..., slot: _Optional[int] = ..., stamp: _Optional[int] = ...) -> None: ...

class SharedAck(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
