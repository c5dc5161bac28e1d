"""A plain install, with no extras and no checkout in reach, serves and calls."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(folder, *command, exit_code=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return done.stdout + done.stderr


def wheel(folder):
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [built] = folder.glob("packcall-*.whl")
    return built


def git_address(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_address])
def test_the_demo_runs_from_an_install(tmp_path, source):
    python, packcall = tmp_path / "venv/bin/python", tmp_path / "venv/bin/packcall"
    run(tmp_path, sys.executable, "-m", "venv", "venv")
    run(tmp_path, python, "-m", "pip", "install", source(tmp_path))
    assert run(tmp_path, python, "-c", "import packcall; print(packcall.__file__)").startswith(str(tmp_path))
    assert run(tmp_path, packcall, "demo").endswith("All results are correct.\n")

    (tmp_path / "app.py").write_text("import packcall_server\napp = packcall_server.Registry()\n")
    serve_http = "serve", "app.py", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"
    assert "its `http` extra" in run(tmp_path, packcall, *serve_http, exit_code=1)

    (tmp_path / "model.onnx").touch()
    assert "its `onnx` extra" in run(tmp_path, packcall, "serve", "model.onnx", exit_code=1)
    assert "its `onnx` extra" in run(tmp_path, packcall, "call", "f", "--out", "y.pb", exit_code=1)
