"""Reports and logs of jobs."""

import fcntl
import logging
import os
import pty
import struct
import subprocess
import sys
import termios
import time

import pytest

import packcall
from packcall_server import current_call
from tests.calls.either import got
from tests.support import wait_until


@pytest.fixture(autouse=True)
def functions(app, latch):
    @app.function
    def train(steps, pause=0.0, holds=False):
        for step in range(1, steps + 1):
            print(f"step {step}")
            current_call().report(step=step, total=steps, loss=1 / step)
            time.sleep(pause)
        if holds:
            latch.hold()
        logging.getLogger("trainer").warning("done")
        return steps


def command(server, *words):
    return [sys.executable, "-m", "packcall_server", "job", *words, "--server", server.address]


async def test_watch_ends_with_the_last_report(server, connect):
    job = await got(connect(server.address).function("train").spawn(6, 0.05))
    watching = job.watch()
    steps = (
        [each["step"] async for each in watching]
        if hasattr(watching, "__aiter__")
        else [each["step"] for each in watching]
    )
    assert steps == sorted(set(steps)) and steps[-1] == 6
    assert (await got(job.status())).report == {"step": 6, "total": 6, "loss": 1 / 6}
    assert await got(job.logs()) == ""


def test_a_job_that_reports_nothing_has_nothing_to_watch(client):
    job = client.function("train").spawn(0)
    assert list(job.watch()) == [] and job.status().report is None


def test_logs_are_a_bounded_tail(client):
    job = client.function("train").options(logs=True).spawn(20_000)
    job.result()
    assert len(job.logs()) == 1 << 16 and "step 20000\n" in job.logs() and job.logs().endswith("done\n")


def test_another_replica_sees_progress_and_a_later_run_the_end(serve, latch, tmp_path):
    first, second = (serve(store=str(tmp_path)) for _ in range(2))
    with packcall.connect(first.address) as client, packcall.connect(second.address) as other:
        job = other.job(client.function("train").options(logs=True).spawn(2, holds=True).id)
        wait_until(lambda: job.logs() == "step 1\nstep 2\n" and job.status().report["step"] == 2)
        assert job.status().state == "running"
        latch.open()
        assert job.result() == 2
        first.stop()
        assert job.logs().endswith("done\n") and job.status().report["step"] == 2


def test_the_command_line_follows_logs(server, client, latch):
    job = client.function("train").options(logs=True).spawn(3, holds=True)
    with subprocess.Popen(command(server, "logs", job.id, "--follow"), stdout=subprocess.PIPE, text=True) as following:
        assert [following.stdout.readline() for _ in range(3)] == [f"step {n}\n" for n in (1, 2, 3)]
        latch.open()
        (last,) = following.stdout.readlines()
    assert last.endswith("done\n") and following.returncode == 0


def test_the_command_line_draws_a_bar_on_a_terminal(server, client, latch):
    job, drawn = client.function("train").spawn(4, holds=True), b""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    with subprocess.Popen(command(server, "wait", job.id), stdout=subprocess.PIPE, stderr=theirs) as waiting:
        os.close(theirs)
        while not (b"4/4 [" in drawn and b"loss=0.25" in drawn):
            drawn += os.read(ours, 1 << 16)
        latch.open()
        assert waiting.stdout.read() == b"4\n"
    os.close(ours)


@pytest.mark.parametrize("options", [{"logs": print}, {"on_report": print}])
def test_what_needs_a_connection_is_refused(client, options):
    with pytest.raises(ValueError, match="spawn"):
        client.function("train").options(**options).spawn(1)


def test_a_job_may_have_both_a_key_and_logs(client):
    train = client.function("train").options(key="run-1", logs=True)
    for call in (train, lambda steps: train.submit(steps).result()):
        with pytest.raises(ValueError, match="only for spawn"):
            call(1)
    job = train.spawn(1)
    assert job.result() == 1 and job.logs().startswith("step 1\n")
    assert train.spawn(1).id == job.id
