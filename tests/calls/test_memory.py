"""`out=`, and the buffers that are used again."""

import threading
import time

import ml_dtypes
import numpy as np
import pytest

import packcall
from tests.calls.either import PATIENCE, finished, got, listed
from tests.support import MIB


@pytest.fixture(autouse=True)
def functions(app):
    app.function("echo")(lambda value: value)


async def test_out_receives_any_size_into_any_layout(client):
    for size in (0, 6, 200_000):
        for dtype in (np.float32, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4):
            array = (np.arange(size) % 7).astype(dtype).reshape(2, -1 if size else 0)
            for out in (np.zeros_like(array), np.zeros_like(array, order="F"), np.zeros_like(array)[::-1]):
                assert await got(client.function("echo").options(out=out)(array)) is out
                assert out.tobytes() == array.tobytes()
    text = np.array(["", "old"])
    assert (await got(client.function("echo").options(out=text)(np.array(["new", "é"])))).tolist() == ["new", "é"]
    swapped = np.zeros(100_000, ">i4")
    await finished(client.function("echo").options(out=swapped).submit(np.arange(100_000, dtype=np.int32)))
    assert swapped[-1] == 99_999


async def test_out_is_filled_as_the_bytes_arrive(client):
    ref, out, was_begun = await got(client.put(np.ones(9 * MIB, np.uint8))), np.zeros(9 * MIB, np.uint8), []
    assert await got(ref.fetch(out=out, progress=lambda done, total: was_begun.append(out[done - 1]))) is out
    assert len(was_begun) > 1 and all(was_begun) and out.all()


async def test_out_may_be_the_argument_or_a_torch_tensor(app, client):
    app.function("negate")(np.negative)
    array = np.ones(MIB, np.float32)
    await got(client.function("negate").options(out=array)(array))
    assert (array == -1).all()
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(MIB)
    assert await got(client.function("negate").options(out=tensor)(array)) is tensor and (tensor == 1).all()
    with pytest.raises(packcall.BadArgument, match="conjugated"):
        await got(client.function("echo").options(out=torch.zeros(1, dtype=torch.cfloat).conj())(np.ones(1, "F")))


def test_nothing_is_written_to_out_once_cancel_has_returned(server):
    out, arriving = np.zeros(32 * MIB, np.uint8), threading.Event()

    def dawdle(done, total):
        """Keeps the client from noticing the cancellation while more bytes arrive."""
        if not arriving.is_set():
            arriving.set()
            time.sleep(0.1)

    with packcall.connect(server.address, shared_memory=False) as client:
        future = client.function("echo").options(out=out, progress=dawdle).submit(client.put(np.ones_like(out)))
        assert arriving.wait(PATIENCE)
        if future.cancel():
            out[:] = 2
            time.sleep(0.1)
            assert out.min() == 2


async def test_an_unusable_out_is_refused_before_the_call(app, client):
    runs = []
    app.function("record")(runs.append)
    for out, message in (([0], "takes a NumPy array"), (np.broadcast_to(0, 2), "read-only")):
        with pytest.raises(packcall.BadArgument, match=message):
            await got(client.function("record").options(out=out)(1))
    assert not runs


async def test_a_result_that_does_not_fit_leaves_out_alone(client):
    out = np.zeros((2, MIB), np.int8)
    for result in (np.ones((MIB, 2), np.int8), np.ones((2, MIB), np.uint8), [np.ones_like(out)], None):
        with pytest.raises(packcall.RemoteError, match=r"out= is int8\[2, 1048576\], but the result is"):
            await got(client.function("echo").options(out=out)(result))
    assert not out.any()


async def test_a_buffer_that_nothing_refers_to_is_used_again(app, client):
    addresses = set()
    app.function("note")(lambda array: addresses.add(array.ctypes.data))
    # While these live, the allocator itself would have no reason to return to the same place.
    obstacles = []
    for _ in range(20):
        await got(client.call("note", np.zeros(MIB + 12345, np.uint8)))
        obstacles.append(np.empty(MIB + 12345, np.uint8))
    assert len(addresses) < 10


async def test_what_was_received_never_changes_while_any_view_of_it_lives(app, client):
    views = [lambda a: a, lambda a: a[5:][::2], memoryview, np.from_dlpack, lambda a: a.reshape(2, -1).T.view(np.int8)]
    on_server, on_client = [], []
    app.function("remember")(lambda array, index: on_server.append(views[index](array)) or array)
    for index, view in enumerate(views):
        on_client.append(view(await got(client.call("remember", np.full(MIB, index, np.uint8), index))))
    await listed(client.function("echo").map([np.full(MIB, 99, np.uint8)] * 20))
    for held in (on_server, on_client):
        assert [(np.min(view), np.max(view)) for view in held] == [(index, index) for index in range(len(views))]


async def test_a_reused_buffer_shows_nothing_of_its_last_owner(server, connect):
    first, second = connect(server.address), connect(server.address)
    for size in (MIB, MIB - 1, MIB - 4000):
        await got(first.call("echo", np.full(MIB, 7, np.uint8)))
        result = await got(second.call("echo", np.zeros(size, np.uint8)))
        assert len(result) == size and not result.any()
