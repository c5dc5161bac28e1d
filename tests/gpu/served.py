"""Functions that work on CUDA tensors, in a server and in its workers."""

import numpy as np
import torch

from packcall import Engine
from packcall_server import Registry

app = Registry()
network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
# Cycles of the GPU's clock: long enough that a copy on the wrong stream comes first.
DELAY = 200_000_000


def late_ones():
    """Ones that the current stream has not written yet."""
    tensor = torch.zeros(1 << 20, device="cuda")
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY)
    return tensor.add_(1)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1::2, 3:],
    "broadcast": lambda x: x[:1].expand(5, -1),
    "scalar": lambda x: x[2, 3],
    "empty": lambda x: x[:0],
    "bfloat16": lambda x: x.bfloat16().T,
    "float8": lambda x: (x % 8).to(torch.float8_e4m3fn).T,
    "bool": lambda x: x > 9,
    "conjugate": lambda x: (x * 1j).conj(),
    "with a gradient": lambda x: x.requires_grad_() * 2,
    "parameter": torch.nn.Parameter,
    "sparse": lambda x: x.to_sparse(),
    "sparse rows": lambda x: x.to_sparse_csr(),
}


@app.function
def made(layout: str, device: str = "cuda"):
    return LAYOUTS[layout](torch.arange(512 * 1024.0, device=device).reshape(512, -1))


@app.function
def echo(value):
    return value


@app.function
def where(tensor: torch.Tensor) -> Engine:
    return Engine(tensor.device.type, tensor.device.index or 0)


@app.function
def doubled_on(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device) * 2


@app.function
def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cuda()


@app.function
def increment(tensor: torch.Tensor):
    tensor += 1


@app.function
def busy():
    torch.cuda._sleep(DELAY)


@app.function
def late():
    return late_ones()


@app.function
def late_on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        return late_ones()


@app.function
def late_items():
    with torch.cuda.stream(torch.cuda.Stream()):
        yield from (late_ones() for _ in range(2))


@app.function
async def late_from_async():
    return late_ones()


@app.function
def reused_buffer():
    buffer = torch.zeros(1 << 20, device="cuda")
    yield from (buffer.add_(1) for _ in range(4))


@app.function(batch=8, batch_wait=0.2, rows=("x",))
def project(x: torch.Tensor, weights: torch.Tensor):
    y = x.cuda() @ weights
    return {"y": y, "rows": torch.full((len(y),), len(y), device="cuda")}


@app.function
def from_library(library: str):
    if library == "cupy":
        import cupy

        return cupy.arange(12, dtype="float32").reshape(3, 4).T
    import jax.numpy

    return jax.numpy.arange(12, dtype="float32").reshape(3, 4).T


@app.function(process=True, concurrency=1)
def increment_in_a_worker(tensor: torch.Tensor):
    tensor += 1
    return tensor.cuda() * 2


@app.function
def allocated():
    return torch.cuda.memory_allocated()


@app.on_publish("network")
def load(weights, version):
    return lambda: network.cuda().load_state_dict({key: torch.tensor(each) for key, each in weights.items()})


@app.function
def forward(x: torch.Tensor):
    return network.eval()(x.cuda())
