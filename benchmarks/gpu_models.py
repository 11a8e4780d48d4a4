"""The models and the made-up clients of `gpu.py`."""

import numpy as np
import torch
from torch import nn

BATCH, WORDS = 20, 100


class Residual(nn.Module):
    def __init__(self, before, after, stride, norm):
        super().__init__()
        first = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        second = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.body = nn.Sequential(first, norm(after), nn.ReLU(), second, norm(after))
        self.skip = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def resnet(norm):
    stem = nn.Conv2d(1, 16, 3, 1, 1, bias=False), norm(16), nn.ReLU()
    blocks = (Residual(*sizes, norm) for sizes in [(16, 16, 1), (16, 32, 2), (32, 64, 2)])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return [nn.Unflatten(1, (1, 28, 28)), *stem, *blocks, *head]


class Gpt2(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        sizes = {"vocab_size": WORDS, "n_positions": 40, "n_embd": 128, "n_layer": 2, "n_head": 4}
        unused = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        unused |= {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        self.inner = transformers.GPT2Model(transformers.GPT2Config(**sizes, **unused))

    def forward(self, x):
        return self.inner(x).last_hidden_state[:, -1]


LAYERS = {
    "mlp": lambda: [
        *(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
    ],
    "cnn": lambda: [
        *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3)),
        *(nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(9216, 128), nn.ReLU()),
        nn.Linear(128, 10),
    ],
    "resnet": lambda: resnet(lambda channels: nn.GroupNorm(2, channels)),
    "batchnorm": lambda: resnet(nn.BatchNorm2d),
    "transformer": lambda: [
        *(nn.Unflatten(1, (28, 28)), nn.Linear(28, 64)),
        *(nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2)),
        *(Apply(lambda x: x.mean(1)), nn.Linear(64, 10)),
    ],
    "lstm": lambda: [
        *(nn.Embedding(WORDS, 32), nn.LSTM(32, 128, batch_first=True)),
        *(Apply(lambda found: found[0][:, -1]), nn.Linear(128, 10)),
    ],
    "gpt2": lambda: [Gpt2(), nn.Linear(128, 10)],
}


def module_for(name):
    torch.manual_seed(0)
    return nn.Sequential(*LAYERS[name]())


def made_up(name, count):
    """Clients of 5 to 99 rows, which are 784 numbers or 40 words."""
    rng, clients = np.random.default_rng(0), {}
    rule = rng.normal(size=(784, 10))
    for number, rows in enumerate(rng.integers(5, 100, count)):
        if name in ("lstm", "gpt2"):
            x = rng.integers(WORDS, size=(rows, 40), dtype=np.int32)
            y = x[:, -1] % 10
        else:
            x = rng.standard_normal((rows, 784), np.float32)
            y = (x @ rule).argmax(1)
        clients[f"c{number}"] = {"x": x, "y": np.int32(y)}
    return clients
