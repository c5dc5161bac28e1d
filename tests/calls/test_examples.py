import re
import subprocess
import sys

from tests.support import ROOT, wait_until


def run_client(example, server, *arguments):
    command = [sys.executable, ROOT / "examples" / example / "client.py", "--server", server.address, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def test_each_robot_reaches_its_block_with_its_own_policy(serve_process):
    server = serve_process("examples/policy/app.py")
    reports = re.findall(r"(\S+) reached the (\w+) block in (\d+) steps", run_client("policy", server))
    assert [report[:2] for report in reports] == [("arm-1", "red"), ("arm-2", "blue")]
    wait_until(lambda: all(f"'{robot}' left after {steps} steps" in server.log for robot, _, steps in reports))


def test_tokens_stream_until_the_reader_leaves(serve_process):
    server = serve_process("examples/tokens/app.py")
    line = run_client("tokens", server, "In the morning", "--seed", "1")
    corpus = (ROOT / "examples/tokens/corpus.txt").read_text()
    assert line.startswith("In the morning ") and line.endswith(".\n")
    assert all(line[start : start + 7] in corpus for start in range(len(line) - 6))
    generated = int(wait_until(lambda: re.search(r"generated (\d+) of", server.log))[1])
    assert 0 <= generated - len(line.removeprefix("In the morning")) <= 16
