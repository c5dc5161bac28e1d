"""The `packcall` command."""

import os

from packcall_server import _heap
from packcall_server._cli import commands


def main() -> None:
    # gRPC's core writes past `logging`, a line for each failed handshake among others.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    _heap.limit_arenas()
    commands.main(prog_name="packcall")


if __name__ == "__main__":
    main()
