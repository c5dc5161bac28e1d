import concurrent.futures

import pytest

import packcall
from packcall_server import current_call
from tests.rights.team import command, listed
from tests.support import MIB, wait_until

EVERYTHING = {"call": ["*"]}


@pytest.fixture(autouse=True)
def functions(app, latch):
    app.function("who")(lambda: current_call().caller)
    app.function("held")(lambda x=None: latch.hold() or x)
    app.function("zeros")(lambda size: bytes(size))


@pytest.mark.parametrize("has_store", [False, True])
def test_a_caller_cannot_reach_anothers_jobs_or_keys(team, connect_as, tmp_path, has_store):
    server = team({"ann": EVERYTHING, "bob": {**EVERYTHING, "admin": True}}, store=tmp_path if has_store else None)
    ann, bob = connect_as(server, "ann"), connect_as(server, "bob")
    job = ann.function("held").spawn()
    for ask in (packcall.Job.status, packcall.Job.result, packcall.Job.cancel):
        with pytest.raises(packcall.NotFound):
            ask(bob.job(job.id))
    assert not bob.jobs()
    assert [each.function("who").options(key="k")() for each in (ann, bob)] == ["ann", "bob"]


def test_a_job_needs_the_right_to_its_function(team, connect_as, access, tmp_path):
    server = team({"ann": {"call": ["who"]}}, store=tmp_path)
    ann = connect_as(server, "ann")
    with pytest.raises(packcall.PermissionDenied):
        ann.function("held").spawn()
    job_id = ann.function("who").options(key="k").spawn().id
    assert ann.job(job_id).result() == "ann"
    demoted = connect_as(team({"ann": {"call": ["held"]}}, store=tmp_path), "ann")
    for ask in (demoted.job(job_id).result, demoted.function("who").options(key="k")):
        with pytest.raises(packcall.PermissionDenied):
            ask()


def test_a_repeat_needs_no_room_in_the_quota(team, connect_as, latch):
    server = team({"ann": {**EVERYTHING, "max_calls": 1}})
    held = connect_as(server, "ann").function("held")
    job = held.options(key="k").spawn(1)
    with pytest.raises(packcall.Unavailable, match="max_calls"):
        held.spawn(2)
    assert held.options(key="k").spawn(1).id == job.id
    latch.open()
    assert job.result() == 1


def test_a_caller_that_floods_the_budget_loses_only_its_own(team, connect_as):
    server = team({"ann": EVERYTHING, "bob": EVERYTHING}, max_job_bytes=3 * MIB)
    job = connect_as(server, "ann").function("who").spawn()
    job.result()
    flood = connect_as(server, "bob").function("zeros")
    for _ in range(5):
        flood.spawn(MIB).result()
    assert job.result() == "ann"


def test_the_operator_sees_and_cancels_a_job(team, connect_as, latch):
    server = team({"ann": EVERYTHING, "root": {"admin": True}})
    job = connect_as(server, "ann").function("held").spawn()
    assert [(each["id"], each["caller"]) for each in listed(server, "root", "calls")] == [(job.id, "ann")]
    assert command(server, "root", "cancel", job.id).exit_code == 0
    with pytest.raises(packcall.Cancelled):
        job.result()


def test_a_revoked_token_ends_the_wait_and_not_the_job(team, connect_as, access, latch):
    server = team({"ann": EVERYTHING, "bob": EVERYTHING})
    job = connect_as(server, "ann").function("held").spawn("secret")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(job.result, 30)
        wait_until(lambda: server._host.dispatcher.jobs.waiting and latch.arrived)
        access.write({"bob": EVERYTHING})
        server.reload_credentials()
        assert isinstance(waiting.exception(), packcall.Cancelled | packcall.Unauthenticated)
    assert not latch.cancelled


@pytest.mark.parametrize("quota", [{}, {"max_stored_bytes": 8 << 10}])
def test_one_callers_keys_leave_room_and_an_admin_clears_them(team, connect_as, quota):
    server = team({"ann": {**EVERYTHING, **quota}, "bob": {**EVERYTHING, "admin": True}}, max_job_bytes=64 << 10)
    ann, bob = connect_as(server, "ann"), connect_as(server, "bob")
    with pytest.raises(packcall.LimitExceeded, match="packcall clear"):
        for number in range(17):
            ann.function("who").options(key=str(number))()
    assert bob.function("who").options(key="k")() == "bob"
    assert command(server, "ann", "clear", "bob", "--yes").exit_code == 1
    assert listed(server, "bob", "clear", "ann", "--yes")["jobs"] == number
    assert ann.function("who").options(key="new")() == "ann" and len(bob.jobs()) == 1
