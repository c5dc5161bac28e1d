"""What a tensor parameter or result must look like."""

from __future__ import annotations

from dataclasses import dataclass

from packcall._values.dtypes import DType


@dataclass(frozen=True)
class TensorSpec:
    """A dtype and a shape, written `Annotated[np.ndarray, TensorSpec(np.dtype("float32"), ("batch", 3))]`.

    None means any, as the dtype, the shape or a dimension. A named dimension has one size in all of a call's
    arguments. The dtype `object` means text.
    """

    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None

    def __str__(self) -> str:
        element = "tensor" if self.dtype is None else "text" if self.dtype.kind == "O" else str(self.dtype)
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{element}[{', '.join(sizes)}]"
