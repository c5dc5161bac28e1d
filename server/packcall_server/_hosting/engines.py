"""The devices that this server has, and moving tensors to one."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from packcall import _resources
from packcall._errors import BadArgument, LimitExceeded
from packcall._values import dtypes, interop
from packcall._values.encode import MAX_DEPTH
from packcall._values.engine import CPU, Engine
from packcall._values.fields import Fields
from packcall._values.problems import ValueProblem
from packcall.v1 import service_pb2, value_pb2

# NVIDIA's, AMD's (which torch also calls cuda), WSL's and Jetson's.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")


def list_engines() -> list[service_pb2.EngineInfo]:
    return [
        service_pb2.EngineInfo(
            engine=value_pb2.Engine(kind=engine.kind, index=engine.index), name=name, memory_bytes=memory
        )
        for engine, (name, memory) in _present().items()
    ]


def place(value: Any, engine: Engine) -> Any:
    """Return `value` with its tensors on `engine`. What is already there is not copied."""
    if engine != CPU and engine not in _present():
        raise BadArgument(f"this server has no engine {engine}; it has {', '.join(map(str, _present()))}")
    try:
        return _place(value, engine, MAX_DEPTH)
    except ValueProblem as problem:
        raise problem.at("value") from None


def _present() -> dict[Engine, tuple[str, int]]:
    engines = {CPU: (_cpu_name(), _resources.memory_bytes())}
    # Importing torch takes seconds, so a machine with no GPU driver is spared it.
    if "torch" in sys.modules or _torch_may_find_a_gpu():
        try:
            cuda = importlib.import_module("torch").cuda
        except (ImportError, OSError):
            return engines
        for index in range(cuda.device_count() if cuda.is_available() else 0):
            device = cuda.get_device_properties(index)
            engines[Engine("cuda", index)] = (device.name, device.total_memory)
    return engines


@functools.cache
def _torch_may_find_a_gpu() -> bool:
    has_driver = any(map(os.path.exists, _GPU_DEVICE_FILES)) or shutil.which("nvidia-smi") is not None
    return has_driver and importlib.util.find_spec("torch") is not None


@functools.cache
def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "") or platform.processor() or platform.machine()


def _place(value: Any, engine: Engine, depth_left: int) -> Any:
    if isinstance(value, np.ndarray) or interop.is_torch(value):
        return value if interop.engine_of(value) == engine else _move(value, engine)
    if type(value) in (list, tuple):
        items = dict(enumerate(value))
    elif type(value) in (dict, Fields):
        items = value
    else:
        return value
    if depth_left == 0:
        raise ValueProblem(f"cannot place a value nested over {MAX_DEPTH} deep", error_class=BadArgument)
    moved = {}
    for key, item in items.items():
        try:
            placed = _place(item, engine, depth_left - 1)
        except ValueProblem as problem:
            problem.within(key)
            raise
        if placed is not item:
            moved[key] = placed
    if not moved:
        return value
    merged = {**items, **moved}
    return type(value)(merged if isinstance(value, dict) else merged.values())


def _move(tensor: Any, engine: Engine) -> Any:
    import torch

    if isinstance(tensor, np.ndarray):
        dtype = dtypes.native(tensor.dtype)
        if interop.to_torch(np.empty(0, dtype)) is None:
            what = f"cannot place an array of {dtype} on {engine}"
            raise ValueProblem(what, "torch has no such dtype", BadArgument)
        tensor = interop.to_torch(np.require(tensor, dtype, ["C_CONTIGUOUS", "WRITEABLE"]))
    interop.wait_for_device(tensor)
    try:
        return tensor.cpu() if engine == CPU else tensor.to(str(engine))
    except torch.cuda.OutOfMemoryError:
        raise ValueProblem(f"{engine} has no room for {tensor.nbytes} bytes", error_class=LimitExceeded) from None
