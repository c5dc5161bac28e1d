"""Run clients against servers while faults come. Fail on a wrong result, a hang, an error with no cause, or growth."""

import argparse
import collections
import dataclasses
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time

import psutil

import packcall
from tests.soak.clients import HANG_SECONDS
from tests.soak.rig import Rig
from tests.support import MIB, ROOT, wait_until

FOLDER = ROOT / "build" / "soak"
# A client learns that a link is back at its next attempt to connect.
AFTERMATH_SECONDS = 5
# How far the last third's median may pass the middle third's: a share, and an amount for the noise of a short run.
GROWTH = {"MiB": (0.10, 16), "threads": (0.10, 16), "descriptors": (0.10, 24)}
LONG_RUN_SECONDS = 180


def usage(pid):
    """Shared mappings come and go with the clients, so memory is what is the process's own."""
    process = psutil.Process(pid)
    memory = process.memory_info()
    own = memory.rss - getattr(memory, "shared", 0)
    return {"MiB": own / MIB, "threads": process.num_threads(), "descriptors": process.num_fds()}


def run(rig, seconds):
    """Return the samples of the two processes that live throughout."""
    rig.start()
    wait_until(lambda: all(process.progress["done"] for process in rig.clients), 120)
    samples = {"server": [], "clients": []}
    is_over = threading.Event()

    def sample():
        while not is_over.wait(0.5):
            samples["server"].append(usage(rig.servers[0].pid))
            samples["clients"].append(usage(rig.clients[0].pid))

    threading.Thread(target=sample, daemon=True).start()
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, seconds / 20, rig.lease_seconds))
        rig.deal_fault()
        done = sum(sum(process.progress["done"].values()) for process in rig.all_clients)
        print(f"{seconds - left:4.0f} s  {done:7} operations  {rig.faults[-1][0]}", flush=True)
    is_over.set()
    return samples


def check_ending(rig):
    for process in rig.clients:
        process.process.stdin.close()
    for process in rig.clients:
        try:
            process.wait(HANG_SECONDS + 30)
        except subprocess.TimeoutExpired:
            yield "a process of clients did not exit"
    for process in rig.all_clients:
        if process.process.returncode and not process.was_killed:
            yield f"a process of clients exited with {process.process.returncode}"
    for server in rig.servers:
        with packcall.connect(server.address, timeout=30) as client:
            client.call("hang_up")  # They are each other's clients too.
    for server in rig.servers:
        with packcall.connect(server.address, timeout=30) as client:
            try:
                wait_until(lambda: not any(dataclasses.astuple(client.status())[1:]), 4 * rig.lease_seconds)
            except AssertionError:
                yield f"with every client gone, a server still has {client.status()}"
        if status := server.stop():
            yield f"a server exited with {status} on SIGTERM"
    for log in sorted(rig.folder.glob("server-*.log")):
        yield from (f"{log.name}: {line}" for line in re.findall(r"(?m)^\S+ (?:ERROR|CRITICAL) .*", log.read_text()))
    if "Traceback" in (rig.folder / "clients.log").read_text():
        yield "clients.log has a traceback"


def check_reports(rig):
    reports = [report for process in rig.all_clients for report in process.reports]
    runs = collections.Counter(rig.journal.read_text().split())
    yield from (f"the call {name} ran {count} times" for name, count in runs.items() if count > 1)
    for report in reports:
        if report["kind"] == "wrong":
            yield report["text"]
        elif report["kind"] == "once" and runs[report["name"]] != report["runs"]:
            yield f"the call {report['name']} ran {runs[report['name']]} times; its caller was told {report['runs']}"
        elif report["kind"] == "error" and not has_cause(report, rig.faults):
            yield f"{report['error']} with no fault to cause it: {report['text']}"
    done = sum((collections.Counter(process.progress["done"]) for process in rig.all_clients), collections.Counter())
    checked = sum(process.progress["bytes"] for process in rig.all_clients)
    errors = collections.Counter(report["error"] for report in reports if report["kind"] == "error")
    print(f"\n{done.total()} operations, {checked / MIB:.0f} MiB of tensors checked: {dict(done)}")
    print(f"faults: {dict(collections.Counter(name for name, _, _ in rig.faults))}\nerrors: {dict(errors)}")
    yield from (f"no call went {way}" for way in ("on direct", "on grpc") if not done[way])
    if errors.total() > done.total() / 4:
        yield "over a fifth of the operations failed"


def has_cause(error, faults):
    """Killed clients harm nobody else, and a clean restart leaves no outcome unknown."""
    harmless = {"kill_clients", "restart_server"} if error["error"] == "OutcomeUnknown" else {"kill_clients"}
    return any(
        name not in harmless and error["ended"] >= began and error["began"] <= ended + AFTERMATH_SECONDS
        for name, began, ended in faults
    )


def check_growth(samples, seconds):
    # A short run is still filling its pools, so it can show only a gross leak.
    slack = 1 if seconds >= LONG_RUN_SECONDS else 4
    for who, series in samples.items():
        third = len(series) // 3
        for unit, (share, amount) in GROWTH.items():
            first, middle, last = (statistics.median(s[unit] for s in series[i * third :][:third]) for i in range(3))
            peak = max(sample[unit] for sample in series)
            print(f"{who}, {unit}: {first:.0f}, {middle:.0f}, {last:.0f} (median of each third); peak {peak:.0f}")
            if last > middle * (1 + share) + amount * slack:
                yield f"{who}: {unit} grew from {middle:.0f} to {last:.0f}"


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rate", type=float, default=150, help="operations a second in all, if they took no time")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    with Rig(FOLDER, options.clients, options.rate, options.seed) as rig:
        samples = run(rig, options.seconds)
        problems = [*rig.problems, *check_ending(rig), *check_reports(rig), *check_growth(samples, options.seconds)]
    for problem, count in collections.Counter(problems).most_common(30):
        print(f"FAILED ({count} times): {problem}")
    print(f"{len(problems)} problems; the logs are in {FOLDER.relative_to(ROOT)}" if problems else "passed")
    return bool(problems)


sys.exit(main())
