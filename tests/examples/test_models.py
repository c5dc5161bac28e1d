"""The examples that serve other libraries' objects as they are. `make test-models` installs those, and runs these."""

import re
import runpy

import numpy as np
import pytest

import packcall
from tests.calls.test_examples import run_client
from tests.support import ROOT, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def assert_same_verdicts(remote, local):
    """Padding changes the order in which floats are added."""
    assert [each["label"] for each in remote] == [each["label"] for each in local]
    assert [each["score"] for each in remote] == pytest.approx([each["score"] for each in local], abs=1e-4)


def test_pipelines_give_what_they_give_locally(serve, tmp_path):
    pytest.importorskip("transformers")
    from PIL import Image

    local = runpy.run_path(str(ROOT / "examples/pipelines/app.py"))
    sentiment, classify, sizes = local["sentiment"], local["classify"], []
    sentiment.model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output.logits)))
    server = serve(local["app"])
    texts = [
        f"The {thing} was {how}." for thing in ("film", "crème brûlée", "trip") for how in ("great", "so very dull")
    ]
    fractal = Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))
    images = [fractal, noise, noise.convert("P"), noise.convert("RGBA")]

    with packcall.connect(server.address) as client:
        remote = [future.result() for future in [client.function("sentiment").submit([text]) for text in texts * 3]]
        assert max(sizes) > 1
        assert_same_verdicts([verdict for [verdict] in remote], [sentiment(text)[0] for text in texts] * 3)
        assert_same_verdicts(client.call("sentiment", texts[:1], top_k=None)[0], sentiment(texts[0], top_k=None))
        for image, future in [(image, client.function("classify").submit([image])) for image in images]:
            assert_same_verdicts(future.result()[0], classify(image))

    fractal.save(tmp_path / "fractal.png")
    lines = run_client("pipelines", server, tmp_path / "fractal.png").splitlines()
    assert [line.split()[0] for line in lines[:3]] == ["POSITIVE", "NEGATIVE", "POSITIVE"]
    assert lines[3].startswith(classify(fractal)[0]["label"])


def test_each_forked_worker_steps_its_own_environment(serve_process):
    gymnasium = pytest.importorskip("gymnasium")
    server = serve_process("examples/environments/app.py")
    rewards = re.findall(r"a reward of (\d+)", run_client("environments", server, "--workers", "3"))
    episode = runpy.run_path(str(ROOT / "examples/environments/client.py"))["episode"]
    assert list(map(float, rewards)) == [episode(gymnasium.make("CartPole-v1"), seed) for seed in range(3)]
    assert len(set(rewards)) > 1, "equal rewards would not show that the environments are apart"
    with packcall.connect(server.address) as client:
        wait_until(lambda: client.status().refs == 0)
