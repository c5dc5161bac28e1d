"""A secret enters a pickle only on its way to a child process."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import trustme

import packcall


def test_nothing_that_holds_a_token_is_pickled_but_for_a_child(app, serve):
    app.function("one")(lambda: 1)
    with packcall.connect(serve(token="sesame").address, token="sesame", timeout=30) as client:
        one = client.function("one")
        for holder in (client, one, one.spawn(), client.named("weights")):
            with pytest.raises(TypeError, match="a client with a token"):
                pickle.dumps({"config": holder})
        assert pickle.loads(ForkingPickler.dumps(one))() == copy.deepcopy(one)() == 1


def test_a_key_is_pickled_only_as_its_path(tmp_path):
    pem = trustme.CA().issue_cert("client").private_key_and_cert_chain_pem
    pem.write_to_path(path := tmp_path / "client.pem")
    with packcall.connect("127.0.0.1:1", tls=packcall.TLS(cert=path, key=path)) as client:
        assert b"PRIVATE KEY" not in pickle.dumps(client)
    client = packcall.connect("127.0.0.1:1", tls=packcall.TLS(cert=path, key=pem.bytes()))
    with client, pytest.raises(TypeError, match="TLS key in memory"):
        pickle.dumps(client)
