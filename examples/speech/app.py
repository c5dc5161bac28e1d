"""Live transcription by Whisper. Serve with `packcall serve examples/speech/app.py`."""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.signal import resample_poly
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from packcall_server import Registry

MODEL = "openai/whisper-tiny"
MODEL_RATE = 16_000
# The model hears no more than this at once.
WINDOW_SECONDS = 30
SECONDS_BETWEEN_TRANSCRIPTS = 2

app = Registry()


@functools.cache
def _processor_and_model():
    return WhisperProcessor.from_pretrained(MODEL), WhisperForConditionalGeneration.from_pretrained(MODEL)


@app.init
def load_model() -> None:
    """Download the model, unless it is in the cache, and load it."""
    _processor_and_model()


@app.function
def transcribe(sounds: Iterator[NDArray[np.int16]], rate: int = MODEL_RATE) -> Iterator[str]:
    """Take mono English speech in pieces of any length. Yield the whole transcript so far, as it grows."""
    settled: list[str] = []
    audio, unheard, window = np.empty(0, np.int16), 0, WINDOW_SECONDS * rate
    for sound in sounds:
        audio, unheard = np.concatenate([audio, sound]), unheard + len(sound)
        while len(audio) > window:
            settled.append(recognise(audio[:window], rate))
            audio = audio[window:]
        if unheard >= SECONDS_BETWEEN_TRANSCRIPTS * rate:
            unheard = 0
            yield " ".join([*settled, recognise(audio, rate)])
    if unheard:
        yield " ".join([*settled, recognise(audio, rate)])


def recognise(audio: NDArray[np.int16], rate: int) -> str:
    processor, model = _processor_and_model()
    inputs = processor(resample_poly(audio / 32768, MODEL_RATE, rate), sampling_rate=MODEL_RATE, return_tensors="pt")
    [tokens] = model.generate(inputs.input_features, language="en")
    return processor.decode(tokens, skip_special_tokens=True).strip()
