"""Each release's client works with today's server, and today's client refuses an older server clearly."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import packcall
from tests.support import ROOT

RELEASES = ["f1ded37", "08e73eb"]
HERE = Path(__file__).parent

pytestmark = pytest.mark.slow


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    archive = subprocess.run(["git", "archive", request.param, "client", "server"], cwd=ROOT, capture_output=True)
    if archive.returncode and not os.environ.get("CI"):
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    return tmp_path


def sources(root):
    return {"PYTHONPATH": os.pathsep.join([str(root / "client"), str(root / "server")])}


def test_a_released_client_works_with_todays_server(release, serve_process):
    server = serve_process(HERE / "served.py", "--lease-seconds", 2, env={"PACKCALL_TOKEN": "sesame"})
    command = [sys.executable, HERE / "calls.py", server.address]
    done = subprocess.run(command, env={**os.environ, **sources(release)}, capture_output=True, text=True)
    assert done.stdout.startswith(str(release)), done.stderr
    assert server.stop() == 0


def test_todays_client_says_to_upgrade_a_released_server(release, serve_process):
    server = serve_process(HERE / "served.py", env=sources(release))
    with packcall.connect(server.address) as client, pytest.raises(packcall.ProtocolError, match="upgrade") as caught:
        client.call("echo", 1)
    assert caught.value.ran is False
