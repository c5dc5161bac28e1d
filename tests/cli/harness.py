"""Runs the command line: client commands in this process, which is quick, and `serve` in one of its own."""

import contextlib
import os
import re
import subprocess
import sys
import time

from click.testing import CliRunner

from packcall_server._cli import commands
from tests.support import wait_until

PACKCALL = [sys.executable, "-m", "packcall_server"]
PATIENCE = 120


def run(*words, env=None):
    return CliRunner().invoke(commands, list(map(str, words)), env=env, prog_name="packcall", catch_exceptions=False)


def output(*words, env=None):
    result = run(*words, env=env)
    assert result.exit_code == 0, result.output
    return result.stdout


def failure(*words, env=None):
    """The one message of a command that must fail."""
    result = run(*words, env=env)
    assert result.exit_code in (1, 2), result.output
    assert "Error: " in result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


class ServeProcess:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def address(self):
        return self.wait_for(r'listening on ([^\s"]+)[\n"]')[1]

    def wait_for(self, pattern):
        wait_until(lambda: self.process.poll() is not None or re.search(pattern, self.log), PATIENCE)
        match = re.search(pattern, self.log)
        assert match, f"no {pattern!r} in:\n{self.log}"
        return match

    def exit_code(self):
        return self.process.wait(PATIENCE)


@contextlib.contextmanager
def serving(folder, *words, env=None, prefix=()):
    """Run `packcall serve` in `folder`, on a free port unless the words name one."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PACKCALL_")}
    environment = inherited | {"PACKCALL_LISTEN": "127.0.0.1:0"} | (env or {})
    log_path = folder / f"serve-{time.monotonic_ns()}.log"
    with log_path.open("wb") as log:
        command = [*prefix, *PACKCALL, "serve", *map(str, words)]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield ServeProcess(process, log_path)
    finally:
        process.kill()
        process.wait()
