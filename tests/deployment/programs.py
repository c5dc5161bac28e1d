"""Running the real programs that a deployment uses."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
SERVED = Path(__file__).with_name("served.py")
TOKEN = "a-token-for-tests"


def need(program):
    if path := shutil.which(program):
        return path
    give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip
    give_up(f"{program} is not on PATH; .ci/steps/deployment installs it")


def run(program, *args, check=True, **how):
    done = subprocess.run([need(program), *map(str, args)], capture_output=True, text=True, **how)
    assert not check or done.returncode == 0, f"{done.args} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def eventually(condition, describe, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.1)
    return result


def free_addresses(count):
    with contextlib.ExitStack() as held:
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def edited(path, replacements):
    """A shipped file's text, with only these changes."""
    text = path.read_text()
    for old, new in replacements.items():
        assert old in text, f"{path.name} no longer has {old!r}"
        text = text.replace(old, new)
    return text


class Daemon:
    """A process that logs to a file, and is ready once that file says so."""

    def __init__(self, command, log, ready, **how):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, **how)
        self._ready = ready

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.stop)
            eventually(lambda: self._ready in self.log() or self.process.poll() is not None, self.log)
            assert self.process.poll() is None, self.log()
            on_failure.pop_all()
        return self

    def __exit__(self, *error):
        self.stop()
        print(self.log()[-3000:])

    def log(self):
        return self._log.read_text()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()


def replica(address, folder, *flags):
    command = [sys.executable, "-m", "packcall_server", "serve", SERVED, "--listen", address, *flags]
    log = folder / f"replica-{address.partition(':')[2]}.log"
    return Daemon(command, log, "listening on", env=os.environ | {"PACKCALL_TOKEN": TOKEN})
