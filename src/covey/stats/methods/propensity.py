"""Propensity weights (Rosenbaum and Rubin, 1983; Li, Morgan and Zaslavsky, 2018), and their
balance.

Each site works out its own rows' weights from the model's coefficients, so no person's weight
leaves.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import special

from covey import frame as frames
from covey.core.checks import check_choice, check_instance, check_number
from covey.core.errors import InputError, option
from covey.frame import Cohort, Learned, ModelFrame
from covey.queries import Query, Request, Rows, sum_by
from covey.report import Axis, Block, Chart, Line, Note, Reference, Table
from covey.report.wording import NONE, count, number
from covey.stats.base import Statistic, Stored, name_for
from covey.stats.methods.glm import Glm
from covey.stats.regression.fit import Fit
from covey.stats.regression.fitted import Term
from covey.stats.regression.newton import NoEstimate, Separation
from covey.stats.regression.predictor import ESTIMANDS, PropensityWeights
from covey.stats.survival.curves import shown

_BINS = 20
_TOLERANCE = 3e-4  # only the estimates count, and they are right to its square
_BALANCED = 0.1  # the usual limit of a standardised difference
_LEAST_OVERLAP = 0.05  # of the two arms' distributions of the chance of treatment


@dataclass(frozen=True)
class BalanceSums(Query):
    """By arm, the untreated first. The `weighting` has no estimates, which come with the
    broadcast."""

    sends = (
        "For each arm, plain and weighted sums of the model's columns, and counts by chance of "
        "treatment"
    )
    weighting: PropensityWeights

    def measure(
        self, rows: Rows, learned: Learned, centre: Any, beta: Any, treated: Any
    ) -> dict[str, Any]:
        cases = self.weighting.frame.cases(rows, learned)
        arm, x = (cases.outcome > 0).astype(np.intp), cases.matrix()
        eta = x @ beta
        weights = replace(self.weighting, treated=float(treated)).weights(eta, cases.outcome)
        x -= centre
        bins = np.minimum(special.expit(eta) * _BINS, _BINS - 1).astype(np.intp)
        checked = () if rows.policy.is_open else x.T
        return {
            "spreads": tuple(cases.rows.spread(column, arm, 2) for column in checked),
            "plain": sum_by(arm, x, 2),
            "squares": sum_by(arm, x**2, 2),
            "weighted": sum_by(arm, x * weights[:, None], 2),
            "weights": sum_by(arm, np.array([weights, weights**2]).T, 2),
            "trimmed": cases.rows.count_where(weights == 0),
            "bins": cases.rows.count(arm * _BINS + bins, 2 * _BINS).reshape(2, _BINS),
        }


@dataclass(frozen=True)
class Difference:
    """A column's means among the untreated and the treated, and their standardised difference."""

    means: list[float]
    smd: float


@dataclass(frozen=True)
class Covariate:
    title: str
    before: Difference
    after: Difference


@dataclass(kw_only=True)
class Balance(Stored):
    """Pass it as the `weights` of another analysis. Each list has the untreated, and then the
    treated. `overlap` has their counts in twenty bins of the chance of treatment."""

    formula: str
    treatment: str
    estimand: str
    terms: dict[str, Term]
    sizes: list[int]
    effective_sizes: list[float]
    trimmed: int
    balance: dict[str, Covariate]
    overlap: list[list[float]]
    weighting: PropensityWeights

    @property
    def params(self) -> dict[str, float]:
        return {name: term.estimate for name, term in self.terms.items()}

    def subject(self) -> str:
        return f"Propensity weights for {self.label(str(self.weighting.frame.outcome))}"

    def body(self) -> list[Block | None]:
        rows, records = [], []
        for name, each in self.balance.items():
            rows.append(
                [
                    each.title,
                    *each.before.means,
                    _written(each.before.smd),
                    _written(each.after.smd),
                ]
            )
            numbers = [*each.before.means, each.before.smd, *each.after.means, each.after.smd]
            keys = [
                f"{key}{end}"
                for end in ("", "_weighted")
                for key in ("untreated", "treated", "smd")
            ]
            records.append({"term": name, **dict(zip(keys, numbers, strict=True))})
        header = ["term", "mean, untreated", "mean, treated", "SMD before", "SMD after"]
        names = ("untreated", "treated")
        arms = list(zip(names, self.sizes, self.effective_sizes, self.overlap, strict=True))
        sizes = "; ".join(
            f"{arm}: {rows:,} rows, in effect {number(size)}" for arm, rows, size, _ in arms
        )
        trimmed = f" Trimmed: {count(self.trimmed)}." if self.weighting.trim else ""
        edges = np.arange(_BINS + 1) / _BINS
        lines = [
            Line(edges, np.append(bins, bins[-1]) / rows, arm, steps=True)
            for arm, rows, _, bins in arms
        ]
        return [
            Table(header, rows, records=records),
            Note(
                f"Model: {self.formula}. Treated: {self.treatment}. Weights: "
                f"{self.weighting.in_words()}."
            ),
            Note(f"Sizes of the {sizes}.{trimmed} SMD is the standardised mean difference."),
            Chart(
                "Overlap",
                [*lines, Reference(y=0)],
                Axis("chance of treatment"),
                Axis("share of the arm"),
            ),
        ]

    def methods(self) -> list[str]:
        sentence = (
            f"A logistic regression ({self.formula}) gave {self.weighting.in_words()}. Balance was "
            "judged by standardised mean differences, and weighted analyses have robust errors, "
            "which take the weights as known."
        )
        return [sentence, *super().methods()]


@dataclass(frozen=True)
class Propensity(Statistic[Balance]):
    """Weights that balance two arms, from a logistic model like `treated ~ age + sex`.

    The result goes into `weights=` of `table_one`, `kaplan_meier`, `cox`, `glm` and the others.
    `estimand` is "ate" for the average effect, "att" for that on the treated, or "overlap".
    `stabilise` multiplies each weight by its arm's share. `trim` leaves out those whose chance of
    treatment is within it of 0 or 1.
    """

    method, text = "propensity", ("formula",)
    formula: str
    _: KW_ONLY
    estimand: Literal["ate", "att", "overlap"] = "ate"
    stabilise: bool = False
    trim: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        estimand = str(self.estimand).lower().replace("ato", "overlap")
        self._set("estimand", check_choice(option("estimand"), estimand, ESTIMANDS))
        self._set("trim", float(check_number(option("trim"), self.trim, "[0, 0.5)")))
        check_instance(option("stabilise"), self.stabilise, bool, "True or False")
        if self._model.random_terms is not None:
            raise InputError("A propensity model takes no random terms.")

    def uses(self) -> list[str]:
        return self._model.uses()

    def in_words(self) -> str:
        return (
            f"A propensity model, {self.formula}, with the balance of its weights for "
            f"{ESTIMANDS[self.estimand]}."
        )

    def requests(self, cohort: Cohort) -> list[Request]:
        return [*self._model.requests(cohort), BalanceSums(self.blank(cohort))]

    def blank(self, cohort: Cohort) -> PropensityWeights:
        """Its weighting without the estimates."""
        frame = self._model.likelihood(cohort).frame
        if frame.uses_site(cohort.clients):
            raise InputError(
                "A propensity model cannot have the site as a term. Stratify by it instead."
            )
        conditions = tuple(
            text for each in cohort.filters if not each.shared for text in each.conditions
        )
        settings: dict[str, Any] = {
            "estimand": self.estimand,
            "stabilise": self.stabilise,
            "trim": self.trim,
        }
        return PropensityWeights(frame, **settings, conditions=conditions)

    async def run(self, cohort: Cohort, ready: Callable[[Any], None] = lambda _: None) -> Balance:
        """It tells the weighting to `ready` as soon as that is known, a round before the
        balance."""
        model, blank = self._model, self.blank(cohort)

        async def balance(frame: ModelFrame, first: Any) -> Balance:
            fit = await _fitted(model.fit(frame, first, _TOLERANCE))
            treated = fit.events / fit.nobs
            weighting = blank.fitted(fit.model, treated=treated)
            ready(weighting)
            asked: dict[str, Any] = {
                "centre": frame.means,
                "beta": weighting.coefficients,
                "treated": treated,
            }
            return self._balance(
                frame, fit, weighting, await frame.ask(BalanceSums(blank), **asked)
            )

        return await frames.analyse(cohort, blank.frame, balance, model.first)

    @property
    def _model(self) -> Glm:
        return Glm(self.formula, family="binomial", robust=False)

    def _balance(
        self, model: ModelFrame, fit: Any, weighting: PropensityWeights, sums: dict[str, Any]
    ) -> Balance:
        sizes, (weight, squares) = np.array([fit.nobs - fit.events, fit.events]), sums["weights"].T
        in_common = (sums["bins"].rows / sizes[:, None]).min(axis=0).sum()
        if in_common < _LEAST_OVERLAP or not (weight > 0).all():
            raise _no_overlap()
        model.policy.require(sums["trimmed"].of_people, "The trimming", f"Change {option('trim')}.")
        before, after = sums["plain"] / sizes[:, None], sums["weighted"] / weight[:, None]
        variances = (sums["squares"] - sizes[:, None] * before**2) / (sizes[:, None] - 1)
        spread = np.sqrt(variances[1] if self.estimand == "att" else variances.mean(axis=0))
        for at, by_arm in enumerate(sums["spreads"] or ()):
            if model.policy.dominate(by_arm).any():  # a mean and the difference give a variance
                before[:, at] = after[:, at] = math.nan

        def difference(means: np.ndarray, at: int) -> Difference:
            smd = float((means[1, at] - means[0, at]) / spread[at]) if spread[at] else math.nan
            return Difference((means[:, at] + model.means[at]).tolist(), smd)

        balance = {
            name: Covariate(term.title, difference(before, at), difference(after, at))
            for at, (name, term) in enumerate(fit.terms.items())
            if name != "Intercept"
        }
        unbalanced = [name for name, each in balance.items() if abs(each.after.smd) > _BALANCED]
        if unbalanced:
            model.warn(
                f"After weighting, the arms still differ in {', '.join(unbalanced[:10])}. Add "
                f"terms, use {option('trim')}, or use {option('estimand', 'overlap')}."
            )
        hidden = [model.policy.withholds_cells(sums["bins"][arm].of_people) for arm in (0, 1)]
        asked: dict[str, Any] = {
            "kind": "propensity",
            "formula": self.formula,
            "estimand": self.estimand,
        }
        return Balance(
            name=name_for(model.cohort, asked, None, [self.stabilise, self.trim]),
            **asked,
            treatment=fit.outcome,
            terms=fit.terms,
            sizes=sizes.tolist(),
            effective_sizes=(weight**2 / squares).tolist(),
            trimmed=int(sums["trimmed"].rows),
            balance=balance,
            overlap=list(map(shown, sums["bins"].rows, hidden)),
            weighting=weighting,
            flow=model.flow,
            notes=model.notes,
        )


def _written(smd: float) -> str:
    return NONE if math.isnan(smd) else f"{smd:.3f}"


async def _fitted(fitting: Awaitable[Fit]) -> Any:
    try:
        return await fitting
    except Separation as error:
        raise _no_overlap(f"{error} ") from None


def _no_overlap(cause: str = "") -> NoEstimate:
    return NoEstimate(
        "The arms have no overlap: the terms tell almost for certain who is treated, so no "
        f"weights can balance them. {cause}Keep to those who could have had either treatment, with "
        f"{option('where')}."
    )


propensity = Propensity.function()
