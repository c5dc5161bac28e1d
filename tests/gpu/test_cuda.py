"""What a user with a GPU does. All of it skips on a machine without NVIDIA's driver."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import packcall
from packcall import Engine
from packcall_server import Registry, Server
from tests.support import wait_until

if not os.path.exists("/dev/nvidiactl"):
    pytest.skip("needs a CUDA device", allow_module_level=True)
torch = pytest.importorskip("torch")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from tests.gpu import served  # noqa: E402

GPU = Engine("cuda:0")


@pytest.fixture(scope="module")
def server():
    with Server(served.app, listen="127.0.0.1:0") as server:
        yield server


@pytest.fixture(scope="module", params=["direct", "grpc"])
def client(server, request):
    with packcall.connect(server.address, tensors="torch", direct=request.param == "direct", timeout=60) as client:
        yield client


def assert_same(got, expected):
    assert (got.dtype, got.shape, got.layout) == (expected.dtype, expected.shape, expected.layout)
    assert torch.equal(got.to_dense().to(torch.complex128), expected.cpu().to_dense().to(torch.complex128))


@pytest.mark.parametrize("layout", served.LAYOUTS)
def test_a_tensor_travels_as_an_argument_a_result_and_a_ref(client, layout):
    expected = served.made(layout, "cpu")
    assert_same(client.call("echo", served.made(layout)), expected)
    assert_same(client.call("made", layout), expected)
    with client.function("made").options(keep=True)(layout) as ref:
        assert client.call("where", ref) == GPU
        assert_same(ref.fetch(), expected)


@pytest.mark.parametrize("way", ["call", "submit", "map", "put", "publish"])
def test_an_argument_is_read_after_the_callers_stream_has_written_it(client, way):
    echo, name = client.function("echo"), client.named("late")
    ways = {
        "call": echo,
        "submit": lambda x: echo.submit(x).result(),
        "map": lambda x: next(iter(echo.map([x]))),
        "put": lambda x: client.put(x).fetch(),
        "publish": lambda x: name.at(name.publish(x)).fetch(),
    }
    with torch.cuda.stream(torch.cuda.Stream()):
        assert ways[way](served.late_ones()).min() == 1


@pytest.mark.parametrize("way", ["call", "publish"])
async def test_an_argument_from_asyncio_is_read_after_the_callers_stream_has_written_it(server, way):
    async with packcall.aio.connect(server.address) as client:
        with torch.cuda.stream(torch.cuda.Stream()):
            if way == "call":
                assert (await client.call("echo", served.late_ones())).min() == 1
            else:
                await client.named("late").publish(served.late_ones())
                assert (await client.named("late").fetch()).min() == 1


@pytest.mark.parametrize("name", ["late", "late_from_async", "late_on_a_side_stream"])
def test_a_result_is_read_after_it_is_written(client, name):
    assert client.call(name).min() == 1
    with client.function(name).options(keep=True)() as ref:
        assert ref.fetch().min() == 1


def test_items_are_read_as_they_are_yielded(client):
    assert [item.min() for item in client.call("late_items")] == [1, 1]
    assert [item.unique().item() for item in client.call("reused_buffer")] == [1, 2, 3, 4]


def test_a_ref_is_changed_in_place_and_gives_its_memory_back(client):
    before = client.call("allocated")
    with client.put(torch.zeros(1 << 26, dtype=torch.bfloat16), engine=GPU) as ref:
        client.call("increment", ref)
        assert ref.fetch().unique().item() == 1
        assert client.call("allocated") > before + (1 << 26)
    wait_until(lambda: client.call("allocated") < before + (1 << 26))


def test_tied_tensors_are_published_once(client):
    weight = torch.ones(1 << 16, device="cuda")
    name = client.named("tied")
    assert name.publish({"embedding": weight, "head": weight.detach()}).size < 1.5 * weight.nbytes


def test_annotations_name_a_device(client):
    with client.function("doubled_on").options(keep=True)([1.0, 2.0], "cuda:0") as ref:
        assert (ref.engine, ref.fetch().tolist()) == (GPU, [2, 4])
    assert client.call("as_array", [1, 2]).tolist() == [1, 2]


def test_the_timer_waits_for_the_device(client):
    assert client.function("busy").timer(repeat=2)().min > served.DELAY / 5e9


def test_a_batch_is_split_on_the_device(client):
    with client.put(np.eye(2, dtype="float32") * 2, engine=GPU) as weights:
        futures = [client.function("project").submit(torch.full((1, 2), float(n)), weights) for n in range(8)]
        results = [future.result() for future in futures]
    assert [each["y"].tolist() for each in results] == [[[2 * n] * 2] for n in range(8)]
    assert max(each["rows"].item() for each in results) > 1


def test_a_worker_writes_to_a_ref_and_keeps_its_result(client):
    with client.put(np.zeros(1 << 18, "float32"), engine=GPU) as ref:
        assert client.call("increment_in_a_worker", ref).unique().item() == 2
        assert (client.call("where", ref), ref.fetch().unique().item()) == (GPU, 1)
        with client.function("increment_in_a_worker").options(keep=True)(ref) as kept:
            assert kept.fetch().unique().item() == 4


def test_a_model_is_published_from_a_gpu_and_fetched_into_another(client):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).cuda().eval()

    trained, copy, x = model(), model(), torch.ones(2, 4, device="cuda")
    name = client.named("network")
    for _ in range(2):
        trained[0].weight.data[0, 0] += 1
        name.publish(trained.state_dict(), delta=True)
        assert torch.equal(client.call("forward", x), trained(x).cpu())
        copy.load_state_dict(name.fetch())
        assert torch.equal(copy(x), trained(x))


def test_out_on_a_gpu_is_refused(client):
    with pytest.raises(packcall.BadArgument, match="out= takes a NumPy array or a CPU torch tensor"):
        client.function("made").options(out=served.made("dense"))("dense")


@pytest.mark.parametrize("library", ["cupy", "jax"])
def test_arrays_of_other_libraries_travel(client, library):
    pytest.importorskip(library)
    expected = np.arange(12).reshape(3, 4).T.tolist()
    array = served.from_library(library)
    assert array.__dlpack_device__()[0] == 2
    assert client.call("echo", array).tolist() == client.call("from_library", library).tolist() == expected
    with client.function("from_library").options(keep=True)(library) as ref:
        assert ref.fetch().tolist() == expected


def test_jax_bfloat16_travels(client):
    jnp = pytest.importorskip("jax.numpy")
    assert_same(client.call("echo", jnp.arange(4, dtype="bfloat16")), torch.arange(4).bfloat16())


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    package = Path(pytest.importorskip("tvm_ffi").__file__).parent
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    path, source = tmp_path_factory.mktemp("cuda") / "kernels.so", Path(__file__).with_name("kernels.cu")
    flags = ["-std=c++20", "-shared", "-Xcompiler=-fPIC", f"-I{package}/include", f"-L{package}/lib", "-ltvm_ffi"]
    subprocess.run(["nvcc", source, *flags, "-o", path], check=True)
    return path


@pytest.mark.parametrize("isolate", [False, True])
def test_a_cuda_kernel_runs_on_refs(serve, library, isolate):
    app = Registry()
    app.load_library(library, isolate=isolate)
    with packcall.connect(serve(app).address) as client:
        x, y = (client.put(np.ones(1 << 20, "float32"), engine=GPU) for _ in range(2))
        client.call("kernels.add_one_into", x, y)
        assert set(y.fetch()) == {2}
        assert set(client.call("kernels.plus_one", y)) == {3}
        assert client.function("kernels.plus_one").options(keep=True)(y).engine == GPU
        assert len(client.function("kernels.plus_one").timer(repeat=3)(x).results) == 3
        with pytest.raises(ValueError, match="x must be on a GPU"):
            client.call("kernels.plus_one", np.ones(2, "float32"))
