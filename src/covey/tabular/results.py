"""The results of the calls. Each prints as the command shows it, and turns into pandas.

Each is also the dict or list that the command prints with `--json`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from covey import report
from covey.frame import Exclusion
from covey.queries import Policy
from covey.report import Block, Bullets, Disclosure, Heading, Inclusion, Paragraph, Table
from covey.report.wording import WITHHELD, Share, cell, count, counted, listed, short

Json = Mapping[str, Any]

_CLIENTS, _COLUMNS = 20, 10  # of more than so many, only some are listed
_SCORES = {
    "num_examples": "rows",
    "accuracy": "accuracy",
    "baseline_accuracy": "baseline",
    "auc": "AUC",
    "rmse": "RMSE",
    "baseline_rmse": "baseline",
    "mae": "MAE",
}
_SHARES = ("accuracy", "baseline_accuracy", "auc", "skew")
_QUARTILES = ("25%", "50%", "75%")
_SCORED = {
    "held-out": "Rows that the model was not trained on",
    "new": "All rows, of clients that were not in training (copies of its rows would go unnoticed)",
    "perhaps trained on": "Rows of which some may have been trained on",
    "trained on": "Rows that were trained on, so the results are too good",
    "left out": "Each client's rows, by a model that was trained without that client",
}
_MEASURES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
    "rmse": "RMSE",
    "mae": "MAE",
    "brier": "Brier score",
    "skill": "gain over the baseline (0 none, 1 perfect)",
    "calibration_slope": "calibration slope (1 is best)",
    "calibration_intercept": "calibration intercept (0 is best)",
}


def withheld(policy: Policy, by_client: bool = True) -> str | None:
    """What a result lacks under this policy, in words."""
    if policy.is_open:
        return None
    lacking = "Whatever"
    if by_client and not policy.by_site:
        lacking = "Results by site, which the study does not allow, and whatever"
    return f"{lacking} rests on {policy.limits}, or would give such a number by subtraction."


class WordCounts(report.Reportable, list[tuple[str, int]]):
    """Pairs of a word and its count. With privacy, `guarantee` says what the counts mean."""

    guarantee = ""

    def notices(self) -> list[tuple[str, str]]:
        return [("Privacy", self.guarantee)] if self.guarantee else []

    def main_table(self) -> Table:
        return Table(("word", "clients" if self.guarantee else "count"), self)

    def blocks(self) -> list[Block]:
        return [self.main_table() if self else Paragraph("There are no words to show.")]


@dataclass(kw_only=True)
class _OfTable(report.Result):
    """`steps` has the conditions on its rows, and `withheld` says what a policy has taken out."""

    steps: list[Exclusion] | None = None
    withheld: str | None = None

    def notices(self) -> list[tuple[str, str]]:
        return [("Withheld", self.withheld)] if self.withheld else []

    def _conditions(self) -> list[Block]:
        return [
            Paragraph(f"Left out before, for not meeting {step.condition}: {count(step.left_out)}.")
            for step in self.steps or ()
        ]


@dataclass(kw_only=True)
class Inspection(_OfTable):
    """A table's clients, columns and label. In pandas, a row for each client."""

    rows: int
    sizes: dict[str, float] | None
    clients: dict[str, dict[str, Any]]
    columns: dict[str, dict[str, Any]]
    disagreements: list[dict[str, Any]]
    label: dict[str, Any] | None

    def main_table(self) -> Table:
        return Table([], [], records=_by_client(self.clients))

    def blocks(self) -> list[Block | None]:
        size = f"{counted(self.rows, 'row')} at {counted(len(self.clients), 'client')}"
        blocks: list[Block | None] = [Heading(size), *self._conditions()]
        if self.sizes:
            least, median, most = map(cell, _pick(self.sizes, "min", "median", "max"))
            blocks.append(Paragraph(f"A client has {least} to {most}; the median is {median}."))
        by_client = any(self.clients.values())
        if by_client:
            blocks += self._clients()
        blocks += map(Paragraph, self._label(by_client))
        rows = [(n, c["kind"], c.get("missing"), _values(c)) for n, c in self.columns.items()]
        blocks.append(Table(("column", "holds", "missing", "values"), rows, name="columns"))
        for name, column in self.columns.items():
            if "left_out" in column:
                blocks.append(Paragraph(f"Training leaves out {name!r}: {column['left_out']}."))
        remarks = [Paragraph(each["text"]) for each in self.disagreements[:50]]
        return [*blocks, report.Section("Where the clients disagree", remarks)]

    def _clients(self) -> list[Block | None]:
        header, order, which = ["client", "rows"], "rows", "the largest"
        if self.label:
            header += ["skew", "mean" if "mean" in self.label else "labels"]
            order, which = "skew", "the most skewed"
        shown = _some(self.clients, lambda client: -client.get(order, 0))
        rows = [[name, *_pick(self.clients[name], *header[1:])] for name in shown]
        table = Table(header, rows, records=_by_client(self.clients))
        return [table, _rest(self.clients, shown, which)]

    def _label(self, by_client: bool) -> list[str]:
        if not self.label:
            return []
        name = f"The label {self.label['name']!r}"
        if "mean" in self.label:
            skew = " Skew is the gap to it, in deviations." if by_client else ""
            return [f"{name} has the mean {cell(self.label['mean'])}.{skew}"]
        lines = [f"{name} is {_brief(self.label['counts'])}."]
        if by_client:
            lines.append(
                "Skew is the share of a client's labels that would have to change to match that."
            )
        return lines


@dataclass(kw_only=True)
class Statistics(_OfTable):
    """A summary of the `columns`, or of those in each of the `groups`. In pandas, a row for each
    column of each group."""

    clients: int | None = None
    rows: int | None = None
    columns: dict[str, dict[str, Any]] | None = None
    by: str | None = None
    groups: dict[str, dict[str, Any]] | None = None

    def main_table(self) -> Table:
        if self.groups is None:
            return Table([], [], records=list(_columns(self)))
        groups = self.groups.items()
        return Table([], [], records=[{"group": n, **c} for n, g in groups for c in _columns(g)])

    def blocks(self) -> list[Block]:
        blocks = self._conditions()
        groups: Mapping[Any, Json] = {None: self} if self.groups is None else self.groups
        for name, group in groups.items():
            title = "" if name is None else f"{self.by} = {name or '(missing)'}: "
            size = f"{counted(group['rows'], 'row')} at {counted(group['clients'], 'client')}"
            blocks.append(Heading(title + size))
            columns = list(_columns(group))
            rare = ["withheld"] if any("withheld" in column for column in columns) else []
            for kind, keys in (
                ("numbers", ("column", "missing", "mean", "sd", "min", *_QUARTILES, "max")),
                ("text", ("column", "missing", "distinct", *rare, "commonest")),
            ):
                rows = [_pick(column, *keys) for column in columns if column["kind"] == kind]
                if rows:
                    blocks.append(
                        Table(keys, rows, name=kind if name is None else f"{name} {kind}")
                    )
        return blocks


@dataclass(kw_only=True)
class Evaluation(_OfTable):
    """A model's scores: `overall`, and of the `clients`. In pandas, a row for each client.
    docs/prediction.md explains the fields."""

    run: str | None = field(metadata={"keep_none": True})
    rounds: int
    label: str
    task: str
    classes: list[str] | None = None
    baseline: str | float
    scored: str
    rows: dict[str, int]
    missing_cells: dict[str, int]
    unseen_cells: dict[str, int | None]
    overall: dict[str, float]
    intervals: dict[str, list[float]]
    better_than_baseline: bool
    positive: str | None = None
    threshold: float | None = None
    by_class: dict[str, dict[str, list[float]]] | None = None
    calibration: list[dict[str, Any]]
    roc: dict[str, list[float]] | None = None
    clients: dict[str, dict[str, float]]
    client_intervals: dict[str, dict[str, list[float]]]
    importances: dict[str, float] | None = None

    def notices(self) -> list[tuple[str, str]]:
        return gap_notices(self) + super().notices()

    def main_table(self) -> Table:
        return Table([], [], records=_by_client(self.clients))

    def blocks(self) -> list[Block | None]:
        title = f"The model of {self.label!r}{self._place()}, after {counted(self.rounds, 'round')}"
        return [Heading(title), *self._conditions(), *self._scores()]

    def _place(self) -> str:
        return f" in {self.run}" if self.run else ""

    def _scores(self) -> list[Block | None]:
        clients, keys = self.clients, [key for key in _SCORES if key in self.overall]
        shown = _some(clients, lambda each: each["accuracy"] if self.classes else -each["rmse"])
        lines = [("(all)", self.overall), *((name, clients[name]) for name in shown)]
        header = ["client", *map(_SCORES.__getitem__, keys)]
        rows = [[name, *_pick(scores, *keys)] for name, scores in lines]
        answer = f"{self.baseline!r}, the commonest class"
        if not self.classes:
            answer = f"{cell(self.baseline)}, the mean"
        blocks = [
            Heading(_SCORED[self.scored]),
            Table(header, rows, records=_by_client(clients) or None),
            _rest(clients, shown, "the worst"),
            Paragraph(f"The baseline always answers {answer}."),
        ]
        if not self.better_than_baseline:
            verdict = "The model is no better than the baseline, as far as these rows can tell."
            blocks.append(Paragraph(verdict))
        spans, number = self.intervals, Share if self.classes else float
        rows = [[name, *map(number, spans[key])] for key, name in _MEASURES.items() if key in spans]
        blocks.append(Table(("measure", "estimate", "95% from", "to"), rows, name="measures"))
        if self.positive is not None:
            chance = f"from a chance of {self.threshold:g}"
            blocks.append(Paragraph(f"A row counts as positive, {self.positive!r}, {chance}."))
        return blocks


@dataclass(kw_only=True)
class Training(Evaluation):
    """The scores on held-out rows, with the settings, the columns and the privacy of training.
    `simulated` says that the policy was only that of `min_rows`."""

    resumed_after: int = 0
    features: list[str]
    left_out: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any]
    coefficients: list[dict[str, Any]] | None = None
    privacy: dict[str, Any] | bool
    simulated: bool | None = None

    @property
    def title(self) -> str:
        return self._reported().title

    def file_stem(self) -> str:
        return self._reported().file_stem()

    def methods(self) -> list[str]:
        return self._reported().methods()

    def included(self) -> Inclusion:
        return self._reported().included()

    def between_sites(self) -> list[Block]:
        return self._reported().between_sites()

    def disclosure(self) -> Disclosure:
        return self._reported().disclosure()

    def blocks(self) -> list[Block | None]:
        settings, features = self.settings, self.features
        what = listed(map(short, self.classes)) if self.classes else "a number"
        lines = [
            f"{settings['model']}, {settings['algorithm']}, {settings['aggregator']}: "
            f"{counted(self.rounds, 'round')} on {counted(self.rows['train'], 'row')} at "
            f"{counted(settings['clients'], 'client')}."
        ]
        if self.resumed_after:
            lines.append(f"The folder had {counted(self.resumed_after, 'round')} already.")
        lines.append(f"It uses {counted(len(features), 'column')}: {listed(map(short, features))}.")
        terminal = [
            Heading(f"Trained a model of {self.label!r} ({what}){self._place()}"),
            *map(Paragraph, lines),
            *self._conditions(),
            *self._scores(),
            *self._columns(),
            *self._privacy(),
        ]
        page = report.Section("", self._reported().blocks(), only="page")
        return [*(replace(block, only="terminal") for block in terminal if block), page]

    def _reported(self) -> Any:
        from covey.tabular.reporting import Prediction  # it loads JAX, which `inspect` does without

        return Prediction(self)

    def _columns(self) -> list[Block]:
        first = dict(itertools.islice((self.importances or {}).items(), _COLUMNS))
        most = ", most" if len(self.features) > _COLUMNS else ""
        shares = [(name, Share(share)) for name, share in first.items()]
        blocks: list[Block] = [Heading(f"What the model relies on{most}")]
        blocks.append(Table(("column", "share"), shares, name="importances"))
        if self.coefficients is None or len(self.classes or ()) > 2:
            return blocks
        what = f"log odds of {self.positive!r}" if self.classes else "the label's unit"
        terms = [term for term in self.coefficients if term["column"] in (None, *first)][:30]
        levels = {None: "", "": "(missing)"}
        rows = [
            (t["column"] or "(intercept)", levels.get(t["level"], t["level"]), t["estimate"])
            for t in terms
        ]
        blocks.append(Heading(f"Coefficients, in {what}"))
        blocks.append(Table(("column", "level", "estimate"), rows, name="coefficients"))
        more = len(self.coefficients) - len(terms)
        if more:
            blocks.append(Paragraph(f"The model has {more:,} more. results.json has them all."))
        return blocks

    def _privacy(self) -> list[Block]:
        privacy = self.privacy
        if not isinstance(privacy, dict):
            return []
        lines = [f"It covers the weights, when {privacy['neighbours']}, by {privacy['bound']}."]
        spent = privacy["preprocessing"]
        if spent:
            cost = f"epsilon {spent['epsilon']:.4g} of it" if spent["epsilon"] else "none of it"
            lines.append(
                f"It also covers the classes, levels and scales, which took {cost}: so all that "
                "`covey export` writes."
            )
        return [
            Heading(f"Privacy: epsilon {privacy['epsilon']:.4g} at delta {privacy['delta']:g}"),
            *map(Paragraph, [*lines, "It does not cover:"]),
            Bullets(privacy["unprotected"]),
        ]


def gap_notices(counts: Json) -> list[tuple[str, str]]:
    kinds = {
        "missing_cells": "Missing cells",
        "unseen_cells": "Categories that the model does not know",
    }
    return [("Note", f"{kinds[k]}, filled in: {_brief(counts[k])}.") for k in kinds if counts[k]]


def _by_client(clients: Json) -> list[Json]:
    return [{"client": name, **each} for name, each in clients.items()]


def _columns(group: Json) -> Iterator[Json]:
    for name, column in group["columns"].items():
        flat = {k: v for k, v in column.items() if k not in ("quartiles", "histogram", "edges")}
        yield {
            "column": name,
            **flat,
            **dict(zip(_QUARTILES, column.get("quartiles", ()), strict=False)),
        }


def _some(clients: Json, order: Callable[[Json], float]) -> list[str]:
    if len(clients) <= _CLIENTS:
        return list(clients)
    return sorted(clients, key=lambda name: order(clients[name]))[: _CLIENTS // 2]


def _rest(clients: Json, shown: list[str], which: str) -> Block | None:
    if len(shown) == len(clients):
        return None
    return Paragraph(
        f"These are {which} of {len(clients):,} clients; --json and to_pandas() have them all."
    )


def _values(column: Json) -> str:
    if column.get("count", 0) is None:
        return "(withheld)"
    if column["kind"] == "text":
        names = short(", ".join(column["commonest"]), 40)
        if "withheld" in column:
            return "; ".join(filter(None, [names, f"{column['withheld']:,} withheld"]))
        return f"{column['distinct']:,} different: {names}"
    if not column.get("count"):
        return ""
    return " to ".join(
        "(withheld)" if math.isnan(x) else cell(x) for x in _pick(column, "min", "max")
    )


def _brief(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    counts = {name: WITHHELD if rows is None else count(rows) for name, rows in value.items()}
    return listed((f"{short(name)} ({rows})" for name, rows in counts.items()), 8)


def _pick(row: Json, *keys: str) -> list[Any]:
    return [Share(row[k]) if k in _SHARES and k in row else _brief(row.get(k)) for k in keys]
