"""A tvm-ffi library as a set of functions. Only `load(..., isolate=False)` runs any of its code."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

_EXPORT_PREFIX = "__tvm_ffi_"
_INTERNAL_PREFIX = "__tvm_ffi__"
_SUFFIX = re.compile(r"\.so(\.\d+)*$")


class Kernel:
    """One exported function. Where the library is isolated, this only stands for a worker process's own."""

    def __init__(
        self, path: Path, prefix: str | None, name: str, function: Callable[..., Any] | None = None, doc: str = ""
    ) -> None:
        self._file = path
        self._worker_target = f"{prefix}={path}" if prefix else str(path)
        self._function = function
        self.__doc__ = doc or f"The native function {name}. It takes its arguments by position."

    def __call__(self, *args: Any) -> Any:
        if self._function is None:
            raise RuntimeError(f"{self._file} is isolated: its functions run only in a worker process")
        return self._function(*args)


def load(path: Path, *, isolate: bool, prefix: str | None = None) -> dict[str, Callable[..., Any]]:
    """The library's functions, as PREFIX.NAME. The default prefix is the file's stem."""
    path = path.absolute()
    _require("tvm_ffi")
    names = exported_names(path)
    stem = prefix or _SUFFIX.sub("", path.name)
    if isolate:
        return {f"{stem}.{name}": Kernel(path, prefix, name) for name in names}

    from packcall_server._loaders.native_calls import NativeFunction, open_library

    module = open_library(path)
    return {
        f"{stem}.{name}": Kernel(
            path, prefix, name, NativeFunction(module.get_function(name)), module.get_function_doc(name) or ""
        )
        for name in names
    }


def exported_names(path: Path) -> list[str]:
    """Read from the symbol table, because tvm-ffi has no call that lists them."""
    _require("elftools")
    with open(path, "rb") as file:
        try:
            symbols = _function_symbols(file)
        except Exception as error:  # A damaged file fails in pyelftools with errors of many classes.
            raise ValueError(f"{path.name} is not an ELF shared library ({error})") from None
    exports = (name for name in symbols if name.startswith(_EXPORT_PREFIX) and not name.startswith(_INTERNAL_PREFIX))
    names = sorted({name.removeprefix(_EXPORT_PREFIX) for name in exports})
    if not names:
        raise ValueError(f"{path.name} exports no tvm-ffi function; export one with TVM_FFI_DLL_EXPORT_TYPED_FUNC")
    return names


def _function_symbols(file: Any) -> list[str]:
    from elftools.elf.elffile import ELFFile

    elf = ELFFile(file)
    if elf["e_type"] != "ET_DYN":
        raise ValueError(f"its type is {elf['e_type']}; link it with -shared")
    # pyelftools knows an indirect function, which picks its code by CPU, as STT_LOOS.
    return [
        symbol.name
        for table in elf.iter_sections("SHT_DYNSYM")
        for symbol in table.iter_symbols()
        if symbol["st_info"]["type"] in ("STT_FUNC", "STT_LOOS") and symbol["st_shndx"] != "SHN_UNDEF"
    ]


def _require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        advice = "install packcall with its `native` extra, or run: pip install apache-tvm-ffi pyelftools"
        raise ImportError(f"native libraries need {module}; {advice}", name=module)
