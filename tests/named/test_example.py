import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*words):
    finished = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True, timeout=850)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_distilgpt2_is_trained_while_three_replicas_generate():
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    printed = run("examples/weights/train.py", "--steps", "3")
    rows = re.findall(r"sent ([\d,]+) bytes of ([\d,]+) to each of (\d)", printed)
    shares = [int(sent.replace(",", "")) / int(size.replace(",", "")) for sent, size, _ in rows]
    assert [count for _, _, count in rows] == list("3322") and shares[0] >= 1 and max(shares[1:]) < 0.02
    assert "came back on version 4" in printed and "\n0 saw mixed weights" in printed


def test_a_training_job_goes_on_from_its_checkpoint_after_a_drain():
    pytest.importorskip("torch"), pytest.importorskip("transformers")
    before, after = (
        [int(step) for step in re.findall(r"^step (\d+): loss", part, re.M)]
        for part in run("examples/weights/resume.py").split("draining")
    )
    assert before and after and before[-1] < after[0] and after[-1] >= before[-1] + 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_benchmark_runs():
    printed = run("-m", "benchmarks.named", "--mib", "16", "--rounds", "1", "--only", "full", "cut", "memory")
    assert len(re.findall(r"\| (met|MISSED) \|", printed)) == 3
