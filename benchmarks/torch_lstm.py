"""The recurrent workload as a plain PyTorch loop over clients, with PyTorch's own LSTM."""

import argparse

import speakers
import torch
from harness import SHARED, Clock
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(speakers.CHARACTERS, speakers.EMBEDDING)
        self.lstm = nn.LSTM(speakers.EMBEDDING, speakers.HIDDEN, batch_first=True)
        self.output = nn.Linear(speakers.HIDDEN, speakers.CHARACTERS)
        start = {name: torch.from_numpy(w) for name, w in speakers.initial_weights().items()}
        state = {
            "embedding.weight": start["embedding"],
            "lstm.weight_ih_l0": start["input"].T,
            "lstm.weight_hh_l0": start["recurrent"].T,
            "lstm.bias_ih_l0": start["bias"],
            "lstm.bias_hh_l0": torch.zeros_like(start["bias"]),
            "output.weight": start["output"].T,
            "output.bias": start["output_bias"],
        }
        self.load_state_dict(state)
        self.lstm.bias_hh_l0.requires_grad_(False)  # the workload has one bias

    def forward(self, x, y):
        logits = self.output(self.lstm(self.embedding(x))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten()), logits


def tensors(columns):
    return [torch.from_numpy(columns[key]).long() for key in ("x", "y")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["lstm"])
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    data = speakers.clients(SHARED)
    clients = {name: tensors(columns) for name, columns in data.items()}

    clock, server, local = Clock(), Net(), Net()
    optimizer = torch.optim.SGD(local.parameters(), lr=speakers.LEARNING_RATE)
    for number in range(rounds):
        cohort = [clients[name] for name in speakers.cohort(list(clients), number)]
        examples = sum(len(y) for _, y in cohort)
        mean = {name: torch.zeros_like(w) for name, w in server.state_dict().items()}
        for x, y in cohort:
            local.load_state_dict(server.state_dict())
            for batch in zip(*(t.split(speakers.BATCH_SIZE) for t in (x, y)), strict=True):
                optimizer.zero_grad()
                local(*batch)[0].backward()
                optimizer.step()
            for name, weight in local.state_dict().items():
                mean[name].add_(weight, alpha=len(y) / examples)
        server.load_state_dict(mean)
        clock.lap()
    x, y = tensors(speakers.test_rows(data))
    with torch.no_grad():
        loss, logits = server(x, y)
    clock.report("torch-loop", "lstm", (logits.argmax(-1) == y).float().mean(), loss)


if __name__ == "__main__":
    main()
