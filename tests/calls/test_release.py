import packcall
from packcall._remote import ref


def test_a_release_that_is_too_slow_for_its_link_still_frees_the_value(server, monkeypatch):
    monkeypatch.setattr(ref, "_LINK_SECONDS", 0.0)
    with packcall.connect(server.address) as client:
        client.put([1]).release()
        assert client.status().refs == 0
