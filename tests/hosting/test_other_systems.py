"""A client and a plain server, with what only Linux has taken away. This is a simulation: the kernel is still Linux."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, ctypes, mmap, multiprocessing.reduction, os, platform, select, selectors, signal, socket, ssl, sys
import concurrent.futures, pathlib, subprocess, tempfile, uuid
import blake3, click, grpc, grpc.aio, ml_dtypes, numpy as np, prometheus_client, tqdm, trustme, uvloop

system, folder = sys.argv[1], pathlib.Path(sys.argv[2])
authority = trustme.CA()
authority.cert_pem.write_to_path(ca := folder / "ca.pem")
authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "own.pem")

lacking = {
    os: "memfd_create sched_getaffinity eventfd pipe2 posix_fadvise posix_fallocate O_TMPFILE O_PATH O_DIRECT splice "
    "copy_file_range fdatasync pidfd_open",
    select: "epoll POLLRDHUP EPOLLRDHUP EPOLLIN EPOLLHUP EPOLLET EPOLLONESHOT",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT TCP_QUICKACK TCP_CORK TCP_INFO SO_PEERCRED MSG_CMSG_CLOEXEC MSG_MORE",
    mmap: "MADV_HUGEPAGE MADV_DONTFORK MAP_POPULATE",
}
if system == "win32":
    lacking[os] += " fork register_at_fork sysconf getuid geteuid killpg pread pwrite preadv pwritev readv writev"
    lacking[os] += " O_DIRECTORY O_CLOEXEC O_NOFOLLOW O_NONBLOCK fchmod statvfs"
    lacking[select] += " poll POLLIN POLLOUT POLLHUP POLLERR"
    lacking[socket] += " MSG_DONTWAIT SCM_RIGHTS CMSG_LEN CMSG_SPACE"
    lacking[mmap] += " MAP_PRIVATE MAP_SHARED MAP_ANONYMOUS PROT_READ PROT_WRITE MADV_DONTNEED"
    lacking[signal] = "SIGHUP SIGKILL SIGUSR1 SIGALRM pthread_sigmask pthread_kill setitimer"
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "uvloop"]))
for module, names in lacking.items():
    for name in names.split():
        vars(module).pop(name, None)
selectors.DefaultSelector = selectors.SelectSelector
platform.libc_ver, tempfile._O_TMPFILE_WORKS = lambda: ("", ""), False

class Library(ctypes.CDLL):
    def __init__(self, name, *args, **options):
        if name is None and system == "win32":
            raise TypeError("argument of type 'NoneType' is not iterable")
        super().__init__(name, *args, **options)

    def __getitem__(self, name):
        if name in ("memfd_create", "mallopt", "malloc_trim", "on_exit", "prctl", "mremap", "fallocate"):
            raise AttributeError(name)
        return super().__getitem__(name)

ctypes.CDLL, sys.platform = Library, system

import packcall, packcall_server._cli
from packcall_server import Registry, Server

app = Registry()
app.function("echo")(lambda value: value)
app.function("count")(lambda stop: iter(range(stop)))
app.function("apply")(lambda function: function(1))
large = np.arange(1 << 21)

async def with_asyncio(address, tls):
    async with packcall.aio.connect(address, tls=tls, timeout=60) as client:
        return await client.call("echo", 1)

for settings, tls in (({}, None), (dict(tls_cert=pem, tls_key=pem, tls_client_ca=ca), packcall.TLS(ca, pem, pem))):
    server = Server(app, listen="127.0.0.1:0", **settings)
    with server, packcall.connect(server.address, tls=tls, timeout=60) as client:
        assert list(client.function("echo").map(range(50))) == list(client.call("count", 50)) == list(range(50))
        assert np.array_equal(client.call("echo", client.put(large)), large)
        assert client.call("apply", lambda n: str(n)) == client.function("echo").spawn("1").result() == "1"
        if system != "win32":
            client.named("weights").publish(large)
            assert np.array_equal(client.named("weights").fetch(), large)
        assert asyncio.run(with_asyncio(server.address, tls)) == 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_nothing_needs_linux(system, tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, system, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
