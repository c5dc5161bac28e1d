"""Call and time the kernels of `packcall serve kernels.so`: python client.py [ADDRESS]"""

import sys

import numpy as np

import packcall

x = np.random.default_rng(0).standard_normal((1024, 1024), dtype=np.float32)

with packcall.connect(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as client:
    softmax = client.function("kernels.softmax")
    expected = np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(softmax(x), expected, rtol=1e-4)
    print("softmax matches NumPy")

    # A tensor that is put on the server reaches the kernel in place, so the kernel can change it.
    stored = client.put(x)
    client.call("kernels.scale", stored, 2.0)
    np.testing.assert_array_equal(stored.fetch(), x * 2)
    print("scale changed the stored tensor")

    timing = softmax.timer(repeat=20)(stored)
    print(f"softmax takes {timing.median * 1e3:.2f} ms on the server ({timing.min * 1e3:.2f} at best)")
