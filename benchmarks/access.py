"""Times `add(1, 2)` on a server with an access file, beside one with none.

    python -m benchmarks.access

The file has a hundred callers. The one that calls has twenty patterns, of which the last fits, and both quotas. Each
server has a process of its own, and they take turns.
"""

import argparse
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import packcall
from benchmarks.measure import Spread
from benchmarks.rig import Child, listen
from benchmarks.workloads import Add, Session

TARGET = 1.05
RIGHTS = {"call": [*(f"team{number}.*" for number in range(19)), "ad*"], "max_calls": 8, "max_stored_bytes": 1 << 30}


def add(a: int, b: int) -> int:
    return a + b


@contextmanager
def serve(token: str | None) -> Iterator[str]:
    from packcall_server import Registry, Server
    from packcall_server._access.access_file import entry_for

    app = Registry()
    app.function(add)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "access.toml")
        tokens = [*(secrets.token_hex() for _ in range(99)), token or ""]
        file.write_text("".join(entry_for(f"caller{number}", each, RIGHTS) for number, each in enumerate(tokens)))
        with Server(app, listen="127.0.0.1:0", access_file=token and file) as server:
            yield server.address


class Client:
    def __init__(self, address: str, token: str | None, direct: bool) -> None:
        self.add = packcall.connect(address, token=token, direct=direct).function("add")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.access", description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--calls", type=int, default=500, help="in each round")
    options = parser.parse_args()

    token = secrets.token_hex()
    with (
        Child("open", listen, partial(serve, None)) as plain,
        Child("guarded", listen, partial(serve, token)) as guarded,
    ):
        servers = (plain.receive(), None), (guarded.receive(), token)
        print(f"| `add(1, 2)` | with none | with an access file | ratio (target: {TARGET}) |")
        print("| --- | --- | --- | --- |")
        for link, direct in (("direct lane", True), ("gRPC", False)):
            sessions = [Session(partial(Client, *server, direct), server_pid=0) for server in servers]
            turns = [[Add("add", options.calls).turn(each)["add"] for each in sessions] for _ in range(options.rounds)]
            without, with_file = (Spread.of(list(rounds)).median for rounds in zip(*turns, strict=True))
            print(f"| {link} | {without * 1e6:.0f} µs | {with_file * 1e6:.0f} µs | {with_file / without:.2f} |")


if __name__ == "__main__":
    main()
