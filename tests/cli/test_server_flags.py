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


def test_the_manual_has_every_command_flag_and_client_variable():
    sections = dict(re.findall(r"^## `?([^`\n]+)`?\n(.*?)(?=^## |\Z)", MANUAL.read_text(), re.M | re.S))
    missing = []
    for name, command in commands.commands.items():
        text = sections[f"packcall {name}"] + (
            "" if name in ("serve", "demo") else sections["Flags of client commands"]
        )
        options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
        words = [word for option in options for word in (*option.opts, option.envvar) if word]
        missing += [(name, word) for word in words if not re.search(f"`{word}[` ]", text)]
    assert missing == []


def test_the_manual_has_no_flag_that_is_gone():
    options = [option for command in commands.commands.values() for option in command.params]
    real = {word for option in options for word in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"^\| `(--[a-z-]+)", MANUAL.read_text(), re.M)) <= real
