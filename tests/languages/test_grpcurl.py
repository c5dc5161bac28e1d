import json
import re
import subprocess

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def grpcurl(require, run, conformance_address):
    require("grpcurl")

    def grpcurl(method, **request):
        method = f"packcall.v1.PackcallService/{method}"
        return json.loads(run("grpcurl", "-plaintext", "-d", json.dumps(request), conformance_address, method))

    return grpcurl


def test_the_manuals_commands_print_what_it_shows(require, run, documented, conformance_address):
    require("grpcurl")
    [session] = documented("console")
    examples = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:[^$].*\n)*)", session, re.MULTILINE)
    assert len(examples) == 3
    for command, shown in examples:
        printed = run("sh", "-c", command.replace("127.0.0.1:50051", conformance_address))
        assert json.loads(printed) == json.loads(shown)


def test_the_manuals_values_are_what_it_says(grpcurl, pytestconfig):
    page = (pytestconfig.rootpath / "docs/other-languages.md").read_text()
    [table] = re.findall(r"^\| value \| JSON \|\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    for row in table.splitlines():
        meant, written = (re.findall("`(.*?)`", cell) for cell in row.split(" | "))
        for python, value in zip(meant, written, strict=True):
            seen = grpcurl("Call", function="describe", args=[json.loads(value)])["result"]["text"]
            assert seen == python.replace('"', "'")


def test_reflection_lists_the_services(require, run, conformance_address):
    require("grpcurl")
    services = run("grpcurl", "-plaintext", conformance_address, "list").split()
    assert {"packcall.v1.PackcallService", "grpc.health.v1.Health"} <= set(services)


def test_functions_are_listed(grpcurl):
    assert {"add", "echo", "Counter"} <= {function["name"] for function in grpcurl("ListFunctions")["functions"]}


def test_an_object_lives_until_it_is_released(grpcurl):
    made = grpcurl("Call", function="Counter", kwargs=[{"name": "tag", "value": {"text": "grpcurl"}}])
    ref, lease = made["result"]["ref"]["id"], made["lease"]
    counts = [grpcurl("Call", ref=ref, lease=lease, function="increment")["result"] for _ in range(2)]
    assert counts == [{"int64": "1"}, {"int64": "2"}]
    assert grpcurl("RenewLease", lease=lease) == {"lease_seconds": made["lease_seconds"]}
    grpcurl("Release", lease=lease, refs=[ref])
    with pytest.raises(AssertionError, match="FailedPrecondition"):
        grpcurl("Call", ref=ref, lease=lease, function="increment")


@pytest.mark.parametrize(
    ("call", "printed"),
    [
        ({"function": "ad"}, "NotFound.*add"),
        ({"function": "add", "args": [{"text": "1"}]}, "InvalidArgument.*expected int"),
        ({"function": "fail"}, "Unknown.*as asked"),
        ({"function": "count", "args": [{"int64": 1}]}, "Exchange"),
        ({"function": "arange", "args": [{"int64": 2 << 20}]}, "Exchange"),
    ],
)
def test_a_failure_is_a_status_that_explains_itself(require, conformance_address, call, printed):
    require("grpcurl")
    command = ["grpcurl", "-plaintext", "-d", json.dumps(call), conformance_address, "packcall.v1.PackcallService/Call"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0
    assert re.search(printed, done.stderr, re.DOTALL)
