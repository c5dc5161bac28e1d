"""A tensor that appears twice travels once, and arrives twice."""

import numpy as np
import pytest

import packcall
from packcall._calls import call
from packcall._protocol import names
from packcall._values import extensions
from tests.support import MIB
from tests.values.same import assert_same

pytestmark = pytest.mark.both_links

SQUARE = np.arange(MIB // 4, dtype=np.float32).reshape(512, 512)


@pytest.fixture
def traffic(app, client):
    """Returns the mebibytes that an echo of the value sent."""
    app.function("echo")(lambda value: value)

    def traffic(value):
        stats = []
        received = client.function("echo").options(on_stats=stats.append)(value)
        assert_same(received, [np.ascontiguousarray(array, array.dtype.newbyteorder("=")) for array in value])
        return stats[0].bytes_sent // MIB

    return traffic


def test_only_the_same_elements_in_the_same_order_are_tied(traffic):
    assert traffic([SQUARE, SQUARE + 1, SQUARE, SQUARE[:], SQUARE.reshape(-1)]) == 2
    assert traffic([SQUARE.T, SQUARE.T]) == 1
    assert traffic([SQUARE, SQUARE.T, SQUARE[::-1], SQUARE.view(">f4"), SQUARE.copy()]) == 5
    assert traffic([SQUARE[:256], SQUARE[256:], SQUARE]) == 2


def test_each_copy_has_its_own_memory_even_if_a_type_writes_while_it_is_unpacked(app, client, monkeypatch):
    def spoil(array):
        array.fill(0)
        return "spoiled"

    monkeypatch.setitem(extensions.by_name, "spoiler", extensions.Registration("spoiler", object, None, spoil))
    app.function("echo")(lambda value: value)
    assert_same(client.call("echo", [packcall.Extension("spoiler", SQUARE), SQUARE]), ["spoiled", SQUARE])


def test_results_items_callbacks_and_maps_send_it_once_too(app, client):
    pair = [SQUARE, SQUARE]
    app.function("result", concurrency=1)(lambda: pair)
    app.function("items")(lambda: (pair for _ in range(2)))
    app.function("call_back")(lambda callback: sum(callback(pair)).max())
    app.function("are_apart")(lambda arrays: not np.shares_memory(*arrays))
    stats = []

    def function(name):
        return client.function(name).options(on_stats=stats.append)

    assert_same(function("result")(), pair)
    assert_same(list(function("items")()), [pair, pair])
    assert function("call_back")(lambda received: pair) == 2 * SQUARE.max()
    assert list(function("are_apart").map([pair])) == [True]
    sizes = [(each.bytes_sent // MIB, each.bytes_received // MIB) for each in stats]
    assert sizes == [(0, 1), (0, 2), (1, 1), (1, 0)]


def test_a_tree_that_outgrows_its_frame_may_have_repeats(traffic):
    assert traffic([SQUARE, *[np.zeros(1)] * 12_000, SQUARE]) == 1


def test_a_column_of_tensors_may_have_repeats(traffic):
    quarters = np.split(SQUARE, 4)
    assert traffic(quarters * 5) == 1


def test_a_state_dict_with_tied_weights(app, client):
    torch = pytest.importorskip("torch")
    app.function("total")(lambda state: [float(array.sum(dtype="f8")) for array in state.values()])
    model = torch.nn.Sequential(torch.nn.Embedding(1024, 512), torch.nn.Linear(512, 1024, bias=False)).bfloat16()
    model[1].weight, stats = model[0].weight, []
    totals = client.function("total").options(on_stats=stats.append)(model.state_dict())
    assert totals == pytest.approx([model[0].weight.double().sum().item()] * 2)
    assert stats[0].bytes_sent // MIB == 1


def test_every_copy_counts_against_the_limit(small_client):
    with pytest.raises(packcall.LimitExceeded, match="--max-call-bytes"):
        small_client.call("ignore", [SQUARE] * 9)


def test_it_goes_twice_to_a_client_that_does_not_know_how(app, client, monkeypatch):
    monkeypatch.setattr(names, "CLIENT_FEATURES", (names.FIRST_CHUNK,))
    monkeypatch.setattr(call, "_header_for", call._header_for.__wrapped__)
    app.function("pair")(lambda: [SQUARE, SQUARE])
    stats = []
    assert_same(client.function("pair").options(on_stats=stats.append)(), [SQUARE, SQUARE])
    assert stats[0].bytes_received // MIB == 2
