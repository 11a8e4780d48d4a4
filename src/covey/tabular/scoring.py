"""How well a model predicts, from one sum over the clients. Intervals are of 95%.

The ROC and calibration come from the counts of each class in fine bins of the log odds.
"""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import covey
from covey.core.checks import check_integer, check_number
from covey.core.errors import InputError, option
from covey.data import ClientData
from covey.data.built_ins import given, question
from covey.data.readers.tables.names import listed
from covey.data.remote import MIN_ROWS, columns_of
from covey.formats import records
from covey.tabular import networks, reading, values
from covey.tabular.bins import cuts
from covey.tabular.features import Number
from covey.tabular.label import UNKNOWN, Amount, Classes, Label
from covey.tabular.options import Decision
from covey.tabular.preprocessing import Json, Preprocessing, tagged, untagged
from covey.tabular.profile import MOST_CLASSES

Sums = dict[str, np.ndarray]

_Z = 1.959963984540054
_BINS, _STEP = 8192, 0.00175  # even in asinh(16 * log odds), which they cover up to 40
_CENTRES = np.sinh((np.arange(_BINS) - _BINS // 2 + 0.5) * _STEP) / 16
_AMOUNTS = np.linspace(-2.5, 2.5, 41)  # the edges between bins of standardised predictions
_GROUPS, _ROC_POINTS = 10, 200


def score(weights: Sequence[Any], steps: Preprocessing, test: ClientData, rule: Decision) -> Json:
    """The results on these examples, of one model or of one for each client."""
    label = steps.label
    keywords = {"kind": steps.flags["model"], "label": tagged(label), "own": len(weights) > 1}
    keywords |= {"element": str(test.element_type), "threshold": rule.threshold}
    keywords |= {"positive": (positive := positive_of(label, rule))}
    ask = (weights if len(weights) > 1 else weights[0], test.datasets())
    sums, least = _scores(**keywords, by_client=False)(*ask), reading.fewest_rows(test)
    found = _finish(sums, label, positive, rule.threshold, least, curves=True)
    each: Json = {}
    if reading.by_client_allowed(test):
        texts = zip(test.client_ids, _scores(**keywords, by_client=True)(*ask), strict=True)
        each = {name: own for name, text in texts if (own := json.loads(text))}
    found["clients"] = {name: own["overall"] for name, own in each.items()}
    found["client_intervals"] = {name: own["intervals"] for name, own in each.items()}
    if "reliance" in sums:
        starts = np.cumsum([0, *(feature.width for feature in steps.features[:-1])])
        found["importances"] = shares(steps, np.add.reduceat(sums["reliance"], starts))
    return found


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
    if (name := values.category(rule.positive)) not in label.classes:
        raise InputError(f"{option('positive')} is one of {listed(label.classes)}, not {name!r}.")
    return label.classes.index(name)


def coefficients(layers: networks.Layers, steps: Preprocessing, positive: int) -> list[Json]:
    """A linear model's terms in the columns' own units: for a number, or against the first level.
    Those of classes are log odds, of the `positive` one or else of each against the first."""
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
        own = np.array(list(itertools.islice(rows, feature.width)))
        if isinstance(feature, Number):
            terms.append((feature.name, None, slope := own[0] / feature.deviation))
            terms += [(feature.name, "", gap + slope * feature.mean) for gap in own[1:]]
            b = b - slope * feature.mean - feature.missing_share * own[1:].sum(0)
        else:
            first = int(not feature.categories[0] and feature.width > 1)
            levels = enumerate(feature.categories)
            terms += [(feature.name, n, own[at] - own[first]) for at, n in levels if at != first]
            b = b + own[first] - np.array(feature.shares) @ own
    return [
        {"column": column, "level": level, "class": name, "estimate": float(estimates[at])}
        for at, name in enumerate(names)
        for column, level, estimates in [(None, None, b), *terms]
    ]


@question("tabular.scores")
def _scores(
    *, element: str, kind: str, label: Json, own: bool, by_client: bool, **rule: Any
) -> covey.Computation:
    target, row = untagged(label), covey.to_type(element)
    check_integer("The number of classes", target.width, 1, MOST_CLASSES)
    positive = check_integer("The positive class", rule["positive"], 0, 1)
    threshold = check_number("The threshold", rule["threshold"], "(0, 1)")

    def measure(output: np.ndarray, y: np.ndarray) -> Sums:
        if isinstance(target, Amount):
            offset = np.float64(target.offset or 0)
            return _of_amounts(output[:, 0] - offset, y - offset)
        return _of_classes(output.astype(np.float64), y, positive, threshold)

    def scores(weights: Any, rows: covey.Dataset) -> Any:
        x, y = (rows.columns()[name] for name in "xy")
        if by_client and len(y) < max(MIN_ROWS.get(), 1):
            return "{}"
        sums = measure(networks.output(weights, x, target), y)
        if by_client:  # as JSON, which can hold NaN, and can be empty
            found = _finish(sums, target, positive, threshold, MIN_ROWS.get(), curves=False)
            return json.dumps(records.plain(found))
        return sums if kind == "trees" else sums | {"reliance": networks.reliance(weights, x)}

    empty = measure(np.zeros((0, target.width)), np.zeros(0, np.int32))
    empty |= {} if kind == "trees" else {"reliance": np.zeros(columns_of(row)["x"].dims)}
    gives = None if by_client else empty
    return given(scores, networks.weights_type(kind), row, gives, own=bool(own))


def _of_classes(logits: np.ndarray, y: np.ndarray, positive: int, threshold: float) -> Sums:
    width, known = logits.shape[1], y != UNKNOWN
    logs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    own = np.where(known, logs[np.arange(len(y)), y], -networks.LOSS_OF_UNKNOWN)
    brier = np.exp(2 * logs).sum(1) - 2 * np.exp(own) * known + known
    best = called = logits.argmax(1)
    if width == 2:
        odds, event, brier = logs[:, positive] - logs[:, 1 - positive], y == positive, brier / 2
        called = np.where(np.exp(logs[:, positive]) >= threshold, positive, 1 - positive)
    else:  # calibration is then of the chance that the likeliest class is right
        top = np.minimum(logs.max(1), -1e-17)
        odds, event = top - np.log(-np.expm1(top)), best == y
    bins = np.floor(np.arcsinh(16 * odds) / _STEP).clip(-_BINS // 2, _BINS // 2 - 1).astype(int)
    ranked = (2 * (bins + _BINS // 2) + event)[known | (width > 2)]
    counts = (y[known], y[best == y], called[known], y[called == y])
    return {
        "counts": np.array([np.bincount(each, minlength=width) for each in counts], np.int64),
        "rows": np.array(len(y), np.int64),
        "sums": np.array([-own.sum(), brier.sum(), brier @ brier]),
        "brier": np.bincount(y[known], brier[known], width).astype(np.float64),
        "bins": np.bincount(ranked, minlength=2 * _BINS).reshape(-1, 2).astype(np.int64),
    }


def _of_amounts(guess: np.ndarray, y: np.ndarray) -> Sums:
    terms = np.array([np.ones_like(y), guess, y, abs(guess - y), (guess - y) ** 2, y**2])
    bins, size = np.searchsorted(_AMOUNTS, guess), len(_AMOUNTS) + 1
    by_bin = [np.bincount(bins, terms[at], size) for at in (0, 1, 2, 5)]
    return {"products": terms @ terms.T, "bins": np.array(by_bin, np.float64).T}


def _finish(
    sums: Sums, label: Label, positive: int, threshold: float, least: int, curves: bool
) -> Json:
    """`overall` and `intervals`, which has an estimate and its ends for each measure. With
    `curves`, also what only all clients together can show."""
    with np.errstate(all="ignore"):
        if isinstance(label, Amount):
            overall, spans, more = _about_amounts(sums, label, least)
        else:
            overall, spans, more = _about_classes(sums, label, positive, threshold, least, curves)
    spans = {name: list(map(float, span)) for name, span in spans.items()}
    overall |= {
        name: spans[name][0] for name in ("accuracy", "auc", "rmse", "mae") if name in spans
    }
    auc = spans.get("auc", [0, 0])  # a model may rank well, though its chances are off
    better = spans["skill"][1] > 0 or (auc[0] > 0.7 and auc[1] > 0.5)
    found = {"overall": records.plain(overall), "intervals": spans}
    return found | {"better_than_baseline": better, **records.plain(more)} if curves else found


def _about_classes(
    sums: Sums, label: Classes, positive: int, threshold: float, least: int, curves: bool
) -> tuple[Json, Json, Json]:
    (held, right, called, found), rows = sums["counts"], int(sums["rows"])
    loss, brier, squares = sums["sums"]
    overall = {"num_examples": rows, "loss": loss / rows}
    overall["baseline_accuracy"] = held[label.commonest or 0] / rows
    spans = {"accuracy": _wilson(right.sum(), rows), "brier": _mean(brier, squares, rows, 0)}
    mix = held / held.sum()
    base = (mix @ mix - 2 * mix + 1) / (2 if label.width == 2 else 1)  # its Brier score, by class
    spans["skill"] = _skill(brier, held @ base, squares, sums["brier"] @ base, held @ base**2, rows)
    others = held.sum() - held
    by_class = [
        {
            "sensitivity": _wilson(found[at], held[at], least),
            "specificity": _wilson(others[at] - called[at] + found[at], others[at], least),
            "ppv": _wilson(found[at], called[at], least),
            "npv": _wilson(others[at] - called[at] + found[at], held.sum() - called[at], least),
        }
        for at in ([positive] if label.width == 2 else range(label.width * curves))
    ]
    used = np.flatnonzero(sums["bins"][:, 0] + sums["bins"][:, 1])
    odds, (no, yes) = _CENTRES[used], sums["bins"][used].T
    more: Json = {"by_class": dict(zip(label.classes, by_class, strict=False))}
    if label.width == 2:
        spans |= {"auc": _auc(no, yes), **by_class[0]}
        more = {"positive": label.classes[positive], "threshold": threshold}
    if not curves:
        return overall, spans, more
    spans["calibration_slope"] = _logistic(np.column_stack([odds, odds**0]), 0 * odds, no, yes)
    spans["calibration_intercept"] = _logistic(odds[:, None] ** 0, odds, no, yes)
    chances = (no + yes) / (1 + np.exp(-odds))
    groups = _grouped(np.column_stack([no + yes, chances, yes]), _GROUPS, least)
    more["calibration"] = [
        {"rows": int(n), "predicted": p / n, "observed": _wilson(k, n)} for n, p, k in groups
    ]
    if label.width == 2 and min(no.sum(), yes.sum()) >= max(least, 1):
        ends = cuts((no + yes)[::-1], _ROC_POINTS, least)
        above = [np.cumsum([0, *each[::-1]])[[0, *ends, -1]] / each.sum() for each in (no, yes)]
        more["roc"] = {"false_positive_rate": above[0], "sensitivity": above[1]}
    return overall, spans, more


def _about_amounts(sums: Sums, label: Amount, least: int) -> tuple[Json, Json, Json]:
    products, unit = sums["products"], label.deviation
    rows, guess, y, absolute, squared, base = products[0]
    overall = {"num_examples": int(rows), "loss": squared / rows / 2}
    overall["baseline_rmse"] = unit * np.sqrt(base / rows)
    spread = products[1, 1] - guess**2 / rows
    slope = (products[1, 2] - guess * y / rows) / spread
    error = np.sqrt((base - y**2 / rows - slope**2 * spread).clip(0) / (rows - 2) / spread)
    spans = {
        "rmse": unit * np.sqrt(_mean(squared, products[4, 4], rows, 0)),
        "mae": unit * _mean(absolute, squared, rows, 0),
        "skill": _skill(squared, base, products[4, 4], products[4, 5], products[5, 5], rows),
        "calibration_slope": _around(slope, error),
        "calibration_intercept": unit * _mean(y - guess, squared, rows),
    }
    curve = [
        {"rows": int(n), "predicted": label.baseline + unit * p / n}
        | {"observed": label.baseline + unit * _mean(total, squares, n)}
        for n, p, total, squares in _grouped(sums["bins"], _GROUPS, least)
    ]
    return overall, spans, {"calibration": curve}


def _grouped(bins: np.ndarray, most: int, least: int) -> np.ndarray:
    """The sums of neighbouring bins, whose first column counts rows, in groups of like size."""
    if bins[:, 0].sum() < max(least, 1):
        return bins[:0]
    return np.add.reduceat(bins, [0, *cuts(bins[:, 0], most, max(least, 5))])


def _around(estimate: float, error: float) -> np.ndarray:
    return estimate + _Z * np.array([0, -error, error])


def _mean(total: float, squares: float, rows: float, floor: float = -math.inf) -> np.ndarray:
    variance = np.maximum(squares - total**2 / rows, 0) / np.float64(rows - 1)
    found = _around(total / rows, np.sqrt(variance / rows)).clip(floor)
    return np.array([total / rows, *found[1:]])


def _wilson(count: float, rows: float, least: int = 1) -> list[float]:
    if rows < max(least, 1):
        return [math.nan] * 3
    centre, half = count + _Z**2 / 2, _Z * math.sqrt(count * (1 - count / rows) + _Z**2 / 4)
    return [count / rows, *(min(max((centre + h) / (rows + _Z**2), 0), 1) for h in (-half, half))]


def _skill(a: float, b: float, aa: float, ab: float, bb: float, rows: float) -> list[float]:
    """1 - a / b for two losses on the same rows, from their sums and products: the delta method."""
    ratio = np.float64(a) / b if b else np.float64("nan")
    squares = np.maximum(aa - 2 * ratio * ab + ratio**2 * bb, 0) * rows / np.float64(rows - 1)
    return [1 - ratio, *np.minimum(_around(1 - ratio, np.sqrt(squares) / b), 1)[1:]]


def _auc(no: np.ndarray, yes: np.ndarray) -> list[float]:
    """With the variance of DeLong, DeLong and Clarke-Pearson (1988), on the scale of log odds."""
    if not (no.any() and yes.any()):
        return [math.nan] * 3
    beaten, beating = (
        (np.cumsum(no) - no / 2) / no.sum(),
        1 - (np.cumsum(yes) - yes / 2) / yes.sum(),
    )
    auc = yes @ beaten / yes.sum()
    pairs = ((yes, beaten), (no, beating))
    variance = sum(n @ (own - auc) ** 2 / (n.sum() - 1) / n.sum() for n, own in pairs)
    ends = _around(np.log(auc / (1 - auc)), np.sqrt(variance) / (auc * (1 - auc)))[1:]
    return [auc, *(1 / (1 + np.exp(-ends)))]


def _logistic(x: np.ndarray, offset: np.ndarray, no: np.ndarray, yes: np.ndarray) -> np.ndarray:
    """The first coefficient of a logistic regression on counts, or NaN if it has none."""
    beta = np.zeros(x.shape[1])
    for _ in range(50 * (no.any() and yes.any())):
        chance = 1 / (1 + np.exp(-offset - x @ beta))
        information = x.T * ((no + yes) * chance * (1 - chance)) @ x
        if not np.linalg.cond(information) < 1e12:
            break
        step = (covariance := np.linalg.inv(information)) @ x.T @ (yes - (no + yes) * chance)
        beta += step / max(1, abs(x @ step).mean())  # from far off, Newton's step overshoots
        if abs(step).max() < 1e-9:
            return _around(beta[0], np.sqrt(covariance[0, 0]))
    return np.full(3, np.nan)
