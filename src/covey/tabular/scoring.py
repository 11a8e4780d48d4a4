"""Scores a model at the clients, and says what it relies on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey import queries
from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError, option
from covey.data import ClientData
from covey.frame import cells
from covey.frame.cells import listed
from covey.queries import Policy, Query, Request, Rows, policy_of
from covey.tabular import measures
from covey.tabular.inputs.features import Number
from covey.tabular.inputs.label import Amount, Classes, Label
from covey.tabular.inputs.preprocessing import Json, OfLabel, Preprocessing, tagged
from covey.tabular.options import Decision
from covey.tabular.training import networks, splitting, validation


@dataclass(frozen=True, kw_only=True)
class _Scoring(OfLabel, Query):
    """Its broadcast has `models`. A client uses the first, unless it has been `Assigned`
    another."""

    threshold: float
    positive: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("The positive class", self.positive, 0, 1)
        check_number("The threshold", self.threshold, "(0, 1)")

    def weights(self, rows: Rows, models: Sequence[Any]) -> Any:
        assigned = rows.columns.get(validation.MODEL, ())
        return models[assigned[0] if len(assigned) else 0]

    def sums(self, rows: Rows, weights: Any) -> measures.Sums:
        output = networks.output(weights, rows.columns["x"], self.target)
        return measures.sums(rows, output, self.target, self.positive, self.threshold)

    def finish(self, sums: measures.Sums, policy: Policy, curves: bool) -> Json:
        return measures.finish(sums, self.target, self.positive, self.threshold, policy, curves)


@dataclass(frozen=True, kw_only=True)
class Scores(_Scoring):
    name, learned = "tabular.scores", ("label", "positive")
    sends = "Sums that score the model: counts by class and by predicted chance, and errors"

    def is_additive(self, clients: ClientData) -> bool:
        return validation.MODEL not in clients.variables

    def measure(self, rows: Rows, models: Sequence[Any]) -> measures.Sums:
        weights = self.weights(rows, models)
        sums = self.sums(rows, weights)
        if isinstance(weights, dict):  # trees
            return sums
        return sums | {"reliance": networks.reliance(weights, rows.columns["x"])}


@dataclass(frozen=True, kw_only=True)
class ClientScores(_Scoring):
    learned, release = ("label", "positive"), "by_site"
    sends = "The site's own scores of the model"

    def measure(self, rows: Rows, models: Sequence[Any]) -> Json:
        if not len(rows) or rows.policy.withholds(rows.count()):
            return {}
        sums = self.sums(rows, self.weights(rows, models))
        scores = self.finish(sums, rows.policy, curves=False)
        if isinstance(self.target, Classes) and not rows.policy.is_open:
            if scores["hides_shares"]:
                measures.withhold_shares(scores)
            else:
                scores["cells"] = measures.cells_of(sums, self.target)
        return {name: scores[name] for name in ("overall", "intervals", "cells") if name in scores}


def requests(outcome: str, rule: Decision, policy: Policy) -> list[Request]:
    """The queries that `score` may ask of a site."""
    kinds = (Scores, ClientScores) if policy.by_site else (Scores,)
    return [kind(outcome=outcome, threshold=rule.threshold) for kind in kinds]


def needs_ids(clients: ClientData) -> bool:
    """Whether the examples to score must say whose they are."""
    return not policy_of(clients).is_open and splitting.has_ids(clients)


def score(models: Sequence[Any], steps: Preprocessing, test: ClientData, rule: Decision) -> Json:
    """The results on these examples, of one model or of one for each client."""
    label, policy = steps.label, policy_of(test)
    about: Json = {"outcome": label.name, "label": tagged(label), "threshold": rule.threshold}
    about["positive"] = positive_of(label, rule)
    if len(models) > 1:
        test = validation.Assigned(tuple(test.client_ids)).of(test)
    sent = tuple(each if isinstance(each, dict) else tuple(each) for each in models)
    asked = [Scores(**about), ClientScores(**about)] if policy.by_site else [Scores(**about)]
    sums, *by_site = queries.run(queries.together(*(q.ask(test, models=sent) for q in asked)))
    scores = asked[0].finish(sums, policy, curves=True)
    each = {name: answer[name] for answer in by_site for name in answer if answer[name]}
    if not policy.is_open:
        each = _beside_the_total(each, sums, label, policy)
    scores["clients"] = {name: each[name]["overall"] for name in each}
    scores["client_intervals"] = {name: each[name]["intervals"] for name in each}
    if "reliance" in sums:
        starts = np.cumsum([0, *(feature.width for feature in steps.features[:-1])])
        scores["importances"] = shares(steps, np.add.reduceat(sums["reliance"], starts))
    return scores


def _beside_the_total(each: Json, sums: measures.Sums, label: Label, policy: Policy) -> Json:
    """The sites' scores, without those by which subtraction would give what others withhold."""
    sizes = {name: each[name]["overall"]["num_examples"] for name in each}
    hidden = policy.covering(sizes, sums["count"].rows)
    each = {name: each[name] for name in each if name not in hidden}
    if isinstance(label, Classes):
        shown = {name: each[name]["cells"] for name in each if "cells" in each[name]}
        for name in policy.covering(shown, measures.cells_of(sums, label)):
            measures.withhold_shares(each[name])
    return each


def shares(steps: Preprocessing, amounts: np.ndarray) -> dict[str, float]:
    """Each column's share of the total, the largest first."""
    order, total = np.argsort(-amounts, kind="stable"), amounts.sum() or 1
    return {steps.features[at].name: float(amounts[at] / total) for at in order}


def positive_of(label: Label, rule: Decision) -> int:
    """The position of the class that sensitivity is about."""
    if len(label.classes) != 2 and rule != Decision():
        raise InputError(
            f"{option('positive')} and {option('threshold')} need a label of two classes. "
            f"{option('one_vs_rest')} makes one."
        )
    if rule.positive is None:
        return int(not (isinstance(label, Classes) and label.rest))
    name = cells.level_name(rule.positive)
    if name not in label.classes:
        raise InputError(f"{option('positive')} is one of {listed(label.classes)}, not {name!r}.")
    return label.classes.index(name)


def coefficients(layers: networks.Layers, steps: Preprocessing, positive: int) -> list[Json]:
    """A linear model's terms in the columns' own units: for a number, or against the first
    level. Those of classes are log odds, of the `positive` one or else of each against the
    first."""
    label, w, b = steps.label, *(np.asarray(layers[0][name], np.float64) for name in "wb")
    names: list[str | None]
    if isinstance(label, Amount):
        names, w, b = [None], w * label.deviation, b * label.deviation + label.mean
    else:
        base = 1 - positive if label.width == 2 else 0
        names = [name for name in label.classes if name != label.classes[base]]
        w, b = (np.delete(x - x[..., base, None], base, -1) for x in (w, b))
    terms, rows = list[tuple[str, str | None, Any]](), iter(w)
    for feature in steps.features:
        weights = np.array(list(itertools.islice(rows, feature.width)))
        if isinstance(feature, Number):
            terms.append((feature.name, None, slope := weights[0] / feature.deviation))
            terms += [(feature.name, "", gap + slope * feature.mean) for gap in weights[1:]]
            b = b - slope * feature.mean - feature.missing_share * weights[1:].sum(0)
        else:
            first = int(not feature.categories[0] and feature.width > 1)
            levels = enumerate(feature.categories)
            terms += [
                (feature.name, n, weights[at] - weights[first]) for at, n in levels if at != first
            ]
            b = b + weights[first] - np.array(feature.shares) @ weights
    return [
        {"column": column, "level": level, "class": name, "estimate": float(estimates[at])}
        for at, name in enumerate(names)
        for column, level, estimates in [(None, None, b), *terms]
    ]
