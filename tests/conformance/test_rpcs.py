"""The dialogues of rpcs.json, spoken with bare grpcio."""

import json
import re

import grpc
import pytest
from google.protobuf import json_format, message_factory

from packcall.v1 import error_pb2, service_pb2
from packcall_server import Server, conformance
from tests.conformance.golden import cases

SERVICE = service_pb2.DESCRIPTOR.services_by_name["PackcallService"]


@pytest.fixture(scope="module")
def channel():
    with Server(conformance.app, listen="127.0.0.1:0") as server, grpc.insecure_channel(server.address) as channel:
        yield channel


def holds(actual, expected, variables):
    if isinstance(expected, dict):
        return all(key in actual and holds(actual[key], each, variables) for key, each in expected.items())
    if isinstance(expected, list):
        rest = iter(actual)
        return all(any(holds(other, each, variables) for other in rest) for each in expected)
    if isinstance(expected, str) and expected.startswith("$"):
        expected = variables.setdefault(expected, actual)
    return actual == expected


@cases("rpcs")
def test_the_server_answers(case, channel):
    variables = {}
    for step in case["steps"]:
        method = SERVICE.methods_by_name[step["rpc"]]
        Request, Response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        text = re.sub(r"\$\w+", lambda name: variables[name[0]], json.dumps(step["request"]))
        rpc = channel.unary_unary(f"/{SERVICE.full_name}/{method.name}", None, Response.FromString)
        answer = rpc.future(json_format.Parse(text, Request()).SerializeToString(), 60)
        if "errors" in step:
            assert answer.exception(), step
            error = error_pb2.Error.FromString(dict(answer.trailing_metadata())["packcall-error-bin"])
            assert error_pb2.ErrorCode.Name(error.code).removeprefix("ERROR_CODE_") in step["errors"]
        else:
            response = json_format.MessageToDict(answer.result())
            assert holds(response, step["response"], variables), (step, response)
