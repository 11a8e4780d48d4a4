"""Turns each client's rows into a model's examples, at that client."""

from dataclasses import dataclass, field

import numpy as np

from covey.cli.tabular import features, values
from covey.cli.tabular.label import UNKNOWN, Classes
from covey.cli.tabular.table_model import TableModel
from covey.core.datasets.dataset import Dataset
from covey.data import ClientData, FromTensorSlicesClientData, digest

_MEMORY = 2**30  # bytes of examples that are kept; more are made again whenever they are needed


@dataclass
class Census:
    """By client: `digests` tell its examples from others, and `labels` counts each class."""

    sizes: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    labels: dict[str, dict[str, int]] = field(default_factory=dict)
    gaps: features.Gaps = field(default_factory=features.Gaps)
    unlabelled: int = 0
    unknown_class: int = 0
    unknown_names: set[str] = field(default_factory=set)

    @property
    def rows(self) -> int:
        return sum(self.sizes.values())


def labelled(rows: Dataset, label: str) -> Dataset:
    known = values.present(rows.columns()[label])
    return rows if known.all() else rows._select(np.flatnonzero(known))


def encode(model: TableModel, rows: Dataset, gaps: features.Gaps) -> Dataset:
    columns = labelled(rows, model.label.name).columns()
    x = features.encode(model.features, columns, gaps)
    return Dataset.from_tensor_slices({"x": x, "y": model.label.encode(columns[model.label.name])})


def fingerprint(examples: Dataset) -> str:
    return digest.of_dataset(examples)[:16]


def prepare(model: TableModel, clients: ClientData) -> tuple[ClientData | None, Census]:
    """The examples of the clients that have some, or None if none has."""
    census, kept, room = Census(), {}, _MEMORY
    for client_id, rows in zip(clients.client_ids, clients.datasets(), strict=True):
        examples = encode(model, rows, census.gaps)
        census.unlabelled += len(rows) - len(examples)
        if not len(examples):
            continue
        census.sizes[client_id], census.digests[client_id] = len(examples), fingerprint(examples)
        x, y = examples.columns().values()
        if isinstance(model.label, Classes):
            if unknown := int(np.count_nonzero(y == UNKNOWN)):
                census.unknown_class += unknown
                names, _ = values.categories(rows.columns()[model.label.name])
                census.unknown_names |= set(names) - {"", *model.label.classes}
            census.labels[client_id] = model.label.count(y)
        kept[client_id] = examples
        if (room := room - x.nbytes) < 0:
            kept.clear()
    if not census.sizes:
        return None, census
    if kept:
        return FromTensorSlicesClientData(kept), census
    some = ClientData.from_function(census.sizes, clients.dataset)
    return some.preprocess(lambda rows: encode(model, rows, features.Gaps())), census
