"""All that a run needs, besides its weights, to use a table. docs/command.md has the format."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from covey import program
from covey.cli import reading
from covey.cli.options import Columns, Format
from covey.cli.tabular.features import Category, Feature, Number
from covey.cli.tabular.label import Amount, Classes, Label
from covey.cli.tabular.networks import Layers
from covey.core.errors import InputError
from covey.data import ClientData
from covey.data.readers.tables.names import key

_FORMAT, _VERSION = "covey table model", 1
_KINDS = {"number": Number, "category": Category, "classes": Classes, "amount": Amount}


@dataclass(frozen=True)
class TableModel:
    """`flags` are those of `covey train` that must stay the same when it resumes."""

    flags: dict[str, Any]
    label: Label
    features: list[Feature]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "flags": self.flags,
            "label": _tagged(self.label),
            "features": list(map(_tagged, self.features)),
        }

    @classmethod
    def of(cls, run: program.Run) -> Self:
        stored = run.settings.get("custom")
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise InputError(f"The run in {run.directory} was not made by `covey train`.")
        if (version := stored.get("version")) != _VERSION:
            raise InputError(f"The model in {run.directory} has version {version}. Upgrade covey.")
        try:
            features = list(map(_untagged, stored["features"]))
            return cls(stored["flags"], _untagged(stored["label"]), features)
        except (KeyError, TypeError) as error:
            raise InputError(f"The settings in {run.directory} are damaged: {error!r}.") from None

    def read(
        self, path: Path, client: str | None, form: Format, *, label: bool, text: list[str]
    ) -> ClientData:
        """The features, and perhaps the label and more columns of text, typed as in training."""
        numeric = {feature.name: isinstance(feature, Number) for feature in self.features}
        numeric |= {self.label.name: self.label.numeric} if label else {}
        more = [name for name in dict.fromkeys(text) if key(name) not in map(key, numeric)]
        columns = Columns(
            select=[*numeric, *more],
            categorical=[name for name in numeric if not numeric[name]],
            numeric=[name for name in numeric if numeric[name]],
            missing=self.flags["missing"],
        )
        if form.columns or not self.flags["columns"]:
            return reading.read(path, client, form, columns, verbatim=more)
        # The files of training had no header. This one may be like them, or have its own.
        failures = []
        for header in (self.flags["columns"], None):
            try:
                return reading.read(
                    path, client, dataclasses.replace(form, columns=header), columns, verbatim=more
                )
            except ValueError as error:
                failures.append(error)
        if str(failures[0]) == str(failures[1]):
            raise failures[0]
        raise InputError(
            f"{path} cannot be read.\n  With the --columns of training: {failures[0]}\n"
            f"  With a header of its own: {failures[1]}"
        )


def open_trained(directory: Path) -> tuple[program.Run, TableModel, Layers]:
    run = program.open_run(directory)
    model = TableModel.of(run)
    if run.weights is None:
        raise InputError(f"The run in {directory} has no weights yet. Repeat `covey train`.")
    return run, model, run.weights


def _tagged(part: Any) -> dict[str, Any]:
    kind = next(kind for kind, cls in _KINDS.items() if isinstance(part, cls))
    return {"kind": kind, **dataclasses.asdict(part)}


def _untagged(stored: dict[str, Any]) -> Any:
    return _KINDS[stored["kind"]](**{name: stored[name] for name in stored if name != "kind"})
