"""Embed sentences on the server of app.py, and show those nearest in meaning to the first."""

import argparse
import time
from pathlib import Path

import numpy as np

import packcall

SENTENCES = [
    "A kitten is asleep on the sofa.",
    "The train to Lyon leaves at noon.",
    "Knead the dough until it is smooth.",
    "Interest rates rose again this quarter.",
    "The cat dozes on the couch.",
]
SENTENCES_PER_CALL = 8


def embed_all(client: packcall.Client, sentences: list[str]) -> np.ndarray:
    """Keep several small calls in flight. The server joins them, and other clients' calls, into batches."""
    starts = range(0, len(sentences), SENTENCES_PER_CALL)
    groups = (np.array(sentences[start : start + SENTENCES_PER_CALL]) for start in starts)
    return np.concatenate(list(client.function("embed").map(groups)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, one sentence a line (default: five samples)")
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--out", type=Path, help="save the vectors to this .npy file")
    options = parser.parse_args()
    lines = options.file.read_text("utf-8-sig").split("\n") if options.file else SENTENCES
    sentences = [line for line in lines if line.strip()]
    if len(sentences) < 2:
        parser.error("give at least two sentences")

    began = time.perf_counter()
    try:
        with packcall.connect(options.server) as client:
            vectors = embed_all(client, sentences)
    except packcall.PackcallError as error:
        raise SystemExit(f"{type(error).__name__}: {error}") from None
    print(f"Embedded {len(sentences)} sentences in {time.perf_counter() - began:.2f} s")
    if options.out:
        np.save(options.out, vectors)

    similarities = vectors[1:] @ vectors[0]
    print(f"Nearest to {sentences[0]!r}:")
    for index in np.argsort(-similarities)[:3]:
        print(f"  {similarities[index]:5.2f}  {sentences[index + 1]}")


if __name__ == "__main__":
    main()
