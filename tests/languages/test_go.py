import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_the_example_calls_fails_streams_and_iterates(require, run, pytestconfig, conformance_address):
    require("make", "go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc")
    example = pytestconfig.rootpath / "examples/go"
    run("make", "--directory", example)
    assert run(example / "build/client", conformance_address).splitlines() == [
        "add(1, 2) = 3",
        "fail() raised ConformanceError: as asked",
        "scale() gave 64 MiB, which end in 33554430",
        "count(3) gave [0 1 2]",
    ]
