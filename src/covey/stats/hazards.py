"""Cox's proportional hazards model (Cox, 1972), with Efron's (1977) or Breslow's ties.

With d events at a time, Efron takes the l-th against the risk set less l/d of those events. A
stratum needs two passes: sums by time, which give the hazards, and then sums over its rows. Within
a client both are local. Across clients each is a round trip.
"""

import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from covey import Dataset
from covey.core.checks import check_choice
from covey.core.errors import InputError, option
from covey.data.built_ins import Measure
from covey.formats import PathLike
from covey.stats import events, regression, syntax
from covey.stats import grid as grids
from covey.stats.cohort import Cohort
from covey.stats.design import Cases, Design
from covey.stats.questions import maskable, total
from covey.stats.results import Fit
from covey.tabular import reading
from covey.tabular.options import Columns, Format, with_keywords

Ties = Literal["efron", "breslow"]


@with_keywords
def cox(
    data: reading.Data,
    formula: str,
    *,
    time: str,
    event: str,
    client: str | None = None,
    stratify: bool = True,
    strata: str | None = None,
    ties: Ties = "efron",
    grid: grids.Grid = None,
    offset: str | None = None,
    weights: str | None = None,
    robust: bool | Literal["client"] = False,
    by_site: bool = False,
    out: PathLike | None = None,
    form: Format,
    columns: Columns,
) -> Fit:
    """Fits a formula like `age + C(grade)` to the time until an event.

    `event` is a column, or a comparison such as `status == 2`. Each client has its own baseline
    hazard unless `stratify` is False, and so has each level of the column `strata`. Without
    `stratify`, sites need a `grid`, a step or a list of times, and choose one if none is given.
    The other keywords are those of `glm`.
    """
    check_choice(option("ties"), ties, get_args(Ties))
    if syntax.sides(formula)[0] is not None:
        raise InputError(f"The formula is like 'age + sex', without ~. See {option('time')}.")
    if stratify and grid is not None:
        raise InputError(f"Stratified by client, the times are exact. Leave out {option('grid')}.")
    roles = {"time": time, "strata": strata, "offset": offset, "weights": weights}
    cohort = Cohort.read(data, client, form, columns, formula, roles | {"outcome": event}, True)
    regression.check_options(cohort, robust, by_site)
    outcome = events.settle(cohort)
    cohort.settle()
    model = regression.Regression(cohort, ties, robust, binary=True)
    if not model.events:
        raise InputError(f"No complete row has the event, {outcome}.")
    asked = {"kind": "cox", "formula": formula, "outcome": outcome, "ties": ties}
    asked |= {role: text for role, text in roles.items() if text}
    found: dict[str, Any] = {}
    evaluate = None
    if not stratify:
        times, on_grid = grids.agree(cohort, grid, 2 * len(model.scale) + 4)
        moves: Any = grids.joined(cohort, times) if cohort.least > 1 else []
        evaluate = functools.partial(_across, model, {"times": times, "moves": moves}, on_grid)
        found = {"grid": times.tolist()} if on_grid else {}
    found |= model.fit(0, by_site, evaluate)
    if "grid" in found:  # follow-up ends with it
        found["events"] = int(cohort.ask(grids.counts, times=times)[..., 0].sum())
    return Fit.of(asked | {"stratify": bool(stratify)}, found | cohort.record(), out, grid)


class _Rows(NamedTuple):
    """One client's rows of one stratum. `x` has a row for each column of the model."""

    x: np.ndarray
    weights: np.ndarray
    eta: np.ndarray
    places: np.ndarray
    event: np.ndarray

    def by_time(self, count: int) -> np.ndarray:
        """The events and their weights. Then the risks, and the risks times each column: of the
        rows that leave at each time, and of its events."""
        risks, at = self.weights * np.exp(self.eta), self.places[self.event]
        sums = np.empty((2, len(self.x) + 2, count))
        sums[:, 0] = np.bincount(at, None, count), np.bincount(at, self.weights[self.event], count)
        for column, factor in enumerate((1, *self.x), 1):
            own = risks * factor
            sums[0, column] = np.bincount(self.places, own, count)
            sums[1, column] = np.bincount(at, own[self.event], count)
        return sums

    def derivatives(self, hazards: np.ndarray) -> tuple[Any, ...]:
        """The rows' own part of the log-likelihood, the score and the information."""
        observed, expected = self.weights * self.event, self._expected(hazards)
        x = self.x * np.sqrt(np.maximum(expected, 0))
        return observed @ self.eta, self.x @ (observed - expected), x @ x.T

    def scores(self, hazards: np.ndarray, means: np.ndarray) -> np.ndarray:
        """Each row's score residual."""
        at_event, so_far, spared = means
        observed, risks = self.weights * self.event, self.weights * np.exp(self.eta)
        found = self.x * (observed - self._expected(hazards)) + so_far[:, self.places] * risks
        at = self.places[self.event]
        found[:, self.event] -= at_event[:, at] * observed[self.event]
        found[:, self.event] -= spared[:, at] * risks[self.event]
        return found

    def _expected(self, hazards: np.ndarray) -> np.ndarray:
        so_far, spared = hazards[:, self.places]
        return self.weights * np.exp(self.eta) * (so_far - spared * self.event)


class _RiskSets:
    """What follows from a stratum's sums by time. `hazards` has the cumulative hazard, and the
    part of its last step that a row with an event is spared."""

    def __init__(self, sums: np.ndarray, efron: bool) -> None:
        tied, self._weight = sums[0, 0].round().astype(np.intp), sums[1, 0]
        self._all = np.cumsum(sums[0, 1:, ::-1], axis=1)[:, ::-1]
        self._own = sums[1, 1:]
        at = np.repeat(np.arange(len(tied)), tied)
        gone = efron * (np.arange(len(at)) - (np.cumsum(tied) - tied)[at]) / tied[at]
        weight, risk = self._weight[at] / tied[at], self._all[0, at] - gone * self._own[0, at]
        self.value = -weight @ np.log(risk)
        self._steps = [np.bincount(at, weight * gone**n / risk, len(tied)) for n in (0, 1)]
        self._bends = [np.bincount(at, weight * gone**n / risk**2, len(tied)) for n in (0, 1, 2)]
        self.hazards = np.array([np.cumsum(self._steps[0]), self._steps[1]])

    def explained(self) -> np.ndarray:
        """The part of the rows' products that the means of the risk sets take away."""
        return (
            self._mix(*self._bends[:2]) @ self._all[1:].T
            - self._mix(*self._bends[1:]) @ self._own[1:].T
        )

    def means(self) -> np.ndarray:
        """The mean of the columns at each event, and that mean times each of the `hazards`."""
        at_event = self._mix(*self._steps) / np.where(self._weight > 0, self._weight, 1)
        so_far = np.cumsum(self._mix(*self._bends[:2]), axis=1)
        return np.array([at_event, so_far, self._mix(*self._bends[1:])])

    def _mix(self, of_all: np.ndarray, of_own: np.ndarray) -> np.ndarray:
        return of_all * self._all[1:] - of_own * self._own[1:]


def _strata(
    design: Design,
    cases: Cases,
    times: np.ndarray | None,
    centre: Any,
    scale: Any,
    beta: Any,
    moves: Any = (),
) -> Iterator[tuple[_Rows, int]]:
    """Each stratum's rows and its number of times: these `times`, or else its own. `moves` is
    what `grid.joined` gives, if anything."""
    for stratum in range(count := grids.groups(design)):
        own = cases.part(cases.values["`strata"] == stratum) if count > 1 else cases
        x = design.matrix(own, centre, scale)
        eta = np.asarray(beta) @ x + own.values.get("`offset", 0)
        if times is None:
            event = own.values["`outcome"] > 0
            at = np.unique(own.values["`time"][event])
            places = np.searchsorted(at, own.values["`time"], "right")  # 0: before any event
            rows = _Rows(x, design.weights(own), eta - eta.max(initial=-np.inf), places, event)
            yield rows, len(at) + 1
        else:
            _, places, event = grids.placed(own, times)
            if len(moves):
                places = np.clip(moves[stratum], 0, len(times) - 1)[places, 1 - event]
            yield _Rows(x, design.weights(own), eta, places, event), len(times)


def _meat(scores: list[np.ndarray], robust: bool | str) -> np.ndarray:
    if robust == "client":
        scores = [np.sum([own.sum(axis=1, keepdims=True) for own in scores], axis=0)]
    return np.sum([own @ own.T for own in scores], axis=0) if robust else np.zeros((0, 0))


def _within(
    efron: bool, design: Design, cases: Cases, *, robust: bool | str, **at: np.ndarray
) -> tuple[Any, ...]:
    parts, scores = [], []
    for rows, count in _strata(design, cases, None, **at):
        sets = _RiskSets(sums := rows.by_time(count), efron)
        value, score, products = rows.derivatives(sets.hazards)
        parts.append((value + sets.value, score, products - sets.explained(), np.diag(products)))
        if robust:  # as in statsmodels, the residuals are Breslow's whatever the ties
            sets = _RiskSets(sums, False)
            scores.append(rows.scores(sets.hazards, sets.means()))
    return *map(sum, zip(*parts, strict=True)), _meat(scores, robust)


@np.errstate(all="ignore")
def _across(
    model: regression.Regression, when: dict[str, Any], on_grid: bool, beta: Any, robust: bool | str
) -> tuple[Any, ...]:
    at = {**when, "beta": beta, **model.scaling}
    odd, sums = model.cohort.ask(_by_time, **at)
    if odd:
        return (odd,)
    # A grid makes so many ties that Breslow's residuals would be too small.
    strata = [_RiskSets(own, model.kind == "efron" and (on_grid or not robust)) for own in sums]
    explained = sum(sets.explained() for sets in strata)
    odd, hazards, explained = maskable([sets.hazards for sets in strata], explained)
    if odd:
        return (odd,)
    means = [sets.means() for sets in strata] if robust else []
    about = {"hazards": hazards, "means": means, "robust": robust, "apart": robust == "client"}
    odd, value, score, products, meat = model.cohort.ask(_by_row, **about, **at)
    value = value + sum(sets.value for sets in strata)
    return odd, value, score, products - explained, np.diag(products), meat


@total("risk_sets", "Sums of the model's columns over each interval of time, at each step")
def _by_time(design: Design, *, times: list[float], **at: Any) -> Measure:
    design.check_rows(len(design.columns), "terms")
    grid = grids.checked(design, times, 2 * len(design.columns) + 4)

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        strata = _strata(design, design.cases(dataset), grid, **at)
        return maskable([rows.by_time(count) for rows, count in strata])

    return measure


@total("hazard_terms", "The likelihood and its first two derivatives, at each step of the fit")
def _by_row(
    design: Design,
    *,
    times: list[float],
    hazards: Any,
    means: Any,
    robust: bool | str,
    apart: bool,
    **at: Any,
) -> Measure:
    design.check_rows(len(design.columns), "terms")
    grid, hazards, means = grids.checked(design, times, 2), np.asarray(hazards), np.asarray(means)

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        parts, scores = [], []
        for stratum, (rows, _) in enumerate(_strata(design, design.cases(dataset), grid, **at)):
            parts.append(rows.derivatives(hazards[stratum]))
            scores += [rows.scores(hazards[stratum], means[stratum])] if robust else []
        return maskable(*map(sum, zip(*parts, strict=True)), _meat(scores, robust))

    return measure


regression.LIKELIHOODS |= {t: functools.partial(_within, t == "efron") for t in get_args(Ties)}
