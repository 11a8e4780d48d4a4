"""Turns each client's rows into a model's examples, the same way in training and afterwards.

docs/prediction.md has the format in which a run stores how.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar

from covey import Dataset, frame
from covey.core.errors import InputError, Refusal, RunError, option
from covey.data import ClientData, Codebook, FromTensorSlicesClientData, MissingCodes, with_rows
from covey.formats import Format
from covey.frame import Cohort, Columns, FileOptions, cells
from covey.frame.cells import key
from covey.queries import OPEN, Rows, View, ViewSpec, policy_of
from covey.tabular.inputs import features, profile
from covey.tabular.inputs.features import Category, Feature, Number
from covey.tabular.inputs.label import Amount, Classes, Label

if TYPE_CHECKING:  # it loads JAX, which `inspect` does without
    from covey.program import Run

Json = dict[str, Any]
Read = TypeVar("Read")

_KINDS = {"number": Number, "category": Category, "classes": Classes, "amount": Amount}
_MEMORY = 2**30  # bytes of examples that are kept; more are made again whenever they are needed


def _with_all_flags(model: Json) -> Json:
    """A model that lacks one of these flags was trained with its default. Earlier releases made
    even a private model's features from exact statistics, and such a run resumes with those."""
    defaults: Json = {"depth": None, "schema": None, "protect": "clients"}
    if model["flags"].get("epsilon") is not None and "private" not in model:
        defaults["exact_statistics"] = True
    return model | {"flags": defaults | model["flags"]}


MODEL = Format("covey table model", 2, dict, complete=_with_all_flags, error=RunError)


@dataclass(frozen=True)
class Preprocessing:
    """All of a model but its weights. `flags` are the options that a resumed run must repeat.

    `missing` has the codes for a missing value that count in only one of the model's columns.
    If all of it is `private`, that has the `epsilon` and `delta` that it took, at most. The
    features were chosen from the `candidates`, which are not stored.
    """

    flags: dict[str, Any]
    label: Label
    features: list[Feature]
    missing: dict[str, list[str]]
    private: dict[str, float] | None = None
    candidates: tuple[str, ...] = ()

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

    def fits(self, clients: ClientData) -> bool:
        """Whether the clients have its features, as numbers or as text."""
        types = frame.column_types(clients)
        return all(
            each.name in types
            and (types[each.name].dtype.kind == "U") == isinstance(each, Category)
            for each in self.features
        )

    def read_labelled(
        self, data: frame.Data, client: str | None, form: FileOptions, **options: Any
    ) -> Cohort:
        """The features and the label, typed as in training. `options` are those of `frame.read`."""
        columns = self._columns({self.label.name: self.label.numeric}, [])

        def read(form: FileOptions) -> Cohort:
            given = vars(form) | vars(columns) | options
            return frame.read(data, client=client, codes=self._codes, **given)

        return self._read(data, form, [], read)

    def read_features(self, data: frame.Data, form: FileOptions, keep: Sequence[str]) -> ClientData:
        """The features, typed as in training, and more columns to `keep`."""
        used = {key(feature.name) for feature in self.features}
        more = [name for name in dict.fromkeys(keep) if key(name) not in used]
        verbatim = more if frame.is_path(data) else []

        def read(form: FileOptions) -> ClientData:
            columns = self._columns({}, more)
            return frame.read_columns(data, None, form, columns, (), verbatim, self._codes)

        return self._read(data, form, more, read)

    def examples(self, clients: ClientData, with_ids: bool = False) -> ClientData:
        """See `Examples`."""
        return Examples(binned=self.binned, with_ids=with_ids, **self.settings).of(clients)

    @property
    def settings(self) -> Json:
        """The fields of `OfModel`."""
        return {
            "outcome": self.label.name,
            "columns": self.candidates or tuple(feature.name for feature in self.features),
            "label": tagged(self.label),
            "inputs": list(map(tagged, self.features)),
        }

    @property
    def binned(self) -> bool:
        return self.flags["model"] == "trees"

    @property
    def _codes(self) -> MissingCodes:
        return MissingCodes(self.flags["missing"] or (), self.missing)

    def _columns(self, also: dict[str, bool], more: list[str]) -> Columns:
        is_number = {each.name: isinstance(each, Number) for each in self.features} | also
        return Columns(
            select=[*is_number, *more],
            categorical=[name for name in is_number if not is_number[name]],
            numeric=[name for name in is_number if is_number[name]],
        )

    def _read(
        self,
        data: frame.Data,
        form: FileOptions,
        kept: list[str],
        read: Callable[[FileOptions], Read],
    ) -> Read:
        schema = form.schema or self.flags["schema"]
        if schema and not isinstance(data, ClientData):
            form = dataclasses.replace(form, schema=self._schema_with(schema, kept))
        if not frame.is_path(data) or form.columns or not self.flags["columns"]:
            return read(form)
        # The files of training had no header. This one may be like them, or have its own.
        failures = []
        for header in (self.flags["columns"], None):
            try:
                return read(dataclasses.replace(form, columns=header))
            except InputError as error:
                failures.append(error)
        if failures[0].args == failures[1].args:
            raise failures[0]
        raise InputError(
            f"The table cannot be read.\n  With the {option('columns')} of training: "
            f"{failures[0]}\n  With a header of its own: {failures[1]}"
        )

    def _schema_with(self, schema: Any, kept: list[str]) -> Any:
        """The schema with these columns as they are, and with the column that names the sites.
        An export has only the variables that its model uses."""
        trained, unused = self.flags["schema"], self.flags.get("unused", ())
        whole = Codebook.completed(schema, trained, unused).stored
        known = set(map(key, whole["variables"]))
        more = {name: {"type": "text"} for name in kept if key(name) not in known}
        by = {"client": self.flags["client"]} if self.flags["client"] else {}
        return by | whole | {"variables": whole["variables"] | more}


def tagged(part: Label | Feature) -> dict[str, Any]:
    kind = next(kind for kind, cls in _KINDS.items() if isinstance(part, cls))
    fields = {name: getattr(part, name) for name in part.__match_args__}
    return {"kind": kind} | {name: value for name, value in fields.items() if value is not None}


def untagged(stored: dict[str, Any]) -> Any:
    return _KINDS[stored["kind"]](**{name: stored[name] for name in stored if name != "kind"})


@dataclass(frozen=True, kw_only=True)
class OfLabel:
    """The fields of requests about the column `outcome`. The `label` made of it is learned."""

    outcome: str
    label: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.label and self.target.name != self.outcome:
            raise Refusal(f"The label is not made of {self.outcome!r}.")
        if self.label and not 1 <= self.target.width <= profile.MOST_CLASSES:
            raise Refusal("The model has more classes than a table's model can.")

    @functools.cached_property
    def target(self) -> Label:
        return untagged(self.label)

    def labelled(self, rows: Rows) -> Rows:
        is_known = cells.is_known(rows.columns[self.outcome])
        return rows if is_known.all() else rows.take(is_known)


@dataclass(frozen=True, kw_only=True)
class OfModel(OfLabel):
    """With the `inputs` that have been made of some of the `columns`."""

    columns: tuple[str, ...] = ()
    inputs: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not {feature.name for feature in self.features} <= set(self.columns):
            raise Refusal("The model has an input that is none of its columns.")
        if sum(feature.width for feature in self.features) > features.MOST_INPUTS:
            raise Refusal("The model has more inputs than a table's model can.")

    @functools.cached_property
    def features(self) -> list[Feature]:
        return list(map(untagged, self.inputs))


@dataclass(frozen=True)
class Labelled(View):
    """The rows that have a value in the column `label`. Infinity is none."""

    name = "tabular.labelled"
    label: str

    def derive(self, clients: ClientData) -> ClientData:
        return with_rows(clients, lambda columns: cells.is_known(columns[self.label]))


@dataclass(frozen=True, kw_only=True)
class Examples(OfModel, View):
    """An `x` and a `y` for each row that has a label, perhaps `with_ids`. Without a policy, the
    clients that have none are dropped."""

    name, learned = "tabular.examples", ("label", "inputs")
    binned: bool
    with_ids: bool = False

    def recipe(self, earlier: list[ViewSpec]) -> list[ViewSpec]:
        settings = {"label": self.label, "inputs": self.inputs, "binned": self.binned}
        return [*earlier, (self.name, settings)]

    def derive(self, clients: ClientData) -> ClientData:
        def encode(dataset: Dataset) -> Dataset:
            rows = self.labelled(Rows(dataset, OPEN))
            x = features.encode(self.features, rows.columns, self.binned)
            y = self.target.encode(rows.columns[self.outcome])
            return Dataset.from_tensor_slices(
                {"x": x, "y": y} | (rows.ids if self.with_ids else {})
            )

        ids, kept, room, is_open = [], {}, _MEMORY, policy_of(clients).is_open
        for client_id, dataset in zip(clients.client_ids, clients.datasets(), strict=True):
            examples = encode(dataset)
            if len(examples) or not is_open:
                ids.append(client_id)
                kept[client_id] = examples
                room -= examples.columns()["x"].nbytes
                if room < 0:
                    kept.clear()
        if kept:
            return FromTensorSlicesClientData(kept)
        lazy = ClientData.from_function(ids or clients.client_ids, clients.dataset)
        return lazy.preprocess(encode)
