"""Compiling tvm-ffi libraries for tests."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import pytest


def compile_kernel(source: str, path: Path) -> Path:
    """Build C++ source into the shared library at `path`. It takes seconds, so do it once for many tests."""
    spec = importlib.util.find_spec("tvm_ffi")  # Not imported, since that imports torch.
    if spec is None or importlib.util.find_spec("elftools") is None:
        pytest.skip("needs the native extra")
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    package = Path(spec.origin).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{package}/include", f"-L{package}/lib"]
    command = ["g++", *flags, "-x", "c++", "-", "-ltvm_ffi", "-o", str(path)]
    built = subprocess.run(command, input=source, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return path
