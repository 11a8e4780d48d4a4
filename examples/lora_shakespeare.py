"""Fine-tunes LoRA adapters (Hu et al., 2021) on a pretrained GPT-2, with a speaker as each client.

    pip install 'covey[torch]' transformers
    python examples/lora_shakespeare.py shakespeare.csv

The table has the columns `speaker` and `snippets`. Only the adapters are trained and uploaded.
"""

import argparse

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey

LENGTH = 32  # tokens in an example
EXAMPLES = 8  # for each speaker


class LoRA(nn.Module):
    """Adds a product of two thin matrices, at first zero, to one of GPT-2's projections."""

    def __init__(self, base, rank=4):
        super().__init__()
        inputs, outputs = base.weight.shape
        self.base = base
        self.down = nn.Parameter(torch.randn(inputs, rank) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(rank, outputs))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


class NextToken(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.gpt = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False).train()
        for block in self.gpt.transformer.h:
            block.attn.c_attn = LoRA(block.attn.c_attn)

    def forward(self, tokens):
        return self.gpt(tokens, use_cache=False).logits


def token_loss(logits, tokens):
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none")
    return losses.view_as(tokens).mean(1)


def read_speakers(path, tokenizer):
    """The first lines of each speaker who has enough, cut into examples."""
    table, needed = covey.data.read_table(path, client="speaker"), EXAMPLES * (LENGTH + 1)
    found = {}
    for speaker in table.client_ids:
        text = "\n".join(row["snippets"] for row in table.dataset(speaker))
        tokens = tokenizer(text, truncation=True, max_length=needed)["input_ids"]
        if len(tokens) == needed:
            rows = np.array(tokens, np.int32).reshape(EXAMPLES, LENGTH + 1)
            found[speaker] = {"x": rows[:, :-1], "y": rows[:, 1:]}
    return covey.data.FromTensorSlicesClientData(found).preprocess(lambda rows: rows.batch(2))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="a CSV file with the columns speaker and snippets")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--clients", type=int, default=3, help="in each round, and held out")
    options = parser.parse_args(arguments)

    speakers = read_speakers(options.table, AutoTokenizer.from_pretrained(options.model))
    ids = list(speakers.client_ids)
    held_out = speakers.datasets(ids[: options.clients])
    sampler = covey.program.ClientIdDataSource(ids[options.clients :], seed=0).iterator()

    torch.manual_seed(0)
    spec = f"<x=int32[?,{LENGTH}],y=int32[?,{LENGTH}]>"
    model = covey.learning.from_torch(NextToken(options.model), loss=token_loss, input_spec=spec)
    process = covey.learning.build_fed_avg(model, lambda p: torch.optim.Adam(p, lr=0.005))
    evaluate = covey.learning.build_federated_evaluation(model)
    sent, frozen = (sum(w.nbytes for w in part.values()) for part in model.initial_weights)
    print(f"A client uploads {sent:,} bytes of adapters, and none of {frozen:,} frozen bytes.")

    before = evaluate(model.initial_weights, held_out)["eval"]["loss"]
    state = process.initialize()
    for number in range(1, options.rounds + 1):
        state, metrics = process.next(state, speakers.datasets(sampler.select(options.clients)))
        loss, total = metrics["train"]["loss"], number * options.clients * sent
        print(f"round {number}: training loss {loss:.3f}, {total:,} bytes sent so far", flush=True)
    after = evaluate(process.get_model_weights(state), held_out)["eval"]["loss"]
    print(f"Loss on held-out speakers: {before:.3f} before, {after:.3f} after.")
    return before, after


if __name__ == "__main__":
    main()
