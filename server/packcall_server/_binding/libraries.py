"""Converters for the annotations of torch, JAX, jaxtyping and other tensor libraries.

A class of theirs can only be in an annotation once its library is imported, so nothing here imports one first.
"""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from packcall._values import dtypes
from packcall._values.engine import Engine
from packcall._values.problems import ValueProblem
from packcall_server._binding import arrays, containers, scalars, streams, trees
from packcall_server._binding.converter import ANYTHING, Converter, Scope, kind_of
from packcall_server._binding.description import Kind
from packcall_server._binding.standard_types import Made
from packcall_server._binding.tensor_spec import TensorSpec
from packcall_server._binding.tensors import NumpyTensor, TorchTensor, as_torch, dtype_and_shape

# The functions that make each library's tensors out of NumPy's, by the name of its package.
_MAKERS = {"cupy": ("cupy", "asarray"), "tensorflow": ("tensorflow", "convert_to_tensor"), "mlx": ("mlx.core", "array")}


def compile_class(cls: Any, compile_inner: Callable[[Any], Converter]) -> Converter | None:
    package = cls.__module__.partition(".")[0]
    if package == "jaxtyping":
        return _compile_jaxtyping(cls, compile_inner)
    if "torch" in sys.modules and (converter := _compile_torch(cls, sys.modules["torch"])):
        return converter
    if cls is getattr(sys.modules.get("jax"), "Array", None):
        return JaxArray("jax.Array", sys.modules["jax"].Array)
    if package == "transformers" and issubclass(cls, collections.UserDict) and "torch" in sys.modules:
        # What a tokenizer or a processor returns.
        return Made(cls.__name__, cls, (dict,), lambda items, scope: cls(TorchLeaves("").convert(items, scope)))
    text = f"{package}.{cls.__name__}"
    if package == "numpy" and issubclass(cls, np.ndarray):
        return OtherTensor(cls, NumpyTensor(text), lambda array: array.view(cls))
    module, maker = _MAKERS.get(package, (package, "from_dlpack"))
    is_tensor_class = cls.__name__.lower() in ("tensor", "ndarray", "array")
    make = getattr(sys.modules.get(module), maker, None) if is_tensor_class else None
    return OtherTensor(cls, NumpyTensor(text), make) if make else None


def _compile_torch(cls: Any, torch: Any) -> Converter | None:
    if cls is torch.Tensor:
        return TorchTensor("torch.Tensor", cls)
    if type(cls) is type(torch.FloatTensor):
        return TypedTorchTensor(cls, torch.Tensor)
    if issubclass(cls, torch.Tensor):
        return OtherTensor(cls, TorchTensor(cls.__name__, torch.Tensor), lambda tensor: _as_subclass(tensor, cls))
    if cls is torch.Size:
        return containers.Items("torch.Size", cls, scalars.Number("int", int))
    if cls is torch.dtype:
        return Made("torch.dtype", cls, (np.dtype, str), _torch_dtype)
    if cls is torch.device:
        return Made("torch.device", cls, (Engine, str), lambda name, _: cls(str(name).replace("cpu:0", "cpu")))
    return None


def _as_subclass(tensor: Any, cls: Any) -> Any:
    if cls is sys.modules["torch"].nn.Parameter:
        return cls(tensor, requires_grad=tensor.is_floating_point())
    return tensor.as_subclass(cls)


def _torch_dtype(value: Any, scope: Scope) -> Any:
    name = value.removeprefix("torch.") if isinstance(value, str) else value
    tensor = as_torch(np.empty(0, scalars.parse_dtype(name) if isinstance(name, str) else name))
    if tensor is None:
        raise ValueError(f"torch has no dtype {name}")
    return tensor.dtype


class TypedTorchTensor(TorchTensor):
    """torch.FloatTensor and its kin. Models so annotated run in any precision, so the dtype only guides lists."""

    def __init__(self, cls: Any, own: type) -> None:
        super().__init__(f"torch.{cls.__name__}", own)
        self._for_lists = arrays.Elements([dtypes.named(str(cls.dtype).removeprefix("torch.")).type])

    def narrowed(self, spec: TensorSpec) -> Converter:
        return TorchTensor(self.text, self._own).narrowed(spec)

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, list | tuple) and not scope.exact:
            with contextlib.suppress(ValueProblem):
                value = arrays.from_lists(value, self._for_lists, scope)
        return super().convert(value, scope)


class JaxArray(NumpyTensor):
    _floats = np.dtype(np.float32)  # As jnp.array makes of a list.

    def convert(self, value: Any, scope: Scope) -> Any:
        jax = sys.modules["jax"]
        if isinstance(value, jax.Array) and self.passes:
            return value
        if isinstance(value, int | float | complex) and not scope.exact:
            value = arrays.from_lists(value, self._elements, scope, self._floats)
        array = super().convert(value, scope)
        if scope.is_result:
            return array
        if not dtypes.is_number(dtypes.native(array.dtype)):
            raise self._wrong(array, f"JAX has no dtype {array.dtype}")
        held = jax.dtypes.canonicalize_dtype(dtypes.native(array.dtype))
        with np.errstate(all="ignore"):
            narrowed = array.astype(held, copy=False)
        # Without its 64-bit mode JAX would round it. JAX's functions take NumPy's arrays, so it stays as it was sent.
        is_exact = narrowed is array or np.array_equal(narrowed, array, equal_nan=True)
        return jax.numpy.asarray(narrowed) if is_exact else array


class OtherTensor(Converter):
    """A class whose instances are made of the NumPy array or torch tensor that `base` gives."""

    kind = Kind.TENSOR

    def __init__(self, cls: type, base: Converter, make: Callable[[Any], Any]) -> None:
        super().__init__(base.text)
        self._made = Made(self.text, cls, (object,), lambda tensor, _: make(tensor))
        self._base = base

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, self._made.cls):
            return value
        return self._made.convert(self._base.convert(value, scope), scope)


class TorchLeaves(Converter):
    """Any value, with the arrays in it as torch tensors, where torch has their dtype."""

    passes = trees.SCALARS

    def convert(self, value: Any, scope: Scope) -> Any:
        return trees.map_leaves(value, lambda leaf: self._convert_leaf(leaf, scope), _is_opaque)

    def _convert_leaf(self, leaf: Any, scope: Scope) -> Any:
        if isinstance(leaf, streams.IncomingStream):
            return streams.CheckedStream(leaf, self, scope)
        tensor = as_torch(leaf) if isinstance(leaf, np.ndarray) else None
        return leaf if tensor is None else tensor


def _is_opaque(value: Any) -> bool:
    """A served object or an extension type may be a container too, but must stay the object that it is."""
    return type(value).__module__.partition(".")[0] not in ("builtins", "collections", "packcall")


class Jaxtyped(Converter):
    """`Float[Tensor, "b c"]`. The value becomes the array type, and jaxtyping judges its dtype and shape."""

    kind = Kind.TENSOR

    def __init__(self, cls: Any, array: Converter) -> None:
        super().__init__(f"{cls.dtype.__name__}[{array.text or 'Any'}, {cls.dim_str!r}]")
        self._cls = cls
        self._array = array
        allowed = cls.dtypes if isinstance(cls.dtypes, tuple) else ()
        usual = "float64" if cls.array_type is np.ndarray and "float64" in allowed else "float32"
        name = next((name for name in (usual, "int64", *allowed[:1]) if name in allowed), None)
        self._for_lists = arrays.ANY
        with contextlib.suppress(TypeError):  # JAX's random keys have no dtype of NumPy's.
            self._for_lists = arrays.Elements([dtypes.named(name).type] if name else [])

    def convert(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, list | tuple | int | float | complex) and not scope.exact:
            value = arrays.from_lists(value, self._for_lists, scope)
        tensor = self._array.convert(value, scope)
        # The same dtypes and shape, for an array that had to stay NumPy's.
        own = self._cls.dtype[Any, self._cls.dim_str] if type(tensor) is np.ndarray else self._cls
        try:
            fits = isinstance(tensor, own)
        except Exception:  # A dimension such as "n+1" means something only inside its decorator.
            fits = True
        if not fits:
            got = dtype_and_shape(tensor) if hasattr(tensor, "shape") else kind_of(tensor)
            raise ValueProblem(f"expected {self.text}, got {got}")
        return tensor


class PyTree(Converter):
    def __init__(self, leaf: Converter) -> None:
        super().__init__(f"PyTree[{leaf.text}]" if leaf.text else "PyTree")
        self._leaf = leaf
        self._branches: dict[type, Converter] = {
            list: containers.Items(self.text, list, self),
            tuple: containers.Items(self.text, tuple, self),
            dict: containers.Entries(self.text, dict, [ANYTHING, self]),
        }

    def convert(self, value: Any, scope: Scope) -> Any:
        if value is None or scope.is_result:
            return value
        branch = next((each for cls, each in self._branches.items() if isinstance(value, cls)), None)
        # A leaf may itself be a container, as in PyTree[tuple[int, int]], but a list of arrays is no array.
        if branch is None or (self._leaf.tensor_spec() is None and self._leaf.fits(value, scope)):
            return self._leaf.convert(value, scope)
        return branch.convert(value, scope)


def _compile_jaxtyping(cls: Any, compile_inner: Callable[[Any], Converter]) -> Converter:
    if hasattr(cls, "dim_str"):
        return Jaxtyped(cls, compile_inner(cls.array_type))
    return PyTree(compile_inner(cls.leaftype)) if hasattr(cls, "leaftype") else compile_inner(Any)
