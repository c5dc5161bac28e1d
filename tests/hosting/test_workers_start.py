"""What a new worker runs, where, and what happens if it cannot."""

import subprocess
import sys
import textwrap

import pytest

import packcall
from tests.cli.harness import PATIENCE, serving
from tests.support import wait_until

HEADER = """
import logging, os, subprocess, sys, time
import packcall
from packcall_server import Registry, Server
app = Registry()
IN_WORKER = os.environ.setdefault("FIRST_PID", str(os.getpid())) != str(os.getpid())
"""


@pytest.fixture
def write(tmp_path):
    return lambda body, name="app.py": (tmp_path / name).write_text(HEADER + textwrap.dedent(body))


def run_script(folder, name="app.py"):
    return subprocess.run([sys.executable, name], cwd=folder, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.slow
def test_a_replacement_runs_the_same_source_in_the_same_surroundings(tmp_path, write):
    body = """
        import eager
        os.chdir("data")

        @app.function(process=True, concurrency=1)
        def about(crash=False):
            import lazy
            return os.abort() if crash else ("old", eager.WORD, lazy.WORD, os.getcwd(), os.environ.get("LATER"))

        @app.function
        def meddle():
            os.chdir("/")
            os.environ["LATER"] = "set"
    """
    (tmp_path / "data").mkdir()
    write(body)
    for name in ("eager.py", "lazy.py"):
        (tmp_path / name).write_text("WORD = 'old'")
    expected = ("old", "old", "old", str(tmp_path / "data"), None)
    with serving(tmp_path, "app.py") as server, packcall.connect(server.address, timeout=PATIENCE) as client:
        assert client.call("about") == expected
        client.call("meddle")
        write(body.replace("old", "edited"))
        for name in ("eager.py", "lazy.py"):
            (tmp_path / name).write_text("WORD = (")
        with pytest.raises(packcall.WorkerCrashed):
            client.call("about", crash=True)
        assert client.call("about") == expected
        server.wait_for("WARNING .*lazy.py changed on disk")


@pytest.mark.slow
def test_a_replacement_keeps_an_editable_installs_source_and_tells_of_another_loaders(tmp_path, write):
    write("""
        from importlib import machinery, util

        class Editable:
            def find_spec(self, name, path, target=None):
                return util.spec_from_file_location(name, "project/own.py") if name == "own" else None

        sys.meta_path.append(Editable())
        import own

        spec = util.spec_from_file_location("plugin", "project/plugin.py")
        spec.loader.exec_module(plugin := sys.modules.setdefault("plugin", util.module_from_spec(spec)))

        @app.function(process=True, concurrency=1)
        def about(crash=False):
            is_untouched = machinery.SourceFileLoader.get_code.__module__.endswith("_external")
            return os.abort() if crash else (own.WORD, plugin.WORD, is_untouched)
    """)
    (tmp_path / "project").mkdir()
    files = [tmp_path / "project" / name for name in ("own.py", "plugin.py")]
    for file in files:
        file.write_text("WORD = 'old'")
    with serving(tmp_path, "app.py") as server, packcall.connect(server.address, timeout=PATIENCE) as client:
        for file in files:
            file.write_text("WORD = 'edited'")
        with pytest.raises(packcall.WorkerCrashed):
            client.call("about", crash=True)
        assert client.call("about") == ("old", "edited", True)
        server.wait_for("WARNING .*plugin.py changed on disk")


@pytest.mark.slow
def test_a_slow_first_call_gets_its_worker_warm_in_the_end(tmp_path, write):
    write("""
        import functools

        @app.function(process=True, concurrency=1)
        @functools.cache
        def compiled():
            # The first run never ends, so a worker is killed however late that comes.
            is_first = not os.path.exists("tried")
            open("tried", "w").close()
            time.sleep(1000 if is_first else 1.5)
            return True
    """)

    def works():
        try:
            return client.function("compiled").options(timeout=0.3)()
        except packcall.DeadlineExceeded:
            return False

    with serving(tmp_path, "app.py") as server, packcall.connect(server.address) as client:
        wait_until(works, PATIENCE)
        server.wait_for("killed by SIGKILL")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("raise OSError('no room')", "OSError: no room"),
        ("sys.exit('needs a GPU')", "needs a GPU"),
        ("os.abort()", "killed by SIGABRT"),
        ("os._exit(0)", "exited with status 0"),
        ("os.fork() and os._exit(4); time.sleep(1000)", "exited with status 4"),
        ("os.closerange(3, 1000); time.sleep(1000)", "killed by SIGKILL"),
    ],
)
def test_a_worker_that_cannot_start_fails_the_start_with_the_reason(tmp_path, write, trouble, reason):
    write(f"""
        @app.function(process=True)
        def work(): ...

        if IN_WORKER:
            {trouble}
    """)
    with serving(tmp_path, "app.py") as server:
        assert server.exit_code() == 1
        assert reason in server.log.partition("Error: a worker process could not start")[2]
        assert "listening on" not in server.log


@pytest.mark.parametrize("executable", ["/no/such/python", "nul\0byte", None])
def test_an_interpreter_that_cannot_be_run_fails_the_start(app, serve, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    app.function(process=True)(textwrap.dedent)
    with pytest.raises(packcall.Unavailable, match=r"could not start: \w+Error"):
        serve()


@pytest.mark.slow
def test_a_scripts_worker_has_its_pools_and_logs_and_not_its_working_directory(tmp_path, write):
    (tmp_path / "bin").mkdir()
    (tmp_path / "secrets.py").write_text("raise ImportError('not the standard module')")
    write(
        """
        import multiprocessing
        log = logging.getLogger("model")
        log.addHandler(logging.FileHandler("model.log"))

        def square(number):
            return number * number

        @app.function(process=True)
        def work():
            log.info("once")
            log.debug("never")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(square, [3])

        if __name__ == "__main__":
            logging.basicConfig(format="mine: %(message)s")
            log.setLevel("INFO")
            with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
                print(client.call("work"))
        """,
        "bin/app.py",
    )
    outcome = run_script(tmp_path, "bin/app.py")
    assert (outcome.returncode, outcome.stdout, outcome.stderr) == (0, "[9]\n", "mine: once\n")
    assert (tmp_path / "model.log").read_text() == "once\n"


@pytest.mark.slow
def test_neither_a_close_that_hangs_nor_a_constructors_callback_wedges_a_worker(tmp_path, write):
    write("""
        from packcall_server._dispatch import closing
        closing._HUNG_SECONDS = 0.2

        @app.object(process=True, concurrency=2)
        class Model:
            def __init__(self, callback=lambda: None):
                callback()

            def ping(self):
                return "pong"

            def close(self):
                print("closing")
                time.sleep(1000)
    """)
    with serving(tmp_path, "app.py") as server, packcall.connect(server.address, timeout=PATIENCE) as client:
        one_in_each = [client.call("Model") for _ in range(2)]
        with pytest.raises(packcall.RemoteError, match=r"Model\.ping would deadlock"):
            client.call("Model", lambda: [model.ping() for model in one_in_each])
        client.call("Model").close()
        server.wait_for("closing")
        assert [model.ping() for model in one_in_each] == ["pong", "pong"]
