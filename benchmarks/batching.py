"""What batching gains a text model that has 16 callers, beside what the very same batches gain it locally.

The local runs are made in the server's process, so that they have the same model, threads and memory.
"""

import argparse
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import packcall
from benchmarks.rig import Child, listen
from packcall_server import Registry, Server

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH = 32
TARGET = 0.8
THINGS = ("film", "soup", "long walk home", "new keyboard", "concert on Friday")
VERDICTS = ("wonderful", "a waste of time", "better than I feared", "dull", "worth every penny")


@contextmanager
def serve() -> Iterator[str]:
    from transformers import pipeline

    model = pipeline("text-classification", MODEL, batch_size=BATCH)
    app, batches = Registry(), []

    def run(texts: list[str]) -> list[dict]:
        batches.append(texts)
        return model(texts)

    app.function("alone", concurrency=1)(run)
    app.function("joined", batch=BATCH, rows=("texts",))(run)

    @app.function(concurrency=1)
    def replay() -> tuple[float, int]:
        """Run the batches since the last replay again. Return the seconds, and how many there were."""
        began, count = time.perf_counter(), len(batches)
        while batches:
            model(batches.pop())
        return time.perf_counter() - began, count

    with Server(app, listen="127.0.0.1:0") as server:
        yield server.address


def call_at_once(clients: list[packcall.Client], name: str, texts: list[list[str]]) -> tuple[float, list[list[str]]]:
    def caller(client: packcall.Client, own: list[str]) -> list[str]:
        return [client.call(name, [text])[0]["label"] for text in own]

    with ThreadPoolExecutor(len(clients)) as threads:
        began = time.perf_counter()
        labels = list(threads.map(caller, clients, texts))
        return time.perf_counter() - began, labels


def one_round(clients: list[packcall.Client], texts: list[list[str]]) -> tuple[float, float, float]:
    """The gain through the server, the gain locally, and the mean rows of a batch."""
    alone, expected = call_at_once(clients, "alone", texts)
    alone_locally, calls = clients[0].call("replay")
    joined, labels = call_at_once(clients, "joined", texts)
    joined_locally, batches = clients[0].call("replay")
    if labels != expected:
        raise SystemExit("a caller got another label from a batch than alone")
    return alone / joined, alone_locally / joined_locally, calls / batches


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.batching", description=__doc__)
    parser.add_argument("--callers", type=int, default=16)
    parser.add_argument("--calls", type=int, default=15, help="for each caller, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    choose = random.Random(0).choice
    texts = [
        [f"The {choose(THINGS)} was {choose(VERDICTS)}." for _ in range(options.calls)] for _ in range(options.callers)
    ]
    with Child("the server", listen, serve) as server, ExitStack() as stack:
        address = server.receive()
        clients = [stack.enter_context(packcall.connect(address)) for _ in range(options.callers)]
        one_round(clients, [own[:2] for own in texts])  # Warms up.
        rounds = [one_round(clients, texts) for _ in range(options.rounds)]
    served, local, rows = map(statistics.median, zip(*rounds, strict=True))
    share = statistics.median(served / local for served, local, _ in rounds)
    print("| callers | rows in a batch | gain through the server | gain locally | share | target | |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    cells = options.callers, f"{rows:.1f}", f"{served:.2f}x", f"{local:.2f}x", f"{share:.0%}", f"≥ {TARGET:.0%}"
    print("|", " | ".join(map(str, cells)), "|", "met" if share >= TARGET else "**missed**", "|")


if __name__ == "__main__":
    main()
