"""What a user's type checker learns from the package."""

import subprocess
import sys

import pytest

from tests.support import ROOT

PROGRAM = """
import asyncio
from concurrent.futures import Future
from typing import Any
from typing_extensions import assert_type
import packcall

function = assert_type(packcall.connect().function("f").options(timeout=1), packcall.Function)
assert_type(function.submit(1), Future[Any])
assert_type(function.spawn(1), packcall.Job)
assert_type(packcall.connect().put(1), packcall.Ref)
with function.map([1]) as results:
    print(*results)

async def main(client: packcall.aio.Client) -> None:
    function = assert_type(client.function("f").options(timeout=1), packcall.aio.Function)
    assert_type(function.submit(1), asyncio.Task[Any])
    assert_type(await function.spawn(1), packcall.Job)
    assert_type(await client.put(1), packcall.Ref)
    print([result async for result in function.map([1])], await function(1))
"""


@pytest.mark.slow
def test_a_checker_knows_what_each_way_of_calling_returns():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "-c", PROGRAM]
    checked = subprocess.run([*command, "--config-file="], cwd=ROOT / "client", capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
