import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import packcall
from packcall_server._jobs import queries
from packcall_server._jobs.store import JobStore, Record
from packcall_server._store.folder import FolderBlobs
from packcall_server._store.opening import open_blobs
from tests.jobs import served
from tests.support import MIB, wait_until


@pytest.fixture(autouse=True)
def runs(app, latch):
    runs = []
    app.function("echo")(lambda x=None: runs.append(x) or x)
    app.function("fail")(lambda: {}["missing"])
    app.function("held")(lambda x=None: latch.hold() or x)
    return runs


@pytest.fixture
def ledger(tmp_path):
    return str(tmp_path / "ledger")


def files_in(folder):
    return [path for kind in ("callers", "results") for path in (folder / "jobs" / kind).rglob("*") if path.is_file()]


def test_outcomes_and_keys_survive_a_restart(serve, store, runs):
    big = {"t": np.arange(1 << 17), "text": "é" * MIB}
    server = serve(store=store)
    with packcall.connect(server.address) as client:
        ids = [client.function("echo").spawn(value).id for value in (1, big)] + [client.function("fail").spawn().id]
        client.function("echo").options(key="k")(2)
        kept = client.function("echo").options(keep=True).spawn(3).id
    server.stop(60)
    with packcall.connect(serve(store=store).address) as client:
        assert client.job(ids[0]).result() == 1
        result = client.job(ids[1]).result()
        assert np.array_equal(result["t"], big["t"]) and result["text"] == big["text"]
        with pytest.raises(KeyError, match="missing"):
            client.job(ids[2]).result()
        assert client.function("echo").options(key="k")(2) == 2
        with pytest.raises(packcall.BadArgument):
            client.function("echo").options(key="k")(3)
        with pytest.raises(packcall.StaleRef):
            client.job(kept).result().fetch()
        assert len(client.jobs()) == 5 and len(runs) == 4


def test_any_replica_on_the_store_answers(serve, store, latch):
    with packcall.connect(serve(store=store).address) as near, packcall.connect(serve(store=store).address) as far:
        doomed = near.function("held").spawn().id
        first = near.function("held").options(key="k").submit(1)
        wait_until(lambda: len(latch.arrived) == 2)
        repeat = far.function("held").options(key="k").submit(1)
        assert far.job(doomed).status().state == "running"
        assert far.job(doomed).cancel()
        wait_until(lambda: latch.cancelled)
        latch.open()
        assert first.result() == repeat.result() == 1 and len(latch.arrived) == 2


def test_replicas_that_race_for_a_key_run_it_once(serve, store, runs):
    with packcall.connect([serve(store=store).address for _ in range(3)]) as client:
        client.jobs()
        futures = [client.function("echo").options(key=str(number // 6)).submit(number // 6) for number in range(30)]
        assert [future.result() for future in futures] == [number // 6 for number in range(30)]
    assert sorted(runs) == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_the_store_keeps_to_the_budget_and_the_time(serve, tmp_path, runs, monkeypatch, let_pass):
    monkeypatch.setattr("packcall_server._jobs.table._MOST_SECONDS_BETWEEN_SWEEPS", 0.1)
    monkeypatch.setattr("packcall_server._jobs.store._SWEEP_SLACK_SECONDS", 0)
    with packcall.connect(serve(store=tmp_path, max_job_bytes=int(2.5 * MIB), job_seconds=600).address) as client:
        first = client.function("echo").options(key="first")
        first(bytes(MIB))
        for _ in range(4):
            client.function("echo").spawn(bytes(MIB)).result()
        wait_until(lambda: len(files_in(tmp_path)) <= 5)
        with pytest.raises(packcall.OutcomeUnknown, match="dropped"):
            first(bytes(MIB))
        assert len(runs) == 5
        let_pass(600)
        wait_until(lambda: not files_in(tmp_path))


@pytest.mark.slow
def test_a_store_that_fails_runs_nothing_new_and_loses_nothing(serve, tmp_path, latch, runs, monkeypatch):
    replace = FolderBlobs.replace

    def write_and_fail(*args):
        replace(*args)
        raise packcall.Unavailable("the disk is away")

    def fail(*args):
        raise packcall.Unavailable("the disk is away")

    with (
        packcall.connect(serve(store=tmp_path).address) as near,
        packcall.connect(serve(store=tmp_path).address) as far,
    ):
        job = near.function("held").spawn(1)
        wait_until(lambda: latch.arrived)
        for broken in (write_and_fail, fail):
            monkeypatch.setattr(FolderBlobs, "replace", broken)
            with pytest.raises(packcall.Unavailable, match="away"):
                near.function("echo").options(key=broken.__name__)()
        latch.open()
        assert job.result() == 1 and not runs
        monkeypatch.undo()
        assert far.job(job.id).result() == 1
        wait_until(lambda: all(each.ended for each in far.jobs()))
        assert far.function("echo").options(key="write_and_fail")(2) == 2


@pytest.mark.parametrize("trouble", ["drain", "store"])
def test_a_repeat_that_cannot_be_answered_does_not_say_that_the_call_did_not_run(
    serve, tmp_path, latch, monkeypatch, trouble
):
    def fail(*_):
        raise packcall.Unavailable("the store is out of reach")

    other = serve(store=tmp_path)
    with packcall.connect(serve(store=tmp_path).address) as near, packcall.connect(other.address) as far:
        first = near.function("held").options(key="k").submit(1)
        wait_until(lambda: latch.arrived)
        polls, find = [], JobStore.find
        monkeypatch.setattr(JobStore, "find", lambda *args: polls.append(1) or find(*args))
        repeat = far.function("held").options(key="k").submit(1)
        wait_until(lambda: len(polls) > 1)
        other.stop() if trouble == "drain" else monkeypatch.setattr(JobStore, "find", fail)
        assert repeat.exception(60).ran is None
        latch.open()
        assert first.result() == 1


def test_a_damaged_result_is_an_error(serve, tmp_path):
    with (
        packcall.connect(serve(store=tmp_path).address) as near,
        packcall.connect(serve(store=tmp_path).address) as far,
    ):
        job = near.function("echo").spawn(np.ones(MIB))
        job.result()
        (path,) = (tmp_path / "jobs/results").iterdir()
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(packcall.RemoteError, match="damaged"):
            far.job(job.id).result()


def test_a_store_of_format_1_opens(serve, tmp_path, runs):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "store")
    with packcall.connect(serve(store=tmp_path / "store").address) as client:
        jobs = {each.key: client.job(each.id) for each in client.jobs()}
        assert client.function("echo").options(key="small")({"a": [1, 2.5, "three"]}) == {"a": [1, 2.5, "three"]}
        assert jobs["large"].result() == bytes(17_000)
        for key, error in (
            ("failed", KeyError),
            ("running", packcall.OutcomeUnknown),
            ("waiting", packcall.Unavailable),
        ):
            with pytest.raises(error):
                jobs[key].result()
    assert not runs


@pytest.mark.slow
@pytest.mark.both_links
def test_a_crash_is_told_and_nothing_runs_again(serve_process, store, ledger):
    flags = "tests/jobs/served.py", "--store", store, "--lease-seconds", 4
    server = serve_process(*flags)
    with packcall.connect(server.address, wait=120) as client:
        note, single = client.function("note"), client.function("one_at_a_time")
        done = note.spawn(ledger, "done")
        assert client.function("in_a_worker").spawn(np.ones(3)).result().sum() == 6
        running, waiting = single.spawn(ledger, "running", 600), single.spawn(ledger, "waiting")
        cut, queued = (
            note.options(key="cut").submit(ledger, "cut", 600),
            single.options(key="k").submit(ledger, "queued"),
        )
        wait_until(lambda: len(served.lines(ledger)) == 3 and len(client.jobs()) == 6 and done.status().ended)
        server.stop(signal.SIGKILL)
        with packcall.connect(serve_process(*flags, "--listen", server.address).address):
            assert done.result()["pid"] == server.pid
            for outcome in (running.result, cut.result, lambda: note.options(key="cut")(ledger, "cut", 600)):
                with pytest.raises(packcall.OutcomeUnknown, match="stopped while it was running"):
                    outcome()
            with pytest.raises(packcall.Unavailable, match="did not run"):
                waiting.result()
            assert queued.result()["pid"] != server.pid
    assert sorted(served.lines(ledger)) == ["cut", "done", "queued", "running"]


@pytest.mark.slow
def test_a_server_that_was_only_stalled_does_not_start_what_was_called_off(serve_process, serve, store, ledger):
    server = serve_process("tests/jobs/served.py", "--store", store, "--lease-seconds", 3)
    with packcall.connect(server.address) as near, packcall.connect(serve(store=store).address) as far:
        single = near.function("one_at_a_time")
        running, waiting = (far.job(single.spawn(ledger, label, 8).id) for label in ("running", "waiting"))
        time.sleep(4)
        assert (running.status().state, waiting.status().state) == ("running", "waiting")
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(packcall.OutcomeUnknown):
            running.result()
        with pytest.raises(packcall.Unavailable, match="did not run"):
            waiting.result()
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: running.status().state == "done" and near.job(waiting.id).status().ended)
    assert served.lines(ledger) == ["running"]


def test_an_end_is_not_told_before_the_store_has_it(serve, tmp_path, monkeypatch):
    finish, may_write = JobStore.finish, threading.Event()
    monkeypatch.setattr(JobStore, "finish", lambda *args: may_write.wait(30) and finish(*args))
    with packcall.connect(serve(store=tmp_path).address) as client:
        job = client.function("echo").spawn(1)
        wait_until(lambda: not client.status().running_calls and job.status().started)
        assert job.status().state == client.jobs()[0].state == "running"
        with pytest.raises(TimeoutError):
            job.result(timeout=0.1)
        may_write.set()
        assert job.result() == 1


def test_a_sweep_goes_by_each_records_own_time(serve, tmp_path):
    with packcall.connect(serve(store=tmp_path).address) as client:
        client.function("echo").spawn(bytes(MIB)).result()
    (stray := tmp_path / "jobs" / "results" / ("0" * 32)).write_bytes(b"left by a crash")
    for path in files_in(tmp_path):
        os.utime(path, (time.time() - 3600,) * 2)
    JobStore(FolderBlobs(tmp_path), "0" * 16, 1, 1).sweep()
    assert len(files_in(tmp_path)) == 2 and not stray.exists()


def test_another_replica_lists_a_long_job_behind_many_newer(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(queries, "_MOST_LISTED", 3)
    near, far = (serve(store=tmp_path) for _ in range(2))
    with packcall.connect(near.address) as first, packcall.connect(far.address) as second:
        job = first.function("held").spawn()
        wait_until(lambda: job.status().started)
        for number in range(5):
            second.function("echo").options(key=str(number))()
        wait_until(lambda: job.id in [each.id for each in second.jobs()])


def test_a_crashed_jobs_key_holds_for_as_long_as_it_began_under(serve, tmp_path, latch, let_pass):
    with packcall.connect(serve(store=tmp_path, job_seconds=6000).address) as client:
        job = client.function("held").options(key="k").spawn()
        wait_until(lambda: latch.arrived)
        other = JobStore(FolderBlobs(tmp_path), "0" * 16, 1, 1)
        other._is_alive = lambda run: False
        assert other.find(None, job.id).ended
        let_pass(5000)
        assert other.find(None, job.id)


def new_record(run, ticket):
    return Record("0" * 48, None, "echo", ["echo"], "k", "", run, ticket * 32, time.time(), expires=time.time() + 600)


@pytest.fixture
def sweeper(store, let_pass):
    """Of a store with one key, which has expired."""
    sweeper, old = JobStore(open_blobs(store), "a" * 16, 0, 60), new_record("a" * 16, "1")
    sweeper.claim(old)
    sweeper.finish(old.ending(None), [b""], 0)
    let_pass(1000)
    return sweeper


@pytest.mark.parametrize("remove", [JobStore.sweep, lambda store: store.clear(None)], ids=["sweep", "clear"])
def test_a_key_that_is_claimed_again_once_its_record_was_read_is_not_removed(store, sweeper, remove):
    other, new, read = JobStore(open_blobs(store), "b" * 16, 0, 60), new_record("b" * 16, "2"), sweeper._read

    def read_and_lose_the_race(key):
        found = read(key)
        assert other.claim(new) is None
        return found

    sweeper._read = read_and_lose_the_race
    remove(sweeper)
    assert other.find(None, new.id) == new


def test_a_key_whose_record_is_being_removed_is_claimed_after_that(store, sweeper, monkeypatch):
    other, new, delete = JobStore(open_blobs(store), "b" * 16, 0, 60), new_record("b" * 16, "2"), sweeper._blobs.delete
    delayed = []
    sweeper._blobs.delete = delayed.append
    sweeper.sweep()
    other.sweep()
    monkeypatch.setattr("packcall_server._jobs.store.time.sleep", lambda _: delete(delayed.pop(0)), raising=False)
    assert other.claim(new) is None
    for key in delayed:
        delete(key)
    assert other.find(None, new.id) == new


def test_a_removal_that_was_cut_short_holds_its_key_for_a_minute(sweeper, let_pass):
    sweeper._blobs.delete = lambda key: None
    sweeper.sweep()
    let_pass(60)
    assert sweeper.claim(new_record("a" * 16, "2")) is None
