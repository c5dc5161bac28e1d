"""The gRPC listener, which is the only part of the server that imports grpc."""

import os
import sys

# gRPC would start its threads again in a forked child, where they abort on what the server's left behind.
# It reads this once, so a program that already uses gRPC keeps what it has.
if "grpc" not in sys.modules:
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
