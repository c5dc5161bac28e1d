"""Addresses as people write them: HOST:PORT, [IPV6]:PORT or unix:PATH."""

from __future__ import annotations

import ipaddress
import re


def is_unix(address: str) -> bool:
    return address.startswith(("unix:", "unix-abstract:"))


def split(address: str) -> tuple[str, int]:
    if "," in address:
        raise ValueError(f"{address!r} is not one address; connect takes several as a list")
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host or " " in host:
        raise ValueError(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:50051, or unix:PATH")
    if re.fullmatch(r"\[[^\[\]]+\]", host):
        return host[1:-1], int(port)
    # gRPC would read ::1:5005 as a whole address, on port 443.
    if re.fullmatch(r"\[?[\da-fA-F]*:[\da-fA-F:.]*(%.+)?\]?", host):
        bracketed = join(host.strip("[]"), int(port))
        raise ValueError(f"{address!r} is ambiguous; put an IPv6 host in brackets, as in {bracketed}")
    return host, int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(address: str) -> bool:
    if is_unix(address):
        return True
    host, _ = split(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
