"""examples/policy/fleet.py through a 100 Mbit/s link, which raw frames would overfill four times."""

import collections
import itertools
import re
import sys
import time

import pytest

from tests.support import ROOT, wait_until
from tests.support.network import Network

pytestmark = pytest.mark.slow
pytest.importorskip("PIL")

EXAMPLE = ROOT / "examples" / "policy"
SECONDS, CUT_SECONDS = 16, 5
HOSTS = {"floor": ["arm-1", "arm-2", "arm-3"], "corner": ["arm-4"]}


def test_four_robots_act_on_fresh_frames_and_one_comes_back_from_a_cut(tmp_path):
    logs = {host: tmp_path / f"{host}.log" for host in ("server", *HOSTS)}

    def start(host, *arguments):
        with open(logs[host], "w") as log:
            return network.start(host, sys.executable, *arguments, stdout=log, stderr=log)

    with Network() as network:
        address = network.add_host("server", rate="100mbit") + ":50051"
        start("server", "-m", "packcall_server", "serve", EXAMPLE / "app.py", "--listen", address, "--insecure")
        for host in HOSTS:
            network.add_host(host)
        wait_until(lambda: "listening on" in logs["server"].read_text(), 60)
        fleets = [
            start(host, EXAMPLE / "fleet.py", *robots, "--server", address, "--seconds", SECONDS)
            for host, robots in HOSTS.items()
        ]
        wait_until(lambda: logs["corner"].read_text().count("ms old") > 30, 60)
        network.plug("corner", False)
        time.sleep(CUT_SECONDS)
        network.plug("corner", True)
        statuses = [fleet.wait(60) for fleet in fleets]

    output = "".join(logs[host].read_text() for host in HOSTS)
    summaries = re.findall(r"^arm-\d: .*", output, re.MULTILINE)
    print(*summaries, sep="\n")
    assert statuses == [0, 0], output[-2000:]
    moments = collections.defaultdict(list)
    for moment, robot, _ in re.findall(r"([\d.]+) s  (\S+)  ([\d.]+) ms old", output):
        moments[robot].append(float(moment))
    gaps = {robot: max(b - a for a, b in itertools.pairwise(times)) for robot, times in moments.items()}
    assert gaps.pop("arm-4") > CUT_SECONDS - 0.5, "the cut did not reach it"
    assert len(gaps) == 3 and max(gaps.values()) < CUT_SECONDS - 0.5, "the cut held the others up"
    assert all(times[-1] > SECONDS - 4 for times in moments.values()), "one did not act to the end"
    reports = re.findall(r"(\S+): (\d+) actions, .* (\d+) blocks reached", output)
    assert {robot: int(count) for robot, count, _ in reports} == {robot: len(each) for robot, each in moments.items()}
    # On a starved machine, a robot rightly stands still for most of the time.
    assert all(int(blocks) > 0 for _, count, blocks in reports if int(count) > 30 * SECONDS / 2)
