"""Values of any size, with default settings, in bounded memory."""

import json
import subprocess
import sys
import zlib

import numpy as np
import pytest

import packcall
from packcall import _resources
from tests.support import MIB

OVER_2_GIB = (2 << 30) + 12_345
A_FEW_CHUNKS = 64 * MIB

PEAK_BYTES = """
def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
"""

SERVER = f"""
import zlib
from packcall_server import Registry
{PEAK_BYTES}
app = Registry()
app.function(peak_bytes)
app.function("echo")(lambda value: value)
app.function("checksum")(lambda array: zlib.crc32(array))
"""

# A process of its own, since a peak cannot be taken back. It prints how far each step has raised the peaks.
CLIENT = f"""
import json, sys
import numpy as np
import packcall
{PEAK_BYTES}
array = np.ones(int(sys.argv[2]), np.uint8) if sys.argv[3] == "array" else b"x" * int(sys.argv[2])
with packcall.connect(sys.argv[1], shared_memory=False) as client:
    peaks = []
    for name, argument in [("checksum", array[:1000]), ("checksum", array), ("echo", array)]:
        client.call(name, argument)
        peaks.append((peak_bytes(), client.call("peak_bytes")))
print(json.dumps((np.array(peaks[1:]) - peaks[0]).tolist()))
"""


@pytest.fixture
def address(serve_process, tmp_path):
    (tmp_path / "sizes.py").write_text(SERVER)
    return serve_process(tmp_path / "sizes.py").address


@pytest.fixture(params=["blocking", "asyncio"])
def echo(request, app, client, aio_client):
    async def echo_blocking(value):
        return client.call("echo", value)

    app.function("echo")(lambda value: value)
    return echo_blocking if request.param == "blocking" else aio_client.function("echo")


async def test_5000_small_arrays(echo):
    rows = np.arange(5000 * 512, dtype=np.float32).reshape(5000, 512)
    arrays = await echo(list(rows))
    assert np.array_equal(arrays, rows)
    assert all(array.flags.writeable and array.ctypes.data % 64 == 0 for array in arrays)


def test_a_list_of_a_million_ints(app, client):
    app.function("echo")(lambda value: value)
    numbers = list(range(1 << 40, (1 << 40) + 1_000_000))
    assert client.call("echo", numbers) == numbers


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("kind", ["array", "bytes"])
@pytest.mark.slow
def test_sending_takes_a_few_chunks_and_receiving_the_value_besides(address, kind):
    size = 256 * MIB
    output = subprocess.run([sys.executable, "-c", CLIENT, address, str(size), kind], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    (client_sent, server_received), (client_received, server_sent) = json.loads(output.stdout)
    assert client_sent < A_FEW_CHUNKS
    for growth in (server_received, client_received, server_sent):
        assert size - A_FEW_CHUNKS < growth < size + A_FEW_CHUNKS


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(_resources.memory_bytes() < 16 << 30, reason="needs 16 GiB of memory")
@pytest.mark.parametrize("kind", ["tensor", "tensor in chunks", "bytes", "str"])
def test_a_value_over_2_gib(address, kind):
    # The period is prime, so a chunk in the wrong place shows.
    value = np.resize(np.random.default_rng(0).integers(32, 127, 1_000_003, np.uint8), OVER_2_GIB)
    checksum = zlib.crc32(value)
    if kind in ("bytes", "str"):
        value = value.tobytes() if kind == "bytes" else str(value.data, "ascii")
    with packcall.connect(address, **({"shared_memory": False} if kind == "tensor in chunks" else {})) as client:
        result = client.call("echo", value)
    assert (type(result), len(result)) == (type(value), OVER_2_GIB)
    del value
    assert zlib.crc32(result.encode() if kind == "str" else result) == checksum
