import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cli.harness import serving

EXAMPLE = Path(__file__).parents[2] / "examples" / "embeddings"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def make_sentences():
    who = ["A cat", "The old pilot", "My neighbour", "Every baker in Zürich", "A robot"]
    does = ["paints", "repairs", "dreams of", "sells", "hides", "measures", "forgets", "photographs"]
    what = ["a boat", "the piano", "seven lamps", "東京", "a crème brûlée", "maps", "the moon", "tea", "a wall", "us"]
    when = ["", " today", " before dawn", " whenever it rains", " on the last Sunday of every second month"]
    sentences = [f"{a} {b} {c}{d}." for a, b, c, d in itertools.product(who, does, what, when)]
    sentences[1234] *= 50  # Past the tokenizer's limit.
    return sentences


def test_a_client_in_another_process_gets_what_the_local_call_gives(tmp_path):
    sentences = make_sentences()
    assert len(sentences) == 2000
    (tmp_path / "sentences.txt").write_text("\n".join(sentences), "utf-8")
    local = runpy.run_path(str(EXAMPLE / "app.py"))
    local["load_model"]()
    with serving(tmp_path, EXAMPLE / "app.py") as server:
        client = [sys.executable, EXAMPLE / "client.py", "--server", server.address]
        subprocess.run([*client, "sentences.txt", "--out", "vectors.npy"], cwd=tmp_path, check=True)
        samples = subprocess.run(client, check=True, stdout=subprocess.PIPE, text=True).stdout
    # Batches differ in their padding, and so in the order in which floats are added.
    expected = local["embed"](np.array(sentences))
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), expected, atol=1e-5, strict=True)
    assert samples.splitlines()[2].endswith("The cat dozes on the couch.")
