"""Training: splits the rows, finds the preprocessing, runs the rounds, and tests the model."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from covey import Type, program, runtime
from covey.core.errors import InputError, Refusal, RunError, option, warn
from covey.data import ClientData, split_across_clients, split_within_clients
from covey.data.built_ins import Measure, summed, view
from covey.data.readers.tables.codebook import Codebook
from covey.data.readers.tables.missing import Codes
from covey.data.remote import RemoteClients
from covey.formats import records
from covey.frame.options import Columns, Format, Options, with_keywords
from covey.learning.kit.privacy import require_original_rows
from covey.program.accounting import method_for
from covey.program.report.model_sections import without_ids
from covey.program.store import settings
from covey.program.store.folder import Folder
from covey.report.terminal import progress_bar
from covey.tabular import (
    algorithms,
    bins,
    comparing,
    features,
    label,
    networks,
    private,
    private_rows,
    profile,
    reading,
    scoring,
    trees,
    validation,
    values,
)
from covey.tabular.model import Model
from covey.tabular.options import Decision, Protection, Recipe, Target
from covey.tabular.preprocessing import MODEL, Counts, Preprocessing, count, held, marks
from covey.tabular.results import Training

_UNPROTECTED = (
    "the preprocessing statistics stored with the model: means, deviations, categories, classes "
    "and fill-in values",
    "the batch size, epochs, rate and weight decay, which were chosen from the table's size",
    "the test results, and each client's size and label counts, here and in the report",
)


@with_keywords
def train(
    data: reading.Data,
    *,
    client: str | None = None,
    out: str | os.PathLike[str] | None = None,
    recipe: Recipe,
    target: Target,
    budget: Protection,
    form: Format,
    columns: Columns,
    rule: Decision,
    leave_one_out: bool = False,
    ray: str | None = None,
    progress: bool = False,
) -> Model:
    """Trains a model of the column `label` from the others, and tests it on held-out rows.

    `data` is clients, sites, or a table as `read_table` takes it, with ids in the column `client`.
    With `leave_one_out` it trains on all rows, and each client tests a model trained without it.
    With a folder `out` the model is stored, and the same call resumes. `progress` shows bars on a
    terminal. The other keywords are the flags of `covey train`, which docs/command.md explains.
    """
    algorithms.check(recipe, budget)
    if isinstance(data, RemoteClients):
        algorithms.check_at_sites(recipe, budget, data)
        if ray is not None:
            raise Refusal(f"Sites work on their own machines. Leave out {option('ray')}.")
    elif isinstance(data, ClientData) and budget.protect == "rows":
        for dataset in data.datasets():
            require_original_rows(dataset)
    if leave_one_out:
        recipe = validation.checked(recipe, budget, data)
    origin: dict[str, Any] = {"client": client, "columns": form.columns}
    codes = Codes.parse(columns.missing or ())
    if isinstance(data, ClientData):  # later tables must be read as these clients were
        origin = {name: data._read_with.get(name) for name in origin}
        missing = [*data._read_with.get("missing", ()), *(columns.missing or ())]
        columns.missing = missing or None
        codes = dataclasses.replace(Codes.parse(missing), unchecked=codes.unchecked)
    schema = reading.schema_of(data) if isinstance(data, ClientData) else form.schema
    origin["schema"] = schema and Codebook.of(schema).stored
    flags = _lasting(origin, columns, recipe, target, budget)
    done, stored = (0, None) if out is None else _begun(Path(out), flags)
    # A run from before the preprocessing was private goes on as it began.
    covered = budget.epsilon is not None and not (stored and not stored.private)
    with contextlib.nullcontext() if ray is None else runtime.ray(ray):
        with progress_bar("Reading the table") if progress else contextlib.nullcontext():
            clients = reading.read(data, client, form, columns, [recipe.label], codes=codes)
            hidden = covered and budget.protect == "clients"
            train_rows, test_rows = _split(clients, recipe, hidden)
            name = reading.spelled(reading.column_types(clients), recipe.label)
            agreed, wanted = reading.variables(clients), reading.asked_for(clients, columns)
            wanted |= {feature.name for feature in stored.features} if stored else set()
            notes: dict[str, dict[str, Any]] = {}
            if covered and stored:  # its noise cannot be drawn again
                why = Folder(out or "").read_note("results").get("left_out", {})
                found = private.Prepared(stored.label, stored.features, why, stored.private)
            elif covered:
                rows = _labelled(train_rows, label=name)
                found = private.prepare(rows, name, agreed, wanted, target, budget)
            else:
                column = profile.of_label(train_rows, name)
                found, notes["ranges"] = _prepare(
                    train_rows, column, agreed, wanted, target, recipe
                )
                if isinstance(found.label, label.Classes):
                    notes["classes"] = found.label.spelling(
                        column, _label_type(data, clients, name)
                    )
            predicted, inputs = found.label, found.features
            positive = scoring.positive_of(predicted, rule)
            used = [name, *(feature.name for feature in inputs)]
            own_codes = _own_codes(clients, codes, used)
            steps = Preprocessing(flags, predicted, inputs, own_codes, found.spent)
            counts, train_data = count(train_rows, predicted, inputs), steps.examples(train_rows)
            test_counts, test_data = Counts(0, 0, 0, {}, features.Gaps()), None
            if test_rows is not None:
                test_counts = count(test_rows, predicted, inputs)
                test_data = steps.examples(test_rows)
        if test_rows is not None and not test_counts.rows:
            raise InputError(
                f"No row with a label is left to test on. Raise {option('test_fraction')}."
            )
        if origin["client"] is None and len(clients) == 1:
            warn(
                f"All rows belong to one client, {clients.client_ids[0]!r}, so nothing is "
                f"federated. Name the column of client ids with {option('client')}, or give a "
                "folder with a file for each."
            )
        unlabelled = counts.unlabelled + test_counts.unlabelled
        steps.warn_of_labels(unlabelled, test_counts, test_rows or train_rows)
        if isinstance(predicted, label.Classes):
            _check_classes(clients, predicted, counts, covered)
        notes["trained_rows"] = {"clients": _marks(data, steps, train_data)}
        fit = _Fit(steps, recipe, budget, counts, train_data, len(clients))
        models = validation.without_each(train_data, fit.weights) if leave_one_out else []
        run = fit.run(train_data, test_data, out, notes, progress)
        tested = steps.knowing(counts)
        scores = scoring.score(models or [run.weights], tested, test_data or train_data, rule)
        scores = without_ids(scores, run)
        if recipe.model == "linear":
            scores["coefficients"] = scoring.coefficients(run.weights, steps, positive)
        elif recipe.model == "trees":
            gains = np.bincount(run.weights["column"], run.weights["gain"], len(inputs))
            scores["importances"] = scoring.shares(steps, gains)
        if out is not None:
            run.attach_evaluation(scores["overall"], scores["clients"])
            _attach_sizes(run, held(train_rows, predicted), counts.rows)
            if withheld := reading.withheld(clients):
                Folder(out).write_note("sites", withheld)
    _warn_of_result(run, scores, budget)
    model = Model(run, notes)
    model.results = Training(
        run=out and str(out),
        rounds=len(run.history),
        resumed_after=done,
        **tested.label.about(),
        features=model.features,
        left_out=found.left_out,
        rows={"train": counts.rows, "test": test_counts.rows, "without_label": unlabelled},
        **features.filled_in(counts.gaps, test_counts.gaps),
        settings={key: flags[key] for key in ("model", "algorithm", "aggregator")} | fit.settings,
        scored="held-out" if test_data else "left out" if leave_one_out else "trained on",
        **scores,
        privacy=private.guarantee(run.privacy, steps.private) if run.privacy else False,
        **reading.withheld(clients),
    )
    if out is not None:
        kept = {k: v for k, v in model.results.items() if k not in ("run", "resumed_after")}
        Folder(out).write_note("results", records.strict(records.plain(kept)))
    return model


class _Fit:
    """The process for these examples, and how to run it."""

    def __init__(
        self,
        steps: Preprocessing,
        recipe: Recipe,
        budget: Protection,
        counts: Counts,
        data: ClientData,
        clients: int,
    ) -> None:
        self._steps, self._recipe = steps, recipe
        self._budget = budget = private.remaining(budget, steps.private)
        self._at_sites = isinstance(data, RemoteClients)
        self._plan: algorithms.Plan | private_rows.Plan | trees.Boosting
        if steps.binned:
            self._plan = algorithms.boosting(recipe, steps, counts, data)
            self.settings = {"clients": len(data), **self._plan.settings, "aggregator": "sum"}
        elif budget.protect == "rows":
            self._plan = private_rows.plan(recipe, budget, steps, len(data), counts.rows)
            self.settings = vars(self._plan) | {"algorithm": "dp-sgd"}
        else:
            sizes = clients, clients, clients * private.USUAL_ROWS
            if not steps.private:
                holders = int(_holders(data)[0]) if self._at_sites else len(data)
                sizes = len(data), holders, counts.rows
            self._plan = algorithms.plan(recipe, budget, steps, *sizes)
            self.settings = vars(self._plan)

    def weights(self, train_data: ClientData) -> Any:
        return self.run(train_data, None, None, {}, False).weights

    def run(
        self,
        train_data: ClientData,
        test_data: ClientData | None,
        out: str | os.PathLike[str] | None,
        notes: dict[str, dict[str, Any]],
        progress: bool,
    ) -> program.Run:
        recipe, budget, plan, spent = self._recipe, self._budget, self._plan, self._steps.private

        @functools.cache  # the folder takes no file of ours until `program.train` has claimed it
        def write_notes() -> None:
            if out is not None:
                for name, note in notes.items():
                    Folder(out).write_note(name, note)

        how: dict[str, Any] = {"process": plan, "data": train_data}
        network = networks.described(self._steps)
        if isinstance(plan, private_rows.Plan):  # no round is evaluated: that would be exact
            how = algorithms.sampling(plan, budget, len(train_data))
            how["data"] = networks.batched(_with_quorum(train_data))
            how["process"] = private_rows.process(
                network=network, plan=vars(plan), rounds=recipe.rounds
            )
        elif isinstance(plan, algorithms.Plan):
            how = algorithms.sampling(plan, budget, len(train_data))
            how["data"] = networks.batched(_with_quorum(train_data), size=plan.batch_size)
            how["process"] = algorithms.build(
                recipe, plan, budget, network, method_for(out), self._at_sites
            )
            if test_data is not None:
                how["evaluate"] = networks.evaluation(network=network)
                how["eval_data"] = networks.batched(_with_quorum(test_data))
                how["evaluate_every"] = self._evaluate_every(plan, out)
        run = program.train(
            **how,
            rounds=recipe.rounds,
            seed=recipe.seed if budget.epsilon is None else None,  # private cohorts are a secret
            epsilon=budget.epsilon,
            delta=budget.delta,
            unprotected=private.unprotected(spent) if spent else _UNPROTECTED,
            directory=out,
            settings=self._steps.to_json(),
            callback=lambda _: write_notes(),
            progress=progress,
        )
        write_notes()
        return run

    def _evaluate_every(self, plan: algorithms.Plan, out: str | os.PathLike[str] | None) -> int:
        """For the learning curve. At sites an evaluation takes as many requests as a round."""
        if out is not None and Folder(out).has_begun():
            return Folder(out).settings()["evaluation"]["evaluate_every"]
        return 10 if self._at_sites else min(math.ceil(plan.clients / plan.clients_per_round), 10)


def _with_quorum(clients: ClientData) -> ClientData:
    """Unlike the statistics, a round of a network can do with the study's quorum."""
    return clients._changed(_all_needed=False) if isinstance(clients, RemoteClients) else clients


def _marks(data: reading.Data, steps: Preprocessing, train_data: ClientData) -> dict[str, str]:
    if not isinstance(data, RemoteClients):
        return marks(train_data)
    # A site's hash covers how the rows were derived, so they are derived as `evaluate` will.
    with warnings.catch_warnings(action="ignore"):
        sites = data._only(train_data.client_ids)
        return steps.training_marks(steps.read(sites, None, Format(), label=True, keep=[]))


def _attach_sizes(run: program.Run, each: dict[str, dict[str, Any]], rows: int) -> None:
    """The report adds the clients up, so it gets all of their sizes or labels, or none."""
    sizes = {name: own["examples"] for name, own in each.items() if "examples" in own}
    labels = {name: own["labels"] for name, own in each.items() if "labels" in own}
    if sum(sizes.values()) == rows:
        run.attach_data_summary(sizes, labels if len(labels) == len(sizes) else None)


@summed("tabular.holders")
def _holders(element: Type) -> Measure:
    """How many clients have a row, and how many have several."""
    return lambda rows: np.array([len(rows) > 0, len(rows) > 1], np.int64)


def _lasting(origin: dict[str, Any], *groups: Options) -> dict[str, Any]:
    """The options that must stay the same when a run resumes."""
    flags = origin | {name: value for group in groups for name, value in vars(group).items()}
    if flags["epsilon"] is None:  # else the noise depends on them
        del flags["rounds"]
    return flags


def _begun(out: Path, flags: dict[str, Any]) -> tuple[int, Preprocessing | None]:
    """The rounds that are done, and how the run began. Other options than its own are refused by
    their names, and before the table is read."""
    if not Folder(out).has_begun():
        return 0, None
    steps = Preprocessing.of(run := program.open_run(out))
    stored, given = (
        {option(name): value for name, value in each.items()} for each in (steps.flags, flags)
    )
    if changed := list(settings.differences(stored, given)):
        raise RunError(
            f"The run in {out} began with other options: {'; '.join(changed)}. "
            "Repeat its options, or train in another folder."
        )
    Folder(out).migrate_custom(MODEL)
    return run.weights_round, steps


def _split(
    clients: ClientData, recipe: Recipe, hidden: bool
) -> tuple[ClientData, ClientData | None]:
    """If whole clients are to be `hidden`, none may change how the others are split."""
    if not recipe.test_fraction:
        return clients, None
    if hidden:
        return private.split(clients, recipe)
    if isinstance(clients, RemoteClients) or _holders(clients)[1]:
        return split_within_clients(clients, recipe.test_fraction, seed=recipe.seed)
    if len(clients) == 1:
        raise InputError("The table has one row, which is too few to train and to test on.")
    warn("Every client has one row, so whole clients are held out.")
    return split_across_clients(clients, recipe.test_fraction, seed=recipe.seed)


def _prepare(
    rows: ClientData,
    column: profile.Profile,
    agreed: dict[str, Any],
    wanted: set[str],
    target: Target,
    recipe: Recipe,
) -> tuple[private.Prepared, dict[str, Any]]:
    """The label of this `column` and the features, from the rows that have one; and the note of
    the features' ranges."""
    name = column.name
    predicted = label.choose(column, target, agreed[name].levels if name in agreed else ())
    others = [other for other in reading.column_types(rows) if other != name]
    profiles = profile.of_columns(rows := _labelled(rows, label=name), others)
    chosen, left_out = features.choose(rows, profiles, agreed, wanted)
    scales = {f.name: (f.mean, f.deviation) for f in chosen if isinstance(f, features.Number)}
    if scales and recipe.model == "trees":
        found = bins.edges(rows, scales, max(p.count for p in profiles), trees.BINS - 1)
        edges = dict(zip(scales, found, strict=True))
        chosen = [
            dataclasses.replace(f, edges=edges[f.name]) if isinstance(f, features.Number) else f
            for f in chosen
        ]
    ends = {p.name: [p.numbers.min, p.numbers.max] for p in profiles if p.numbers}
    ranges = {name: ends[name] for name in scales if np.isfinite(ends[name]).all()}
    return private.Prepared(predicted, chosen, left_out, None), {"columns": ranges}


@view("tabular.labelled")
def _labelled(clients: ClientData, *, label: str) -> ClientData:
    return clients.preprocess(lambda rows: values.labelled(rows, label))


def _own_codes(clients: ClientData, codes: Codes, used: list[str]) -> dict[str, list[str]]:
    names = reading.column_types(clients)
    return {name: own for name in used if (own := codes.only_in(name, names))}


def _label_type(data: reading.Data, clients: ClientData, name: str) -> np.dtype:
    """The type of the label in the caller's own data, before any option converted it."""
    if not (reading.is_path(data) or isinstance(data, RemoteClients)):
        with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
            clients = reading.read(data, None, Format(), Columns(select=[name]))
    return reading.column_types(clients)[name].dtype


def _check_classes(
    clients: ClientData, classes: label.Classes, counts: Counts, covered: bool
) -> None:
    """Those that privacy has `covered` were chosen without a close look at the rows."""
    if classes.rest and not counts.classes[classes.classes[0]]:
        raise InputError(
            f"{option('one_vs_rest')} names {classes.classes[0]!r}, which the label "
            f"{classes.name!r} never is in the training rows."
        )
    if classes.rest:
        comparing.check_one_vs_rest(clients, classes)
    if covered and counts.unknown_class:
        warn(
            f"Training rows of classes that are too rare to be named in private, from which the "
            f"model learns nothing: {counts.unknown_class:,}. A {option('schema')} can list them."
        )


def _warn_of_result(run: program.Run, scores: dict[str, Any], budget: Protection) -> None:
    if rejected := sum(record.get("rejected", 0) for record in run.history):
        warn(
            f"{rejected:,} updates were not finite, and were left out. "
            f"Lower {option('learning_rate')}."
        )
    if not scores["better_than_baseline"]:
        others = f"{option('rounds')} or {option('model')}"
        cause = f"The columns may say little about the label; or try other {others}."
        if budget.protect == "rows":
            cause = f"The noise may be too much for so few rows at this {option('epsilon')}."
        elif budget.epsilon is not None:
            cause = "The noise hides whole clients, so it takes hundreds of them in a round. "
            cause += f"For a few large clients, see {option('protect', 'rows')}."
        warn(f"The model is no better than the baseline, as far as these rows can tell. {cause}")
