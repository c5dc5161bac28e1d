"""The real openpi-client. It pins an old NumPy, so .ci/steps/openpi gives it a Python of its own."""

import os
import subprocess

import numpy as np
import pytest

PYTHON = os.environ.get("OPENPI_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="run .ci/steps/openpi")]

PRELUDE = """
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

port = int(sys.argv[1])
"""


def run_robots(web, script):
    command = [PYTHON, "-c", PRELUDE + script, web.address.rpartition(":")[2]]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60, env={"no_proxy": "*"})
    assert finished.returncode == 0, finished.stderr


def test_four_robots_share_the_batches_of_one_policy(serve_web, app):
    sizes = []

    @app.function(batch=4, batch_wait=5, rows="observations")
    def policy(observations: list[dict]) -> list[dict]:
        sizes.append(len(observations))
        states = np.stack([each["state"] + each["images"]["wrist"].max() for each in observations])
        chunks = states[:, None, :] + np.arange(2, dtype=np.float32)[:, None]
        return [{"actions": chunk, "for": each["prompt"]} for chunk, each in zip(chunks, observations, strict=True)]

    run_robots(
        serve_web(openpi="policy", token="secret"),
        """
def drive(number):
    policy = ActionChunkBroker(WebsocketClientPolicy("127.0.0.1", port, api_key="secret"), action_horizon=2)
    images = {name: np.full((224, 224, 3), number, np.uint8) for name in ("base", "wrist", "head")}
    for step in range(10):
        answer = policy.infer({"images": images, "state": np.full(7, step, np.float32), "prompt": f"task {number}"})
        assert (answer["for"], answer["actions"].dtype) == (f"task {number}", np.float32)
        assert answer["actions"].tolist() == [step + number] * 7

with ThreadPoolExecutor(4) as pool:
    list(pool.map(drive, range(4)))
""",
    )
    assert sizes.count(4) == 5


def test_an_object_has_metadata_and_state_and_its_error_is_raised(web, app):
    @app.object
    class Policy:
        steps = 0

        def metadata(self):
            return {"reset_pose": np.zeros(6)}

        def infer(self, observation):
            self.steps += 1
            return {"steps": self.steps, "inverse": 1 / int(observation["grip"])}

    run_robots(
        web,
        """
first, second = (WebsocketClientPolicy(f"ws://127.0.0.1:{port}/openpi/Policy") for _ in range(2))
assert first.get_server_metadata()["reset_pose"].shape == (6,)
assert [each.infer({"grip": np.uint8(1)})["steps"] for each in (first, first, second)] == [1, 2, 1]
try:
    first.infer({"grip": 0})
except RuntimeError as error:
    assert "ZeroDivisionError" in str(error)
else:
    sys.exit("no error")
""",
    )
