import json
import threading

import numpy as np
import pytest

from packcall_server import current_call
from tests.cli.harness import failure, output


@pytest.fixture
def env(app, server):
    runs = []
    app.function("add")(lambda a, b: runs.append(1) or np.array([a + b, len(runs)]))

    @app.function
    def stuck():
        while not current_call().cancelled:
            threading.Event().wait(0.01)

    return {"PACKCALL_SERVER": server.address}


def test_spawn_show_and_wait(env, tmp_path):
    job_id = output("job", "spawn", "add", -1, "b=3", "--key", "k", env=env).strip()
    assert json.loads(output("job", "wait", job_id, "--json", env=env)) == [2, 1]
    assert json.loads(output("call", "add", -1, "b=3", "--key", "k", "--json", env=env)) == [2, 1]
    output("job", "wait", job_id, "--out", "sum.npy", env=env)
    assert np.load(tmp_path / "sum.npy").tolist() == [2, 1]
    assert json.loads(output("job", "show", job_id, "--json", env=env))["state"] == "done"
    assert "done" in output("job", "show", job_id, env=env)
    assert job_id in output("job", "list", env=env)
    assert output("job", "cancel", job_id, env=env) == "done\n"


@pytest.mark.slow
def test_cancel_and_timeouts(env):
    job_id = json.loads(output("job", "spawn", "stuck", "--json", env=env))["id"]
    assert "it goes on" in failure("job", "wait", job_id, "--timeout", 0.05, env=env)
    assert output("job", "cancel", job_id, env=env) == "cancelled\n"
    assert "Cancelled" in failure("job", "wait", job_id, env=env)
    job_id = output("job", "spawn", "stuck", "--job-timeout", 1, env=env)
    assert "DeadlineExceeded" in failure("job", "wait", job_id, env=env)


def test_mistakes_get_one_message(env):
    assert "NotFound" in failure("job", "show", "nope", env=env)
    assert "from 1 to 256 bytes" in failure("job", "spawn", "add", "--key", "", env=env)
