"""Trains distilgpt2, and publishes after each step to three replicas that generate all the while. One is killed."""

import argparse
import collections
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from app import MODEL, checksum, tokenizer
from transformers import AutoModelForCausalLM

import packcall

TEXT = "The robot picked up the red block and put it on the blue one."


class Replica:
    def __init__(self, store: str, *flags: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        app = Path(__file__).with_name("app.py")
        self._command = [sys.executable, "-m", "packcall_server", "serve", app, "--listen", self.address]
        self._command += ["--store", store, "--log-level", "warning", *flags]
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, env={**os.environ, "OMP_NUM_THREADS": "1"})

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(packcall.Unavailable), packcall.connect(self.address) as client:
                client.names()
                return
            time.sleep(0.5)
        sys.exit(f"the replica at {self.address} could not start")


class Readers:
    """Threads that call `generate` without a pause, and keep every outcome."""

    def __init__(self, client: packcall.Client, count: int) -> None:
        self.results: list[dict] = []
        self.failures: list[str] = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._read, args=[client], daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def _read(self, client: packcall.Client) -> None:
        while not self._stop.is_set():
            try:
                self.results.append(client.call("generate", "The robot"))
            except packcall.PackcallError as error:
                self.failures.append(f"{type(error).__name__}: {error}")

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()


def train(replicas: list[Replica], client: packcall.Client, steps: int) -> None:
    # As in mixed-precision training, the optimizer has float32 weights, and bfloat16 ones are served.
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    served = AutoModelForCausalLM.from_pretrained(MODEL).to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    batch = tokenizer(TEXT, return_tensors="pt")
    policy, checksums = client.named("team/policy"), {}

    def publish() -> None:
        served.load_state_dict(model.state_dict())
        try:
            version, count = policy.publish(served.state_dict(), delta=True), len(replicas)
        except packcall.PartlyDone as error:
            version, count = error.version, len(error.done)
        checksums[version.number] = checksum(served)
        each = version.bytes_sent // count
        print(f"version {version.number}: sent {each:,} bytes of {version.size:,} to each of {count} replicas")

    for replica in replicas:
        replica.wait_until_ready()
    publish()
    readers, victim = Readers(client, len(replicas)), replicas[-1]
    for step in range(1, steps + 1):
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == steps - 1:
            print(f"killing {victim.address}")
            victim.kill()
        publish()

    victim.start()
    victim.wait_until_ready()
    with packcall.connect(victim.address) as newcomer:
        back = newcomer.call("generate", "The robot")
    readers.stop()
    print(f"{victim.address} came back on version {back['version']}: {back['text']!r}")
    print("generations by version:", dict(sorted(collections.Counter(r["version"] for r in readers.results).items())))

    mixed = [
        result for result in [*readers.results, back] if set(result["checksums"]) != {checksums[result["version"]]}
    ]
    elsewhere = [failure for failure in readers.failures if victim.address not in failure]
    print(f"{len(mixed)} saw mixed weights; {len(readers.failures)} failed, {len(elsewhere)} of them on other replicas")
    if mixed or elsewhere or back["version"] != max(checksums):
        sys.exit("\n".join(["that should not have happened", *elsewhere]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 101), metavar="N")
    parser.add_argument("--store", help="a folder or s3://BUCKET/PREFIX; by default a temporary folder")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        store = options.store or stack.enter_context(tempfile.TemporaryDirectory())
        replicas = []
        for _ in range(3):
            replicas.append(Replica(store))
            stack.callback(replicas[-1].kill)
        train(replicas, stack.enter_context(packcall.connect([each.address for each in replicas])), options.steps)


if __name__ == "__main__":
    main()
