import dataclasses
import re
from pathlib import Path

import click
import pytest

from packcall_server._cli import commands, server_flags
from packcall_server._cli.parsing import byte_size
from packcall_server._cli.serve import serve
from packcall_server._settings import Settings
from tests.cli.harness import failure, output

MANUAL = Path(__file__).parents[2] / "docs" / "command-line.md"


def settings(*words):
    return Settings(**server_flags.settings(serve.make_context("serve", list(words)).params))


def test_no_flags_means_the_defaults():
    assert settings() == Settings()


def test_every_setting_but_the_token_has_a_flag():
    flags = {parameter.name for parameter in serve.params}
    assert {field.name for field in dataclasses.fields(Settings)} - flags == {"token"}


def test_a_flag_beats_its_variable(monkeypatch):
    variables = {"GRACE": "1.5", "MAX_REFS": "5", "MAX_CALL_BYTES": "2G", "TRACEBACKS": "false", "INSECURE": "1"}
    for name, value in (variables | {"TOKEN": "secret\n"}).items():
        monkeypatch.setenv(f"PACKCALL_{name}", value)
    expected = Settings(grace=1.5, max_refs=5, max_call_bytes=2 << 30, tracebacks=False, insecure=True, token="secret")
    assert settings() == expected
    overridden = settings("--grace", "0", "--tracebacks", "--no-insecure")
    assert overridden == dataclasses.replace(expected, grace=0, tracebacks=True, insecure=False)


def test_an_empty_variable_is_unset(monkeypatch):
    for field in dataclasses.fields(Settings):
        monkeypatch.setenv(f"PACKCALL_{field.name.upper()}", "")
    assert settings() == Settings()


@pytest.mark.parametrize(
    ("name", "value"), [("MAX_REFS", "many"), ("INSECURE", "maybe"), ("GRACE", "nan"), ("LISTEN", "50051")]
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"PACKCALL_{name}", value)
    with pytest.raises(click.BadParameter) as raised:
        settings()
    assert re.match(f"Invalid value for PACKCALL_{name}: '{value}' is not", raised.value.format_message())


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1000", 1000),
        ("7B", 7),
        ("64k", 64 << 10),
        ("512MiB", 512 << 20),
        ("512Mi", 512 << 20),
        ("2G", 2 << 30),
        ("1.5 GiB", 3 << 29),
        ("2GB", 2 * 10**9),
        ("1tb", 10**12),
    ],
)
def test_sizes(text, size):
    assert byte_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1", "2X", "1,000", "1e9", "1.5"])
def test_what_is_not_a_size(text):
    assert "is not a size" in failure("serve", "app.py", f"--max-call-bytes={text}")


def test_no_flag_takes_the_token():
    assert "No such option" in failure("serve", "app.py", "--token", "secret")


def test_help_gives_variables_and_defaults():
    text = " ".join(output("serve", "--help").split())
    assert "[PACKCALL_MAX_MESSAGE_BYTES; default: 128 MiB]" in text
    assert "--tracebacks / --no-tracebacks" in text


def options_under(command):
    yield from (parameter for parameter in command.params if isinstance(parameter, click.Option))
    for inner in getattr(command, "commands", {}).values():
        yield from options_under(inner)


def test_the_manual_has_every_command_and_the_help_explains_every_flag():
    assert [name for name in commands.commands if f"`{name}`" not in MANUAL.read_text()] == []
    assert [option.name for option in options_under(commands) if not option.help] == []


def test_the_manual_has_no_flag_that_is_gone():
    real = {word for option in options_under(commands) for word in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"`(--[a-z-]+)", MANUAL.read_text())) <= {"--help", *real}


def test_a_file_sets_what_no_flag_or_variable_does(tmp_path, monkeypatch):
    (file := tmp_path / "packcall.toml").write_text(
        'grace = 2\nthreads = 3\nmax_refs = 4\nmax-call-bytes = "2G"\ntracebacks = false\n'
        'token-file = "token"\nstore = "s3://bucket/prefix"\nhttp-origins = ["https://a.example", "https://b.example"]'
    )
    monkeypatch.setenv("PACKCALL_THREADS", "5")
    assert settings("--config", str(file), "--grace", "1") == Settings(
        grace=1,
        threads=5,
        max_refs=4,
        max_call_bytes=2 << 30,
        tracebacks=False,
        token_file=str(tmp_path / "token"),
        store="s3://bucket/prefix",
        http_origins="https://a.example,https://b.example",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('tls-crt = "a"', "has the key 'tls-crt', which is no flag; did you mean tls-cert"),
        ('[tls]\ncert = "a"', "has the key 'tls', which is no flag; did you mean tls-"),
        ('token = "a"', "did you mean token-file"),
        ('insecure = "no"', "'no' is not true or false"),
        ("threads = true", "True is not what its flag takes"),
        ("threads = 1.5", "'1.5' is not a valid integer"),
        ('tls-cert = ""', "'' is not what its flag takes"),
        ("max-refs = 1\nmax_refs = 2", "sets --max-refs twice"),
        ("grace: 1", "as TOML"),
    ],
)
def test_a_bad_file_stops_the_start(tmp_path, text, message):
    (tmp_path / "packcall.toml").write_text(text)
    with pytest.raises(click.BadParameter, match=message):
        settings("--config", str(tmp_path / "packcall.toml"))


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        *((slip, "TLS_CERT") for slip in ("TLS_CRT", "TLSCERT", "TLS_CERT_FILE", "SSL_CERT", "CERT", "tls_cert")),
        ("TLS_CA", "TLS_CLIENT_CA"),
        ("TOKENS", "TOKEN"),
        ("AUTH_TOKEN", "TOKEN"),
        ("ACCESS", "ACCESS_FILE"),
        ("TOKEN_PATH", "TOKEN_FILE"),
        ("STORE_DIR", "STORE"),
        ("MAX_STREAM", "MAX_STREAMS"),
    ],
)
def test_a_near_miss_of_a_variable_stops_the_start(monkeypatch, slip, meant):
    monkeypatch.setenv(f"PACKCALL_{slip}", "x")
    with pytest.raises(click.UsageError, match=rf"PACKCALL_{slip} is not one of packcall's; .*PACKCALL_{meant}\b"):
        serve.main(["missing.py"], standalone_mode=False)


def test_other_variables_are_left_alone(monkeypatch):
    for name in ("MODEL", "PORT", "SERVICE_HOST", "TLS_SERVICE_PORT", "STORE_PORT_80_TCP", "CLIENT_TLS_CA", "SERVER"):
        monkeypatch.setenv(f"PACKCALL_{name}", "x")
    with pytest.raises(click.UsageError, match="name a TARGET"):
        serve.main([], standalone_mode=False)
