"""How well a model predicts, from one sum over the clients. Intervals are of 95%.

The ROC and calibration come from the counts of each class in fine bins of the log odds.
"""

import math
from typing import Any

import numpy as np

from covey.formats import records
from covey.frame.summaries import auc_of_bins
from covey.queries import Count, Policy, Rows
from covey.tabular.inputs.bins import cuts
from covey.tabular.inputs.label import UNKNOWN, Amount, Classes, Label
from covey.tabular.inputs.preprocessing import Json
from covey.tabular.training import networks

Sums = dict[str, Any]

_Z = 1.959963984540054
_BINS, _STEP = 8192, 0.00175  # even in asinh(16 * log odds), which they cover up to 40
_CENTRES = np.sinh((np.arange(_BINS) - _BINS // 2 + 0.5) * _STEP) / 16
_AMOUNTS = np.linspace(-2.5, 2.5, 41)  # the edges between bins of standardised predictions
_GROUPS, _ROC_POINTS = 10, 200
_SHARES = ("accuracy", "baseline_accuracy", "sensitivity", "specificity", "ppv", "npv", "skill")
_WITHHELD = [math.nan] * 3


def sums(rows: Rows, output: np.ndarray, label: Label, positive: int, threshold: float) -> Sums:
    """At a client, given the model's `output` for its examples."""
    y = rows.columns["y"]
    if isinstance(label, Amount):
        offset = np.float64(label.offset or 0)
        return _of_amounts(output[:, 0] - offset, y - offset) | {"count": rows.count()}
    return _of_classes(rows, output.astype(np.float64), positive, threshold)


def cells_of(sums: Sums, label: Classes) -> list[int]:
    """The counts that the shares of some scores show."""
    rows, right, held = sums["count"].rows, sums["right"].rows[1], sums["held"].rows
    commonest = held[label.commonest or 0]
    counts = [right, rows - right, commonest, rows - commonest]
    if label.width == 2:
        counts += [*sums["found"].rows, *sums["missed"].rows]
    return list(map(int, counts))


def withhold_shares(scores: Json) -> None:
    scores["overall"] |= {name: math.nan for name in _SHARES if name in scores["overall"]}
    scores["intervals"] |= {name: _WITHHELD for name in _SHARES if name in scores["intervals"]}


def _of_classes(rows: Rows, logits: np.ndarray, positive: int, threshold: float) -> Sums:
    y = rows.columns["y"]
    width, known = logits.shape[1], y != UNKNOWN
    logs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    given = np.where(known, logs[np.arange(len(y)), y], -networks.LOSS_OF_UNKNOWN)
    brier = np.exp(2 * logs).sum(1) - 2 * np.exp(given) * known + known
    best = called = logits.argmax(1)
    if width == 2:
        odds, event, brier = logs[:, positive] - logs[:, 1 - positive], y == positive, brier / 2
        called = np.where(np.exp(logs[:, positive]) >= threshold, positive, 1 - positive)
    else:  # calibration is then of the chance that the likeliest class is right
        top = np.minimum(logs.max(1), -1e-17)
        odds, event = top - np.log(-np.expm1(top)), best == y
    bins = np.floor(np.arcsinh(16 * odds) / _STEP).clip(-_BINS // 2, _BINS // 2 - 1).astype(int)
    ranked = (2 * (bins + _BINS // 2) + event)[known | (width > 2)]
    return {
        "count": rows.count(),
        "right": rows.count(best == y, 2),
        "held": rows.count(y, width),
        "found": rows.count(np.where(called == y, y, -1), width),
        "missed": rows.count(np.where(called != y, y, -1), width),
        "mistaken": rows.count(np.where(known & (called != y), called, -1), width),
        "sums": np.array([-given.sum(), brier.sum(), brier @ brier]),
        "brier": np.bincount(y[known], brier[known], width).astype(np.float64),
        "bins": np.bincount(ranked, minlength=2 * _BINS).reshape(-1, 2).astype(np.int64),
    }


def _of_amounts(guess: np.ndarray, y: np.ndarray) -> Sums:
    terms = np.array([np.ones_like(y), guess, y, abs(guess - y), (guess - y) ** 2, y**2])
    bins, size = np.searchsorted(_AMOUNTS, guess), len(_AMOUNTS) + 1
    by_bin = [np.bincount(bins, terms[at], size) for at in (0, 1, 2, 5)]
    return {"products": terms @ terms.T, "bins": np.array(by_bin, np.float64).T}


def finish(
    sums: Sums, label: Label, positive: int, threshold: float, policy: Policy, curves: bool
) -> Json:
    """`overall` and `intervals`, which has an estimate and its ends for each measure. With
    `curves`, also what only all clients together can show."""
    with np.errstate(all="ignore"):
        if isinstance(label, Amount):
            overall, spans, more = _about_amounts(sums, label, policy.least_rows(sums["count"]))
        else:
            overall, spans, more = _about_classes(sums, label, positive, policy)
            if curves:
                more = _about_chances(sums, spans, policy, label.width == 2)
                more |= _about_each_class(sums, label, positive, threshold, policy)
    spans = {name: list(map(float, span)) for name, span in spans.items()}
    overall |= {
        name: spans[name][0] for name in ("accuracy", "auc", "rmse", "mae") if name in spans
    }
    auc = spans.get("auc", [0, 0])  # a model may rank well, though its chances are off
    better = spans["skill"][1] > 0 or (auc[0] > 0.7 and auc[1] > 0.5)
    scores = {"overall": records.plain(overall), "intervals": spans}
    return scores | {"better_than_baseline": better, **records.plain(more)}


def _about_classes(
    sums: Sums, label: Classes, positive: int, policy: Policy
) -> tuple[Json, Json, Json]:
    count, right, held = sums["count"], sums["right"], sums["held"].rows
    rows, commonest, (loss, brier, squares) = int(count.rows), label.commonest or 0, sums["sums"]
    hides_accuracy = policy.withholds_share(*right.people)
    hides_classes = policy.few_people(sums["held"].people).any()
    hides_baseline = hides_classes or policy.few_rows(rows - held[commonest], count)
    overall = {"num_examples": rows, "loss": loss / rows}
    overall["baseline_accuracy"] = math.nan if hides_baseline else held[commonest] / rows
    spans: Json = {"accuracy": _WITHHELD if hides_accuracy else _wilson(right.rows[1], rows)}
    spans["brier"] = _mean(brier, squares, rows, 0)
    mix = held / held.sum()
    base = (mix @ mix - 2 * mix + 1) / (2 if label.width == 2 else 1)  # its Brier score, by class
    spans["skill"] = _skill(brier, held @ base, squares, sums["brier"] @ base, held @ base**2, rows)
    hides_shares = bool(hides_accuracy or hides_baseline)
    if label.width == 2:
        spans["auc"] = _WITHHELD if hides_classes else _auc(*_by_odds(sums)[1:])
        spans["skill"] = _WITHHELD if hides_classes else spans["skill"]
        spans |= _rates(sums, positive, policy)
        hides_shares = hides_shares or _hides_rates(sums, positive, policy)
    return overall, spans, {"hides_shares": hides_shares}


def _about_each_class(
    sums: Sums, label: Classes, positive: int, threshold: float, policy: Policy
) -> Json:
    if label.width == 2:
        return {"positive": label.classes[positive], "threshold": threshold}
    return {"by_class": {name: _rates(sums, n, policy) for n, name in enumerate(label.classes)}}


def _confusion(sums: Sums, position: int) -> tuple[int, int, int, int]:
    """One class's true positives, false negatives, false positives and true negatives."""
    found, missed, mistaken = (
        sums[name].rows[position] for name in ("found", "missed", "mistaken")
    )
    return found, missed, mistaken, sums["held"].rows.sum() - found - missed - mistaken


def _hides_rates(sums: Sums, position: int, policy: Policy) -> bool:
    """Any three of the four counts give the fourth, so all are withheld if one is small."""
    names = ["found", "missed", "mistaken"]
    people = [sums[name].people[position] for name in names]
    if len(sums["found"].people) == 2:
        people.append(sums["found"].people[1 - position])
    is_few = policy.few_rows(_confusion(sums, position)[-1], sums["count"])
    return bool(is_few or policy.few_people(np.array(people)).any())


def _rates(sums: Sums, position: int, policy: Policy) -> Json:
    found, missed, mistaken, cleared = _confusion(sums, position)
    rates = {
        "sensitivity": _wilson(found, found + missed),
        "specificity": _wilson(cleared, cleared + mistaken),
        "ppv": _wilson(found, found + mistaken),
        "npv": _wilson(cleared, cleared + missed),
    }
    return dict.fromkeys(rates, _WITHHELD) if _hides_rates(sums, position, policy) else rates


def _by_odds(sums: Sums) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log odds that occur, and at each the counts without and with the event."""
    used = np.flatnonzero(sums["bins"].any(axis=1))
    no, yes = sums["bins"][used].T
    return _CENTRES[used], no, yes


def _about_chances(sums: Sums, spans: Json, policy: Policy, is_binary: bool) -> Json:
    """The curves. It adds the measures of calibration to the `spans`."""
    (odds, no, yes), count = _by_odds(sums), sums["count"]
    least = policy.least_rows(count)
    if not len(odds) or policy.few_rows(np.array([no.sum(), yes.sum()]), count).any():
        spans["calibration_slope"] = spans["calibration_intercept"] = _WITHHELD
        return {"calibration": []}
    spans["calibration_slope"] = _logistic(np.column_stack([odds, odds**0]), 0 * odds, no, yes)
    spans["calibration_intercept"] = _logistic(odds[:, None] ** 0, odds, no, yes)
    events, chances = np.column_stack([no, yes]), (no + yes) / (1 + np.exp(-odds))
    starts = [0, *_shown_cuts(events, cuts(no + yes, _GROUPS, max(least, 5)), policy, count)]
    groups = np.add.reduceat(np.column_stack([no + yes, chances, yes]), starts)
    curves: Json = {
        "calibration": [
            {"rows": int(n), "predicted": p / n, "observed": _wilson(k, n)} for n, p, k in groups
        ]
    }
    if is_binary and no.any() and yes.any():
        ends = _shown_cuts(events[::-1], cuts((no + yes)[::-1], _ROC_POINTS, least), policy, count)
        above = [np.cumsum([0, *each[::-1]])[[0, *ends, -1]] / each.sum() for each in (no, yes)]
        curves["roc"] = {"false_positive_rate": above[0], "sensitivity": above[1]}
    return curves


def _shown_cuts(events: np.ndarray, ends: list[int], policy: Policy, count: Count) -> list[int]:
    """Those of the cuts between which no outcome has a few rows, nor after the last."""
    running, kept = np.cumsum(events, axis=0), list[int]()
    for end in ends:
        before = running[end - 1] - (running[kept[-1] - 1] if kept else 0)
        if not policy.few_rows(np.append(before, running[-1] - running[end - 1]), count).any():
            kept.append(end)
    return kept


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
    ends = _around(total / rows, np.sqrt(variance / rows)).clip(floor)[1:]
    return np.array([total / rows, *ends])


def _wilson(count: float, rows: float) -> list[float]:
    if not rows:
        return [math.nan] * 3
    centre, half = count + _Z**2 / 2, _Z * math.sqrt(count * (1 - count / rows) + _Z**2 / 4)
    return [count / rows, *(min(max((centre + h) / (rows + _Z**2), 0), 1) for h in (-half, half))]


def _skill(a: float, b: float, aa: float, ab: float, bb: float, rows: float) -> list[float]:
    """1 - a / b for two losses on the same rows, from their sums and products: the delta method."""
    ratio = np.float64(a) / b if b else np.float64("nan")
    squares = np.maximum(aa - 2 * ratio * ab + ratio**2 * bb, 0) * rows / np.float64(rows - 1)
    return [1 - ratio, *np.minimum(_around(1 - ratio, np.sqrt(squares) / b), 1)[1:]]


def _auc(no: np.ndarray, yes: np.ndarray) -> list[float]:
    """Its interval is taken on the scale of log odds."""
    auc, error = np.array(auc_of_bins(no, yes))
    ends = _around(np.log(auc / (1 - auc)), error / (auc * (1 - auc)))[1:]
    return [auc, *(1 / (1 + np.exp(-ends)))]


def _logistic(x: np.ndarray, offset: np.ndarray, no: np.ndarray, yes: np.ndarray) -> np.ndarray:
    """The first coefficient of a logistic regression on counts, or NaN if it has none."""
    beta = np.zeros(x.shape[1])
    for _ in range(50 if no.any() and yes.any() else 0):
        chance = 1 / (1 + np.exp(-offset - x @ beta))
        information = x.T * ((no + yes) * chance * (1 - chance)) @ x
        if not np.linalg.cond(information) < 1e12:
            break
        covariance = np.linalg.inv(information)
        step = covariance @ x.T @ (yes - (no + yes) * chance)
        beta += step / max(1, abs(x @ step).mean())  # from far off, Newton's step overshoots
        if abs(step).max() < 1e-9:
            return _around(beta[0], np.sqrt(covariance[0, 0]))
    return np.full(3, np.nan)
