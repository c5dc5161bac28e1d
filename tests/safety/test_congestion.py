"""Probes stop while a server is overloaded, and only then."""

import time

import pytest

import packcall
from packcall._cluster import endpoint, replica
from packcall._cluster.congestion import Congestion, congestion_of
from packcall._named import servers
from tests.support import on_link


@pytest.mark.one_link
@pytest.mark.parametrize(
    ("hellos", "now", "lasts"),
    [
        pytest.param([(100, 100.5), (100.6, 101.1)], 101.1, False, id="quick ones"),
        pytest.param([(100, 120)], 121, False, id="one gap"),
        pytest.param([(100, 120), (110, 120.1)], 121, False, id="two that waited out one gap"),
        pytest.param([(100, 102), (103, 105)], 114, True, id="two in a row"),
        pytest.param([(100, 102), (103, 105)], 116, False, id="two, long ago"),
        pytest.param([(100, 102), (113, 115)], 116, False, id="two, far apart"),
        pytest.param([(100, 102), (103, 105), (106, 106.01)], 107, False, id="two, then a quick one"),
        pytest.param([(100, 200), (201, 300)], 361, False, id="never for over a minute"),
    ],
)
def test_what_counts_as_congestion(hellos, now, lasts):
    congestion = Congestion()
    for asked_at, came_at in hellos:
        congestion.note_hello(asked_at, came_at)
    assert congestion.lasts_at(now) == lasts


def test_no_client_dials_a_congested_server_again(server, ran, relay_to, link, background, monkeypatch):
    relay = relay_to(server)
    with on_link(packcall.connect(relay.address), link) as client:
        client.call("echo")
        monkeypatch.setattr(congestion_of(relay.address), "lasts_at", lambda now: True)
        monkeypatch.setattr(endpoint, "_REDIAL_SECONDS", 0.1)
        monkeypatch.setattr(replica, "_SILENT_SECONDS", 0.1)
        connections = relay.connections_made
        relay.freeze()
        calls = [background(client.call, "echo", number) for number in range(3)]
        time.sleep(1)
        relay.thaw()
        assert [call.result(30) for call in calls] == [0, 1, 2]
        assert relay.connections_made == connections


@pytest.mark.parametrize("source", [list, iter])
def test_a_map_keeps_to_one_link_while_its_server_is_congested(server, ran, link, monkeypatch, source):
    with on_link(packcall.connect(server.address), link) as client:
        client.call("echo")
        (only,) = client._core.session.cluster.up
        monkeypatch.setattr(congestion_of(server.address), "lasts_at", lambda now: True)
        calls_at_once = set()
        for number, result in enumerate(client.function("echo").map(source(range(200)))):
            assert result == number
            calls_at_once.add(len(only.calls))
        assert max(calls_at_once) <= 1


@pytest.mark.one_link
def test_a_publish_waits_for_a_silent_replica_after_any_was_slow(serve, relay_to, background, monkeypatch):
    monkeypatch.setattr(servers, "_COURTESY_SECONDS", 0.05)
    quick, slow = serve(), relay_to(serve())
    congestion, now = congestion_of(quick.address), time.monotonic()
    congestion.note_hello(now - 2, now)
    slow.freeze()
    with packcall.connect([quick.address, slow.address]) as both, packcall.connect(slow.address) as one:
        publishing = background(both.named("weights").publish, 7)
        time.sleep(0.5)
        slow.thaw()
        publishing.result(30)
        assert one.named("weights").fetch() == 7
