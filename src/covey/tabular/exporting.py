"""A model as one safetensors file, which holds only what prediction needs.

docs/prediction.md has the format.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from covey import program
from covey.core.errors import ExistingFileError, RunError
from covey.formats import Format, files
from covey.frame.cells import key
from covey.program.store import layout, tensor_file
from covey.tabular.inputs import features
from covey.tabular.inputs.preprocessing import MODEL, Json, Preprocessing
from covey.tabular.training import networks

_EXPORT = Format("covey exported model", 1, dict, cure="Export it again.", error=RunError)
_READING = ("model", "client", "columns", "missing")  # the flags that a later table is read by


def write(path: Path, run: program.Run, steps: Preprocessing, notes: Mapping[str, Json]) -> None:
    if run.privacy and not steps.private:
        raise RunError(
            "The guarantee of this run covers only its weights, and not the classes, levels and "
            "means that go with them. Train it again in a new folder."
        )
    if path.exists() and not _is_export(path):
        raise ExistingFileError(f"{path} exists, and is no exported model. Choose another name.")
    flags = {name: steps.flags[name] for name in _READING} | {"test_fraction": 0, "seed": 0}
    schema = steps.flags["schema"]
    if schema:
        kept = _only(schema, {key(each.name) for each in (steps.label, *steps.features)})
        unused = [name for name in schema["variables"] if name not in kept["variables"]]
        flags = {**flags, "schema": kept, "unused": unused}
    header = _EXPORT.to_json({"rounds": run.weights_round})
    header |= {"tree": layout.describe(run.weights), "privacy": run.settings.get("exported")}
    if run.privacy:  # what was spent, to the last digit, would tell the number of clients
        budget = {name: steps.flags[name] for name in ("epsilon", "delta")}
        header["privacy"] = budget | {"neighbours": run.privacy.neighbours}
        steps = dataclasses.replace(steps, private=budget)
    elif not steps.private:
        header["notes"] = {name: notes[name] for name in ("classes", "ranges")}
    header["model"] = dataclasses.replace(steps, flags=flags).to_json()
    files.write(path, tensor_file.dump(layout.Layout(run.weights).take_apart(run.weights), header))


def read(path: Path) -> tuple[program.Run, Mapping[str, Json]]:
    """A run that has only weights and settings, and the notes."""
    try:
        values, stored = tensor_file.load(path.read_bytes())
    except ValueError:
        stored = None
    if not _EXPORT.claims(stored):
        raise RunError(f"{path} is neither a run's folder nor a file of `covey export`.")
    header = _EXPORT.from_json(stored, path)
    with _EXPORT.reading(path):
        MODEL.from_json(header["model"], path)
        run = program.Run(
            weights=layout.fill(header["tree"], values),
            weights_round=header["rounds"],
            settings={"custom": header["model"], "exported": header["privacy"]},
            history=[],
            **dict.fromkeys(("state", "stopped", "privacy", "directory")),  # type: ignore[arg-type]
        )
        _try_out(Preprocessing.of(run), run.weights)
    return run, header.get("notes", {})


def _try_out(steps: Preprocessing, weights: Any) -> None:
    """Predicts for a row of missing values, which fails unless the parts fit together."""
    blank = {features.Number: np.full(1, np.nan), features.Category: pa.array([""])}
    row = {feature.name: blank[type(feature)] for feature in steps.features}
    inputs = features.encode(steps.features, row, steps.binned)
    networks.output(weights, inputs, steps.label).reshape(1, steps.label.width)


def _is_export(path: Path) -> bool:
    try:
        return bool(read(path))
    except RunError:
        return False


def _only(schema: Json, used: set[str]) -> Json:
    """The schema of these variables, and of the dates that they lie between."""
    kept = {name: entry for name, entry in schema["variables"].items() if key(name) in used}
    kept |= {end: schema["variables"][end] for v in kept.values() for end in v.get("between", ())}
    sites = schema.get("sites", {}).items()
    by_site = {
        site: {name: entries[name] for name in kept if name in entries} for site, entries in sites
    }
    return schema | {"variables": kept, "sites": by_site}
