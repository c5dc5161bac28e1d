"""The `packcall` command."""

import os
import signal
import sys

from packcall_server._hosting import forks


def main() -> None:
    # gRPC's core writes past `logging`, a line for each failed handshake among others.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if is_server := sys.argv[1:2] == ["serve"]:
        # A container's first process never gets a signal that it has no handler for.
        for number in (signal.SIGTERM, signal.SIGINT):
            forks.handle_signal(number, lambda *_: os._exit(0))
        # gRPC would start its threads again in a forked child, where they abort on what the server's left behind.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

    from packcall_server._cli import commands
    from packcall_server._hosting import heap

    if is_server:
        heap.keep_small()
    commands.main(prog_name="packcall")


if __name__ == "__main__":
    main()
