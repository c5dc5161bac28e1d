"""That the benchmarks run and judge rightly. Nothing here depends on how fast anything is."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import report
from benchmarks.measure import Result, Spread
from benchmarks.rows import ROWS
from benchmarks.workloads import Echo, Session, WrongResult


@pytest.mark.slow
def test_a_row_runs_in_real_processes_with_the_chosen_peers():
    command = [sys.executable, "-m", "benchmarks", "--only", "add", "packcall-tcp", "grpcio", "--rounds", "1"]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, stdout=subprocess.PIPE).stdout.decode()
    assert re.findall(r"^\| (\S+) \| [\d.,]+ [µm]?s \|$", output, re.MULTILINE) == ["packcall-tcp", "grpcio"]
    assert re.search(r"Flight's .* \| not run \|", output)


def test_an_echo_that_repeats_an_earlier_answer_is_caught():
    answers = []

    def stale_echo(array):
        answers.append(array.copy())
        return answers[0]

    session = Session(lambda: SimpleNamespace(echo=stale_echo), server_pid=0)
    with pytest.raises(WrongResult):
        Echo("echo", 8192, calls=1).turn(session)


def test_a_target_bounds_a_ratio_or_a_figure():
    def judged(row, seconds):
        figures = {figure: Spread(each, each, each) for figure, each in seconds.items()}
        return report.targets([Result(ROWS[row], figures)]).splitlines()[4:]

    tcp, aio, _ = judged("add", {("packcall-tcp", "add"): 2.0, ("packcall-aio", "add"): 5.0, ("zmq", "add"): 2.0})
    assert tcp.endswith("| ≤ 1.10× | 1.00× | met |") and aio.endswith("| ≤ 2.00× | 2.50× | **missed** |")
    lane, _ = judged("recovery", {("packcall-tcp", "answered again after"): 0.25})
    assert lane.endswith("| ≤ 3.00 s | 250 ms | met |")
