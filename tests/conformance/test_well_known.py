"""The golden cases of the well-known types, sent to a real server as another language would."""

import grpc
import numpy as np
import pytest

import packcall
from packcall.v1.service_pb2 import CallRequest, CallResponse
from packcall.v1.value_pb2 import Value
from packcall_server import Registry, Server
from tests.conformance.golden import cases, serialize

STATUSES = {"UNSUPPORTED_VALUE": grpc.StatusCode.INVALID_ARGUMENT}


def clock(value, *date_fields):
    offset = value.utcoffset()
    return {
        "fields": [*date_fields, value.hour, value.minute, value.second, value.microsecond],
        "offset": None if offset is None else offset.total_seconds(),
        "zone": getattr(value.tzinfo, "key", None),
        "fold": bool(value.fold),
    }


def image(value):
    rows = [[value.getpixel((x, y)) for x in range(value.width)] for y in range(value.height)]
    return {"mode": value.mode, "rows": np.array(rows).tolist(), "palette": value.getpalette()}


def frame(value):
    columns = [
        [
            label,
            str(column.dtype),
            [None if absent else cell for cell, absent in zip(column, column.isna(), strict=True)],
        ]
        for label, column in value.items()
    ]
    return {"index": list(value.index), "columns": columns}


# For each type, the name of the class that arrives, and its meaning in README.md's form.
MEANINGS = {
    "int": ("int", str),
    "decimal": ("Decimal", str),
    "uuid": ("UUID", str),
    "path": ("PurePath", lambda value: list(value.parts)),
    "date": ("date", lambda value: [value.year, value.month, value.day]),
    "time": ("time", clock),
    "datetime": ("datetime", lambda value: clock(value, value.year, value.month, value.day)),
    "timedelta": ("timedelta", lambda value: value.total_seconds()),
    "set": ("set", sorted),
    "frozenset": ("frozenset", sorted),
    "slice": ("slice", lambda value: [value.start, value.stop, value.step]),
    "bytearray": ("bytearray", bytearray.hex),
    "missing": ("object", str),
    "objects": ("ndarray", np.ndarray.tolist),
    "datetime64": ("object", lambda value: np.datetime_as_string(value).tolist()),
    "timedelta64": ("ndarray", lambda value: list(map(str, value))),
    "records": ("ndarray", lambda value: {name: value[name].tolist() for name in value.dtype.names}),
    "image": ("Image", image),
    "jpeg": ("ndarray", np.ndarray.tolist),
    "table": ("Table", lambda value: value.to_pydict()),
    "record_batch": ("RecordBatch", lambda value: value.to_pydict()),
    "dataframe": ("DataFrame", frame),
    "scipy_sparse": ("object", lambda value: value.toarray().tolist()),
    "torch_sparse": ("Tensor", lambda value: value.to_dense().tolist()),
}


@pytest.fixture(scope="module")
def send():
    """Returns the value that the function saw, and the Value that it became again."""
    app, seen = Registry(), []
    app.function("echo")(lambda value: seen.append(value) or value)
    with Server(app, listen="127.0.0.1:0") as server, grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary(
            "/packcall.v1.PackcallService/Call", CallRequest.SerializeToString, CallResponse.FromString
        )

        def send(case):
            for library in case.get("needs", []):
                pytest.importorskip(library)
            response = call(CallRequest(function="echo", args=[wire_of(case)]), timeout=120)
            return seen.pop(), response.result

        yield send


def wire_of(case):
    return Value.FromString(serialize(case["wire"], Value))


@cases("well_known", lambda case: "means" in case)
def test_a_value_is_received_and_sent_again(case, send):
    value, returned = send(case)
    [(kind, expected)] = case["means"].items()
    class_name, meaning = MEANINGS[kind]
    assert class_name in [base.__name__ for base in type(value).__mro__] and type(value) is not packcall.Extension
    assert meaning(value) == expected
    assert case.get("receive_only") or returned == wire_of(case)


@cases("well_known", lambda case: "errors" in case)
def test_a_malformed_value_is_refused(case, send):
    with pytest.raises(grpc.RpcError, match=r"cannot read a packcall\.\w+ .* at args\[0\]") as raised:
        send(case)
    assert raised.value.code() in [STATUSES[error] for error in case["errors"]]
