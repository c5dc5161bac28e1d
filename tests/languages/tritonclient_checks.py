"""Unmodified tritonclient against `packcall serve packcall_server.conformance`, at $ADDRESS.

test_tritonclient.py runs this in an environment of its own, since tritonclient pins protobuf.
"""

import asyncio
import hashlib
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

NUMBERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "f2", "f4", "f8"]


@pytest.fixture
def client():
    with triton.InferenceServerClient(os.environ["ADDRESS"]) as client:
        yield client


def inputs(**values):
    arrays = {name: np.asarray(value) for name, value in values.items()}
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("add") and client.is_model_ready("add", "1") and not client.is_model_ready("ad")
    assert client.get_server_metadata().name == "packcall"
    model = client.get_model_metadata("add")
    described = [(each.name, each.datatype) for each in (*model.inputs, *model.outputs)]
    assert described == [("a", "INT64"), ("b", "INT64"), ("output", "INT64")]


def test_the_config(client):
    assert client.get_model_config("sleep", as_json=True)["config"]["input"] == [
        {"name": "seconds", "data_type": "TYPE_FP64"},
        {"name": "tag", "data_type": "TYPE_STRING", "optional": True},
    ]
    [output] = client.get_model_config("scale").config.output
    assert (output.name, output.dims) == ("output", [-1])


def test_a_requests_parameters_are_keywords(client):
    assert client.infer("add", inputs(a=1), parameters={"b": 10, "other": "x"}, priority=1).as_numpy("output") == 11


@pytest.mark.parametrize("dtype", [*NUMBERS, ml_dtypes.bfloat16])
def test_numbers_come_back(client, dtype):
    x = np.arange(24).reshape(2, 3, 4).astype(dtype)
    np.testing.assert_array_equal(client.infer("echo", inputs(value=x)).as_numpy("output"), x, strict=True)
    assert np.dtype(dtype).name in client.infer("describe", inputs(value=x[:0])).as_numpy("output").item().decode()


def test_bytes_come_back_and_feed_text(client):
    x = np.array([[b"", b"a\0"], [b"\xff", "é".encode()]], object)
    np.testing.assert_array_equal(client.infer("echo", inputs(value=x)).as_numpy("output"), x, strict=True)
    result = client.infer("arange", inputs(size=[3], dtype=np.array(["float16"], object))).as_numpy("output")
    np.testing.assert_array_equal(result, np.arange(3, dtype=np.float16), strict=True)


def test_an_input_of_100_mb(client):
    x = np.random.default_rng(0).random((100, 1 << 18), np.float32)
    digest = client.infer("sha256", inputs(x=x)).as_numpy("output").item()
    assert digest.decode() == hashlib.sha256(x).hexdigest()
    assert np.array_equal(client.infer("scale", inputs(x=x, factor=0.5)).as_numpy("output"), x * 0.5)


def test_requested_outputs_and_the_id(client):
    result = client.infer("add", inputs(a=2, b=[3]), outputs=[triton.InferRequestedOutput("output")], request_id="r")
    assert (result.as_numpy("output"), result.get_response().id) == (5, "r")


def test_errors_say_what_is_wrong(client):
    shared = triton.InferInput("value", [1], "FP32")
    shared.set_shared_memory("region", 4)
    top = [triton.InferRequestedOutput("output", class_count=3)]
    for action, message in [
        (lambda: client.infer("ad", []), 'NOT_FOUND.*"add"'),
        (lambda: client.infer("add", inputs(a=0.5)), "INVALID_ARGUMENT.*expected int"),
        (lambda: client.infer("fail", []), "UNKNOWN.*ConformanceError: as asked"),
        (lambda: client.infer("sleep", inputs(seconds=60), client_timeout=0.2), "DEADLINE_EXCEEDED"),
        (lambda: client.infer("echo", [shared]), "shared memory"),
        (lambda: client.infer("echo", inputs(value=[1.0]), outputs=top), "classification"),
        (lambda: client.infer("echo", inputs(value=[1.0]), sequence_id=5), "sequences"),
        (lambda: client.get_inference_statistics("add"), "UNIMPLEMENTED"),
    ]:
        with pytest.raises(InferenceServerException, match=message):
            action()


def test_the_asyncio_client():
    async def add():
        async with tritonclient.grpc.aio.InferenceServerClient(os.environ["ADDRESS"]) as client:
            return (await client.infer("add", inputs(a=1))).as_numpy("output")

    assert asyncio.run(add()) == 2


@pytest.mark.parametrize("modules", ["tritonclient.grpc, packcall_server", "packcall_server, tritonclient.grpc"])
def test_both_import_and_work_in_one_process(modules):
    script = f"""
import {modules}
with packcall_server.Server(packcall_server.Registry(), listen="127.0.0.1:0") as server:
    print(tritonclient.grpc.InferenceServerClient(server.address).get_server_metadata().name)
"""
    assert subprocess.check_output([sys.executable, "-W", "error", "-c", script], text=True) == "packcall\n"
