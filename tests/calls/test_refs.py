import contextlib
import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.typing import NDArray

import packcall
from tests.calls.either import finished, got, listed, until, using
from tests.support import MIB, on_link


@pytest.fixture(autouse=True)
def functions(app):
    app.function("echo")(lambda value: value)


async def test_a_ref_passes_wherever_its_value_would_and_no_bytes_are_resent(app, client):
    @app.function
    def total(first: np.ndarray, nested: dict[str, list[tuple[np.ndarray]]], *, scale: float):
        return scale * (first.sum() + nested["inner"][0][0].sum())

    stats = []
    ones, scale = await got(client.put(np.ones(MIB, np.float32))), await got(client.put(2))
    call = client.function("total").options(on_stats=stats.append)
    assert await got(call(ones, {"inner": [(ones,)]}, scale=scale)) == 4 * MIB
    assert stats[0].bytes_sent < 1000


async def test_any_value_can_be_stored_and_fetched(client):
    for value in [None, 0, "text", b"x" * MIB, (1, [2.5, {"k": None}]), np.dtype("int8")]:
        for ref in (await got(client.put(value)), await got(client.function("echo").options(keep=True)(value))):
            assert (ref.shape, ref.dtype, ref.engine) == (None, None, None)
            assert await got(ref.fetch()) == value == await got(client.call("echo", ref))


async def test_a_tensor_ref_knows_its_shape_and_dtype(client):
    for array in [np.ones((3, MIB), np.int16), np.ones((), ml_dtypes.bfloat16), np.ones((0, 4)), np.array(["ab"])]:
        ref = await got(client.put(array))
        assert (ref.shape, ref.dtype, ref.engine) == (array.shape, array.dtype, packcall.Engine("cpu:0"))
        np.testing.assert_array_equal(await got(ref.fetch()), array, strict=True)
    assert repr(await got(client.put(np.ones(2, np.int8), engine="cpu:0"))) == "<packcall.Ref int8[2] on cpu:0>"


async def test_put_refuses_what_it_cannot_store(client):
    with pytest.raises(packcall.UnsupportedValue, match="range"):
        await got(client.put(range(1)))
    for engine in ("cuda:99", "not an engine"):
        with pytest.raises(packcall.BadArgument):
            await got(client.put(np.ones(1), engine=engine))


async def test_calls_chain_without_moving_the_data(app, client):
    app.function("ones")(lambda size: np.ones(size, np.uint8))
    app.function("double")(lambda array: 2 * array)
    stats = []
    ones, double = (client.function(name).options(keep=True, on_stats=stats.append) for name in ("ones", "double"))
    result = await got(double(await got(double(await got(ones(4 * MIB))))))
    assert sum(each.bytes_sent + each.bytes_received for each in stats) < 3000
    assert (await got(result.fetch()) == 4).all()


async def test_keep_holds_what_could_not_be_sent(app, client):
    app.function("unique")(lambda items: dict.fromkeys(items).keys())
    app.function("size")(len)
    ref = await got(client.function("unique").options(keep=True)([1, 1, 2]))
    assert await got(client.call("size", ref)) == 2
    with pytest.raises(packcall.UnsupportedValue, match="cannot send dict_keys"):
        await got(ref.fetch())


async def test_keep_applies_to_each_item_and_copies_a_reused_buffer(app, client):
    @app.function
    def frames():
        buffer = np.empty(4)
        for number in range(3):
            buffer[:] = number
            yield buffer

    refs = await listed(await got(client.function("frames").options(keep=True)()))
    refs += await listed(client.function("echo").options(keep=True).map([[3], [4]]))
    assert [(await got(ref.fetch()))[0] for ref in refs] == [0, 1, 2, 3, 4]


async def test_a_function_writes_into_a_refs_tensor(app, client):
    @app.function
    def fill(outputs: dict[str, NDArray[np.float32]], value: float):
        outputs["y"][:] = value

    local = np.zeros(3, np.float32)
    tensor, tree = await got(client.put(local)), await got(client.put({"y": local}))
    before = await got(tensor.fetch())
    await got(client.call("fill", {"y": tensor}, 1))
    await got(client.call("fill", tree, 2))
    assert ((await got(tensor.fetch())).tolist(), (await got(tree.fetch()))["y"].tolist()) == ([1] * 3, [2] * 3)
    assert not local.any() and not before.any()


async def test_a_refs_tensor_is_passed_in_place_or_not_at_all(app, client):
    @app.function
    def widened(arrays: list[NDArray[np.int64]]): ...

    narrow = np.zeros(3, np.int32)
    await got(client.call("widened", [narrow]))
    for argument in ([await got(client.put(narrow))], await got(client.put([narrow]))):
        with pytest.raises(packcall.BadArgument, match="passed in place"):
            await got(client.call("widened", argument))


async def test_a_torch_parameter_writes_into_a_ref_too(app, client):
    torch = pytest.importorskip("torch")

    @app.function
    def increment(tensor: torch.Tensor):
        tensor.add_(1)

    ref = await got(client.put(np.zeros(2, np.float32)))
    await got(client.call("increment", ref))
    assert (await got(ref.fetch())).tolist() == [1, 1]


async def test_release_is_explicit_or_by_with_or_by_collection(server, client, status):
    explicit, by_function, dropped = [await got(client.put(np.ones(MIB, np.uint8))) for _ in range(3)]
    async with using(client.put(np.ones(MIB, np.uint8))) as scoped:
        assert (status(server).refs, status(server).stored_bytes) == (4, 4 * MIB)
    assert status(server).refs == 3
    for _ in range(2):
        await got(explicit.release())
        await got(packcall.release(by_function))
        await got(scoped.release())
        assert status(server).refs == 1
    del dropped
    await until(lambda: (status(server).refs, status(server).stored_bytes) == (0, 0))
    with pytest.raises(TypeError, match="release takes a ref"):
        packcall.release(np.ones(1))


def test_a_release_leaves_its_link_open(server, link, monkeypatch):
    monkeypatch.setattr("packcall._remote.ref._LINK_SECONDS", 30)
    with on_link(packcall.connect(server.address), link) as client:
        ref = client.put(1)
        used = ref._handle.replica.pool.take()
        ref._handle.replica.pool.keep(used)
        ref.release()
        assert used.is_open and client.status().refs == 0


async def test_a_released_ref_is_stale(client):
    ref = await got(client.put(1))
    await got(ref.release())
    assert repr(ref) == "<packcall.Ref int, released>"
    with pytest.raises(packcall.StaleRef, match=r'released at args\[0\]\["k"\]'):
        await got(client.call("echo", {"k": ref}))
    with pytest.raises(packcall.StaleRef):
        await got(ref.fetch())


async def test_another_clients_ref_is_stale(server, connect, client):
    with pytest.raises(packcall.StaleRef, match="another client's"):
        await got(connect(server.address).call("echo", await got(client.put(1))))


async def test_a_closed_clients_refs_are_stale_and_harmless_to_release(client):
    ref = await got(client.put(1))
    await got(client.close())
    with pytest.raises(packcall.StaleRef):
        await got(ref.fetch())
    await got(ref.release())


async def test_a_ref_from_before_a_restart_is_stale(serve, connect, tmp_path_factory):
    first = serve(listen=f"unix:{tmp_path_factory.mktemp('s')}/s")
    client = connect(first.address)
    old = await got(client.put(1))
    first.stop()
    serve(listen=first.address)
    new = None
    while new is None:
        with contextlib.suppress(packcall.Unavailable):
            new = await got(client.put(2))
    with pytest.raises(packcall.StaleRef):
        await got(old.fetch())
    assert await got(new.fetch()) == 2


async def test_a_running_call_keeps_what_its_released_ref_held(app, client, latch):
    app.function("later")(lambda array: (latch.hold(), array.sum())[1])
    ref = await got(client.put(np.ones(MIB)))
    future = client.function("later").submit(ref)
    await latch.reached()
    await got(ref.release())
    await got(client.put(np.zeros(MIB)))
    latch.open()
    assert await finished(future) == MIB


async def test_a_copy_is_the_same_ref_and_none_can_be_pickled(server, client, status):
    ref = await got(client.put(7))
    copies = [copy.copy(ref), copy.deepcopy({"ref": ref})["ref"]]
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(ref)
    del ref
    assert await got(client.call("echo", copies)) == [7, 7] and status(server).refs == 1


async def test_stored_bytes_have_a_limit(serve, connect, status):
    server = serve(max_stored_bytes=3 * MIB)
    client, array = connect(server.address), np.ones(2 * MIB, np.uint8)
    held = await got(client.put(array))
    for value in (array, {"nested": [array]}, "x" * 2 * MIB):
        with pytest.raises(packcall.LimitExceeded, match="--max-stored-bytes"):
            await got(client.put(value))
    with pytest.raises(packcall.RemoteError, match="LimitExceeded.*--max-stored-bytes"):
        await got(client.function("echo").options(keep=True)(array))
    assert status(server).stored_bytes == 2 * MIB
    await got(held.release())
    await got(client.put(array))


async def test_a_ref_that_was_just_dropped_takes_no_room_from_the_next_call(serve, connect):
    client, array = connect(serve(max_stored_bytes=3 * MIB).address), np.ones(2 * MIB, np.uint8)
    for store in (client.put, client.function("echo").options(keep=True)) * 5:
        assert (await got(store(array))).shape == array.shape


async def test_dropped_refs_are_not_charged_to_the_next_call(serve, connect):
    client = connect(serve(max_call_bytes=2000).address)
    refs = [await got(client.put(number)) for number in range(200)]
    refs.clear()
    assert await got(client.call("echo", 1)) == 1


async def test_refs_have_a_limit(app, serve, connect, status):
    runs = []
    app.function("record")(runs.append)
    app.function("closures")(lambda count: [abs] * count)
    server = serve(max_refs=3)
    client = connect(server.address)
    with pytest.raises(packcall.RemoteError, match="LimitExceeded.*--max-refs"):
        await got(client.call("closures", 4))
    held = await got(client.call("closures", 3))
    for attempt in (client.put, client.function("record").options(keep=True)):
        with pytest.raises(packcall.LimitExceeded, match="--max-refs"):
            await got(attempt(1))
    assert not runs and status(server).refs == len(held)
