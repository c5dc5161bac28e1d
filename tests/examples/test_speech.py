import os
import runpy
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from tests.cli.harness import serving

EXAMPLE = Path(__file__).parents[2] / "examples" / "speech"
TEXT = "The weather is very cold today. Please close the window, and bring me a cup of coffee."

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_transcripts_come_while_sound_is_sent_and_the_last_equals_the_local_one(tmp_path):
    if not shutil.which("espeak-ng"):
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)("it needs espeak-ng")
    path = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", path, TEXT], check=True)
    with wave.open(str(path)) as recording:
        rate, audio = recording.getframerate(), np.frombuffer(recording.readframes(-1), np.int16)
    expected = runpy.run_path(str(EXAMPLE / "app.py"))["recognise"](audio, rate)
    sound, three_seconds = path.read_bytes(), 3 * rate * audio.itemsize
    with serving(tmp_path, EXAMPLE / "app.py") as server:
        command = [sys.executable, EXAMPLE / "client.py", "--server", server.address, "-"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
            client.stdin.write(sound[:three_seconds])
            client.stdin.flush()
            first = client.stdout.readline().decode()
            client.stdin.write(sound[three_seconds:])
            client.stdin.close()
            later = client.stdout.read().decode().splitlines()
    assert client.returncode == 0
    assert "today" in first and "coffee" not in first
    assert later[-1] == expected and "coffee" in expected
