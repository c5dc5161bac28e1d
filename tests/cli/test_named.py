import json

import ml_dtypes
import numpy as np
import safetensors.numpy

from tests.cli.harness import failure, output


def test_a_names_life_from_the_command_line(server, client, tmp_path):
    def named(*words, run=output):
        return run("named", *words, "--server", server.address)

    state = {"a": np.arange(50_000).astype(ml_dtypes.bfloat16), "b": np.eye(2)}
    safetensors.numpy.save_file(state, "my model.safetensors")
    assert named("publish", "team/policy", "my model.safetensors").startswith("1  20")
    again = json.loads(named("publish", "team/policy", "my model.safetensors", "--delta", "--json"))
    assert again["number"] == 2 and again["bytes_sent"] < 1000
    client.named("team/policy").publish({"b": 3})
    assert named("rollback", "team/policy").startswith("4 ")

    named("fetch", "team/policy", "--out", "out.safetensors")
    assert (tmp_path / "out.safetensors").read_bytes() == (tmp_path / "my model.safetensors").read_bytes()
    assert json.loads(named("fetch", "team/policy", "--at", "3", "--key", "b", "--json")) == {"b": 3}
    assert [each["number"] for each in json.loads(named("versions", "team/policy", "--json"))] == [1, 2, 3, 4]
    assert named("list") == "team/policy\n" and named("list", "other") == ""
    assert "no new version" in named("watch", "team/policy", "--timeout", "0.3", run=failure)

    assert named("delete", "team/policy") == ""
    assert 'NotFound: no value named "team/policy"' in named("fetch", "team/policy", run=failure)
    assert "cannot name a value" in named("versions", "../x", run=failure)
    assert "cannot read none.safetensors" in named("publish", "x", "none.safetensors", run=failure)


def test_a_publish_from_the_command_line_reaches_each_replica_that_it_names(serve):
    addresses = [serve().address for _ in range(2)]
    safetensors.numpy.save_file({"b": np.eye(2)}, "model.safetensors")
    output("named", "publish", "policy", "model.safetensors", "--server", ", ".join(addresses))
    for address in addresses:
        assert output("named", "versions", "policy", "--server", address).startswith("1 ")
