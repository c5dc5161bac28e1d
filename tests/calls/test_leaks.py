import json
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture(params=["blocking", "asyncio"])
def run(request, serve_process):
    server = serve_process(ROOT / "tests/calls/served.py")

    def run_scenario(scenario, count):
        arguments = [scenario, request.param, server.address, str(server.pid), str(count)]
        command = [sys.executable, "-m", "tests.calls.leaks", *arguments]
        finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=170)
        assert (finished.returncode, finished.stderr) == (0, "")
        return json.loads(finished.stdout)

    return run_scenario


def test_refs_dropped_in_cycles_neither_hang_nor_leak(run):
    assert run("refs_in_cycles", 10_000) == {"seen": 10_000, "stored_bytes": 0}


def test_with_the_collector_off_memory_and_threads_stay_flat_on_both_ends(run):
    growth = run("calls_without_collector", 1000)
    # One kind of call that kept its argument would take 2,000 MiB, or 250 threads.
    assert max(growth["client MiB"], growth["server MiB"]) < 100, growth
    assert max(growth["client threads"], growth["server threads"]) < 10, growth
