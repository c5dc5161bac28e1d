"""Generates text with whichever weights were last published as "team/policy", and fine-tunes as a job."""

import contextlib
import math
import os

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from packcall import NotFound, Version
from packcall_server import Registry, current_call

MODEL = "distilbert/distilgpt2"

app = Registry()
tokenizer = AutoTokenizer.from_pretrained(MODEL)
config = AutoConfig.from_pretrained(MODEL)
current = None


@app.on_publish("team/policy")
def load(state: dict[str, torch.Tensor], version: Version):
    """Build a second model on the version's own memory, while the first goes on generating."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    model.load_state_dict(state, assign=True)
    model.eval()

    def swap():
        global current
        current = model, version.number

    return swap


@app.function(concurrency=1)
def generate(prompt: str, tokens: int = 4) -> dict:
    """Also returns a checksum of the weights from before and after, for the trainer to compare with its own."""
    model, number = current
    before = checksum(model)
    ids = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**ids, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    text = tokenizer.decode(output[0])
    return {"text": text, "version": number, "checksums": [before, checksum(model)], "pid": os.getpid()}


@app.function
def finetune(text: str, steps: int) -> float:
    """Train until step `steps`, from the last checkpoint if there is one. Return the lowest loss."""
    call = current_call()
    checkpoint = call.named("team/checkpoint")
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    state = {"model": model.state_dict(), "step": 0, "best": math.inf}
    with contextlib.suppress(NotFound):
        state = checkpoint.fetch(out=state)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batch = tokenizer(text, return_tensors="pt")
    while state["step"] < steps and not call.cancelled:
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            loss = model(**batch, labels=batch["input_ids"]).loss.item()
        state |= {"step": state["step"] + 1, "best": min(loss, state["best"])}
        version = checkpoint.publish(state)
        if loss == state["best"]:
            checkpoint.tag("best", version)
        call.report(step=state["step"], loss=loss)
    return state["best"]


def checksum(model) -> int:
    return sum(int(tensor.view(torch.int16).numpy().sum()) for tensor in model.state_dict().values())
