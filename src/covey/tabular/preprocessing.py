"""Turns each client's rows into a model's examples, the same way in training and afterwards.

docs/command.md has the format in which a run stores how.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from covey import Type, analytics, formats
from covey.analytics.query import apply
from covey.core.datasets.dataset import Dataset
from covey.core.errors import InputError, Refusal, RunError, option, warn
from covey.data import ClientData, FromTensorSlicesClientData, digest, split_within_clients
from covey.data.built_ins import Measure, by_client, summed, view
from covey.data.readers.tables.codebook import Codebook, at_site, content
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import key, listed
from covey.data.remote import MIN_ROWS, RemoteClients
from covey.frame.options import Columns, Format
from covey.tabular import features, profile, reading, values
from covey.tabular.features import Category, Feature, Gaps, Number
from covey.tabular.label import UNKNOWN, Amount, Classes, Label

if TYPE_CHECKING:  # it loads JAX, which `inspect` does without
    from covey.program import Run

Json = dict[str, Any]

_KINDS = {"number": Number, "category": Category, "classes": Classes, "amount": Amount}
_MEMORY = 2**30  # bytes of examples that are kept; more are made again whenever they are needed


def _with_all_flags(model: Json) -> Json:
    """A model that lacks one of these flags was trained with its default."""
    defaults = {"depth": None, "schema": None, "protect": "clients"}
    return model | {"flags": defaults | model["flags"]}


MODEL = formats.Format("covey table model", 2, dict, complete=_with_all_flags, error=RunError)


@dataclass
class Counts:
    """All clients' `rows` that have a label: by class, and with what had to be filled in."""

    rows: int
    unlabelled: int
    unknown_class: int
    classes: dict[str, int]
    gaps: Gaps
    total: float = 0.0  # of the standardised labels, if they are numbers


@dataclass(frozen=True)
class Preprocessing:
    """All of a model but its weights. `flags` are the options that a resumed run must repeat.

    `missing` has the codes for a missing value that count in only one of the model's columns.
    If all of it is `private`, that has the `epsilon` and `delta` that it took, at most.
    """

    flags: dict[str, Any]
    label: Label
    features: list[Feature]
    missing: dict[str, list[str]]
    private: dict[str, float] | None = None

    def to_json(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "label": tagged(self.label),
            "features": list(map(tagged, self.features)),
        }
        parts |= {"missing": self.missing} if self.missing else {}
        parts |= {"private": self.private} if self.private else {}
        return MODEL.to_json({"flags": self.flags, **parts})

    @classmethod
    def of(cls, run: "Run") -> Self:
        if not MODEL.claims(run.settings.get("custom")):
            raise RunError(f"The run in {run.directory} was not made by `covey train`.")
        source = f"The model in {run.directory or 'the file'}"
        stored = MODEL.from_json(run.settings["custom"], source)
        with MODEL.reading(source):
            features = list(map(untagged, stored["features"]))
            label = untagged(stored["label"])
        return cls(
            stored["flags"], label, features, stored.get("missing", {}), stored.get("private")
        )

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
        if not isinstance(data, ClientData) and (schema := form.schema or self.flags.get("schema")):
            form = dataclasses.replace(form, schema=self._with(schema, more))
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

    def _with(self, schema: Any, kept: list[str]) -> Any:
        """The schema with these columns as they are, and with the column that names the sites.
        A site's own file, which has only its entries, adds to the schema of training."""
        given, trained = content(schema), self.flags.get("schema")
        sites = given.get("sites")
        if trained and "variables" not in given and isinstance(sites, dict) and len(sites) == 1:
            ((site, own),) = sites.items()
            if isinstance(own, dict):  # an export has only the variables that its model uses
                own = {name: own[name] for name in own if name not in self.flags.get("unused", ())}
            schema = at_site(trained, given | {"sites": {site: own}}, site)
        whole = Codebook.of(schema).stored
        known = set(map(key, whole["variables"]))
        more = {name: {"type": "text"} for name in kept if key(name) not in known}
        by = {"client": self.flags["client"]} if self.flags["client"] else {}
        return by | whole | {"variables": whole["variables"] | more}

    def examples(self, clients: ClientData) -> ClientData:
        """An example for each row that has a label. A simulation drops clients that have none."""
        inputs = list(map(tagged, self.features))
        return _examples(clients, label=tagged(self.label), inputs=inputs, binned=self.binned)

    @property
    def binned(self) -> bool:
        return self.flags["model"] == "trees"

    def knowing(self, counts: Counts) -> Self:
        """These steps with a baseline. A private model holds none, so takes that of these rows."""
        label = self.label
        if isinstance(label, Classes) and label.commonest is None:
            commonest = int(np.argmax(list(counts.classes.values())))
            label = dataclasses.replace(label, commonest=commonest)
        elif isinstance(label, Amount) and self.private:
            label = dataclasses.replace(label, offset=counts.total / counts.rows)
        return dataclasses.replace(self, label=label)

    @property
    def split(self) -> Json:
        """The keywords of `split_within_clients` that hold out the rows to test on."""
        return {name: self.flags[name] for name in ("test_fraction", "seed")}

    def training_marks(self, clients: ClientData) -> dict[str, str]:
        """The `marks` of what these clients, as `read` gives them, would train on."""
        if self.flags["test_fraction"]:
            clients = split_within_clients(clients, **self.split)[0]
        return marks(self.examples(clients))

    def warn_of_labels(self, unlabelled: int, test: Counts, rows: ClientData) -> None:
        if unlabelled:
            warn(f"Rows with no value for {self.label.name!r}, left out: {unlabelled:,}.")
        if test.unknown_class and isinstance(self.label, Classes):
            names = profile.of_label(rows, self.label.name).categories.keys() - self.label.classes
            rare = self.private or reading.withheld(rows)
            which = "too few training rows have" if rare else "no training row has"
            warn(
                f"Test rows of a class that {which}, counted as wrong: "
                f"{test.unknown_class:,}. They have {listed(sorted(names), 5) or 'rare values'}, "
                f"and the model knows {listed(self.label.classes, 10)}."
            )


def count(clients: ClientData, label: Label, inputs: Sequence[Feature] = ()) -> Counts:
    found, cells, total = _counts(clients, label=tagged(label), inputs=list(map(tagged, inputs)))
    rows, unlabelled, unknown, *classes = found.tolist()
    (gaps := Gaps()).add(inputs, cells)
    by_class = dict(zip(label.classes, classes, strict=True))
    return Counts(rows, unlabelled, unknown, by_class, gaps, float(total))


def held(clients: ClientData, label: Label | None) -> dict[str, dict[str, Any]]:
    """Each client's number of `rows`, of `examples`, and its `labels` or their `mean`, as far as
    it has any and may tell."""
    if not reading.by_client_allowed(clients):
        return {name: {} for name in clients.client_ids}
    return _held(clients, label=label and tagged(label))


def marks(examples: ClientData) -> dict[str, str]:
    """Each client's hash, by which evaluation recognises the examples of training."""
    if isinstance(examples, RemoteClients):
        return examples._marks()

    def hashes(data: Any) -> Any:
        return apply("hash", lambda rows: digest.of_dataset(rows)[:16], "str", data)

    return dict(zip(examples.client_ids, analytics.ask(examples, hashes, list), strict=True))


def tagged(part: Label | Feature) -> dict[str, Any]:
    kind = next(kind for kind, cls in _KINDS.items() if isinstance(part, cls))
    fields = {name: getattr(part, name) for name in part.__match_args__}
    return {"kind": kind} | {name: value for name, value in fields.items() if value is not None}


def untagged(stored: dict[str, Any]) -> Any:
    return _KINDS[stored["kind"]](**{name: stored[name] for name in stored if name != "kind"})


def _parts(label: Json, inputs: list[Json]) -> tuple[Label, list[Feature]]:
    target, made = untagged(label), list(map(untagged, inputs))
    if sum(f.width for f in made) > features.MOST_INPUTS or target.width > profile.MOST_CLASSES:
        raise Refusal("The model has more inputs or classes than a table's model can.")
    return target, made


@view("tabular.examples")
def _examples(clients: ClientData, *, label: Json, inputs: list[Json], binned: bool) -> ClientData:
    target, made = _parts(label, inputs)

    def encode(rows: Dataset) -> Dataset:
        columns = values.labelled(rows, target.name).columns()
        x, y = features.encode(made, columns, binned), target.encode(columns[target.name])
        return Dataset.from_tensor_slices({"x": x, "y": y})

    ids, kept, room = [], {}, _MEMORY
    for client_id, rows in zip(clients.client_ids, clients.datasets(), strict=True):
        if len(examples := encode(rows)):
            ids.append(client_id)
            kept[client_id] = examples
            if (room := room - examples.columns()["x"].nbytes) < 0:
                kept.clear()
    if kept:
        return FromTensorSlicesClientData(kept)
    return ClientData.from_function(ids or clients.client_ids, clients.dataset).preprocess(encode)


@summed("tabular.counts", additive=True)
def _counts(element: Type, *, label: Json, inputs: list[Json]) -> Measure:
    target, made = _parts(label, inputs)

    def measure(rows: Dataset) -> tuple[Any, ...]:
        columns = values.labelled(rows, target.name).columns()
        y = target.encode(columns[target.name])
        classes = np.bincount(y - UNKNOWN, minlength=1 + target.width) if target.classes else [0]
        found = np.array([len(y), len(rows) - len(y), *classes], np.int64)
        return found, features.tally(made, columns), np.sum(y * (not target.classes), dtype=float)

    return measure


@by_client("tabular.held")
def _held(element: Type, *, label: Json | None) -> Measure:
    target = None if label is None else _parts(label, [])[0]

    def measure(rows: Dataset) -> Json:
        least = MIN_ROWS.get()
        found: Json = {} if 0 < len(rows) < least else {"rows": len(rows)}
        y = () if target is None else values.labelled(rows, target.name).columns()[target.name]
        if len(y) < max(least, 1):
            return found
        found["examples"] = len(y)
        if not isinstance(target, Classes):
            return found | {"mean": float(np.mean(y))}
        counts = np.bincount((classes := target.encode(y)) - UNKNOWN)
        if counts[counts > 0].min() < least:  # with the others, its total would give it away
            return found
        return found | {"labels": target.count(classes)}

    return measure
