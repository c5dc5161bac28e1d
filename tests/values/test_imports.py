"""Nothing slow or optional is imported until a value needs it. Each case has a fresh process."""

import subprocess
import sys

import pytest


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_importing_packcall_imports_no_library_of_values():
    loaded = run("import packcall, sys; print(*sys.modules)")
    assert not {"ml_dtypes", "torch", "pandas", "pyarrow", "PIL", "scipy", "pydantic", "polars"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression",
    [
        "dtypes.named('bfloat16')",
        "dtypes.read_dtype(pb.DType(code=pb.TYPE_CODE_BFLOAT, bits=16))",
        "dtypes.is_number(dtype := np.dtype(__import__('ml_dtypes').bfloat16)) and dtype",
        "interop.to_numpy(__import__('torch').ones(1).bfloat16()).dtype",
    ],
)
def test_bfloat16_is_known_however_it_is_first_met(expression):
    if "torch" in expression:
        pytest.importorskip("torch")
    imports = "import numpy as np; from packcall._values import dtypes, interop; import packcall.v1.value_pb2 as pb"
    assert run(f"{imports}; print({expression})") == ["bfloat16"]
