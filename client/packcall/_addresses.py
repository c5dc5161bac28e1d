"""Addresses as people write them: HOST:PORT, [IPV6]:PORT or unix:PATH."""

from __future__ import annotations

import ipaddress


def is_unix(address: str) -> bool:
    return address.startswith(("unix:", "unix-abstract:"))


def split(address: str) -> tuple[str, int]:
    if "," in address:
        raise ValueError(f"{address!r} is not one address; connect takes several as a list")
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host or " " in host:
        raise ValueError(f"{address!r} is not an address; write HOST:PORT, such as 127.0.0.1:50051, or unix:PATH")
    return host.strip("[]"), int(port)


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
