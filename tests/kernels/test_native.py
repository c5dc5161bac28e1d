"""Serving a real C++ library, and timing functions."""

import gc
import hashlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import packcall
from packcall_server._loaders import native, targets
from tests.support import ROOT, wait_until
from tests.support.kernels import compile_kernel

# tvm-ffi's calling convention is plain C, and without its headers a library compiles in a moment.
CONSTANT = """
struct Any {{ int type, padding; long value; }};
extern "C" int missing_symbol();
extern "C" int __tvm_ffi_constant(void*, Any*, int, Any* result) {{ *result = {{1, 0, {}}}; return 0; }}
"""
DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e8m0fnu"),
]


class PrivateError(KeyError):
    pass


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    source = (ROOT / "tests/support/kernels.cc").read_text()
    return compile_kernel(source, tmp_path_factory.mktemp("native") / "kernels.so")


@pytest.fixture(scope="module")
def local(library):
    """The functions as the server calls them, to see what a client cannot."""
    return {name.removeprefix("kernels."): f for name, f in native.load(library, isolate=False).items()}


@pytest.fixture
def call(library, app, client):
    app.load_library(library)
    return lambda name, *args: client.call(f"kernels.{name}", *args)


@pytest.mark.parametrize("flags", [[], pytest.param(["--isolate"], marks=pytest.mark.slow)], ids=["plain", "isolated"])
@pytest.mark.slow
def test_the_command_line_alone_serves_a_kernel_that_matches_numpy(library, serve_process, flags):
    server = serve_process(library, *flags)
    x, y = np.random.default_rng(0).standard_normal((2, 1500, 1000), dtype=np.float32)
    with packcall.connect(server.address) as client:
        np.testing.assert_allclose(client.call("kernels.axpy", 0.5, x, y), 0.5 * x + y, rtol=1e-6)
        [artifact] = client.info().artifacts
        assert (artifact.name, artifact.kind) == ("kernels.so", "library")
        assert artifact.sha256 == hashlib.sha256(library.read_bytes()).hexdigest()
        assert client.call("kernels.increment", client.call("kernels.make_counter")) == 1
        assert client.call("kernels.apply", client.call("kernels.adder", 2), 3) == 5
    if sys.platform == "linux":
        assert (str(library) in Path(f"/proc/{server.pid}/maps").read_text()) == (not flags)
    assert server.stop() == 0, server.log


@pytest.mark.slow
def test_the_example_builds_and_runs_as_its_readme_says(library, tmp_path, serve_process):
    example = shutil.copytree(ROOT / "examples/kernels", tmp_path / "example")
    [build] = re.findall(r"^g\+\+ .*", (example / "README.md").read_text(), re.MULTILINE)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-c", build], cwd=example, env={**os.environ, "PATH": path}, check=True)
    server = serve_process(example / "kernels.so")
    assert "softmax takes" in subprocess.check_output(
        [sys.executable, example / "client.py", server.address], text=True
    )


def test_only_the_exported_functions_are_listed(library):
    source = (ROOT / "tests/support/kernels.cc").read_text()
    assert native.exported_names(library) == sorted(re.findall(r"EXPORT_TYPED_FUNC\((\w+),", source))


def test_an_isolated_library_is_not_loaded(library):
    script = (
        "import pathlib, sys; from packcall_server._loaders import native;"
        "functions = native.load(pathlib.Path('kernels.so'), isolate=True);"
        "print(functions['kernels.echo']._worker_target, 'tvm_ffi' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=library.parent, text=True) == f"{library} False\n"
    )


@pytest.mark.parametrize("kept_bytes", [0, 3, 64, 5000])
def test_a_damaged_file_is_refused(library, tmp_path, app, kept_bytes):
    (tmp_path / "cut.so").write_bytes(library.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match="cut.so is not an ELF shared library"):
        app.load_library(tmp_path / "cut.so")


def test_a_library_with_no_exports_is_refused(tmp_path, app):
    with pytest.raises(ValueError, match="plain.so exports no tvm-ffi function"):
        app.load_library(compile_kernel("int f() { return 1; }", tmp_path / "plain.so"))


def test_a_missing_symbol_is_named_at_load(tmp_path, app):
    with pytest.raises(ValueError, match="cannot load broken.so: undefined symbol: missing_symbol"):
        app.load_library(compile_kernel(CONSTANT.format("missing_symbol()"), tmp_path / "broken.so"))


@pytest.mark.parametrize("module", ["tvm_ffi", "elftools"])
def test_a_missing_extra_is_named(library, app, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="`native` extra, or run: pip install apache-tvm-ffi"):
        app.load_library(library, isolate=True)


def test_a_rebuilt_library_replaces_the_old_code(tmp_path, app, client):
    path = tmp_path / "fast.v2.so.1"
    assert app.load_library(compile_kernel(CONSTANT.format(1), path)) == ["fast.v2.constant"]
    assert client.call("fast.v2.constant") == 1
    with pytest.raises(ValueError, match="override=True"):
        app.load_library(path)
    app.load_library(compile_kernel(CONSTANT.format(2), path), override=True)
    assert client.call("fast.v2.constant") == 2


@pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_libraries_of_one_file_name_are_served_under_names_of_their_own(tmp_path, serve, isolate):
    registries = []
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        path = compile_kernel(CONSTANT.format(number), tmp_path / str(number) / "lib.so")
        registries.append(targets.load(f"v{number}={path}", isolate=isolate))
    with packcall.connect(serve(*registries).address) as client:
        assert [client.call(name) for name in ("v1.constant", "v2.constant")] == [1, 2]


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_cross_both_ways_without_a_copy(local, dtype):
    x = np.arange(1, 13).reshape(3, 4).astype(dtype)[:, ::2]
    assert local["address"](x) == x.ctypes.data
    if x.dtype.kind != "c":  # tvm-ffi passes complex tensors, but cannot name their dtype.
        assert local["dtype_of"](x) == x.dtype
    back = local["echo"](x)
    assert (back.dtype, back.shape, back.strides, back.ctypes.data) == (x.dtype, x.shape, x.strides, x.ctypes.data)
    assert back.flags.writeable


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_can_make_a_tensor(call, shape, dtype):
    np.testing.assert_array_equal(call("zeros", shape, np.dtype(dtype)), np.zeros(shape, dtype), strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (300, 200)])
def test_a_kernel_can_ask_the_environment_for_its_output(call, shape):
    np.testing.assert_array_equal(call("ones_like", np.zeros(shape, "f4")), np.ones(shape, "f4"), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_lives_exactly_as_long_as_its_result(local, dtype):
    x = np.ones(4, dtype)
    alive, back = weakref.ref(x), local["echo"](x)
    del x
    assert alive() is not None
    del back
    assert alive() is None


def test_arrays_that_dlpack_cannot_describe_are_copied(local):
    for x in (np.broadcast_to(np.float32(3), (2, 2)), np.full((2, 2), 3, ">f4")):
        np.testing.assert_array_equal(local["axpy"](1, x, x), np.full((2, 2), 6))


@pytest.mark.parametrize(
    ("array", "message"), [(np.zeros(2, ml_dtypes.int4), "pack it yourself"), (np.array(["a"]), "list of strings")]
)
def test_a_dtype_that_cannot_cross_is_named(call, array, message):
    with pytest.raises(TypeError, match=message):
        call("echo", array)


def test_a_kernel_changes_a_stored_tensor(call, client):
    stored = client.put(np.zeros(1000, np.float32))
    assert call("add_one", stored) is None
    np.testing.assert_array_equal(stored.fetch(), np.ones(1000))


def test_a_stored_torch_tensor_crosses_in_place(call, app, client):
    torch = pytest.importorskip("torch")
    weights = torch.zeros(4, requires_grad=True)
    app.function("weights")(lambda: weights)
    stored = client.function("weights").options(keep=True)()
    call("add_one", stored)
    assert weights.tolist() == [1, 1, 1, 1]
    assert call("address", stored) == weights.data_ptr()
    assert call("echo", {"x": [stored]})["x"][0].tolist() == call("ones_like", stored).tolist() == [1, 1, 1, 1]


def test_values_convert_both_ways(call):
    plain = [None, True, -5, 0.5, "", "a", "längér than a small string\0", b"\0", bytes(range(256))]
    value = {"plain": plain, 7: {"dtype": np.dtype("bfloat16"), "engine": packcall.Engine("cuda:1")}, "empty": [[], {}]}
    back = call("echo", value)
    assert back == value
    assert list(map(type, back["plain"])) == list(map(type, plain))
    assert call("echo", {(1, 2): 3}) == {(1, 2): 3}
    assert call("echo", (1, np.float32(2))) == [1, 2.0]
    assert call("echo", [{"x": np.arange(3)}])[0]["x"].tolist() == [0, 1, 2]
    kinds = [call("kind_of", each) for each in ([], {}, np.dtype("int8"), packcall.Engine("cpu:0"), print)]
    assert kinds == ["ffi.Array", "ffi.Map", "DataType", "Device", "ffi.Function"]


@pytest.mark.parametrize(
    ("kind", "builtin"),
    [
        ("ValueError", ValueError),
        ("KeyError", KeyError),
        ("OverflowError", OverflowError),
        ("InternalError", RuntimeError),
        ("SystemExit", RuntimeError),
    ],
)
def test_native_errors_keep_their_kind(call, kind, builtin):
    with pytest.raises(builtin) as raised:
        call("fail", kind, "as asked")
    assert isinstance(raised.value, packcall.RemoteError)
    assert (raised.value.kind, raised.value.message) == (kind, "as asked")


def test_wrong_arguments_are_refused(call, client):
    with pytest.raises(TypeError, match="Mismatched type on argument #0"):
        call("add_one", "text")
    with pytest.raises(packcall.BadArgument, match='unexpected keyword "x"'):
        client.call("kernels.echo", x=1)


@pytest.mark.parametrize("apply", ["apply", "apply_to_view", "apply_on_thread"])
def test_native_code_calls_back_with_tensors(call, apply):
    x = np.arange(6).reshape(2, 3).astype("bfloat16")
    np.testing.assert_array_equal(call(apply, lambda given: {"sum": given + given}, x)["sum"], x + x, strict=True)


def test_a_callbacks_error_survives_native_code(call):
    def fail(*args):
        raise PrivateError("mine")

    with pytest.raises(KeyError) as raised:
        call("apply", fail, 1)
    assert (raised.value.kind, raised.value.message) == ("PrivateError", "'mine'")
    assert call("catch_error", fail) == "PrivateError: 'mine'"


@pytest.mark.parametrize("failing", ["kernel", "callback"])
def test_an_error_leaves_no_cycle_that_holds_a_tensor(local, failing):
    def fail(x):
        if failing == "kernel":
            local["fail"]("InternalError", "")
        raise PrivateError

    x = np.ones(3)
    alive = weakref.ref(x)
    gc.disable()
    try:
        try:
            local["apply"](fail, x)
        except (PrivateError, RuntimeError):
            del x
        assert alive() is None
    finally:
        gc.enable()


def test_a_native_function_comes_back_as_a_ref(call):
    add_two = call("adder", 2)
    assert add_two(3) == call("apply", add_two, 3) == 5
    assert call("echo", {"f": add_two})["f"](1) == 3


def test_a_returned_function_converts_as_an_exported_one_does(call):
    zeros = call("curry", call("maker"), [2])
    np.testing.assert_array_equal(zeros(np.dtype("bfloat16")), np.zeros(2, "bfloat16"), strict=True)
    with pytest.raises(packcall.RemoteError, match="^InternalError: as asked"):
        call("failer")("InternalError", "as asked")


def test_a_stored_callback_fails_cleanly_after_its_call(call):
    with pytest.raises(packcall.RemoteError, match="valid only until then"):
        call("curry", max, 1)(2)


def test_a_tensor_that_numpy_cannot_view_comes_back_as_a_ref(call):
    packed = call("zeros", [4], np.dtype("int4"))
    assert isinstance(packed, packcall.Ref)
    assert call("dtype_of", packed) == np.dtype("int4")


def test_a_native_object_stays_until_it_is_released(call):
    before = call("live_counters")
    counter = call("make_counter")
    [again] = call("echo", [counter])
    assert [call("increment", counter), call("increment", again)] == [1, 2]
    assert call("live_counters") == before + 1
    with pytest.raises(packcall.UnsupportedValue):
        counter.fetch()
    counter.release()
    again.release()
    wait_until(lambda: call("live_counters") == before)


def test_a_raw_pointer_is_refused_both_ways(call):
    with pytest.raises(packcall.RemoteError, match="raw pointer"):
        call("pointer")
    with pytest.raises(TypeError, match="Mismatched type"):
        call("take_pointer", 4096)


def test_kernels_run_without_the_gil(call, client):
    meetings = [client.function("kernels.meet").submit() for _ in range(2)]
    assert [meeting.result() for meeting in meetings] == [True, True]


def test_the_timer_returns_the_distribution_of_a_kernels_runs(call, client):
    before = call("nap", 0)
    timing = client.function("kernels.nap").timer(repeat=5)(2)
    assert call("nap", 0) - before - 1 == 1 + 5  # The first run warms up.
    assert len(timing.results) == 5
    assert 0.002 <= timing.min == min(timing.results) <= timing.median <= timing.max == max(timing.results)
    assert timing.mean == pytest.approx(statistics.fmean(timing.results))
    assert timing.std == pytest.approx(statistics.pstdev(timing.results))


def test_the_timer_sends_the_arguments_once_and_no_result(app, client):
    seen, stats = [], []

    @app.function
    def look(x, scale):
        seen.append((x, scale))
        return x

    x = np.zeros(1 << 20, np.uint8)
    client.function("look").options(on_stats=stats.append).timer(repeat=4)(x, scale=2)
    assert len(seen) == 5 and all(given is seen[0][0] and scale == 2 for given, scale in seen)
    assert x.nbytes <= stats[0].bytes_sent < 2 * x.nbytes and stats[0].bytes_received < 1000


def test_the_timer_passes_on_an_error_and_refuses_no_runs(call, client):
    with pytest.raises(IndexError, match="as asked"):
        client.function("kernels.fail").timer()("IndexError", "as asked")
    with pytest.raises(ValueError, match="repeat must be from 1"):
        client.function("kernels.nap").timer(repeat=0)
