"""Functions to try from curl and from the page."""

import time
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from packcall_server import Registry

app = Registry()


@app.function
def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@app.function
def softmax(logits: NDArray[np.float32], temperature: float = 1.0) -> NDArray[np.float32]:
    """Turn each row of scores into probabilities."""
    if temperature <= 0:
        raise ValueError("the temperature must be positive")
    weights = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    return weights / weights.sum(axis=-1, keepdims=True)


@app.function
def blur(image: Image.Image, radius: float = 4.0) -> Image.Image:
    """Blur a picture."""
    return image.convert("RGB").filter(ImageFilter.GaussianBlur(radius))


@app.function
def julia(real: float = -0.8, imag: float = 0.156, palette: Literal["ice", "fire"] = "ice") -> dict:
    """Draw a Julia set, and count each point's steps."""
    y, x = np.mgrid[-0.9:0.9:220j, -1.6:1.6:400j]
    z, steps = x + 1j * y, np.zeros(x.shape, np.int32)
    for _ in range(200):
        inside = abs(z) < 2
        z[inside] = z[inside] ** 2 + complex(real, imag)
        steps += inside
    curves = [1.6, 0.8, 0.4] if palette == "ice" else [0.4, 0.9, 2.0]
    picture = 255 * (steps[..., None] / 200) ** curves
    return {"picture": Image.fromarray(picture.astype(np.uint8)), "steps": steps[110]}


@app.function
def words(text: str, pause: float = 0.2) -> Iterator[str]:
    """Give a text back, a word at a time."""
    for word in text.split():
        yield word + " "
        time.sleep(pause)
