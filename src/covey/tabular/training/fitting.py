"""Training: splits the rows, finds the preprocessing, runs the rounds, and tests the model."""

import contextlib
import warnings
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from covey import frame, program, queries, report, runtime
from covey.core.errors import InputError, Refusal, RunError, option, warn
from covey.data import ClientData, Codebook, MissingCodes, hashes_of, read_with, rules_of, subset
from covey.formats import PathLike, records
from covey.frame import Analysis, Cohort, Columns, FileOptions, People, Rules, with_keywords
from covey.learning.kit import require_original_rows
from covey.program import model_sections
from covey.program.store import Folder, settings
from covey.queries import Policy, Request
from covey.tabular import comparing, scoring
from covey.tabular.inputs import bins, counting, features, private, profile
from covey.tabular.inputs import label as labels
from covey.tabular.inputs.counting import Counts
from covey.tabular.inputs.preprocessing import MODEL, Examples, Json, Labelled, Preprocessing
from covey.tabular.model import Model
from covey.tabular.options import (
    Aggregator,
    Algorithm,
    Decision,
    Kind,
    Protection,
    Recipe,
    Target,
    Task,
    Unit,
)
from covey.tabular.results import Training, withheld
from covey.tabular.training import algorithms, splitting, trained_rows, trees, validation
from covey.tabular.training.rounds import Rounds, Routines

Group = TypeVar("Group")

# The user does not choose these flags. A run keeps them as it began.
_FIXED = ("by_person", "without_accuracy", "exact_statistics")


@with_keywords
def train(
    data: frame.Data,
    *,
    client: str | None = None,
    out: PathLike | None = None,
    recipe: Recipe,
    target: Target,
    budget: Protection,
    form: FileOptions,
    columns: Columns,
    people: People,
    rules: Rules,
    rule: Decision,
    leave_one_out: bool = False,
    ray: str | None = None,
    progress: bool = False,
) -> Model:
    """Trains a model of the column `label` from the others, and tests it on held-out rows.

    `data` is clients, sites, or a table as `read_table` takes it, with ids in the column `client`.
    With `leave_one_out` it trains on all rows, and each client tests a model trained without it.
    With a folder `out` the model is stored, and the same call resumes. `progress` shows bars on a
    terminal. The other keywords are the flags of `covey train`, which docs/prediction.md explains.
    """
    options = vars(recipe) | vars(target) | vars(budget) | vars(rule)
    analysis = Train(**options, leave_one_out=leave_one_out, out=out)
    analysis.require_allowed(data)
    study = rules_of(data) if isinstance(data, ClientData) else None
    if isinstance(data, ClientData) and study is not None:  # before any site is asked
        policy = Policy(study.min_rows, study.by_site, tuple(study.clear))
        algorithms.check_policy(recipe, leave_one_out, policy)
        algorithms.check_quorum(recipe, budget, len(data), study.quorum)
        if ray is not None:
            raise Refusal(f"Sites work on their own machines. Leave out {option('ray')}.")
    elif isinstance(data, ClientData) and budget.protect == "rows":
        for dataset in data.datasets():
            require_original_rows(dataset)
    reading = vars(form) | vars(columns) | vars(people) | vars(rules)
    reading["features"] = _stored_features(out)
    with contextlib.nullcontext() if ray is None else runtime.ray(ray):
        with report.progress_bar("Reading the table") if progress else contextlib.nullcontext():
            cohort = frame.read(data, client=client, needs=analysis.needs(), **reading)
        return queries.run(analysis.fit(cohort, data, progress))


@dataclass(frozen=True)
class Train(Analysis[Training]):
    """`tabular.train` as a value. Its rounds block, and resume from the folder `out`."""

    method = "train"
    _: KW_ONLY
    label: str
    model: Kind = Recipe.model
    rounds: int = Recipe.rounds
    clients_per_round: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    algorithm: Algorithm = Recipe.algorithm
    aggregator: Aggregator = Recipe.aggregator
    test_fraction: float = Recipe.test_fraction
    seed: int = Recipe.seed
    depth: int | None = None
    task: Task | None = None
    one_vs_rest: str | None = None
    epsilon: float | None = None
    delta: float | None = None
    protect: Unit = Protection.protect
    positive: str | None = None
    threshold: float = Decision.threshold
    leave_one_out: bool = False
    out: PathLike | None = None

    def __post_init__(self) -> None:
        algorithms.check(self.recipe, self.budget)
        self._options(Target)
        self._options(Decision)

    @property
    def budget(self) -> Protection:
        return self._options(Protection)

    @property
    def recipe(self) -> Recipe:
        recipe = self._options(Recipe)
        return validation.checked(recipe, self.budget) if self.leave_one_out else recipe

    def needs(self) -> list[str]:
        return [frame.quoted(self.recipe.label)]

    def in_words(self) -> str:
        kinds = {
            "linear": "A regression model",
            "mlp": "A neural network",
            "trees": "Boosted trees",
        }
        budget, tested = self.budget, "the rows of training"
        if self.leave_one_out:
            tested = "each site in turn, after training without it"
        elif self.test_fraction:
            tested = f"{self.test_fraction:.0%} of each site's people"
        privacy = ""
        if budget.epsilon is not None:
            privacy = (
                f", private for its {budget.protect} (ε {budget.epsilon:g}, δ {budget.delta:g})"
            )
        return (
            f"{kinds[self.model]} to predict {self.label}, trained in {self.rounds:,} rounds"
            f"{privacy}, and tested on {tested}."
        )

    def requests(self, cohort: Cohort) -> list[Request]:
        name, recipe = profile.column_named(cohort, self.label), self.recipe
        fixed, candidates = self._fixed(cohort, None), _candidates(cohort, name)
        routines = self._routines(cohort, name, fixed)
        about: Json = {"outcome": name, "columns": candidates}
        asked = [*cohort.requests(), Labelled(name), counting.LabelCounts(**about)]
        if recipe.test_fraction:
            holdout = splitting.Holdout.of(vars(recipe) | fixed)
            asked += [holdout.view(test=False), holdout.view(test=True)]
        if self.epsilon is None:
            asked += profile.requests(cohort, candidates)
        else:
            asked += private.requests(cohort, name, self._options(Target), self.budget)
        asked += profile.label_requests(name)
        if self.one_vs_rest is not None:
            asked.append(comparing.spellings_query(name, self.one_vs_rest))
        for with_ids in dict.fromkeys([False, scoring.needs_ids(cohort.clients)]):
            asked.append(Examples(binned=recipe.model == "trees", with_ids=with_ids, **about))
        if routines.is_unmasked:
            asked.append(validation.Unmasked(name))
        if self.leave_one_out:
            asked += [validation.Emptied(), validation.Assigned()]
        if cohort.policy.by_site:
            asked.append(counting.ClientSizes(outcome=name))
        scores = scoring.requests(name, self._options(Decision), cohort.policy)
        return [*asked, *routines.requests(), *scores]

    async def run(self, cohort: Cohort) -> Training:
        results = (await self.fit(cohort)).results
        assert results is not None
        return results

    async def fit(
        self, cohort: Cohort, data: frame.Data | None = None, progress: bool = False
    ) -> Model:
        """The model with its results. `data` is what the cohort was read from, if that can be read
        again: then `evaluate` will recognise real sites' rows of training."""
        algorithms.check_policy(self.recipe, self.leave_one_out, cohort.policy)
        flags = self._flags(cohort)
        done, stored = (0, None) if self.out is None else _begun(Path(self.out), flags)
        flags |= self._fixed(cohort, stored)
        name = profile.column_named(cohort, self.label)
        if stored:  # its features count as asked for
            named = [*(cohort.columns.numeric or ()), *(each.name for each in stored.features)]
            cohort = replace(cohort, columns=replace(cohort.columns, numeric=named))
        is_covered = self.epsilon is not None and not flags.get("exact_statistics")
        conditions = await cohort.steps()
        holdout = splitting.Holdout.of(flags)
        hides_clients = is_covered and self.protect == "clients"
        train_rows, test_rows = await splitting.split(cohort.clients, holdout, hides_clients)
        training = replace(cohort, clients=train_rows)
        if is_covered:
            prepared, notes = await self._in_private(training, name, stored), dict[str, Json]()
        else:
            prepared, notes = await self._prepare(training, name, data)
        if stored and stored.fits(train_rows):  # the run's own hashes tell if the rows are others
            prepared = replace(prepared, label=stored.label, features=stored.features)
        codes = _codes_by_column(cohort, flags, [name, *(each.name for each in prepared.features)])
        parts = prepared.label, prepared.features, codes, prepared.spent
        steps = Preprocessing(flags, *parts, _candidates(cohort, name))
        scoring.positive_of(steps.label, self._options(Decision))
        counts = await self._count(cohort, steps, train_rows, test_rows)
        model = await self._train(
            cohort, steps, counts, train_rows, test_rows, notes, data, progress
        )
        assert model.results is not None
        model.results.resumed_after, model.results.left_out = done, prepared.left_out
        model.results.steps = conditions or None
        if self.out is not None:
            kept = {k: v for k, v in model.results.items() if k not in ("run", "resumed_after")}
            Folder(self.out).write_note("results", records.strict(records.plain(kept)))
        return model

    def _options(self, group: type[Group]) -> Group:
        return group(**{each.name: getattr(self, each.name) for each in fields(group)})  # type: ignore[arg-type]

    def _flags(self, cohort: Cohort) -> Json:
        """The options that must stay the same when a run resumes. Later tables are read by them."""
        origin = read_with(cohort.clients)
        schema = origin.get("schema")
        flags = {"client": origin.get("client"), "columns": origin.get("columns")}
        flags["schema"] = schema and Codebook.of(schema).stored
        flags |= vars(cohort.columns) | vars(self.recipe) | vars(self._options(Target))
        missing = dict.fromkeys([*origin.get("missing", ()), *(cohort.columns.missing or ())])
        flags |= vars(self.budget) | {"missing": list(missing) or None}
        if self.epsilon is None:  # else the noise depends on them
            del flags["rounds"]
        where = [text for each in cohort.filters for text in each.conditions]
        people = {"where": where, "person": frame.person_of(cohort.clients)}
        return flags | {name: value for name, value in people.items() if value}

    def _fixed(self, cohort: Cohort, stored: Preprocessing | None) -> Json:
        """With `protect="rows"`, one row must not move others between the parts of the split."""
        if stored is not None:
            return {name: stored.flags[name] for name in _FIXED if name in stored.flags}
        by_person = splitting.has_ids(cohort.clients) and self.protect != "rows"
        chosen = {"by_person": by_person, "without_accuracy": cohort.policy.min_rows > 1}
        return {name: True for name, is_so in chosen.items() if is_so}

    def _routines(self, cohort: Cohort, name: str, flags: Json) -> Routines:
        models = 1 + validation.MOST_CLIENTS if self.leave_one_out else 1
        with_accuracy = not flags.get("without_accuracy")
        return Routines(self.recipe, self.budget, cohort.policy, name, models, with_accuracy)

    async def _in_private(
        self, training: Cohort, name: str, stored: Preprocessing | None
    ) -> private.Prepared:
        if stored is not None:  # its noise cannot be drawn again
            left_out = Folder(self.out or "").read_note("results").get("left_out", {})
            return private.Prepared(stored.label, stored.features, left_out, stored.private)
        labelled = replace(training, clients=Labelled(name).of(training.clients))
        return await private.prepare(labelled, name, self._options(Target), self.budget)

    async def _prepare(
        self, training: Cohort, name: str, data: frame.Data | None
    ) -> tuple[private.Prepared, dict[str, Json]]:
        """The label, the features of the rows that have one, and the notes about them."""
        column, policy = await profile.of_label(training, name), training.policy
        variable = training.variables[name]
        levels = variable.levels if variable.from_schema else ()
        label = labels.choose(column, self._options(Target), levels, policy.is_open)
        labelled = replace(training, clients=Labelled(name).of(training.clients))
        candidates = _candidates(training, name)
        described = {each.name: each for each in await profile.of_columns(labelled, candidates)}
        others = profile.columns_in(training, but=name)
        profiles = [described.get(other) or profile.Profile(other, "other") for other in others]
        chosen, left_out = await features.choose(labelled, profiles)
        scales = {f.name: (f.mean, f.deviation) for f in chosen if isinstance(f, features.Number)}
        if scales and self.model == "trees":
            described_by = profile.frame_of(training, candidates)
            most = trees.BINS - 1
            edges = await bins.edges(labelled.clients, described_by, scales, most, policy.least)
            by_name = dict(zip(scales, edges, strict=True))
            chosen = [
                replace(f, edges=by_name[f.name]) if isinstance(f, features.Number) else f
                for f in chosen
            ]
        ends = {p.name: [p.numbers.min, p.numbers.max] for p in profiles if p.numbers}
        ranges = {name: ends[name] for name in scales if np.isfinite(ends[name]).all()}
        notes: dict[str, Json] = {"ranges": {"columns": ranges}}
        if isinstance(label, labels.Classes):
            written = await profile.spellings(training, column)
            notes["classes"] = label.spelling(written, _label_type(data, training.clients, name))
        return private.Prepared(label, chosen, left_out, None), notes

    async def _count(
        self, cohort: Cohort, steps: Preprocessing, train: ClientData, test: ClientData | None
    ) -> list[Counts]:
        """The counts of the rows to train on, and of any to test on, once they have been
        checked."""
        parts = [train] if test is None else [train, test]
        counts = await queries.together(*(counting.count(part, steps.settings) for part in parts))
        cure = f"Raise {option('test_fraction')}."
        if test is not None and not counts[-1].rows:
            raise InputError(f"No row with a label is left to test on. {cure}")
        cohort.policy.require(counts[0].labelled, "The training", "Use a label that more have.")
        cohort.policy.require(counts[-1].labelled, "The test", cure)
        if steps.flags["client"] is None and len(cohort.clients) == 1:
            warn(
                f"All rows belong to one client, {cohort.clients.client_ids[0]!r}, so nothing is "
                f"federated. Name the column of client ids with {option('client')}, or give a "
                "folder with a file for each."
            )
        if test is not None and self.protect == "rows" and splitting.has_ids(test):
            warn(
                f"With {option('protect', 'rows')}, rows are held out one by one. If people have "
                "several, the test results are too good, and the guarantee is not for a person."
            )
        counting.warn_of_unlabelled(steps, sum(each.unlabelled for each in counts))
        if test is not None:
            await counting.warn_of_unknown(steps, counts[-1], replace(cohort, clients=test))
        if isinstance(steps.label, labels.Classes):
            await _check_classes(cohort, steps.label, counts[0], steps.private is not None)
        return counts

    async def _train(
        self,
        cohort: Cohort,
        steps: Preprocessing,
        counts: list[Counts],
        train_rows: ClientData,
        test_rows: ClientData | None,
        notes: dict[str, Json],
        data: frame.Data | None,
        progress: bool,
    ) -> Model:
        routines, source = self._routines(cohort, steps.label.name, steps.flags), train_rows
        if routines.is_unmasked:
            source = validation.Unmasked(steps.label.name).of(train_rows)
        train = steps.examples(source)
        test = None if test_rows is None else steps.examples(test_rows)
        hides_clients = self.epsilon is not None and self.protect == "clients"
        notes["trained_rows"] = trained_rows.note(_hashes(data, steps, train), hides_clients)
        rounds = Rounds(routines, steps, counts[0], train, len(cohort.clients))
        models = validation.without_each(train, rounds.weights) if self.leave_one_out else []
        run = rounds.run(train, test, self.out, notes, progress)
        scored = test or train
        if scoring.needs_ids(cohort.clients):
            scored = steps.examples(test_rows or train_rows, with_ids=True)
        tested = counts[0].with_baseline(steps)
        scores = self._score(run, models, tested, scored)
        if self.out is not None:
            run.attach_evaluation(scores["overall"], scores["clients"])
            await _attach_sizes(run, train_rows, counts[0])
            if not cohort.policy.is_open:
                Folder(self.out).write_note("sites", {"withheld": withheld(cohort.policy)})
        _warn_of_result(run, scores, self.budget)
        model = Model(run, notes)
        chosen = {name: steps.flags[name] for name in ("model", "algorithm", "aggregator")}
        model.results = Training(
            run=None if self.out is None else str(self.out),
            rounds=len(run.history),
            **tested.label.about(),
            features=model.features,
            rows={
                "train": counts[0].rows,
                "test": 0 if test is None else counts[-1].rows,
                "without_label": sum(each.unlabelled for each in counts),
            },
            **counts[0].filled_in(*counts[1:]),
            settings=chosen | rounds.settings,
            scored="held-out" if test else "left out" if self.leave_one_out else "trained on",
            **scores,
            privacy=private.guarantee(run.privacy, steps.private) if run.privacy else False,
            withheld=withheld(cohort.policy),
            simulated=None if cohort.policy.is_open or frame.is_remote(cohort.clients) else True,
        )
        return model

    def _score(
        self, run: program.Run, models: list[Any], steps: Preprocessing, examples: ClientData
    ) -> Json:
        rule = self._options(Decision)
        scores = scoring.score(models or [run.weights], steps, examples, rule)
        scores = model_sections.without_ids(scores, run)
        if self.model == "linear":
            positive = scoring.positive_of(steps.label, rule)
            scores["coefficients"] = scoring.coefficients(run.weights, steps, positive)
        elif self.model == "trees":
            gains = np.bincount(run.weights["column"], run.weights["gain"], len(steps.features))
            scores["importances"] = scoring.shares(steps, gains)
        return scores


def _candidates(cohort: Cohort, label: str) -> tuple[str, ...]:
    """The columns that may make a feature, as far as their names and types show."""
    others = profile.columns_in(cohort, but=label)
    ruled_out = features.ruled_out(cohort, others)
    return tuple(name for name in others if name not in ruled_out)


def _stored_features(out: PathLike | None) -> list[str]:
    """A run that held out rows and not people keeps its features, even one like `patient`."""
    if out is None or not Folder(out).has_begun():
        return []
    stored = Preprocessing.of(program.open_run(out))
    return [] if stored.flags.get("by_person") else [each.name for each in stored.features]


def _begun(out: Path, flags: Json) -> tuple[int, Preprocessing | None]:
    """The rounds that are done, and how the run began. Other options than its own are refused by
    their names."""
    if not Folder(out).has_begun():
        return 0, None
    run = program.open_run(out)
    steps = Preprocessing.of(run)
    stored, given = (
        {option(name): value for name, value in each.items() if name not in _FIXED}
        for each in (steps.flags, flags)
    )
    changed = list(map(str, settings.differences(stored, given)))
    if changed:
        raise RunError(
            f"The run in {out} began with other options: {'; '.join(changed)}. "
            "Repeat its options, or train in another folder."
        )
    Folder(out).migrate_custom(MODEL)
    return run.weights_round, steps


def _hashes(data: frame.Data | None, steps: Preprocessing, train: ClientData) -> dict[str, str]:
    """A real site's hash covers how the rows were derived, so they are derived as `evaluate`
    will."""
    if not isinstance(data, ClientData) or not frame.is_remote(data):
        return hashes_of(train)
    people = {name: steps.flags.get(name) for name in ("where", "person")}
    with warnings.catch_warnings(action="ignore"):
        again = steps.read_labelled(subset(data, train.client_ids), None, FileOptions(), **people)
        return trained_rows.hashes(steps, again.clients)


async def _attach_sizes(run: program.Run, rows: ClientData, counts: Counts) -> None:
    """The report adds the clients up, so it gets all of their sizes or labels, or none."""
    each = await counting.by_client(rows, counts.rows + counts.unlabelled, counts)
    sizes = {name: each[name]["examples"] for name in each if "examples" in each[name]}
    classes = {name: each[name]["labels"] for name in each if "labels" in each[name]}
    if sum(sizes.values()) == counts.rows:
        run.attach_data_summary(sizes, classes if len(classes) == len(sizes) else None)


def _codes_by_column(cohort: Cohort, flags: Json, used: list[str]) -> dict[str, list[str]]:
    codes, header = MissingCodes.parse(flags["missing"] or ()), frame.column_types(cohort.clients)
    by_column = {name: codes.only_in(name, header) for name in used}
    return {name: some for name, some in by_column.items() if some}


def _label_type(data: frame.Data | None, clients: ClientData, name: str) -> np.dtype:
    """The type of the label in the caller's own data, before any option converted it."""
    if data is not None and not frame.is_path(data) and not frame.is_remote(data):
        with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
            clients = frame.read_columns(data, None, FileOptions(), Columns(select=[name]))
    return frame.column_types(clients)[name].dtype


async def _check_classes(
    cohort: Cohort, classes: labels.Classes, counts: Counts, is_covered: bool
) -> None:
    """Those that privacy covers were chosen without a close look at the rows."""
    if classes.rest and not counts.classes[classes.classes[0]]:
        raise InputError(
            f"{option('one_vs_rest')} names {classes.classes[0]!r}, which the label "
            f"{classes.name!r} never is in the training rows."
        )
    if classes.rest:
        await comparing.check_one_vs_rest(cohort, classes)
    if not is_covered:
        cure = f"Choose another label, or see {option('one_vs_rest')}."
        cohort.policy.require(counts.by_class[1:], f"A class of {classes.name!r}", cure)
    elif counts.unknown_class:
        warn(
            f"Training rows of classes that are too rare to be named in private, from which the "
            f"model learns nothing: {counts.unknown_class}. A {option('schema')} can list them."
        )


def _warn_of_result(run: program.Run, scores: dict[str, Any], budget: Protection) -> None:
    rejected = sum(record.get("rejected", 0) for record in run.history)
    if rejected:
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
