"""A real S3 server on loopback: SeaweedFS, from $WEED or the PATH."""

import contextlib
import json
import os
import socket
import subprocess
import urllib.request

from tests.support import wait_until

BUCKET = "weights"
_PORT_FLAGS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    with contextlib.ExitStack() as sockets:
        return [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def variables(port):
    """With an endpoint and keys of its own, no library looks for either elsewhere."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": "not-a-secret",
        "AWS_REGION": "us-east-1",
        "NO_PROXY": "127.0.0.1",
    }


def put_empty(url):
    """For a key that obstore would not write."""
    request = urllib.request.Request(url.replace("s3:/", os.environ["AWS_ENDPOINT_URL"]), b"", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10).close()


@contextlib.contextmanager
def running(program, folder):
    """Yield the variables that reach it."""
    ports = dict(zip(_PORT_FLAGS, free_ports(len(_PORT_FLAGS)), strict=True))
    reach = variables(ports["-s3.port"])
    keys = {"accessKey": reach["AWS_ACCESS_KEY_ID"], "secretKey": reach["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    anyone = {"name": "anonymous", "actions": ["Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    command = [
        program, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false",
        "-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3", "-s3.port.iceberg=0",
        f"-s3.config={folder / 's3.json'}", *(f"{flag}={port}" for flag, port in ports.items()),
    ]  # fmt: skip
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env={"PATH": os.environ["PATH"]})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        bucket = urllib.request.Request(f"http://127.0.0.1:{ports['-filer.port']}/buckets/{BUCKET}/", method="POST")
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", ports["-s3.port"])).close()
            direct.open(bucket, timeout=10).close()
            return True

    try:
        wait_until(is_ready, 90)
        yield reach
    finally:
        process.kill()
        process.wait()
