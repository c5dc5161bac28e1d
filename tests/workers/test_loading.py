"""What a worker imports, and which hooks it runs."""

import subprocess
import sys
import textwrap

import pytest

import packcall

SCRIPT = """
import os, sys, packcall
from packcall_server import Registry, Server
app = Registry()

@app.function(process=True)
def about():
    return os.getpid(), sys.argv[1:]

if {guard}:
    with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
        pid, words = client.call("about")
        print(pid != os.getpid(), *words)
"""


def run_script(tmp_path, guard):
    (tmp_path / "script.py").write_text(SCRIPT.format(guard=guard))
    command = [sys.executable, tmp_path / "script.py", "--scale", "5"]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_a_script_can_have_workers_which_see_its_arguments(tmp_path):
    outcome = run_script(tmp_path, "__name__ == '__main__'")
    assert (outcome.returncode, outcome.stdout, outcome.stderr) == (0, "True --scale 5\n", "")


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    outcome = run_script(tmp_path, "True")
    assert outcome.returncode == 1
    assert 'start the Server under `if __name__ == "__main__":`' in outcome.stderr


PROJECT = {
    "core": """
        from packcall_server import Registry
        app, state = Registry(), dict()
    """,
    "functions": """
        import os, core

        @core.app.function(process=True, concurrency=1)
        def weights(crash=False):
            return os.abort() if crash else core.state["runs"]
    """,
    "main": """
        import os, functions
        from core import app, state

        @app.init
        def load(argv):
            if argv and argv[-1].isdigit() and int(argv[-1]) != os.getpid():
                raise OSError("no room")
            state.setdefault("runs", []).append(argv.pop() if argv else "first")

        app.function("reload")(lambda word: app.run_init("load", [word]))
    """,
}


@pytest.fixture
def project(serve_process, tmp_path):
    for name, source in PROJECT.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
    return serve_process(tmp_path / "main.py")


def test_a_hook_from_another_module_runs_in_the_worker_and_so_does_its_last_rerun(project):
    with packcall.connect(project.address, timeout=60) as client:
        assert client.call("weights") == ["first"]
        client.call("reload", "second")
        assert client.call("weights") == client.call("weights") == ["first", "second"]
        client.call("reload", str(project.pid))
        with pytest.raises(packcall.Unavailable, match="did not run.*'load' raised OSError: no room"):
            client.call("weights")
        client.call("reload", "third")
        with pytest.raises(packcall.WorkerCrashed):
            client.call("weights", crash=True)
        assert client.call("weights") == ["first", "third"]
