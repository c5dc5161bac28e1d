import platform

import pytest

import packcall
from packcall import _resources

APP = """
import ctypes, threading
from packcall_server import Registry
app = Registry()

@app.function
def report_arenas(threads):
    together = threading.Barrier(threads)
    crowd = [threading.Thread(target=lambda: (bytes(100_000), together.wait())) for _ in range(threads)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, crowd))
    ctypes.CDLL(None).malloc_stats()
"""
CORES = max(2, _resources.cpu_count())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="arenas are glibc's")
@pytest.mark.parametrize("chosen", [None, CORES + 3])
@pytest.mark.slow
def test_a_server_has_an_arena_for_each_core_unless_its_user_chose(serve_process, tmp_path, monkeypatch, chosen):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    (tmp_path / "arenas.py").write_text(APP)
    server = serve_process(tmp_path / "arenas.py", env=chosen and {"MALLOC_ARENA_MAX": str(chosen)})
    with packcall.connect(server.address) as client:
        client.call("report_arenas", 4 * CORES + 8)
    assert server.log.count("Arena ") == (chosen or CORES)
