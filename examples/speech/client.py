"""Send speech to the server of app.py as it comes, and print the transcript as it grows."""

import argparse
import sys
import wave
from collections.abc import Iterator

import numpy as np

import packcall

PIECES_PER_SECOND = 10


def listen(recording: wave.Wave_read) -> Iterator[np.ndarray]:
    while frames := recording.readframes(recording.getframerate() // PIECES_PER_SECOND):
        yield np.frombuffer(frames, np.int16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a mono WAV file of 16-bit samples, or - for standard input")
    parser.add_argument("--server", default="127.0.0.1:50051")
    options = parser.parse_args()
    # Not sys.stdin.buffer: Python aborts at exit if another thread is still reading that.
    file = open(sys.stdin.fileno() if options.file == "-" else options.file, "rb")  # noqa: SIM115
    recording = wave.Wave_read(file)
    if (recording.getnchannels(), recording.getsampwidth()) != (1, 2):
        parser.error("the sound must be mono, with 16-bit samples")

    try:
        with packcall.connect(options.server) as client:
            for text in client.call("transcribe", listen(recording), recording.getframerate()):
                print(text, flush=True)
    except packcall.PackcallError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None


if __name__ == "__main__":
    main()
