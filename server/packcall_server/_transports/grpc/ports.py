"""Binding an address, loudly: left alone, gRPC shares a port, settles for half of one, and replaces a live socket."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from packcall import _addresses


@contextlib.contextmanager
def binding(address: str) -> Iterator[None]:
    try:
        _check_free(address)
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address}: {error.strerror or error}") from None
    except RuntimeError:
        raise OSError(f"cannot listen on {address}") from None


def with_port(address: str, port: int) -> str:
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
