"""Turns each client's rows into a model's examples, the same way in training and afterwards.

docs/command.md has the format in which a run stores how.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from covey import program
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, RunError, option, warn
from covey.data import ClientData, FromTensorSlicesClientData, digest
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import key, listed
from covey.tabular import features, reading, values
from covey.tabular.features import Category, Feature, Gaps, Number
from covey.tabular.label import UNKNOWN, Amount, Classes, Label
from covey.tabular.options import Columns, Format

_FORMAT, _VERSION = "covey table model", 1
_KINDS = {"number": Number, "category": Category, "classes": Classes, "amount": Amount}
_MEMORY = 2**30  # bytes of examples that are kept; more are made again whenever they are needed


@dataclass
class Counts:
    """What was found in making examples. `sizes`, `digests` and `labels` are by client."""

    sizes: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    labels: dict[str, dict[str, int]] = field(default_factory=dict)
    gaps: Gaps = field(default_factory=Gaps)
    unlabelled: int = 0
    unknown_class: int = 0
    unknown_names: set[str] = field(default_factory=set)

    @property
    def rows(self) -> int:
        return sum(self.sizes.values())


@dataclass(frozen=True)
class Preprocessing:
    """All of a model but its weights. `flags` are the options that a resumed run must repeat.

    `missing` has the codes for a missing value that count in only one of the model's columns.
    """

    flags: dict[str, Any]
    label: Label
    features: list[Feature]
    missing: dict[str, list[str]]

    def to_json(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "label": _tagged(self.label),
            "features": list(map(_tagged, self.features)),
        }
        parts |= {"missing": self.missing} if self.missing else {}
        return {"format": _FORMAT, "version": _VERSION, "flags": self.flags, **parts}

    @classmethod
    def of(cls, run: program.Run) -> Self:
        stored = run.settings.get("custom")
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise RunError(f"The run in {run.directory} was not made by `covey train`.")
        if (version := stored.get("version")) != _VERSION:
            raise RunError(f"The model in {run.directory} has version {version}. Upgrade covey.")
        try:
            features = list(map(_untagged, stored["features"]))
            label = _untagged(stored["label"])
            return cls(stored["flags"], label, features, stored.get("missing", {}))
        except (KeyError, TypeError) as error:
            raise RunError(f"The settings in {run.directory} are damaged: {error!r}.") from None

    def read(
        self, data: reading.Data, client: str | None, form: Format, *, label: bool, keep: list[str]
    ) -> ClientData:
        """The features, typed as in training, and perhaps the label and more columns to `keep`."""
        numeric = {feature.name: isinstance(feature, Number) for feature in self.features}
        numeric |= {self.label.name: self.label.numeric} if label else {}
        more = [name for name in dict.fromkeys(keep) if key(name) not in map(key, numeric)]
        columns = Columns(
            select=[*numeric, *more],
            categorical=[name for name in numeric if not numeric[name]],
            numeric=[name for name in numeric if numeric[name]],
        )
        codes = Codes(self.flags["missing"] or (), self.missing)
        if not reading.is_path(data):
            return reading.read(data, client, form, columns, codes=codes)
        # Where the files of training had no header, this one may be like them, or have its own.
        headers = [self.flags["columns"]] if self.flags["columns"] and not form.columns else []
        failures = []
        for header in (*headers, form.columns):
            try:
                written = dataclasses.replace(form, columns=header)
                return reading.read(data, client, written, columns, verbatim=more, codes=codes)
            except InputError as error:
                failures.append(error)
        if str(failures[0]) == str(failures[-1]):
            raise failures[0]
        raise InputError(
            f"{data} cannot be read.\n  With the {option('columns')} of training: {failures[0]}\n"
            f"  With a header of its own: {failures[1]}"
        )

    def encode(self, rows: Dataset, gaps: Gaps) -> Dataset:
        """An example for each row that has a label."""
        columns = values.labelled(rows, self.label.name).columns()
        x = features.encode(self.features, columns, gaps)
        return Dataset.from_tensor_slices(
            {"x": x, "y": self.label.encode(columns[self.label.name])}
        )

    def examples(self, clients: ClientData) -> tuple[ClientData | None, Counts]:
        """The examples of the clients that have some, or None if none has."""
        counts, kept, room = Counts(), {}, _MEMORY
        for client_id, rows in zip(clients.client_ids, clients.datasets(), strict=True):
            examples = self.encode(rows, counts.gaps)
            counts.unlabelled += len(rows) - len(examples)
            if not len(examples):
                continue
            counts.sizes[client_id], counts.digests[client_id] = len(examples), hashed(examples)
            x, y = examples.columns().values()
            if isinstance(self.label, Classes):
                if unknown := int(np.count_nonzero(y == UNKNOWN)):
                    counts.unknown_class += unknown
                    names, _ = values.categories(rows.columns()[self.label.name])
                    counts.unknown_names |= set(names) - {"", *self.label.classes}
                counts.labels[client_id] = self.label.count(y)
            kept[client_id] = examples
            if (room := room - x.nbytes) < 0:
                kept.clear()
        if not counts.sizes:
            return None, counts
        if kept:
            return FromTensorSlicesClientData(kept), counts
        some = ClientData.from_function(counts.sizes, clients.dataset)
        return some.preprocess(lambda rows: self.encode(rows, Gaps())), counts

    def warn_of_labels(self, unlabelled: int, test: Counts) -> None:
        if unlabelled:
            warn(f"Rows with no value for {self.label.name!r}, left out: {unlabelled:,}.")
        if test.unknown_class and isinstance(self.label, Classes):
            warn(
                f"Test rows of a class that no training row has, counted as wrong: "
                f"{test.unknown_class:,}. They have {listed(sorted(test.unknown_names), 5)}, and "
                f"the model knows {listed(self.label.classes, 10)}."
            )


def hashed(examples: Dataset) -> str:
    """The hash by which evaluation recognises the examples of training."""
    return digest.of_dataset(examples)[:16]


def _tagged(part: Label | Feature) -> dict[str, Any]:
    kind = next(kind for kind, cls in _KINDS.items() if isinstance(part, cls))
    return {"kind": kind, **dataclasses.asdict(part)}


def _untagged(stored: dict[str, Any]) -> Any:
    return _KINDS[stored["kind"]](**{name: stored[name] for name in stored if name != "kind"})
