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
    vectors = np.empty((len(sentences), WIDTH), np.float32)
    # One call may bring more than a batch, and the model's memory grows with the rows.
    for start in range(0, len(sentences), BATCH):
        vectors[start : start + BATCH] = _embed_batch(sentences[start : start + BATCH].tolist())
    return vectors


def _embed_batch(sentences: list[str]) -> np.ndarray:
    tokenizer, session = _tokenizer_and_session()
    encodings = tokenizer.encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    # This tokenizer pads and cuts every sentence to 128 tokens. Columns of nothing but padding only cost time.
    longest = mask.sum(axis=1).max()
    ids, mask = ids[:, :longest], mask[:, :longest]
    [tokens] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (tokens * mask[:, :, None].astype(np.float32)).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
