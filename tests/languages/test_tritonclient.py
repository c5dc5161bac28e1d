"""The Open Inference Protocol, with clients that have their own copy of it or none."""

import json
import os
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def python(pytestconfig, run):
    """That of an environment with tritonclient and packcall."""
    environment = pytestconfig.rootpath / "build/tritonclient"
    python = environment / "bin/python"
    if not python.exists():
        run(sys.executable, "-m", "venv", environment)
    run(python, "-m", "pip", "install", "--quiet", "tritonclient[grpc]", "pytest", "--editable", pytestconfig.rootpath)
    return python


@pytest.mark.timeout(600)
def test_unmodified_tritonclient(python, run, conformance_address):
    checks = Path(__file__).with_name("tritonclient_checks.py")
    options = ["--noconftest", "--config-file", os.devnull, "-p", "no:cacheprovider"]
    run(python, "-m", "pytest", *options, checks, env={**os.environ, "ADDRESS": conformance_address})


def test_grpcurl_infers_by_reflection(require, run, conformance_address):
    require("grpcurl")
    service = "inference.GRPCInferenceService"
    assert "rpc ModelInfer" in run("grpcurl", "-plaintext", conformance_address, "describe", f"{service}.ModelInfer")
    assert json.loads(run("grpcurl", "-plaintext", conformance_address, f"{service}/ServerLive")) == {"live": True}
    a = {"name": "a", "datatype": "INT32", "shape": [1], "contents": {"int_contents": [41]}}
    request = json.dumps({"model_name": "add", "inputs": [a]})
    response = json.loads(run("grpcurl", "-plaintext", "-d", request, conformance_address, f"{service}/ModelInfer"))
    assert response["outputs"] == [{"name": "output", "datatype": "INT64"}]
    assert response["rawOutputContents"] == ["KgAAAAAAAAA="]
