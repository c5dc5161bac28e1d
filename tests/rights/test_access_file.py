"""Reading the access file, and `packcall token`."""

import hashlib
import stat

import pytest

import packcall
from packcall_server import Server
from tests.rights.team import command


def sha(token):
    return hashlib.sha256(token.encode()).hexdigest()


ROBOT = f'[callers.robot]\ntoken_sha256 = "{sha("t")}"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ROBOT}call = [", r"at end of document"),
        (f"{ROBOT}call = policy", r"line 3, column 8"),
        (ROBOT + ROBOT, r"line 3"),
        (f'{ROBOT}calls = ["*"]', r"callers.robot: unknown key .calls.; did you mean call\?"),
        (ROBOT.replace("callers", "caller"), r"unknown key .caller.; did you mean callers\?"),
        (ROBOT.replace("robot", "arm.left"), r"callers.arm: unknown key .left.; a name with a dot needs quotes"),
        (ROBOT + ROBOT.replace("robot", "other"), r"callers.other has the same token as callers.robot"),
        (ROBOT + ROBOT.upper().replace("CALLERS", "callers").replace("TOKEN_SHA", "token_sha"), r"same token"),
        (ROBOT.replace(sha("t"), sha("single")), r"robot has the token that PACKCALL_TOKEN"),
        ("[callers.robot]", r"callers.robot.token_sha256 must be the token's SHA-256"),
        (ROBOT.replace(sha("t"), "hunter2"), r"64 hexadecimal digits"),
        (ROBOT.replace(sha("t"), sha("")), r"no token at all"),
        (f'{ROBOT}call = "policy.*"', r"callers.robot.call must be a list of patterns"),
        (f'{ROBOT}read = ["a "]', r"callers.robot.read must be a list of patterns with no spaces"),
        (f'{ROBOT}admin = "false"', r"callers.robot.admin must be true or false"),
        (f"{ROBOT}max_calls = true", r"callers.robot.max_calls must be a whole number"),
        (f"{ROBOT}max_stored_bytes = -1", r"callers.robot.max_stored_bytes must be a whole number"),
        ("[[callers]]", r"callers must be a table"),
        (ROBOT.replace("robot", '"a\\nb"'), r"a name has up to 128"),
    ],
)
def test_a_wrong_file_stops_start_up_with_its_place(app, access, text, message):
    access.path.write_text(text)
    with pytest.raises(ValueError, match=f"access.toml: .*{message}") as error:
        Server(app, listen="127.0.0.1:0", access_file=access.path, token="single").start()
    assert "hunter2" not in str(error.value)


def test_a_file_is_taken_as_an_editor_saved_it(app, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = f'\ufeff[callers."Zoë K"]\r\ntoken_sha256 = "{sha("t").upper()}"\r\ncall = ["one"]\r\n'
    (tmp_path / "my team.toml").write_bytes(text.encode())
    app.function("one")(lambda: 1)
    with packcall.connect(serve(access_file="~/my team.toml").address, token="t") as client:
        assert client.call("one") == 1


def test_an_empty_file_lets_nobody_in(team):
    server = team({})
    for token in (None, "anything"):
        with packcall.connect(server.address, token=token) as client, pytest.raises(packcall.Unauthenticated):
            client.functions()


def test_the_token_command_prints_entries_that_work(app, serve, access, tmp_path):
    app.function("policy.act")(lambda: 1)
    saved = tmp_path / "robot.token"
    first = command(
        "", None, "token", "arm.left", "--call", "policy.*", "--max-stored-bytes", "1K", "--save", str(saved)
    )
    second = command("", None, "token", "boss", "--admin")
    tokens = saved.read_text().strip(), second.stderr.split()[-1]
    assert not any(token in first.output + second.stdout for token in tokens)
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert "max_stored_bytes = 1024" in first.stdout
    access.path.write_text(first.stdout.rstrip() + second.stdout)
    server = serve(access_file=access.path)
    with packcall.connect(server.address, token=tokens[0]) as arm:
        assert arm.call("policy.act") == 1
    with packcall.connect(server.address, token=tokens[1]) as boss:
        assert boss.functions() == []
    assert "File exists" in command("", None, "token", "again", "--save", str(saved)).output
    assert saved.read_text().strip() == tokens[0]
