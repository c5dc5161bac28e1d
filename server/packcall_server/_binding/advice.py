"""Telling a function's author when its error looks like that of torch code which was given a NumPy array."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import numpy as np

from packcall._errors import RemoteError, capture, nearest_builtin, remote_error
from packcall_server._binding import trees

_ADVICE = 'a tensor arrives as a NumPy array, unless it is annotated torch.Tensor or served with tensors="torch"'


def capture_with_advice(error: BaseException, unannotated: list[Any]) -> RemoteError:
    """`unannotated` holds the arguments whose annotations say nothing of tensors."""
    captured = capture(error)
    if not _is_from_torch_code(error, captured) or np.ndarray not in map(type, trees.leaves(unannotated)):
        return captured
    return remote_error(captured.kind, f"{captured.message} ({_ADVICE})", captured.traceback, nearest_builtin(error))


def may_need_advice(error: BaseException) -> bool:
    is_loaded = hasattr(sys.modules.get("torch"), "nn")
    return is_loaded and issubclass(type(error), TypeError | AttributeError | ValueError | RuntimeError)


def _is_from_torch_code(error: BaseException, captured: RemoteError) -> bool:
    """Whether any code on the way to it is torch's, or for the likeliest errors, has imported from torch."""
    modules = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    if "ndarray" in captured.message and "Tensor" in captured.message:
        return True
    if issubclass(type(error), ValueError | RuntimeError):
        return any(str(module.get("__name__")).startswith("torch.nn.") for module in modules)
    torch = sys.modules["torch"]
    usual = {id(torch), id(torch.nn), id(torch.nn.functional), id(torch.Tensor)}
    return any(not usual.isdisjoint(map(id, list(module.values()))) for module in modules)
