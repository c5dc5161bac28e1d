"""Binding an address, loudly: left alone, gRPC shares a port, settles for half of one, and replaces a live socket."""

from __future__ import annotations

import errno
import os
import socket

import grpc

from packcall import _addresses


def bind(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    """Return the address, with the real port."""
    try:
        _check_free(address)
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address}: {error.strerror or error}") from None
    except RuntimeError:
        raise OSError(f"cannot listen on {address}") from None
    return address if _addresses.is_unix(address) else _addresses.join(_addresses.split(address)[0], port)


def _check_free(address: str) -> None:
    if address.startswith("unix:"):
        os.stat(os.path.dirname(address.removeprefix("unix:")) or ".")
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address.removeprefix("unix:")) == 0:
                raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    elif not _addresses.is_unix(address):
        failures = []
        candidates = socket.getaddrinfo(*_addresses.split(address), type=socket.SOCK_STREAM)
        for family, _, _, _, candidate in candidates:
            try:
                socket.create_server(candidate[:2], family=family).close()
            except OSError as error:
                failures.append(error.errno or 0)
        # A name may have an IPv6 address on a machine without IPv6.
        if errno.EADDRINUSE in failures or len(failures) == len(candidates):
            code = errno.EADDRINUSE if errno.EADDRINUSE in failures else failures[0]
            raise OSError(code, os.strerror(code))
