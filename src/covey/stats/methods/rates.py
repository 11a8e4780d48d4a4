"""Incidence rates and prevalences by group, their ratios, and direct standardisation.

The intervals are exact: Garwood's for a rate, Clopper and Pearson's for a share, and conditional on
the events for a ratio of rates. A standardised rate has Fay and Feuer's (1997). With weights, or
several events of one person, they come from robust errors, on the scale of the logarithm.
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from scipy import special

from covey import frame as frames
from covey.core.checks import check_instance, check_number
from covey.core.errors import InputError, option
from covey.frame import Cohort, Frame, Learned, ModelFrame, cells
from covey.queries import Policy, Query, Request, Rows, Spread, check_size, sum_by
from covey.report import Block, Note, Table
from covey.report.wording import NONE, WITHHELD, interval, p_value
from covey.stats import outcomes
from covey.stats.base import Statistic, Stored, Weights, name_for
from covey.stats.regression.fitting import df_of_weights
from covey.stats.regression.inference import critical, two_sided

_TAIL = 0.025
_OVERDISPERSED = 1.1  # counts that vary so much more than Poisson's get robust errors


@dataclass(frozen=True)
class RateSums(Query):
    sends = "For each group, its events and its time at risk"
    frame: Frame

    def measure(self, rows: Rows, learned: Learned) -> dict[str, Any]:
        cases = self.frame.cases(rows, learned)
        groups, strata = len(cases.design.groups), _strata(cases.design)
        check_size(groups, strata, 8)
        cell = cases.group * strata + next(iter(cases.factors.values()), 0)
        weighted = np.array([cases.outcome, cases.duration]).T * cases.weight[:, None]
        return {
            "sums": sum_by(cell, weighted, groups * strata).reshape(groups, strata, 2),
            "count": cases.rows.count(cell, groups * strata).reshape(groups, strata),
            "with_event": cases.rows.count(np.where(cases.outcome > 0, cases.group, -1), groups),
            "without_event": cases.rows.count(np.where(cases.outcome > 0, -1, cases.group), groups),
            "most_events": np.any(cases.rows.by_person(cases.outcome) > 1),
            "spreads": () if rows.policy.is_open else _spreads_of_events(cases),
        }


def _spreads_of_events(cases: frames.Cases) -> tuple[Spread, Spread]:
    """How the people's numbers of events lie around 0, in all and by group. A spread adds up the
    squares of a person's rows, so those are scaled to give the square of the person's sum."""
    rows, events = cases.rows, np.abs(cases.outcome)
    if rows.person is not None:
        events = np.sqrt(events * rows.by_person(events)[rows.person])
    return rows.spread(events), rows.spread(events, cases.group, len(cases.design.groups))


@dataclass(frozen=True)
class RateErrors(Query):
    """A row's influence on a rate is its events less those `expected`, times a factor. Both are by
    estimate, group and stratum."""

    sends = "Sums of the products of the people's influence on the rates, for their errors"
    frame: Frame

    def measure(
        self, rows: Rows, learned: Learned, expected: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        cases = self.frame.cases(rows, learned)
        check_size(len(expected), len(expected))
        cell = slice(None), cases.group, next(iter(cases.factors.values()), 0)
        influence = cases.rows.by_person(
            (cases.weight * (cases.outcome - expected[cell] * cases.duration) * factors[cell]).T
        )
        return influence.T @ influence


def _strata(design: frames.Design) -> int:
    return math.prod(
        len(term.levels) for term in design.terms.values() if isinstance(term, frames.Category)
    )


@dataclass(frozen=True)
class Estimate:
    estimate: float
    low: float
    high: float
    p: float | None = None

    def __str__(self) -> str:
        return NONE if math.isnan(self.estimate) else interval(self.estimate, self.low, self.high)


@dataclass(frozen=True, kw_only=True)
class Rate:
    """`time` is the time at risk, or for a prevalence the rows. `ratio` is to the first group."""

    rows: int
    events: float
    time: float
    rate: Estimate
    ratio: Estimate | None = None
    standardised: Estimate | None = None


@dataclass(kw_only=True)
class RateTable(Stored):
    """`overall` is for all rows, and `groups` for each value of `by`. Rates are `per` so much
    time."""

    outcome: str
    time: str | None = None
    by: str | None = None
    weights: str | None = None
    standardise: str | None = None
    standard: dict[str, float] | None = None
    per: float
    robust: bool
    overall: Rate
    groups: dict[str, Rate]

    def subject(self) -> str:
        measure = "Incidence" if self.time else "Prevalence"
        return f"{measure} by {self.label(self.by)}" if self.by else measure

    def body(self) -> list[Block | None]:
        per = f" per {self.per:,g}" if self.per != 1 else ""
        header = [self.label(self.by or "group"), "rows", "events"]
        header += [self.label(self.time)] if self.time else []
        header += [f"{'rate' if self.time else 'share'}{per} (95% CI)"]
        header += ["standardised (95% CI)"] if self.standardise else []
        header += ["ratio (95% CI)", "p"] if len(self.groups) > 1 else []
        rows, records = [], []
        for name, rate in [("all", self.overall), *self.groups.items()]:
            row: list[Any] = [name, rate.rows, WITHHELD if math.isnan(rate.events) else rate.events]
            row += [rate.time, str(rate.rate)] if self.time else [str(rate.rate)]
            row += [str(rate.standardised)] if self.standardise else []
            if len(self.groups) > 1:
                row += [str(rate.ratio), p_value(rate.ratio.p or 0.0)] if rate.ratio else ["", ""]
            rows.append(row)
            records.append(
                {"group": name, "rows": rate.rows, "events": rate.events, "time": rate.time}
            )
            for key in ("rate", "ratio", "standardised"):
                numbers = vars(getattr(rate, key) or Estimate(math.nan, math.nan, math.nan))
                records[-1] |= {
                    f"{key}_{end}".removesuffix("_estimate"): x
                    for end, x in numbers.items()
                    if x is not None
                }
        return [Table(header, rows, records=records), Note(self._remark())]

    def methods(self) -> list[str]:
        measure = "Incidence rates" if self.time else "Prevalences"
        intervals = (
            "robust errors on the scale of the logarithm" if self.robust else "exact methods"
        )
        sentences = [f"{measure} have 95% confidence intervals from {intervals}."]
        if self.standardise:
            sentences.append(f"They were standardised directly by {self.label(self.standardise)}.")
        return [*sentences, *super().methods()]

    def _remark(self) -> str:
        sentences = [f"Event: {self.outcome}."]
        sentences += [f"Weights: {self.weights}."] if self.weights else []
        sentences += ["Robust errors, by person." if self.robust else "Exact intervals."]
        sentences += [f"Ratios are to {next(iter(self.groups))}."] if len(self.groups) > 1 else []
        if self.standardise:
            standard = "the given standard" if self.standard else "all rows"
            sentences.append(
                f"Standardised to the distribution of {self.label(self.standardise)} in {standard}."
            )
        return " ".join(sentences)


@dataclass(frozen=True)
class Rates(Statistic[RateTable]):
    """Events per `time` at risk, or without a time the share with the `event`, in all and by group.

    `event` may also be a count. A row is at risk after its `entry`. Rates are `per` so many units
    of time. `standardise` is a variable by which to standardise them directly: to all rows, or to a
    `standard` with a size for each of its levels. The intervals are exact unless they must be
    `robust`, which is the default for weights, for several events in a person's rows, and for
    counts that vary more than Poisson's.
    """

    method, text = "rates", ("event", "time", "entry", "by", "standardise")
    _: KW_ONLY
    event: str
    time: str | None = None
    entry: str | None = None
    by: str | None = None
    per: float = 1
    standardise: str | None = None
    standard: Mapping[str, float] | None = None
    weights: Weights = None
    robust: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(option("per"), self.per)
        if self.entry and not self.time:
            raise InputError(f"{option('entry')} needs a {option('time')}.")
        if self.standard is not None:
            check_instance(option("standard"), self.standard, Mapping, "a size for each level")  # type: ignore[type-abstract]
            if not self.standardise:
                raise InputError(
                    f"{option('standard')} needs {option('standardise')}, the variable whose "
                    "levels it lists."
                )
            sizes = {
                cells.level_name(k): check_number(option("standard"), v)
                for k, v in self.standard.items()
            }
            self._set("standard", sizes)

    def uses(self) -> list[str]:
        return self.reading(self.event, self.time, self.entry, self.by, self.standardise)

    def in_words(self) -> str:
        what = (
            f"The incidence of {self.event} over {self.time}"
            if self.time
            else f"The prevalence of {self.event}"
        )
        standardised = f", standardised by {self.standardise}" if self.standardise else ""
        return f"{what}{f', by {self.by}' if self.by else ''}{standardised}."

    def requests(self, cohort: Cohort) -> list[Request]:
        cohort = self.weighted(cohort)
        frame = self._frame(cohort)
        asked = [*frames.frame_requests(cohort, frame), *outcomes.requests(cohort, frame)]
        return [*self.weight_requests(), *asked, RateSums(frame), RateErrors(frame)]

    async def run(self, cohort: Cohort) -> RateTable:
        cohort = self.weighted(cohort)
        return await frames.analyse(cohort, self._frame(cohort), self._table, outcomes.first)

    def _frame(self, cohort: Cohort) -> Frame:
        formula = "1"
        if self.standardise:
            column = cells.find_column(cohort.variables, self.standardise)
            formula = f"C({frames.quoted(column) if column else self.standardise})"
        roles: dict[str, Any] = {
            "outcome": self.event,
            "time": self.time,
            "entry": self.entry,
            "weights": self.weight_column,
        }
        return Frame(formula, groups=self.by, **roles).resolved(cohort.variables, cohort.client)

    async def _table(self, model: ModelFrame, codes: dict[str, Any]) -> RateTable:
        is_one_or_two = outcomes.seen(codes) == {"1", "2"}
        outcome = await outcomes.settle(model, codes, binary=not self.time or is_one_or_two)
        if outcome.is_negative or outcome.is_fractional:
            raise InputError(
                f"{outcome.label!r} must say whether there was an event, or count the events."
            )
        answer = await model.ask(RateSums(model.frame))
        is_clustered = model.has_repeats and (answer["most_events"] or not self.time)
        robust = bool(self.weights or is_clustered) if self.robust is None else self.robust
        sums = np.concatenate([answer["sums"].sum(axis=0, keepdims=True), answer["sums"]])
        rates = _Rates(
            sums[..., 0], sums[..., 1], self._standard(model, sums[0, :, 1]), bool(self.time)
        )
        if robust or (self.robust is None and answer["most_events"]):
            covariance = await model.ask(RateErrors(model.frame), **rates.influence())
            robust = robust or rates.dispersion(covariance) > _OVERDISPERSED
            if robust:
                rates.covariance, rates.df = covariance, df_of_weights(model)
        hidden = _withheld(model, answer, bool(self.time))
        if self.standardise:
            rates.too_uneven = rates.rest_on_few(answer["count"].people, model.policy)
        sizes = [model.flow.analysed, *model.census["groups"].rows.tolist()]
        overall, *groups = (
            self._rate(rates, cell, sizes[cell], hidden) for cell in range(len(sizes))
        )
        asked: dict[str, Any] = {
            "kind": "rates",
            "outcome": outcome.label,
            "time": self.time,
            "by": self.by,
        }
        asked |= {"weights": self.weights_in_words, "standardise": self.standardise}
        return RateTable(
            name=name_for(model.cohort, asked, robust, [self.entry, self.standard]),
            **asked,
            standard=None if self.standard is None else dict(self.standard),
            per=self.per,
            robust=robust,
            overall=overall,
            groups=dict(zip(model.groups, groups, strict=True)) if self.by else {},
            flow=model.flow,
            notes=model.notes,
        )

    def _standard(self, model: ModelFrame, times: np.ndarray) -> np.ndarray:
        if self.standard is None:
            return times / times.sum()
        (levels,) = model.levels.values()
        if set(levels) != set(self.standard):
            raise InputError(
                f"{option('standard')} needs a size for each level of {self.standardise} that has "
                f"rows, and no others: {cells.listed(levels)}."
            )
        sizes = np.array([self.standard[level] for level in levels], float)
        return sizes / sizes.sum()

    def _rate(self, rates: "_Rates", cell: int, rows: int, hidden: np.ndarray) -> Rate:
        unknown = Estimate(math.nan, math.nan, math.nan, math.nan)

        def scaled(numbers: tuple[float, float, float]) -> Estimate:
            return Estimate(*(math.nan if hidden[cell] else float(x * self.per) for x in numbers))

        events = float(rates.events[cell].sum())
        return Rate(
            rows=rows,
            events=math.nan if hidden[cell] else int(events) if events.is_integer() else events,
            time=float(rates.times[cell].sum()),
            rate=scaled(rates.crude(cell)),
            ratio=None if cell < 2 else unknown if hidden[[1, cell]].any() else rates.ratio(cell),
            standardised=scaled(rates.standardised(cell)) if self.standardise else None,
        )


def _withheld(model: ModelFrame, answer: dict[str, Any], has_time: bool) -> np.ndarray:
    """For all rows and each group. Of a prevalence, those without the event are known too."""
    policy, events = model.policy, answer["with_event"]
    few_without = not has_time and policy.withholds(answer["without_event"])
    has_outliers, outliers_by_group = False, False
    if not policy.is_open:
        overall, groups = answer["spreads"]
        has_outliers = bool(policy.dominate(overall) and events.rows.any())
        outliers_by_group = (policy.dominate(groups) | has_outliers) & (events.rows > 0)
    by_group = policy.withholds_cells(events, also=few_without | outliers_by_group)
    is_alone = (
        by_group.any()
        and not (events.rows[~by_group] > 0).any()
        and policy.few_people(events.people.sum())
    )
    return np.append(is_alone or has_outliers or by_group.sum() == 1, by_group)


class _Rates:
    """`events` and `times` are by cell and stratum. The cells are all rows, and then the groups.
    With a `covariance`, of each cell's crude rate and then of its standardised one, the intervals
    are robust."""

    def __init__(
        self, events: np.ndarray, times: np.ndarray, standard: np.ndarray, has_time: bool
    ) -> None:
        self.events, self.times, self._standard, self._has_time = events, times, standard, has_time
        self.covariance: np.ndarray | None = None
        self.df = math.inf  # of the robust errors
        self.too_uneven = np.zeros(len(events), bool)  # the cells without a standardised rate
        with np.errstate(all="ignore"):
            self._crude, self._by_stratum = events.sum(axis=1) / times.sum(axis=1), events / times

    def influence(self) -> dict[str, np.ndarray]:
        cells, strata = self.events.shape
        includes = np.vstack([np.ones(cells - 1), np.eye(cells - 1)])[:, :, None]  # each group

        def by_estimate(crude: np.ndarray, standardised: np.ndarray) -> np.ndarray:
            both = np.nan_to_num([crude[:, None] * np.ones(strata), standardised], posinf=0)
            return np.concatenate(both[:, :, None] * includes)

        with np.errstate(all="ignore"):
            factors = by_estimate(1 / self.times.sum(axis=1), self._standard / self.times)
        return {"expected": by_estimate(self._crude, self._by_stratum), "factors": factors}

    def dispersion(self, covariance: np.ndarray) -> float:
        """The variance of the groups' events over Poisson's, from the sums of `RateErrors`."""
        variances = np.diag(covariance)[1 : len(self.events)] * self.times[1:].sum(axis=1) ** 2
        return float(variances.sum() / self.events[0].sum())

    @np.errstate(all="ignore")
    def rest_on_few(self, people: np.ndarray, policy: Policy) -> np.ndarray:
        """The cells in whose standardised rate a few people, or a few events, have most of the
        weight. `people` is by group and stratum."""
        people = np.vstack([people.sum(axis=0), people])
        of_event, of_person = self._standard / self.times, self._standard / people
        kinds = [(of_person, people), (of_event, self.events)]
        if not self._has_time:
            kinds.append((of_event, self.times - self.events))
        few = np.zeros(len(people), bool)
        for weights, counts in kinds:
            sums = ((weights**power * counts).sum(axis=1) for power in (1, 2, 0))
            few |= policy.withholds_weights(*sums)
        return few

    def crude(self, cell: int) -> tuple[float, float, float]:
        events, time, rate = self.events[cell].sum(), self.times[cell].sum(), self._crude[cell]
        if self.covariance is not None and events:
            return self._robust(rate, self.covariance[cell, cell])
        if self._has_time:
            return rate, _gamma(events, _TAIL) / time, _gamma(events + 1, 1 - _TAIL) / time
        return rate, *_clopper_pearson(events, time)

    def standardised(self, cell: int) -> tuple[float, float, float]:
        """A group that lacks a stratum has none."""
        if self.too_uneven[cell] or not (self.times[cell] > 0).all():
            return math.nan, math.nan, math.nan
        rate, weights = self._standard @ self._by_stratum[cell], self._standard / self.times[cell]
        if self.covariance is not None and rate:
            position = len(self.events) + cell
            return self._robust(rate, self.covariance[position, position])
        variance = weights**2 @ (
            self.events[cell] * (1 if self._has_time else 1 - self._by_stratum[cell])
        )
        low = _gamma(rate**2 / variance, _TAIL) * variance / rate if variance else rate
        mean, variance = rate + weights.max(), variance + weights.max() ** 2
        high = _gamma(mean**2 / variance, 1 - _TAIL) * variance / mean
        return rate, low, high if self._has_time else min(high, 1)

    @np.errstate(all="ignore")
    def ratio(self, cell: int) -> Estimate:
        both = [cell, 1]
        events, times = self.events[both].sum(axis=1), self.times[both].sum(axis=1)
        rates = self._crude[both]
        estimate = float(rates[0] / rates[1])
        if self.covariance is None and self._has_time:
            odds = [
                share / (1 - share) for share in np.array(_clopper_pearson(events[0], events.sum()))
            ]
            low, high = (float(each * times[1] / times[0]) for each in odds)
            return Estimate(
                estimate, low, high, _binomial_test(events[0], events.sum(), times[0] / times.sum())
            )
        if self.covariance is None:
            se = np.sqrt(np.sum(1 / events - 1 / times))  # Katz's
        else:
            slopes = np.array([1, -1]) / rates
            se = np.sqrt(slopes @ self.covariance[np.ix_(both, both)] @ slopes)
        if not np.isfinite(se):
            return Estimate(estimate, math.nan, math.nan, math.nan)
        reach = math.exp(critical(self.df) * se)
        return Estimate(
            estimate, estimate / reach, estimate * reach, two_sided(np.log(estimate) / se, self.df)
        )

    def _robust(self, rate: float, variance: float) -> tuple[float, float, float]:
        if self._has_time or rate >= 1:
            reach = math.exp(critical(self.df) * math.sqrt(variance) / rate)
            return rate, rate / reach, rate * reach
        reach = critical(self.df) * math.sqrt(variance) / (rate * (1 - rate))
        return (
            rate,
            special.expit(special.logit(rate) - reach),
            special.expit(special.logit(rate) + reach),
        )


def _gamma(shape: float, share: float) -> float:
    return float(special.gammaincinv(shape, share)) if shape else 0.0


def _clopper_pearson(events: float, trials: float) -> tuple[float, float]:
    low = special.betaincinv(events, trials - events + 1, _TAIL) if events else 0
    high = special.betaincinv(events + 1, trials - events, 1 - _TAIL) if events < trials else 1
    return float(low), float(high)


def _binomial_test(events: float, trials: float, chance: float) -> float:
    from scipy import stats  # it is slow to load

    return (
        float(stats.binomtest(round(events), round(trials), chance).pvalue) if trials else math.nan
    )


rates = Rates.function()
