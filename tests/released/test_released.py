"""Each release's client works with today's server, and today's client with each release's server."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import ROOT

RELEASES = ["f1ded37"]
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


@pytest.mark.parametrize("old_end", ["client", "server"])
def test_a_released_end_works_with_todays_other_end(release, serve_process, old_end):
    client_root, server_root = (release, ROOT) if old_end == "client" else (ROOT, release)
    environment = {**sources(server_root), "PACKCALL_TOKEN": "sesame"}
    server = serve_process(HERE / "served.py", "--lease-seconds", 2, env=environment)
    assert bool(server.direct_address) == (old_end == "client")
    command = [sys.executable, HERE / "calls.py", server.address]
    done = subprocess.run(command, env={**os.environ, **sources(client_root)}, capture_output=True, text=True)
    assert done.stdout.startswith(str(client_root)), done.stderr
    assert server.stop() == 0
