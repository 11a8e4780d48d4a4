"""`covey train`: split, find the statistics, train, and test."""

import dataclasses
import functools
import math
import warnings
from pathlib import Path
from typing import Any

from covey import data, learning, program
from covey.cli import reading, terminal
from covey.cli.options import Budget, Columns, Format, Recipe, Target
from covey.cli.tabular import algorithms, examples, features, label, networks, profile, scoring
from covey.cli.tabular.table_model import TableModel
from covey.core.errors import InputError
from covey.data.readers.tables.names import listed
from covey.program.store import settings
from covey.program.store.folder import Folder

_UNPROTECTED = (
    "the preprocessing statistics stored with the model: means, deviations, categories, classes "
    "and fill-in values",
    "the batch size, epochs, rate and weight decay, which were chosen from the table's size",
    "the test results, and each client's id, size and label counts, here and in the report",
)


def train(
    path: Path,
    client: str | None,
    out: Path,
    recipe: Recipe,
    target: Target,
    budget: Budget,
    form: Format,
    columns: Columns,
) -> dict[str, Any]:
    algorithms.check(recipe, budget)
    flags = _lasting_flags(client, form, columns, recipe, target, budget)
    done = _rounds_done(out, flags)
    with terminal.progress_bar("Reading the table"):
        clients = reading.read(path, client, form, columns, needed=[recipe.label])
        train_rows, test_rows = _split(clients, recipe)
        model, left_out = _fit(train_rows, recipe.label, target, columns, flags)
        train_data, census = examples.prepare(model, train_rows)
        test_data, test_census = examples.prepare(model, test_rows)
    assert train_data is not None
    if test_data is None:
        raise InputError("No row with a label is left to test on. Raise --test-fraction.")
    if client is None and len(clients) == 1:
        warnings.warn(
            f"All rows belong to one client, {clients.client_ids[0]!r}, so nothing is federated. "
            "Name the column of client ids with --client, or give a folder with a file for each.",
            stacklevel=1,
        )
    scoring.warn_of_labels(model, census.unlabelled + test_census.unlabelled, test_census)

    chosen = algorithms.plan(recipe, model, list(census.sizes.values()))
    _warn_of_budget(budget, chosen)
    inputs = sum(feature.width for feature in model.features)
    layers = networks.initial_layers(recipe.model, inputs, model.label.width, recipe.seed)
    network = networks.model(layers, model.label, for_test=False)
    # The folder takes no file of ours until `program.train` has made it a run's.
    note_rows = functools.cache(lambda: scoring.note_trained_rows(out, census))
    run = program.train(
        algorithms.build(recipe, chosen, budget, network),
        train_data.preprocess(lambda rows: rows.batch(chosen.batch_size)),
        rounds=recipe.rounds,
        **algorithms.sampling(chosen, budget),
        seed=recipe.seed if budget.epsilon is None else None,  # private cohorts are a secret
        evaluate=learning.build_federated_evaluation(network),
        eval_data=scoring.batched(test_data),
        evaluate_every=min(math.ceil(chosen.clients / chosen.clients_per_round), 10),
        epsilon=budget.epsilon,
        delta=budget.delta,
        unprotected=_UNPROTECTED,
        directory=out,
        settings=model.to_json(),
        callback=lambda _: note_rows(),
    )
    note_rows()
    scores = scoring.score(model, run.weights, test_data)
    run.attach_evaluation(scores["overall"], scores["clients"])
    run.attach_data_summary(census.sizes, census.labels)
    _warn_of_result(run, scores["overall"], budget)
    return {
        "run": str(out),
        "rounds": len(run.history),
        "resumed_after": done,
        **scoring.about(model),
        "features": [feature.name for feature in model.features],
        "left_out": left_out,
        "rows": {
            "train": census.rows,
            "test": test_census.rows,
            "without_label": census.unlabelled + test_census.unlabelled,
        },
        **scoring.gap_counts(census.gaps, test_census.gaps),
        "settings": {key: flags[key] for key in ("model", "algorithm", "aggregator")}
        | dataclasses.asdict(chosen),
        **scores,
        "privacy": dataclasses.asdict(run.privacy) if run.privacy else False,
    }


def _lasting_flags(client: str | None, form: Format, *groups: Any) -> dict[str, Any]:
    flags = {"client": client, "columns": form.columns}
    flags |= {name: value for group in groups for name, value in vars(group).items()}
    if flags["epsilon"] is None:  # else the noise depends on them
        del flags["rounds"]
    return settings.as_json({name: None if value == [] else value for name, value in flags.items()})


def _rounds_done(out: Path, flags: dict[str, Any]) -> int:
    """Refuses other flags than the run's by their names, and before the table is read."""
    if not Folder(out).weights.exists():
        return 0
    run = program.open_run(out)
    stored, given = (
        {"--" + name.replace("_", "-"): value for name, value in each.items()}
        for each in (TableModel.of(run).flags, flags)
    )
    if changed := list(settings.differences(stored, given)):
        raise InputError(
            f"The run in {out} began with other flags: {'; '.join(changed)}. "
            "Repeat its flags, or train in another folder."
        )
    return run.weights_round


def _split(clients: data.ClientData, recipe: Recipe) -> tuple[data.ClientData, data.ClientData]:
    if any(len(rows) > 1 for rows in clients.datasets()):
        return data.split_within_clients(clients, recipe.test_fraction, seed=recipe.seed)
    if len(clients) == 1:
        raise InputError("The table has one row, which is too few to train and to test on.")
    warnings.warn("Every client has one row, so whole clients are held out.", stacklevel=1)
    return data.split_across_clients(clients, recipe.test_fraction, seed=recipe.seed)


def _fit(
    rows: data.ClientData, name: str, target: Target, columns: Columns, flags: dict[str, Any]
) -> tuple[TableModel, dict[str, str]]:
    """The statistics of the labelled training rows, and the columns that are of no use."""
    [name] = reading.spelled(rows, [name])
    predicted = label.choose(profile.of_label(rows, name), target)
    others = [column for column in reading.column_names(rows) if column != name]
    profiles = profile.of_columns(rows.preprocess(lambda r: examples.labelled(r, name)), others)
    chosen, left_out = features.choose(profiles, reading.asked_for(rows, columns))
    for why in dict.fromkeys(left_out.values()):
        which = listed((column for column in left_out if left_out[column] == why), 10)
        warnings.warn(f"Left out: {which} ({why}).", stacklevel=1)
    return TableModel(flags, predicted, chosen), left_out


def _warn_of_budget(budget: Budget, chosen: algorithms.Plan) -> None:
    if budget.delta is not None and budget.delta * chosen.clients >= 1:
        warnings.warn(
            f"With {chosen.clients:,} clients, --delta {budget.delta:g} allows for giving away "
            "some client's data whole. Make it far smaller than 1/clients.",
            stacklevel=1,
        )


def _warn_of_result(run: program.Run, overall: dict[str, Any], budget: Budget) -> None:
    if rejected := sum(record.get("rejected", 0) for record in run.history):
        warnings.warn(
            f"{rejected:,} updates were not finite, and were left out. Lower --learning-rate.",
            stacklevel=1,
        )
    if not scoring.beats_baseline(overall):
        cause = "The columns may say little about the label; or try other --rounds or --model."
        if budget.epsilon is not None:
            cause = "The noise hides whole clients, so it takes hundreds of them in a round."
        warnings.warn(f"The model is no better than the baseline. {cause}", stacklevel=1)
