"""Engines: the value, the server's list of them, and placing tensors on one."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import packcall
from packcall import BadArgument, Engine, _resources
from packcall._values.fields import Fields
from packcall_server import Registry, Server
from packcall_server._hosting import engines

app = Registry()


@app.function
def echo(value):
    return value


@app.function
def devices(values):
    return {name: str(tensor.device) for name, tensor in values.items()}


@app.function
def increment(tensor):
    tensor += 1


@app.function
def needs_array(array: np.ndarray): ...


@pytest.fixture(scope="module")
def client():
    with Server(app, listen="127.0.0.1:0") as server, packcall.connect(server.address) as client:
        yield client


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return Engine("cuda:0")


def test_an_engine_is_a_kind_and_an_index(client):
    assert Engine("cuda:1") == Engine("cuda", 1) == client.call("echo", Engine("cuda:1")) != Engine("cuda")
    assert (str(Engine("cpu")), Engine("cuda:1").kind, Engine("cuda:1").index) == ("cpu:0", "cuda", 1)
    with pytest.raises(ValueError, match="'cuda:-1' is not an engine"):
        Engine("cuda", -1)


def test_the_cpu_is_always_listed(client):
    cpu = client.engines()[0]
    assert (cpu.engine, cpu.memory_bytes) == (Engine("cpu:0"), _resources.memory_bytes())
    assert cpu.name


@pytest.mark.skipif(engines._torch_may_find_a_gpu(), reason="this machine has a GPU driver")
def test_a_machine_without_a_gpu_lists_its_engines_without_importing_torch():
    program = (
        "import sys, packcall_server._hosting.engines as e; assert e.list_engines() and not sys.modules.get('torch')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("engine", [None, "cpu", Engine("cpu:0")])
def test_a_ref_knows_its_engine_and_functions_get_it_in_place(client, engine):
    with client.put(np.zeros(3), engine=engine) as ref:
        assert ref.engine == Engine("cpu:0")
        client.call("increment", ref)
        assert ref.fetch().tolist() == [1, 1, 1]


@pytest.mark.parametrize("engine", ["cuda:99", "cpu:1", "tpu:0"])
def test_a_missing_engine_lists_those_present(client, engine):
    present = ", ".join(str(each.engine) for each in client.engines())
    with pytest.raises(BadArgument, match=f"this server has no engine {engine}; it has {present}$"):
        client.put(np.zeros(3), engine=engine)


def test_placing_moves_nested_tensors_and_nothing_else(torch, monkeypatch):
    """torch's meta device stands in for a GPU."""
    meta = Engine("meta")
    monkeypatch.setattr(engines, "_present", lambda: {meta: ("", 0)})
    value = {"layers": [(np.zeros((2, 3), "bfloat16")[::-1], "relu")], "bias": torch.ones(2), "sizes": [1, 2]}
    placed = engines.place(value, meta)
    assert repr(placed["layers"]) == repr([(torch.empty(2, 3, dtype=torch.bfloat16, device="meta"), "relu")])
    assert placed["bias"].is_meta and not value["bias"].is_meta
    assert placed["sizes"] is value["sizes"]
    assert engines.place(placed, meta) is placed
    with pytest.raises(BadArgument) as caught:
        engines.place({"w": [np.zeros(2, "int4")]}, meta)
    assert str(caught.value) == 'cannot place an array of int4 on meta:0 at value["w"][0]; torch has no such dtype'


def test_placing_moves_the_tensors_of_an_instance(client, torch, monkeypatch):
    monkeypatch.setattr(engines, "_present", lambda: {Engine("meta"): ("", 0)})
    layer = dataclasses.make_dataclass("Layer", ["weight"])(np.zeros(2))
    with client.put(layer, engine="meta") as ref:
        assert client.call("devices", ref) == {"weight": "meta"}
    assert type(engines.place(Fields(weight=np.zeros(2)), Engine("meta"))) is Fields


def test_gpus_are_listed(client, torch, gpu):
    listed = {each.engine: (each.name, each.memory_bytes) for each in client.engines()}
    assert len(listed) == 1 + torch.cuda.device_count()
    assert listed[gpu] == (torch.cuda.get_device_name(0), torch.cuda.get_device_properties(0).total_memory)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_lives_on_a_gpu(client, gpu, dtype):
    with client.put(np.zeros((2, 3), dtype), engine=gpu) as ref:
        assert (ref.engine, ref.shape, ref.dtype) == (gpu, (2, 3), np.dtype(dtype))
        assert client.call("devices", {"ref": ref}) == {"ref": "cuda:0"}
        client.call("increment", ref)
        assert ref.fetch().tolist() == client.call("echo", ref).tolist() == [[1] * 3] * 2
        with pytest.raises(BadArgument, match=r"expected ndarray, got a tensor on cuda:0 at args\[0\]"):
            client.call("needs_array", ref)


def test_a_nested_value_is_placed_on_a_gpu(client, gpu):
    with client.put({"a": np.ones(2), "b": np.ones((), "int8")}, engine="cuda:0") as ref:
        assert client.call("devices", ref) == {"a": "cuda:0", "b": "cuda:0"}


def test_a_gpu_tensor_is_copied_for_the_wire(client, torch, gpu):
    tensor = torch.arange(1 << 20, device="cuda:0").reshape(1024, -1).T
    assert np.array_equal(client.call("echo", tensor), tensor.cpu().numpy())
