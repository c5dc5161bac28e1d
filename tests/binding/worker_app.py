import time
from dataclasses import dataclass

import numpy as np

from packcall_server import Registry

app = Registry()


@app.function(batch=2, batch_wait=30, rows="texts", process=True, concurrency=1)
def sizes(texts: list[str]) -> list[int]:
    if "poison" in texts:
        time.sleep(1000)
    return [len(texts)] * len(texts)


@dataclass
class Halved:
    pixels: np.ndarray

    def __post_init__(self):
        self.pixels = self.pixels / 2


@app.object(expose=("total", "__len__", "__iter__"), process=True, concurrency=1)
class Tally:
    total = 2

    def __call__(self, totals: dict[str, float]):
        totals["calls"] += 1

    def __len__(self):
        return 3

    def __iter__(self):
        return iter("abc")

    def make(self) -> Halved:
        return Halved(np.array([8.0]))

    def read(self, image: Halved) -> float:
        return image.pixels[0]
