import hashlib
import shutil

import numpy as np
import psutil
import pytest

import packcall
from packcall_server import Server
from tests.rights.team import AccessFile
from tests.support import wait_until
from tests.support.kernels import compile_kernel

# The C interface, which compiles in a fraction of the time.
SOURCE = """
#include <tvm/ffi/c_api.h>
#include <csignal>
#define EXPORT(name) extern "C" int __tvm_ffi_##name(void*, const TVMFFIAny* args, int32_t, TVMFFIAny* result)

EXPORT(version) { result->type_index = kTVMFFIInt; result->v_int64 = VERSION; return 0; }
EXPORT(crash) { return std::raise(SIGSEGV); }
EXPORT(fill) {
  DLTensor* x = args[0].type_index == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(args[0].v_obj)
                                                    : static_cast<DLTensor*>(args[0].v_ptr);
  for (int64_t i = 0; i < x->shape[0]; ++i) static_cast<float*>(x->data)[i] = VERSION;
  return 0;
}
"""
TOKEN = "a-token-for-uploads"


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return [
        compile_kernel(f"#define VERSION {version}\n{SOURCE}", tmp_path_factory.mktemp("build") / "kernels.so")
        for version in (1, 2)
    ]


@pytest.mark.slow
def test_an_isolated_library_crashes_alone(serve_process, builds):
    server = serve_process(builds[0], "--isolate")
    front = psutil.Process(server.pid)
    assert len(front.children()) == 1
    assert str(builds[0]) not in [mapping.path for mapping in front.memory_maps()]
    with packcall.connect(server.address) as client:
        out = client.put(np.zeros(3, np.float32))
        client.call("kernels.fill", out)
        with pytest.raises(packcall.WorkerCrashed, match="SIGSEGV"):
            client.call("kernels.crash")
        assert client.call("kernels.version") == 1
        assert out.fetch().tolist() == [1, 1, 1]


@pytest.mark.slow
def test_an_uploaded_library_is_its_leases_own(serve_process, builds, tmp_path):
    server = serve_process("--allow-upload", env={"PACKCALL_TOKEN": TOKEN})
    path = tmp_path / "kernels.so"
    with packcall.connect(server.address, token=TOKEN) as client:
        first = client.load_library(shutil.copy(builds[0], path))
        second = client.load_library(shutil.copy(builds[1], path))
        assert sorted(first) == ["crash", "fill", "version"]
        assert (first["version"](), second["version"]()) == (1, 2)
        assert client.functions() == []
        digests = [hashlib.sha256(build.read_bytes()).hexdigest() for build in builds]
        assert [artifact.sha256 for artifact in client.info().artifacts] == digests

        with pytest.raises(packcall.WorkerCrashed):
            second["crash"]()
        out = client.put(np.zeros(3, np.float32))
        assert len(second["fill"].timer(repeat=5)(out).results) == 5
        assert out.fetch().tolist() == [2, 2, 2]

        for attempt in (first["version"].fetch, lambda: first["fill"](first["version"])):
            with pytest.raises(packcall.BadArgument, match="it can only be called"):
                attempt()
        del attempt

        path.write_text("not a library")
        with pytest.raises(packcall.BadArgument, match='cannot load "kernels.so".*not an ELF shared library'):
            client.load_library(path)
    wait_until(lambda: not psutil.Process(server.pid).children())


@pytest.mark.slow
def test_uploaded_functions_go_by_the_right_to_upload(serve, builds, tmp_path):
    access = AccessFile(tmp_path / "access.toml")
    server = serve(access_file=access.write({"ann": {"upload": True}}), allow_upload=True)
    with packcall.connect(server.address, token="token-of-ann") as client:
        version = client.load_library(builds[0])["version"]
        assert version() == 1
        access.write({"ann": {"call": ["*"]}})
        server.reload_credentials()
        with pytest.raises(packcall.PermissionDenied, match="ann may not upload libraries"):
            version()


def test_uploads_are_off_by_default(client, tmp_path):
    (tmp_path / "kernels.so").write_bytes(b"\x7fELF")
    with pytest.raises(packcall.FunctionNotFound, match="--allow-upload"):
        client.load_library(tmp_path / "kernels.so")


@pytest.mark.parametrize("insecure", [False, True])
def test_uploads_need_authentication_even_on_loopback(insecure):
    with pytest.raises(ValueError, match="--allow-upload lets callers run any code"):
        Server(listen="127.0.0.1:0", allow_upload=True, insecure=insecure)
