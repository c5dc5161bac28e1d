"""A Call frame, as the request that dispatch admits."""

from __future__ import annotations

import math
import sys

from packcall._errors import ProtocolError
from packcall._protocol.sink import Sink
from packcall._protocol.tree_size import SMALL_MESSAGE_BYTES, growth_of
from packcall.v1 import exchange_pb2 as pb
from packcall_server._dispatch.call import Request

# A short field's tag and length.
_FIELD_BYTES = 2
_RENAMED = {"timeout_seconds": "timeout", "map": "is_map"}
_ATTRIBUTES = {field: sys.intern(_RENAMED.get(field.name, field.name)) for field in pb.Call.DESCRIPTOR.fields}


def read_request(header: pb.Call, sink: Sink) -> Request:
    request = Request("", sink.decoded_size, sink.wire_size, sink.size)
    # Few fields are set, and reading each of the others would take longer than a small call's function does.
    for field, value in header.ListFields():
        setattr(request, _ATTRIBUTES[field], value)
    if (timeout := request.timeout) is not None:
        if not timeout >= 0:
            raise ProtocolError(f"a timeout of {timeout} seconds")
        request.timeout = timeout if 0 < timeout < math.inf else None
    released = sum(len(ref) + _FIELD_BYTES for ref in request.release) if request.release else 0
    if (frame_size := sink.wire_size - sink.size) > SMALL_MESSAGE_BYTES:
        tree_size = frame_size - released - sum(map(len, header.metadata.values()))
        request.size += growth_of(sink.payload.values, sink.payload.keywords, tree_size)
    request.size -= released
    return request
