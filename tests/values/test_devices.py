"""DLPack producers whose memory is not the CPU's."""

import numpy as np
import pytest

import packcall

CUDA = (2, 0)


class OnGpu:
    """As CuPy's arrays do, it gives a copy on the host only to one who asks for it."""

    def __init__(self, on_host):
        self.on_host = on_host

    def __dlpack_device__(self):
        return CUDA

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device != (1, 0) or copy is False or self.on_host is None:
            raise BufferError("its memory is on a GPU")
        return self.on_host.__dlpack__(**({"max_version": max_version} if max_version else {}))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("no implicit copy")


def test_a_producer_is_asked_for_a_copy_on_the_host(echo):
    assert echo(OnGpu(np.arange(6).reshape(2, 3).T)).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_torch_reads_a_dtype_that_numpys_dlpack_lacks(echo):
    torch = pytest.importorskip("torch")
    received = echo(OnGpu(torch.tensor([1.5], dtype=torch.bfloat16)))
    assert (received.dtype.name, received.tolist()) == ("bfloat16", [1.5])


def test_a_producer_that_gives_no_copy_is_refused_with_its_reason(echo):
    with pytest.raises(packcall.UnsupportedValue, match=r"\(its memory is on a GPU\) at args\[0\]"):
        echo(OnGpu(None))
