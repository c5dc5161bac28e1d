"""Sentence embeddings from all-MiniLM-L6-v2. Serve with `packcall serve examples/embeddings/app.py`."""

import functools

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from packcall_server import Registry

MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
BATCH = 32
MOST_PADDING = 5

app = Registry()


@functools.cache
def _tokenizer_and_session():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # Needed since tokenizers 1.0.
        tokenizer = tokenizer.compile()
    session = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    return tokenizer, session


@app.init
def load_model() -> None:
    """Download the model, unless it is in the cache, and load it."""
    _tokenizer_and_session()


@app.function(batch=BATCH)
def embed(sentences: NDArray[np.str_]) -> np.ndarray:
    """Embed an array of str as unit vectors: float32, one row of 384 for each sentence."""
    tokenizer, _ = _tokenizer_and_session()
    encodings = tokenizer.encode_batch(sentences.tolist())
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    lengths = [sum(encoding.attention_mask) for encoding in encodings]
    vectors = np.empty((len(sentences), WIDTH), np.float32)
    # This tokenizer pads and cuts every sentence to 128 tokens, and padding costs as much time as words do.
    for rows in _similar_lengths(lengths):
        longest = lengths[rows[-1]]
        vectors[rows] = _run_model(ids[rows, :longest], mask[rows, :longest])
    return vectors


def _similar_lengths(lengths: list[int]) -> list[list[int]]:
    """Group the rows, shortest first. One call may bring more than a batch, and the model's memory grows with it."""
    groups: list[list[int]] = []
    for row in np.argsort(lengths).tolist():
        if not groups or len(groups[-1]) == BATCH or lengths[row] > lengths[groups[-1][0]] + MOST_PADDING:
            groups.append([])
        groups[-1].append(row)
    return groups


def _run_model(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    _, session = _tokenizer_and_session()
    [tokens] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
