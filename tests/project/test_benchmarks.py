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


def test_a_target_on_rates_is_met_by_being_faster():
    seconds = {"packcall": 1.0, "flight-action": 40.0, "tvm": 0.5}
    figures = {(peer, "pairs"): Spread(each, each, each) for peer, each in seconds.items()}
    flight, tvm = report.targets([Result(ROWS["map"], figures)]).splitlines()[-2:]
    assert flight.endswith("| ≥ 33× | 40.0× | met |")
    assert tvm.endswith("| > 1× | 0.500× | **missed** |")
