"""The results of the calls. Each prints as the command shows it, and turns into pandas.

All but `Predictions` are also the dict or list that the command prints with `--json`.
"""

import abc
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from covey.core.checks import require
from covey.report.terminal import Terminal
from covey.report.wording import Share, cell, short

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


class Result(abc.ABC):
    def __repr__(self) -> str:
        text = io.StringIO()
        self.show(page := Terminal(file=text, force_terminal=False, force_jupyter=False))
        for kind, note in self.notes():
            page.say(f"{kind}: {note}")
        return text.getvalue().rstrip()

    def to_pandas(self) -> Any:
        """The result's main table as a `DataFrame`."""
        return require("pandas", extra="pandas").DataFrame(list(self._records()))

    def notes(self) -> list[tuple[str, str]]:
        """The kind and the text of each remark that goes with the result."""
        withheld = self.get("withheld") if isinstance(self, dict) else None
        return [("Withheld", withheld)] if withheld else []

    @abc.abstractmethod
    def show(self, page: Terminal) -> None: ...

    @abc.abstractmethod
    def _records(self) -> Iterable[Json]: ...


class TopWords(Result, list[tuple[str, int]]):
    """Pairs of a word and its count. With privacy, `guarantee` says what the counts mean."""

    guarantee = ""

    def notes(self) -> list[tuple[str, str]]:
        return [("Privacy", self.guarantee)] if self.guarantee else []

    def show(self, page: Terminal) -> None:
        if self:
            page.table(("word", "clients" if self.guarantee else "count"), self)
        else:
            page.say("There are no words to show.")

    def _records(self) -> Iterable[Json]:
        return ({"word": word, "clients" if self.guarantee else "count": n} for word, n in self)


class Inspection(Result, dict[str, Any]):
    """A table's clients, columns and label. In pandas, a row for each client."""

    def show(self, page: Terminal) -> None:
        clients, label, columns = self["clients"], self.get("label"), self["columns"]
        page.say(f"{_counted(self['rows'], 'row')} at {_counted(len(clients), 'client')}", "bold")
        if "sizes" in self:
            least, median, most = map(cell, _pick(self["sizes"], "min", "median", "max"))
            page.say(f"A client has {least} to {most}; the median is {median}.")
        if by_client := any(clients.values()):
            page.say()
            header, order = ["client", "rows"], "rows"
            if label:
                header, order = [*header, "skew", "mean" if "mean" in label else "labels"], "skew"
            shown = _some(clients, lambda found: -found.get(order, 0))
            page.table(header, ([name, *_pick(clients[name], *header[1:])] for name in shown))
            _rest(page, clients, shown, "the most skewed" if label else "the largest")
        if label and "mean" in label:
            skew = " Skew is the gap to it, in deviations." * by_client
            page.say(f"The label {label['name']!r} has the mean {cell(label['mean'])}.{skew}")
        elif label:
            page.say(f"The label {label['name']!r} is {_brief(label['counts'])}.")
            if by_client:
                page.say(
                    "Skew is the share of a client's labels that would have to change to match "
                    "that."
                )
        page.say()
        rows = ((name, c["kind"], c.get("missing"), _values(c)) for name, c in columns.items())
        page.table(("column", "holds", "missing", "values"), rows)
        for name, column in columns.items():
            if "left_out" in column:
                page.say(f"Training leaves out {name!r}: {column['left_out']}.")
        if self["disagreements"]:
            page.heading("Where the clients disagree")
            for found in self["disagreements"][:50]:
                page.say(found["text"])

    def _records(self) -> Iterable[Json]:
        return ({"client": name, **found} for name, found in self["clients"].items())


class Statistics(Result, dict[str, Any]):
    """A summary of each column. In pandas, a row for each column of each group."""

    def show(self, page: Terminal) -> None:
        for index, (group, found) in enumerate(self.get("groups", {None: self}).items()):
            title = "" if group is None else f"{self['by']} = {group or '(missing)'}: "
            size = f"{_counted(found['rows'], 'row')} at {_counted(found['clients'], 'client')}"
            if index:
                page.say()
            page.say(title + size, "bold")
            rare = ["withheld"] * any("withheld" in c for c in _columns(found))
            for kind, keys in (
                ("numbers", ("column", "missing", "mean", "sd", "min", *_QUARTILES, "max")),
                ("text", ("column", "missing", "distinct", *rare, "commonest")),
            ):
                if rows := [_pick(c, *keys) for c in _columns(found) if c["kind"] == kind]:
                    page.say()
                    page.table(keys, rows)

    def _records(self) -> Iterable[Json]:
        if "groups" not in self:
            return _columns(self)
        return ({"group": g, **c} for g, found in self["groups"].items() for c in _columns(found))


class Evaluation(Result, dict[str, Any]):
    """A model's scores: `overall`, and of the `clients`. In pandas, a row for each client."""

    def notes(self) -> list[tuple[str, str]]:
        return gap_notes(self) + super().notes()

    def show(self, page: Terminal) -> None:
        rounds = _counted(self["rounds"], "round")
        page.say(f"The model of {self['label']!r}{self._place()}, after {rounds}", "bold")
        self._show_scores(page)

    def _place(self) -> str:
        return f" in {self['run']}" if self["run"] else ""

    def _show_scores(self, page: Terminal) -> None:
        page.heading(_SCORED[self.get("scored", "held-out")])
        clients, keys = self["clients"], [key for key in _SCORES if key in self["overall"]]
        shown = _some(clients, lambda own: own["accuracy"] if "accuracy" in own else -own["rmse"])
        rows = [("(all)", self["overall"]), *((name, clients[name]) for name in shown)]
        header = ["client", *map(_SCORES.__getitem__, keys)]
        page.table(header, ([name, *_pick(row, *keys)] for name, row in rows))
        _rest(page, clients, shown, "the worst")
        kind, written = ("commonest class", repr) if "classes" in self else ("mean", cell)
        answer = written(self["baseline"])
        page.say(f"The baseline always answers {answer}, the {kind}.")
        if not self["better_than_baseline"]:
            page.say("The model is no better than the baseline, as far as these rows can tell.")
        page.say()
        spans, number = self["intervals"], Share if "classes" in self else float
        lines = ([name, *map(number, spans[k])] for k, name in _MEASURES.items() if k in spans)
        page.table(("measure", "estimate", "95% from", "to"), lines)
        if "positive" in self:
            chance = f"from a chance of {self['threshold']:g}"
            page.say(f"A row counts as positive, {self['positive']!r}, {chance}.")

    def _records(self) -> Iterable[Json]:
        return ({"client": name, **found} for name, found in self["clients"].items())


class Training(Evaluation):
    """The scores on held-out rows, with the settings, the columns and the privacy of training."""

    def show(self, page: Terminal) -> None:
        settings, features = self["settings"], self["features"]
        what = _listed(map(short, self["classes"])) if "classes" in self else "a number"
        page.say(f"Trained a model of {self['label']!r} ({what}){self._place()}", "bold")
        page.say(
            f"{settings['model']}, {settings['algorithm']}, {settings['aggregator']}: "
            f"{_counted(self['rounds'], 'round')} on {_counted(self['rows']['train'], 'row')} at "
            f"{_counted(settings['clients'], 'client')}."
        )
        if done := self["resumed_after"]:
            page.say(f"The folder had {_counted(done, 'round')} already.")
        page.say(f"It uses {_counted(len(features), 'column')}: {_listed(map(short, features))}.")
        self._show_scores(page)
        self._show_columns(page)
        if privacy := self["privacy"]:
            page.heading(f"Privacy: epsilon {privacy['epsilon']:.4g} at delta {privacy['delta']:g}")
            page.say(f"It covers the weights, when {privacy['neighbours']}, by {privacy['bound']}.")
            if spent := privacy["preprocessing"]:
                cost = f"epsilon {spent['epsilon']:.4g} of it" if spent["epsilon"] else "none of it"
                page.say(
                    f"It also covers the classes, levels and scales, which took {cost}: so all "
                    "that `covey export` writes."
                )
            page.say("It does not cover:")
            for name in privacy["unprotected"]:
                page.say(f"  - {name}")

    def _show_columns(self, page: Terminal) -> None:
        first = dict(itertools.islice(self["importances"].items(), _COLUMNS))
        page.heading("What the model relies on" + ", most" * (len(self["features"]) > _COLUMNS))
        page.table(("column", "share"), ((name, Share(share)) for name, share in first.items()))
        if "coefficients" in self and len(self.get("classes", ())) <= 2:
            what = f"log odds of {self['positive']!r}" if "positive" in self else "the label's unit"
            page.heading(f"Coefficients, in {what}")
            terms = [t for t in self["coefficients"] if t["column"] in (None, *first)][:30]
            levels = {None: "", "": "(missing)"}
            lines = (
                (t["column"] or "(intercept)", levels.get(t["level"], t["level"]), t["estimate"])
                for t in terms
            )
            page.table(("column", "level", "estimate"), lines)
            if more := len(self["coefficients"]) - len(terms):
                page.say(f"The model has {more:,} more. results.json has them all.")


def gap_notes(counts: Json) -> list[tuple[str, str]]:
    kinds = {
        "missing_cells": "Missing cells",
        "unseen_cells": "Categories that the model does not know",
    }
    return [("Note", f"{kinds[k]}, filled in: {_brief(counts[k])}.") for k in kinds if counts[k]]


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


def _rest(page: Terminal, clients: Json, shown: list[str], which: str) -> None:
    if len(shown) < len(clients):
        whole = "to_pandas()" if isinstance(page.file, io.StringIO) else "--json"
        page.say(f"These are {which} of {len(clients):,} clients; {whole} has them all.")
    page.say()


def _values(column: Json) -> str:
    if column["kind"] == "text":
        names = short(", ".join(column["commonest"]), 40)
        if "withheld" in column:
            return f"{names}{'; ' * bool(names)}{column['withheld']:,} withheld"
        return f"{column['distinct']:,} different: {names}"
    if not column.get("count"):
        return ""
    return " to ".join(
        "(withheld)" if math.isnan(x) else cell(x) for x in _pick(column, "min", "max")
    )


def _brief(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return _listed((f"{short(name)} ({count:,})" for name, count in value.items()), 8)


def _listed(names: Iterable[str], most: int = 15) -> str:
    shown = list(names)
    return ", ".join(shown[:most]) + f" and {len(shown) - most} more" * (len(shown) > most)


def _pick(found: Json, *keys: str) -> list[Any]:
    return [Share(found[k]) if k in _SHARES and k in found else _brief(found.get(k)) for k in keys]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
