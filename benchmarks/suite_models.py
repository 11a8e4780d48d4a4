"""Ordinary PyTorch models of different kinds and sizes. Each gives ten logits."""

import itertools
from typing import NamedTuple

import torch
from torch import nn


class Case(NamedTuple):
    build: object
    shape: tuple  # of one row
    tokens: int = 0  # the size of the vocabulary, if the rows are tokens
    batch: int = 32
    clients: int = 10


def dense(*sizes, norm=False, dropout=0.0):
    layers = []
    for before, after in itertools.pairwise(sizes):
        layers += [nn.Linear(before, after), *([nn.BatchNorm1d(after)] if norm else []), nn.ReLU()]
        layers += [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(*layers, nn.Linear(sizes[-1], 10))


def block(before, after, size=3, stride=1, groups=1):
    convolution = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU())


def pooled(width):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), dense(400, 120, 84)),
    )


def signals():
    return nn.Sequential(
        *(nn.Conv1d(6, 16, 7), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(16, 32, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1)),
        *(nn.Flatten(), nn.Linear(32, 10)),
    )


def separable():
    steps = [(16, 32, 2), (32, 64, 2), (64, 64, 1)]
    pairs = [nn.Sequential(block(a, a, 3, s, a), block(a, b, 1)) for a, b, s in steps]
    return nn.Sequential(block(3, 16), *pairs, pooled(64))


def vgg():
    return nn.Sequential(
        *(block(3, 32), nn.MaxPool2d(2), block(32, 64), nn.MaxPool2d(2)),
        *(block(64, 128), block(128, 128), pooled(128)),
    )


def vgg9():
    def stage(*widths):
        return nn.Sequential(*itertools.starmap(block, itertools.pairwise(widths)), nn.MaxPool2d(2))

    stages = stage(3, 64), stage(64, 128), stage(128, 256, 256), stage(256, 512, 512)
    return nn.Sequential(*stages, pooled(512))


def decoder():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2, 1), nn.InstanceNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1)),
        *(nn.ReLU(), nn.ConvTranspose2d(16, 8, 2, 2), nn.ReLU(), nn.Upsample(scale_factor=2)),
        *(nn.Conv2d(8, 10, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.body = nn.Sequential(block(before, after, 3, stride), block(after, after)[:2])
        self.skip = block(before, after, 1, stride)[:2] if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def resnet18():
    widths = [(64, 64), (64, 128), (128, 256), (256, 512)]
    stages = [nn.Sequential(Residual(a, b, b // a), Residual(b, b, 1)) for a, b in widths]
    return nn.Sequential(block(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), *stages, pooled(512))


def pretrained():
    """ResNet-18 with timm's weights for ImageNet, which are downloaded, and a new last layer."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    blocks = ["", *(f"layer{stage}.{number}." for stage in range(1, 5) for number in range(2))]
    parts = ["conv1", "bn1", "conv2", "bn2", "downsample.0", "downsample.1"]
    names = [a + b for a in blocks for b in parts if f"{a}{b}.weight" in stored]
    module = resnet18()
    layers = (each for each in module.modules() if isinstance(each, nn.Conv2d | nn.BatchNorm2d))
    for name, layer in zip(names, layers, strict=True):
        layer.load_state_dict({key: stored[f"{name}.{key}"] for key in layer.state_dict()})
    return module


def letters():
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), dense(3136, 512)),
    )


def grouped():
    def layer(before, after, stride):
        convolution = nn.Conv2d(before, after, 3, stride, 1)
        return nn.Sequential(convolution, nn.GroupNorm(4, after), nn.SiLU())

    steps = [(3, 16, 1), (16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)]
    return nn.Sequential(*itertools.starmap(layer, steps), pooled(64))


class Phrases(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(3000, 64), nn.Linear(192, 10)
        self.filters = nn.ModuleList(nn.Conv1d(64, 64, size) for size in (3, 4, 5))

    def forward(self, x):
        x = self.table(x).transpose(1, 2)
        return self.head(torch.cat([each(x).relu().amax(2) for each in self.filters], 1))


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(20_000, 32), nn.Embedding(20_000, 32)
        self.head = dense(96, 64, 32)

    def forward(self, x):
        user, item = self.users(x[:, 0]), self.items(x[:, 1])
        return self.head(torch.cat([user, item, user * item], 1))


class BothWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.LSTM(9, 32, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.cells(x)[0].mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind, start, width, hidden):
        super().__init__()
        self.start, self.head = start, nn.Linear(hidden, 10)
        self.cells = kind(width, hidden, batch_first=True)

    def forward(self, x):
        return self.head(self.cells(self.start(x))[0][:, -1])


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5000, 32), dense(32, 64)

    def forward(self, x):
        return self.head(self.table(x).mean(1))


class Encoder(nn.Module):
    def __init__(self, start, width, depth, dropout):
        super().__init__()
        self.start, self.head = start, nn.Linear(width, 10)
        options = {"dropout": dropout, "batch_first": True}
        layers = (nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(depth))
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        x = self.start(x)
        return self.head(self.layers(x.flatten(2).transpose(1, 2) if x.ndim == 4 else x).mean(1))


CASES = {
    "logistic": Case(lambda: dense(30), (30,), clients=50),
    "tabular": Case(lambda: dense(40, 64, 64, norm=True, dropout=0.1), (40,), clients=50),
    "wide": Case(lambda: dense(1024, 1024, 1024), (1024,)),
    "bag": Case(Bag, (20,), tokens=5000, clients=30),
    "gru": Case(lambda: Recurrent(nn.GRU, nn.Identity(), 8, 32), (24, 8), clients=20),
    "lstm": Case(lambda: Recurrent(nn.LSTM, nn.Embedding(90, 16), 16, 128), (40,), tokens=90),
    "text": Case(lambda: Encoder(nn.Embedding(1000, 64), 64, 2, 0.1), (24,), tokens=1000),
    "patches": Case(lambda: Encoder(nn.Conv2d(1, 32, 7, 7), 32, 2, 0.0), (1, 28, 28)),
    "signals": Case(signals, (6, 128), clients=20),
    "lenet": Case(lenet, (3, 32, 32)),
    "decoder": Case(decoder, (1, 32, 32)),
    "separable": Case(separable, (3, 32, 32), clients=8),
    "vgg": Case(vgg, (3, 32, 32), clients=6),
    "vgg9": Case(vgg9, (3, 32, 32), clients=4),
    "resnet18": Case(resnet18, (3, 32, 32), clients=4),
    "letters": Case(letters, (1, 28, 28)),
    "grouped": Case(grouped, (3, 32, 32), clients=8),
    "phrases": Case(Phrases, (40,), tokens=3000),
    "ratings": Case(Ratings, (2,), tokens=20_000, clients=20),
    "both-ways": Case(BothWays, (30, 9)),
}
PRETRAINED = {"pretrained": Case(pretrained, (3, 64, 64), clients=4)}
