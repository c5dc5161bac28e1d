"""Fine-tunes distilgpt2 as a job. Its server is drained half way, and the next goes on from the checkpoint."""

import contextlib
import tempfile

from train import TEXT, Replica

import packcall


def train_until_drained(replica: Replica) -> None:
    with packcall.connect(replica.address) as client:
        for report in client.function("finetune").spawn(TEXT, steps=1000).watch():
            print("step {step}: loss {loss:.3f}".format(**report))
            if report["step"] >= 2:
                break
    print("draining the server")
    replica.process.terminate()
    replica.process.wait()


def train_to_the_end(replica: Replica) -> None:
    with packcall.connect(replica.address) as client:
        checkpoint = client.named("team/checkpoint")
        job = client.function("finetune").spawn(TEXT, steps=checkpoint.fetch(keys=["step"])["step"] + 2)
        for report in job.watch():
            print("step {step}: loss {loss:.3f}".format(**report))
        best = checkpoint.at("best").fetch(keys=["step"])["step"]
        print(f"the best loss is {job.result():.3f}, and the tag is on step {best}")


def main() -> None:
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        for work in (train_until_drained, train_to_the_end):
            replica = Replica(store, "--grace", "1", "--keep-versions", "1")
            stack.callback(replica.kill)
            replica.wait_until_ready()
            work(replica)


if __name__ == "__main__":
    main()
