"""A checkpoint comes back as torch would give it, in Python and by the command line."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

import packcall
from packcall_server._cli.named import named
from packcall_server._formats.tensor_files import read_safetensors
from tests.named.values import bits

HEADER = {"format": "pt", "lora_alpha": "64"}
WEIGHTS = {"a": np.ones(3, ml_dtypes.bfloat16), "b": np.arange(4.0)}


@pytest.fixture
def command(server):
    def command(*words, status=0):
        result = CliRunner().invoke(named, [*map(str, words), "--server", server.address], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return command


@pytest.fixture
def shards(tmp_path):
    places = {key: f"model-{key}.safetensors" for key in WEIGHTS}
    for key, place in places.items():
        safetensors.numpy.save_file({key: WEIGHTS[key]}, tmp_path / place, HEADER)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return index


def test_shards_are_published_by_their_index_or_folder_with_their_header(command, shards, tmp_path):
    for source in (shards, tmp_path):
        command("publish", "policy", source)
        command("fetch", "policy", "--out", out := tmp_path / "out.safetensors")
        assert bits(read_safetensors(out.read_bytes())) == bits(WEIGHTS)
        with safetensors.safe_open(out, "numpy") as file:
            assert file.metadata() == HEADER


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"a": "../model-a.safetensors"}, "not a .safetensors file beside it"),
        ({"a": "gone.safetensors"}, "cannot read"),
        ({"a": "model-a.safetensors", "c": "model-a.safetensors"}, "whether that shard has 'c'"),
    ],
)
def test_a_wrong_index_publishes_nothing(command, client, shards, places, message):
    shards.write_text(json.dumps({"weight_map": places}))
    assert message in command("publish", "policy", shards, status=1)
    shards.unlink()
    assert "not 2" in command("publish", "policy", shards.parent, status=1) and client.names() == []


def test_a_folder_whose_first_shard_is_all_that_was_saved_is_refused(command, client, tmp_path):
    safetensors.numpy.save_file(WEIGHTS, shard := tmp_path / "model-00001-of-00011.safetensors")
    assert "one of several shards" in command("publish", "policy", tmp_path, status=1) and client.names() == []
    shard.rename(tmp_path / "model-00001-of-00001.safetensors")
    command("publish", "policy", tmp_path)


def test_the_weights_of_a_nested_checkpoint_by_its_tag(command, client, tmp_path):
    client.named("run").publish({"model": WEIGHTS, "step": 7}), client.named("run").publish(None)
    command("tag", "run", "best", 1)
    assert "best" in command("versions", "run").splitlines()[0]
    command("fetch", "run", "--at", "best", "--key", "model", "--out", out := tmp_path / "model.safetensors")
    assert bits(read_safetensors(out.read_bytes())) == bits(WEIGHTS)
    command("fetch", "run", "--at", "1", "--out", out)
    assert list(read_safetensors(out.read_bytes())) == ["model.a", "model.b", "step"]
    command("untag", "run", "best")
    assert "no tag" in command("fetch", "run", "--at", "best", status=1)


def test_out_whose_tensors_overlap_is_filled_as_by_assignment(client):
    policy, whole = client.named("policy"), np.zeros(6)
    policy.publish({"all": np.arange(6.0), "even": np.full(3, 7.0), "end": np.full(2, 9.0)})
    policy.fetch(out={"all": whole, "even": whole[::2], "end": whole[4:]})
    assert whole.tolist() == [7, 1, 7, 3, 9, 9]
    expanded = np.lib.stride_tricks.as_strided(np.zeros(1), [6], [0])
    with pytest.raises(packcall.BadArgument, match="an expanded tensor"):
        policy.fetch(keys=["all"], out={"all": expanded})


@pytest.mark.slow
def test_a_state_dict_keeps_its_metadata_and_autograd_sees_a_fetch(client):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    policy, loss = client.named("policy"), model(torch.randn(3, 2)).sum()
    policy.publish(state := model.state_dict())
    for fetched in (policy.fetch(), policy.fetch(keys=["0.bias"]), policy.fetch(out=state)):
        assert fetched._metadata == state._metadata
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_out_refuses_a_sparse_tensor_before_anything_is_written(app, client):
    torch = pytest.importorskip("torch")
    policy, sparse, out = client.named("policy"), torch.eye(2).to_sparse(), torch.zeros(2, 2)
    policy.publish({"dense": torch.ones(2, 2), "sparse": sparse})
    with pytest.raises(packcall.BadArgument, match=r'a sparse one at out\["sparse"\]'):
        policy.fetch(out={"dense": out, "sparse": torch.zeros(2, 2)})
    assert not out.any()
    assert policy.fetch(out={"dense": out, "sparse": None})["sparse"].to_dense().equal(torch.eye(2)) and out.all()
    app.function("get")(lambda: sparse)
    with pytest.raises(packcall.PackcallError, match="the result is a sparse tensor") as caught:
        client.function("get").options(out=out)()
    assert caught.value.ran
