"""Nothing slow or optional is imported until a value needs it. Each case has a fresh process."""

import subprocess
import sys

import numpy as np
import pytest

import packcall
from tests.values.same import assert_same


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


BARE_APP = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "pandas", "pyarrow", "scipy"]))
from packcall_server import Registry
app = Registry()
app.function("pass_on")(lambda values: ([value.name for value in values], values))
"""


@pytest.mark.slow
def test_an_end_that_lacks_the_library_gets_an_extension_and_can_send_it_on(serve_process, tmp_path):
    image, pandas, sparse = map(pytest.importorskip, ["PIL.Image", "pandas", "scipy.sparse"])
    sent = [image.new("RGB", (300, 300), "red"), pandas.DataFrame({"a": [1, None]}), sparse.csr_array(np.eye(2))]
    (tmp_path / "bare.py").write_text(BARE_APP)
    with packcall.connect(serve_process(tmp_path / "bare.py").address) as client:
        names, received = client.call("pass_on", sent)
    assert names == ["packcall.image", "packcall.dataframe", "packcall.scipy_sparse"]
    assert_same(received, sent)
