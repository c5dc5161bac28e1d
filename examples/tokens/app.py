"""Text, a token at a time. Serve with `packcall serve examples/tokens/app.py`.

The model is a Markov chain over the characters of corpus.txt. A larger model changes only how a token is drawn.
"""

import collections
import logging
import random
from collections.abc import Iterator
from pathlib import Path

from packcall_server import Registry

CONTEXT = 6

app = Registry()
logger = logging.getLogger("tokens")
followers: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)


@app.init
def train() -> None:
    """Count which character follows each context."""
    text = Path(__file__).with_name("corpus.txt").read_text("utf-8")
    for end, character in enumerate(text):
        for begin in range(max(0, end - CONTEXT), end + 1):
            followers[text[begin:end]][character] += 1


@app.function
def generate(prompt: str, max_tokens: int = 400, seed: int | None = None) -> Iterator[str]:
    """Continue the prompt, one character a token."""
    chance, context, count = random.Random(seed), prompt[-CONTEXT:], 0
    try:
        while count < max_tokens:
            while context not in followers:  # Back off to a shorter context. The empty one is always known.
                context = context[1:]
            [token] = chance.choices(list(followers[context]), list(followers[context].values()))
            context, count = context + token, count + 1
            yield token
    finally:
        # This also runs when the reader leaves early. A real model would free its cache here.
        logger.info("generated %d of at most %d tokens", count, max_tokens)
