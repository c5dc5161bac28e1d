"""stored_bytes is the memory that refs keep alive."""

import numpy as np
import pytest

import packcall
from tests.support import MIB

pytestmark = pytest.mark.one_link

TABLE = np.zeros(8 * MIB, np.uint8)


@pytest.fixture
def client(app, serve):
    app.function("same")(lambda value: value)
    app.function("first")(lambda array: array[:1])
    with packcall.connect(serve(max_stored_bytes=5 * MIB).address) as client:
        yield client


def stored_mib(client):
    return round(client.status().stored_bytes / MIB, 1)


def keep(client, name, *args):
    return client.function(name).options(keep=True)(*args)


@pytest.mark.parametrize(
    "value", [np.ones(MIB, np.uint8), bytes(MIB), {"w": np.ones(MIB, np.uint8)}, [0.5] * (MIB // 32)], ids=type
)
def test_a_value_counts_once_until_its_last_ref_goes(client, value):
    first = client.put(value)
    others = [keep(client, "same", first) for _ in range(6)]
    assert stored_mib(client) == 1
    for ref in [first, *others[1:]]:
        ref.release()
    assert stored_mib(client) == 1
    others[0].release()
    assert client.status().stored_bytes == 0


def test_a_tensor_counts_once_under_any_number_of_keys_and_containers(app, client):
    app.function("tied")(lambda: dict.fromkeys(range(100), np.ones(MIB, np.uint8)))
    weights = client.put(np.ones(MIB, np.uint8))
    refs = [keep(client, "tied"), client.put({"a": weights, "b": [weights]})]
    assert (stored_mib(client), len(refs)) == (2, 2)


def test_a_view_counts_what_it_keeps_alive(app, client):
    app.function("row")(lambda: TABLE[:MIB])
    with client.put(np.ones(2 * MIB, np.uint8)) as whole:
        view = keep(client, "first", whole)
        assert stored_mib(client) == 2
    assert stored_mib(client) == 2
    view.release()
    with keep(client, "first", np.ones(3 * MIB, np.uint8)):
        assert stored_mib(client) == 3
        with pytest.raises(packcall.RemoteError, match="--max-stored-bytes"):
            keep(client, "first", np.ones(3 * MIB, np.uint8))
    with pytest.raises(packcall.RemoteError, match="--max-stored-bytes"):
        keep(client, "row")


def test_a_result_that_must_be_copied_is_refused_before_that(app, client):
    app.function("vast", concurrency=1)(lambda: {"w": np.broadcast_to(np.uint8(1), 1 << 50)})
    with pytest.raises(packcall.RemoteError, match="LimitExceeded.*--max-stored-bytes"):
        keep(client, "vast")


def test_a_torch_tensor_and_the_array_under_it_count_once(app, client):
    torch = pytest.importorskip("torch")
    app.function("as_torch")(lambda array: [torch.from_numpy(array), torch.from_numpy(array)[5:].numpy()])
    app.function("sparse")(lambda: torch.eye(1024).to_sparse())
    array = client.put(np.ones(MIB, np.uint8))
    refs = [keep(client, "as_torch", array), keep(client, "sparse")]
    assert (stored_mib(client), len(refs)) == (1, 2)
