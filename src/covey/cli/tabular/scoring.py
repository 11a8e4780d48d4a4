"""Tests a model at the clients, and `covey evaluate`."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

from covey import data, learning
from covey.cli.options import Format, Task
from covey.cli.tabular import examples, networks
from covey.cli.tabular.features import Gaps, warn_of_unseen
from covey.cli.tabular.label import Classes
from covey.cli.tabular.table_model import TableModel, open_trained
from covey.core.errors import InputError
from covey.data.readers.tables.names import listed
from covey.program.store import records
from covey.program.store.folder import Folder

_NOTE = "trained_rows"


def evaluate(
    directory: Path, path: Path, client: str | None, form: Format, all_rows: bool
) -> dict[str, Any]:
    """Of a client that brings the very rows it trained on, only the others are scored."""
    run, model, layers = open_trained(directory)
    client = model.flags["client"] if client is None else client or None
    clients = model.read(path, client, form, label=True, text=[])
    first, second = data.split_within_clients(
        clients, model.flags["test_fraction"], seed=model.flags["seed"]
    )
    if (trained := Folder(directory).read_note(_NOTE).get("clients")) is None:
        trained = dict.fromkeys(clients.client_ids)  # anyone may have taken part
    unchanged = {}
    for client_id in filter(trained.__contains__, clients.client_ids):
        found = examples.fingerprint(examples.encode(model, first.dataset(client_id), Gaps()))
        unchanged[client_id] = found == trained[client_id]
    same, changed = any(unchanged.values()), [name for name in unchanged if not unchanged[name]]

    def rows_of(client_id: str) -> Any:
        return (second if unchanged.get(client_id) and not all_rows else clients).dataset(client_id)

    test, census = examples.prepare(
        model, data.ClientData.from_function(clients.client_ids, rows_of)
    )
    if test is None:
        raise InputError(f"{path} has no row with a label that the model was not trained on.")
    warn_of_labels(model, census.unlabelled, census)
    _warn_of_only_rest(model, census)
    warn_of_unseen(model.features, census.gaps)
    scored = "held-out" if same else "new"
    if changed:
        scored = "perhaps trained on"
        warnings.warn(
            f"The rows of {listed(changed, 5)} differ from the table of training, so all are "
            "scored. If the model was trained on some of them, the result is too good.",
            stacklevel=1,
        )
    if same and all_rows:
        scored = "trained on"
        warnings.warn(
            "The model was trained on most of these rows: the result is too good.", stacklevel=1
        )
    return {
        "run": str(directory),
        "rounds": run.weights_round,
        **about(model),
        "scored": scored,
        "rows": {"test": census.rows, "without_label": census.unlabelled},
        **gap_counts(census.gaps),
        **score(model, layers, test),
    }


def note_trained_rows(directory: Path, census: examples.Census) -> None:
    Folder(directory).write_note(_NOTE, {"clients": census.digests})


def batched(test: data.ClientData) -> data.ClientData:
    return test.preprocess(lambda rows: rows.batch(64))


def score(model: TableModel, layers: networks.Layers, test: data.ClientData) -> dict[str, Any]:
    evaluation = learning.build_federated_evaluation(
        networks.model(layers, model.label, for_test=True),
        metrics_aggregator=learning.finalize_per_client,
    )
    found = records.plain(evaluation(layers, batched(test).datasets())["eval"])
    return {**found, "clients": dict(zip(test.client_ids, found["clients"], strict=True))}


def beats_baseline(scores: dict[str, Any]) -> bool:
    if "rmse" in scores:
        return scores["rmse"] < scores["baseline_rmse"]
    # Where one class is rare, a useful model may rank well and still never predict it.
    return scores["accuracy"] > scores["baseline_accuracy"] or scores.get("auc", 0) > 0.7


def about(model: TableModel) -> dict[str, Any]:
    label = model.label
    if not isinstance(label, Classes):
        return {"label": label.name, "task": Task.NUMBERS.value, "baseline": label.mean}
    found = {"classes": label.classes, "baseline": label.classes[label.commonest]}
    return {"label": label.name, "task": Task.CLASSES.value, **found}


def gap_counts(*gaps: Gaps) -> dict[str, dict[str, int]]:
    return {
        "missing_cells": dict(sum((each.missing for each in gaps), Counter[str]())),
        "unseen_cells": dict(sum((each.unseen for each in gaps), Counter[str]())),
    }


def _warn_of_only_rest(model: TableModel, test: examples.Census) -> None:
    """Against the rest no class is unknown, so another spelling shows only in this way."""
    label = model.label
    if not (isinstance(label, Classes) and label.rest):
        return
    one, rest = label.classes
    if not any(one in counts for counts in test.labels.values()):
        warnings.warn(
            f"The label {label.name!r} is never {one!r} in these rows, so all count as {rest!r}. "
            "Check that it is written as in training.",
            stacklevel=1,
        )


def warn_of_labels(model: TableModel, unlabelled: int, test: examples.Census) -> None:
    if unlabelled:
        warnings.warn(
            f"Rows with no value for {model.label.name!r}, left out: {unlabelled:,}.", stacklevel=1
        )
    if test.unknown_class and isinstance(model.label, Classes):
        warnings.warn(
            f"Test rows of a class that no training row has, counted as wrong: "
            f"{test.unknown_class:,}. They have {listed(sorted(test.unknown_names), 5)}, and the "
            f"model knows {listed(model.label.classes, 10)}.",
            stacklevel=1,
        )
