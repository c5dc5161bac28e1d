"""`packcall serve --reload`."""

import inspect
import os
import signal
import sys

import psutil
import pytest

import packcall
from tests.cli.harness import PATIENCE, failure, serving
from tests.support import wait_until

APP = """
import pathlib, time
from lib import helper
from packcall_server import Registry
app = Registry()

@app.function
def answer():
    return helper.ANSWER

@app.function
def slowly():
    print("call began")
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    return helper.ANSWER
"""
IN_A_WORKER = """
from packcall_server import Registry
app = Registry()

@app.function(process=True)
def answer():
    from lib import helper
    return helper.ANSWER
"""


@pytest.fixture
def helper(tmp_path):
    pytest.importorskip("watchfiles")
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/helper.py").write_text("ANSWER = 1")
    return tmp_path / "lib/helper.py"


def comes_to_give(client, expected, *call):
    def gives():
        try:
            return client.call(*call or ["answer"]) == expected
        except packcall.Unavailable:
            return False

    return wait_until(gives, PATIENCE)


def have_ended(processes):
    return not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes)


@pytest.mark.slow
def test_an_edit_goes_live_after_running_calls_and_on_the_same_port(tmp_path, helper):
    environment = {"PYTHONDONTWRITEBYTECODE": ""}
    with serving(tmp_path, "app.py", "--reload", env=environment) as server, packcall.connect(server.address) as client:
        running = client.function("slowly").submit()
        server.wait_for("call began")
        # Of the same size and second, so Python would trust its bytecode.
        written = helper.stat().st_mtime_ns
        helper.write_text("ANSWER = 2")
        os.utime(helper, ns=(written, written ^ 1))
        server.wait_for("helper.py changed")
        (tmp_path / "go").touch()
        assert running.result(PATIENCE) == 1
        assert comes_to_give(client, 2)
        children = psutil.Process(server.process.pid).children()
        server.process.terminate()
        assert server.exit_code() == 0
        assert have_ended(children)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_broken_app_is_shown_and_the_next_save_recovers(tmp_path, helper):
    helper.write_text("ANSWER = (")
    with serving(tmp_path, "app.py", "--reload") as server:
        server.wait_for(r"(?s)helper.py.*SyntaxError.*the server is down")
        helper.write_text("from lib.new import ANSWER")
        server.wait_for(r"(?s)No module named 'lib.new'.*the server is down")
        helper.with_name("new.py").write_text("ANSWER = 3")
        with packcall.connect(server.address) as client:
            assert client.call("answer") == 3
            # As editors save.
            helper.with_suffix(".tmp").write_text("ANSWER = 4")
            helper.with_suffix(".tmp").replace(helper)
            assert comes_to_give(client, 4)
        with packcall.connect(server.address, wait=PATIENCE) as client:
            answer = client.function("answer")
            assert str(inspect.signature(answer)) == "()"
            (tmp_path / "app.py").write_text(APP.replace("def answer()", "def answer(scale=1)") + "helper.ANSWER = 5")
            wait_until(lambda: answer() == 5, PATIENCE)
            assert str(inspect.signature(answer)) == "(scale=1)"
        children = psutil.Process(server.process.pid).children()
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: have_ended(children), PATIENCE)


@pytest.mark.slow
def test_a_module_that_only_a_worker_imports_is_watched(tmp_path, helper):
    (tmp_path / "app.py").write_text(IN_A_WORKER)
    with serving(tmp_path, "app.py", "--reload") as server, packcall.connect(server.address) as client:
        assert client.call("answer") == 1
        helper.write_text("ANSWER = 22")
        assert comes_to_give(client, 22)


@pytest.mark.slow
def test_a_model_is_watched(tmp_path, helper):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")

    def save(operator):
        text = f'<ir_version: 8, opset_import: ["" : 17]> g (int64[1] x) => (int64[1] y) {{ y = {operator}(x) }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / "lib/model.onnx")

    save("Identity")
    with serving(tmp_path, "lib/model.onnx", "--reload") as server, packcall.connect(server.address) as client:
        assert client.call("model", [5]) == {"y": 5}
        save("Neg")
        assert comes_to_give(client, {"y": -5}, "model", [5])


@pytest.mark.slow
def test_sighup_reaches_the_server(tmp_path, helper):
    (tmp_path / "token").write_text("secret")
    with serving(tmp_path, "app.py", "--reload", "--token-file", "token") as server:
        assert server.address
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("read the tokens again")


def test_without_the_watcher_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "watchfiles", None)
    monkeypatch.delitem(sys.modules, "packcall_server._cli.reload.supervisor", raising=False)
    assert "pip install watchfiles" in failure("serve", "app.py", "--reload")
