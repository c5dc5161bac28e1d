"""Keys and PEM files as people really make and save them."""

import codecs
import datetime
import ipaddress

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

import packcall
from tests.support import on_link

KEYS = {
    "RSA": lambda: rsa.generate_private_key(65537, 2048),
    "P-256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "P-384": lambda: ec.generate_private_key(ec.SECP384R1()),
    "P-521": lambda: ec.generate_private_key(ec.SECP521R1()),
    "ECDSA on another curve": lambda: ec.generate_private_key(ec.SECP256K1()),
    "Ed25519": ed25519.Ed25519PrivateKey.generate,
    "Ed448": ed448.Ed448PrivateKey.generate,
}
SAVINGS = {
    "BOM": lambda pem: codecs.BOM_UTF8 + pem.replace(b"\n", b"\r\n"),
    "CR": lambda pem: pem.replace(b"\n", b"\r"),
    "indented": lambda pem: b"  " + pem.replace(b"\n", b" \n\t"),
    "joined": lambda pem: (codecs.BOM_UTF8 + pem.rstrip()) * 2,
}


def make_files(folder, kind="P-256", authority_kind="P-256", saved=lambda pem: pem):
    """An authority, and a certificate from it with its key."""
    authority_key, key = KEYS[authority_kind](), KEYS[kind]()
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1)

    def issue(name, key, extension):
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("authority", name))
        unsigned = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, now - day, now + day)
        digest = None if authority_kind.startswith("Ed") else hashes.SHA256()
        return unsigned.add_extension(extension, False).sign(authority_key, digest)

    pem, address = serialization.Encoding.PEM, x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    contents = {
        "ca": issue("authority", authority_key, x509.BasicConstraints(True, None)).public_bytes(pem),
        "cert": issue("leaf", key, x509.SubjectAlternativeName([address])).public_bytes(pem),
        "key": key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }
    for name, content in contents.items():
        (folder / name).write_bytes(saved(content))
    return [folder / name for name in contents]


def assert_mutual_tls_works(app, serve, link, ca, cert, key):
    app.function("one")(lambda: 1)
    server = serve(tls_cert=cert, tls_key=key, tls_client_ca=ca)
    with packcall.connect(server.address, tls=packcall.TLS(ca, cert.read_bytes(), key), timeout=20) as client:
        assert on_link(client, link).call("one") == 1


@pytest.mark.both_links
@pytest.mark.parametrize(("kind", "authority_kind"), [("RSA", "Ed25519"), ("P-256", "P-521"), ("P-384", "RSA")])
def test_the_documented_keys_work(app, serve, link, tmp_path, kind, authority_kind):
    assert_mutual_tls_works(app, serve, link, *make_files(tmp_path, kind, authority_kind))


@pytest.mark.both_links
@pytest.mark.parametrize("saving", SAVINGS)
def test_files_work_however_they_were_saved(app, serve, link, tmp_path, saving):
    assert_mutual_tls_works(app, serve, link, *make_files(tmp_path, saved=SAVINGS[saving]))


@pytest.mark.parametrize("kind", ["P-521", "ECDSA on another curve", "Ed25519", "Ed448"])
def test_other_keys_are_refused_by_name_at_both_ends(serve, tmp_path, kind):
    ca, cert, key = make_files(tmp_path, kind, "RSA")
    with pytest.raises(ValueError, match=f"--tls-cert is for a key of the type {kind}, "):
        serve(tls_cert=cert, tls_key=key)
    with pytest.raises(ValueError, match=f"the TLS cert is for a key of the type {kind}, "):
        packcall.connect("127.0.0.1:1", tls=packcall.TLS(ca, cert.read_text(), key.read_text()))


def test_a_pair_that_is_not_in_files_is_checked_too(tmp_path):
    cert = make_files(tmp_path)[1].read_text()
    with pytest.raises(ValueError, match="not a certificate and its unencrypted key"):
        packcall.connect("127.0.0.1:1", tls=packcall.TLS(cert=cert, key=make_files(tmp_path)[2].read_text()))


@pytest.mark.both_links
def test_server_name_stands_for_the_address_and_is_checked(app, serve, link):
    app.function("one")(lambda: 1)
    authority = trustme.CA()
    issued, ca = authority.issue_cert("gpubox"), authority.cert_pem.bytes()
    server = serve(tls_cert=issued.cert_chain_pems[0].bytes(), tls_key=issued.private_key_pem.bytes())
    with packcall.connect(server.address, tls=packcall.TLS(ca, server_name="gpubox"), timeout=20) as client:
        assert on_link(client, link).call("one") == 1
    for name in (None, "another"):
        client = packcall.connect(server.address, tls=packcall.TLS(ca, server_name=name), timeout=20)
        with client, pytest.raises(packcall.Unavailable):
            client.call("one")
    with pytest.raises(ValueError, match="with no port, not 'gpubox:50051'"):
        packcall.TLS(server_name="gpubox:50051")
