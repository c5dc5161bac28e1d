import pytest

import packcall
from packcall import _addresses
from packcall_server import Registry, Server


@pytest.mark.parametrize("address", ["::1:5005", "::1:50051", ":::80", "fe80::1%lo:80", "[::1:5005", "::1]:5005"])
def test_an_ipv6_host_needs_its_brackets(address):
    with pytest.raises(ValueError, match=r"in brackets, as in \[.*\]:\d+$"):
        Server(Registry(), listen=address)
    with pytest.raises(ValueError, match="in brackets"):
        packcall.connect(address)


@pytest.mark.parametrize(
    ("address", "host"),
    [("[::1]:1", "::1"), ("[fe80::1%lo]:1", "fe80::1%lo"), ("cafe:1", "cafe"), ("dns:a:1", "dns:a")],
)
def test_other_hosts_are_read_as_they_are(address, host):
    assert _addresses.split(address) == (host, 1)
