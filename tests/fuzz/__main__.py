"""python -m tests.fuzz CORPUS [libFuzzer's flags]"""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["packcall"], exclude=["packcall.v1"]):
    from tests.fuzz import properties

# An input is frames with this between them, which a mutation breaks less easily than lengths.
SEPARATOR = b"\xfe\xed\xfa\xce"

corpus = Path(sys.argv[1])
if corpus.is_dir():
    for number, frames in enumerate(properties.sound_streams()):
        (corpus / f"sound-{number}").write_bytes(SEPARATOR.join(frames))
    for number, data in enumerate(properties.sound_lanes()):
        (corpus / f"lane-{number}").write_bytes(data)


def check(data):
    properties.check_stream(data.split(SEPARATOR))
    properties.check_lane(data, 1 + len(data) // 7)


atheris.Setup(sys.argv, check)
atheris.Fuzz()
