"""What the tests of named values publish, and how they compare it."""

import ml_dtypes
import numpy as np

import packcall
from packcall_server import current_call


def weights(seed=0, elements=100_000):
    random = np.random.default_rng(seed)
    return {f"layer.{n}": random.standard_normal(elements, np.float32).astype(ml_dtypes.bfloat16) for n in range(3)}


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def stepped(state, seed=1):
    """A copy with other bits in 1% of its elements."""
    random, state = np.random.default_rng(seed), {key: tensor.copy() for key, tensor in state.items()}
    for tensor in state.values():
        positions = random.choice(tensor.size, tensor.size // 100, replace=False)
        tensor.view(np.uint16)[positions] ^= random.integers(1, 2**16, len(positions), np.uint16)
    return state


def bits(value):
    """Equal only for values that are the same to the bit."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist() if value.dtype.kind in "OT" else value.tobytes()
    if isinstance(value, dict):
        return [(key, bits(item)) for key, item in value.items()]
    return (type(value), [bits(item) for item in value]) if isinstance(value, list | tuple) else repr(value)


def numbers(named):
    return [version.number for version in named.versions()]


def save(name, size):
    own = current_call().named(name)
    try:
        missing = own.fetch()
    except packcall.NotFound:
        missing = "no such name"
    version = own.tag("best", own.publish({"w": np.ones(size, np.uint8)}, delta=True))
    return [version.number, missing, int(own.at("best").fetch()["w"].sum())]
