"""Models to which nothing in covey was fitted or tuned. One that is used so moves to the suite."""

from suite_models import Case, dense
from torch import nn


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.start, self.head = nn.Linear(100, 256), nn.Linear(256, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU(), nn.Dropout(0.2))
            for _ in range(3)
        )

    def forward(self, x):
        x = self.start(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.cells = nn.Embedding(2000, 48), nn.GRU(48, 96, batch_first=True)
        self.score, self.head = nn.Linear(96, 1), nn.Linear(96, 10)

    def forward(self, x):
        states = self.cells(self.table(x))[0]
        return self.head((self.score(states).softmax(1) * states).sum(1))


def heartbeats():
    def layer(before, after):
        convolution = nn.Conv1d(before, after, 5, padding=2)
        return nn.Sequential(convolution, nn.BatchNorm1d(after), nn.ReLU(), nn.MaxPool1d(2))

    return nn.Sequential(layer(1, 16), layer(16, 32), layer(32, 32), nn.Flatten(), dense(736, 64))


def pictures():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), dense(1024, 64)),
    )


def digits():
    return nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), dense(320, 50, dropout=0.5)),
    )


FRESH = {
    "deep": Case(Deep, (100,), clients=30),
    "attentive": Case(Attentive, (30,), tokens=2000),
    "heartbeats": Case(heartbeats, (1, 187), clients=20),
    "pictures": Case(pictures, (3, 32, 32)),
    "digits": Case(digits, (1, 28, 28), clients=20),
}
