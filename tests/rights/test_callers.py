"""What one caller has, another cannot reach or use up."""

import asyncio
import logging
import threading

import grpc
import numpy as np
import pytest

import packcall
from packcall._protocol.names import SERVICE
from packcall.v1 import service_pb2 as pb
from packcall.v1.value_pb2 import Ref, Value
from packcall_server import current_call
from tests.rights.team import listed
from tests.safety.peers import RawStream, call, payload, tensor
from tests.support import MIB, wait_until

EVERYTHING = {"call": ["*"], "read": ["*"], "publish": ["*"]}
TWO = {"ann": EVERYTHING, "bob": {**EVERYTHING, "admin": True}}


def as_caller(name):
    return [("authorization", f"Bearer token-of-{name}")]


@pytest.fixture
def hold(app):
    event = threading.Event()
    app.function("hold")(lambda: event.wait(30))
    app.function("echo")(lambda value=None: value)
    yield event
    event.set()


@pytest.mark.parametrize("other", ["bob", "owner"])
def test_knowing_anothers_lease_and_ref_is_of_no_use(team, other):
    server = team(TWO, token="token-of-owner")
    with grpc.insecure_channel(server.address) as channel:

        def rpc(name, method, request):
            reply = getattr(pb, f"{method}Response")
            send = channel.unary_unary(f"/{SERVICE}/{method}", response_deserializer=reply.FromString)
            return send(request.SerializeToString(), metadata=as_caller(name), timeout=30)

        def fetch(name, lease, ref):
            request = pb.CallRequest(function="packcall.fetch", lease=lease, args=[Value(ref=Ref(id=ref))])
            return rpc(name, "Call", request).result

        secret = tensor(3, data=b"abc")
        stored = rpc("ann", "Call", pb.CallRequest(function="packcall.put", args=[secret]))
        lease, ref = stored.lease, stored.result.ref.id
        for attempt in (
            lambda: fetch(other, lease, ref),
            lambda: fetch(other, "", f"{lease}/{ref}"),
            lambda: rpc(other, "Call", pb.CallRequest(lease=lease, ref=ref)),
            lambda: rpc(other, "ListFunctions", pb.ListFunctionsRequest(lease=lease, ref=ref)),
            lambda: rpc(other, "RenewLease", pb.RenewLeaseRequest(lease=lease)),
        ):
            with pytest.raises(grpc.RpcError) as refusal:
                attempt()
            assert refusal.value.code() == grpc.StatusCode.FAILED_PRECONDITION
        rpc(other, "Release", pb.ReleaseRequest(lease=lease, refs=[ref]))
        rpc(other, "CloseLease", pb.CloseLeaseRequest(lease=lease))
        with RawStream(server.address, metadata=as_caller(other)) as stream:
            stream.send(call("missing", lease=lease, release=[ref]))
            stream.failure()
        assert fetch("ann", lease, ref) == fetch("ann", "", f"{lease}/{ref}") == secret


def test_a_call_cannot_be_given_up_in_anothers_name(team, hold):
    server, lease = team(TWO), "l" * 16
    with RawStream(server.address, metadata=as_caller("ann")) as stream, grpc.insecure_channel(server.address) as other:
        stream.send(call("hold", lease=lease, number=1))
        wait_until(lambda: listed(server, "bob", "calls"))
        request = pb.ReleaseRequest(lease=lease, abandoned=[{"number": 1}])
        other.unary_unary(f"/{SERVICE}/Release")(request.SerializeToString(), metadata=as_caller("bob"), timeout=30)
        hold.set()
        assert stream.receive().HasField("result")


def test_a_newer_call_does_not_replace_another_callers(team, hold):
    server, lease = team(TWO), "l" * 16
    with RawStream(server.address, metadata=as_caller("ann")) as ann:
        ann.send(call("echo", lease=lease, latest=9))
        assert ann.receive().HasField("result")
    with RawStream(server.address, metadata=as_caller("bob")) as bob:
        bob.send(call("echo", lease=lease, latest=1))
        assert bob.receive().HasField("result")


async def test_the_asyncio_client_has_the_same_rights(team, hold):
    server = team({"robot": {"call": ["echo"]}})
    async with packcall.aio.connect(server.address, token="token-of-robot") as robot:
        assert await robot.call("echo", 1) == 1
        assert [function.name for function in await robot.functions()] == ["echo"]
        with pytest.raises(packcall.PermissionDenied):
            await robot.call("hold")


def test_jobs_and_keys_are_their_callers(app, team, connect_as):
    app.function("who")(lambda: current_call().caller)
    server = team(TWO)
    ann, bob = connect_as(server, "ann"), connect_as(server, "bob")
    job = ann.function("who").spawn()
    for attempt in (lambda: bob.job(job.id).result(30), lambda: bob.job(job.id).cancel()):
        with pytest.raises(packcall.NotFound):
            attempt()
    assert bob.jobs() == []
    assert job.result(30) == "ann"
    assert [each.function("who").options(key="same")() for each in (ann, bob)] == ["ann", "bob"]


def test_a_refusal_comes_before_the_body_and_tells_of_no_other_function(app, team, connect_as):
    app.function("policy.secret")(lambda value: None)
    server = team({"robot": {"call": ["policy.secre"]}})
    with RawStream(server.address, metadata=as_caller("robot")) as stream:
        stream.send(call("policy.secret", payload(tensor(MIB, segment=(0, MIB)), body_size=MIB)))
        assert "robot may not call 'policy.secret'" in stream.failure()[1].replace('"', "'")
    robot = connect_as(server, "robot")
    with pytest.raises(packcall.PermissionDenied):
        robot.call("policy.missing")
    with pytest.raises(packcall.FunctionNotFound) as missing:
        robot.call("policy.secre")
    assert "secret" not in str(missing.value)


def test_methods_go_by_the_constructor_and_functions_by_their_makers(app, team, access, connect_as):
    @app.object("Model")
    class Model:
        def weights(self):
            return 7

        def reader(self):
            return lambda: 8

    app.function("load")(lambda: Model())
    app.function("use")(lambda model: model.weights())
    app.function("make")(lambda: lambda: 9)
    server = team({"ann": {"call": ["load", "use", "make"]}})
    ann = connect_as(server, "ann")
    model, function = ann.call("load"), ann.call("make")
    copies = [function, ann.call("packcall.put", function), ann.put([function]).fetch()[0]]
    assert [ann.call("use", model), *(each() for each in copies)] == [7, 9, 9, 9]
    with pytest.raises(packcall.PermissionDenied, match="may not call .Model."):
        model.weights()

    access.write({"ann": {"call": ["Model"]}})
    server.reload_credentials()
    assert (model.weights(), model.reader()()) == (7, 8)
    for each in copies:
        with pytest.raises(packcall.PermissionDenied, match="may not call .make."):
            each()


@pytest.mark.both_links
def test_a_caller_at_its_quota_of_calls_is_refused_and_leaves_others_the_threads(team, connect_as, hold):
    server = team({**TWO, "robot": {**EVERYTHING, "max_calls": 2}}, threads=3)
    robot, ann = connect_as(server, "robot"), connect_as(server, "ann")
    held = [robot.function("hold").submit() for _ in range(2)]
    wait_until(lambda: ann.status().running_calls == 2)
    held.pop().cancel()  # Its function still has a thread.
    for client in (robot, connect_as(server, "robot")):
        with pytest.raises(packcall.Unavailable, match="robot has 2 calls in flight, its max_calls"):
            client.call("echo")
    assert ann.call("echo", 1) == 1
    hold.set()
    wait_until(lambda: not listed(server, "bob", "calls"))
    assert robot.call("echo", 2) == 2


@pytest.mark.both_links
def test_a_latest_call_at_the_quota_replaces_the_one_that_waits(app, team, connect_as):
    go, ran = threading.Event(), []
    app.function("act", concurrency=1)(lambda command: ran.append(command) or go.wait(60))
    server = team({**TWO, "robot": {**EVERYTHING, "max_calls": 2}})
    robot, ann = connect_as(server, "robot"), connect_as(server, "ann")
    act = robot.function("act").options(latest=True)
    act.submit("start")
    wait_until(lambda: ran)
    stale = act.submit("forward")
    wait_until(lambda: ann.status().queued_calls == 1)
    newest = act.submit("stop")
    wait_until(lambda: stale.done() or newest.done())
    with pytest.raises(packcall.Unavailable, match="max_calls"):
        robot.call("act", "other")
    go.set()
    assert newest.result() and isinstance(stale.exception(), packcall.Superseded)
    assert ran == ["start", "stop"]


@pytest.mark.slow
@pytest.mark.both_links
def test_a_quota_of_one_is_enough_for_calls_in_turn_and_for_a_map(team, connect_as, hold):
    robot = connect_as(team({"robot": {**EVERYTHING, "max_calls": 1}}), "robot")
    assert [robot.call("echo", number) for number in range(50)] == list(range(50))
    assert all(robot.call("echo", np.ones(MIB)).all() for _ in range(3))
    assert list(robot.function("echo").map(range(500))) == list(range(500))
    robot.named("weights").publish(np.ones(4 * MIB))
    assert robot.named("weights").fetch().all()


def test_stored_bytes_count_for_a_caller_across_its_clients_and_published_values(app, team, connect_as):
    app.function("zeros")(lambda size: np.zeros(size, np.uint8))
    server = team({**TWO, "robot": {**EVERYTHING, "max_stored_bytes": 100_000}})
    robot, twin = connect_as(server, "robot"), connect_as(server, "robot")
    block = np.zeros(60_000, np.uint8)
    first = robot.put(block)
    for attempt in (
        lambda: twin.put(block),
        lambda: twin.function("zeros").options(keep=True)(60_000),
        lambda: twin.named("weights").publish(block),
    ):
        with pytest.raises(packcall.PackcallError, match=r"max_stored_bytes \(100000\)"):
            attempt()
    assert connect_as(server, "ann").put(np.zeros(MIB)).fetch().size == MIB
    first.release()
    wait_until(lambda: not robot.status().stored_bytes)
    twin.named("weights").publish(block)
    with pytest.raises(packcall.LimitExceeded, match="max_stored_bytes"):
        robot.put(block)
    twin.named("weights").delete()
    wait_until(lambda: not robot.status().stored_bytes)
    robot.put(block)


def test_the_function_and_the_log_have_the_name(app, team, connect_as, caplog):
    app.function("who")(lambda: current_call().caller)
    server = team({"ann": {"call": ["who"]}}, token="token-of-owner")
    ann = connect_as(server, "ann")
    assert (ann.call("who"), connect_as(server, "owner").call("who"), current_call().caller) == ("ann", None, None)
    with RawStream(server.address, metadata=as_caller("ann")) as stream:
        stream.send(call("who", on_behalf_of="bob"))
        assert "ann" in str(stream.receive().result)
    caplog.set_level(logging.INFO, "packcall.calls")
    with pytest.raises(packcall.PermissionDenied):
        ann.call("other")
    wait_until(lambda: caplog.text)
    assert [(record.caller, "permission_denied" in record.message) for record in caplog.records] == [("ann", True)]


def test_a_batch_of_several_callers_has_no_name_and_sends_none_its_logs(app, team, connect_as):
    seen, shown = [], []

    @app.function(batch=2, batch_wait=10)
    def double(rows):
        if len(rows) > 1:
            logging.getLogger("app").warning("both callers' rows")
            seen.append(current_call().caller)
        return rows * 2

    server = team(TWO)
    functions = [connect_as(server, name).function("double").options(logs=shown.append) for name in TWO]
    futures = [function.submit(np.full((1, 2), number)) for number, function in enumerate(functions)]
    assert [future.result(30).tolist() for future in futures] == [[[0, 0]], [[2, 2]]]
    assert (seen, shown) == ([None], [])


@pytest.mark.parametrize("where", ["task", "thread", "callback"])
def test_a_task_that_goes_on_to_serve_others_is_not_heard(app, team, connect_as, where):
    requests, engines, may_end = asyncio.Queue(), [], asyncio.Event()

    async def engine():
        word = await requests.get()
        if where == "thread":
            await asyncio.to_thread(print, word)
        else:
            print(word) if where == "task" else asyncio.get_running_loop().call_soon(print, word)
        await asyncio.sleep(0)
        may_end.set()

    @app.function
    async def first():
        print("began")
        engines.append(asyncio.create_task(engine()))
        await may_end.wait()
        print("ended")

    @app.function
    async def second(word):
        requests.put_nowait(word)

    app.function("plain")(lambda: print("own"))
    server = team(TWO)
    ann, bob = connect_as(server, "ann"), connect_as(server, "bob")
    jobs = [ann.function(name).options(logs=True).spawn() for name in ("first", "plain")]
    wait_until(lambda: engines)
    bob.call("second", "secret")
    assert [(job.result(30), job.logs()) for job in jobs] == [(None, "began\nended\n"), (None, "own\n")]
