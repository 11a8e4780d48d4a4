"""A fitted regression, and what can be asked of it afterwards."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from covey import frame as frames
from covey.core.checks import check_choice, check_number
from covey.core.errors import InputError, InputTypeError, option
from covey.frame import Category, Design, ModelFrame, NaturalSpline, cells
from covey.queries import OPEN, Rows
from covey.stats.base import Stored
from covey.stats.regression import inference
from covey.stats.regression.by_site import Site, Summary
from covey.stats.regression.families import FAMILIES
from covey.stats.regression.fitting import Estimates
from covey.stats.regression.inference import Test
from covey.stats.regression.mixed import Variances
from covey.stats.regression.predictor import Predictor

ROBUST: dict[str, bool | str] = {"": False, "rows": True, "people": "person", "clients": "client"}
_POINTS = 41  # of a spline's curve


@dataclass(frozen=True, kw_only=True)
class Term:
    """An estimate with its test: by t if it has `df`, and else by the normal distribution."""

    title: str
    interaction: bool = False
    estimate: float
    se: float
    z: float
    p: float
    df: float | None = None

    @classmethod
    def of(
        cls, title: str, estimate: float, variance: float, df: float, interaction: bool = False
    ) -> "Term":
        se = math.sqrt(variance) if variance >= 0 else math.nan
        z = estimate / se if se else math.nan
        p, finite = inference.two_sided(z, df), float(df) if math.isfinite(df) else None
        return cls(
            title=title,
            interaction=interaction,
            estimate=float(estimate),
            se=se,
            z=float(z),
            p=p,
            df=finite,
        )

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        reach = inference.critical(self.df, check_number("alpha", alpha, "(0, 1)")) * self.se
        return self.estimate - reach, self.estimate + reach


@dataclass(frozen=True)
class Subgroups:
    """For each level the estimates of a term, and the test that they are the same in all levels."""

    levels: dict[str, dict[str, Term]]
    interaction: Test


@dataclass(frozen=True)
class Spline:
    """A spline's `estimate` at each `x`, against that at the `reference`."""

    title: str
    reference: float
    x: list[float]
    estimate: list[float]
    se: list[float]


@dataclass(kw_only=True)
class Fitted(Stored):
    """A regression. `params`, `bse`, `tvalues` and `pvalues` are dicts by term, as statsmodels
    names them. `tests` has a joint test for each term of several columns."""

    formula: str
    family: str | None = None
    outcome: str
    ties: str | None = None
    time: str | None = None
    entry: str | None = None
    strata: str | None = None
    stratify: bool | None = None
    censoring: str | None = None
    offset: str | None = None
    weights: str | None = None
    freq_weights: str | None = None
    grid: list[float] | None = None
    rounded: bool | None = None
    deviance: float
    scale: float
    steps: int
    terms: dict[str, Term]
    covariance: list[list[float]]
    robust: bool | str
    nobs: int
    frequency: float | None = None
    events: float | None = None
    competing_events: float | None = None
    person_time: float | None = None
    dispersion: float | None = None
    theta: float | None = None
    random: Variances | None = None
    tests: dict[str, Test] | None = None
    proportional_hazards: dict[str, Test] | None = None
    splines: dict[str, Spline] | None = None
    subgroups: dict[str, Subgroups] | None = None
    sites: dict[str, Site] | None = None
    random_effects: dict[str, Summary] | None = None
    model: Predictor | None = None

    @classmethod
    def of(cls, model: ModelFrame, estimates: Estimates, **fields: Any) -> Self:
        terms = {}
        for at, column in enumerate(model.design.columns):
            numbers = estimates.beta[at], estimates.covariance[at, at], estimates.df[at]
            terms[model.name_of(column)] = Term.of(
                model.title_of(column), *numbers, len(column.factors) > 1
            )
        variables = [*model.design.factors.values(), *model.design.roles.values()]
        fit = cls(
            deviance=fields.pop("deviance", -2 * float(estimates.point.value)),
            scale=float(estimates.scale),
            steps=estimates.steps,
            terms=terms,
            covariance=estimates.covariance.tolist(),
            robust=ROBUST[estimates.clusters],
            nobs=model.flow.analysed,
            model=Predictor.of(model, estimates.beta),
            flow=model.flow,
            notes=model.notes,
            labels={x.label: model.label(x) for x in variables if model.label(x) != x.label},
            **fields,
        )
        joint = {name: columns for name, columns in model.products.items() if len(columns) > 1}
        fit.tests = {name: fit._test_of(columns) for name, columns in joint.items()} or None
        curves = model.knots.keys() & model.products.keys()
        fit.splines = {label: fit._spline(model, label) for label in sorted(curves)} or None
        return fit

    @property
    def params(self) -> dict[str, float]:
        return {name: term.estimate for name, term in self.terms.items()}

    @property
    def bse(self) -> dict[str, float]:
        return {name: term.se for name, term in self.terms.items()}

    @property
    def tvalues(self) -> dict[str, float]:
        return {name: term.z for name, term in self.terms.items()}

    @property
    def pvalues(self) -> dict[str, float]:
        return {name: term.p for name, term in self.terms.items()}

    def conf_int(self, alpha: float = 0.05) -> dict[str, tuple[float, float]]:
        return {name: term.conf_int(alpha) for name, term in self.terms.items()}

    def test(self, term: str) -> Test:
        """Wald's test that all coefficients of a term, such as `C(grade)` or `rx:sex`, are 0."""
        if term in self.terms:
            return self._test_of([list(self.terms).index(term)])
        wanted = {self._factor(part) for part in self._parts(term)}
        columns = self._design.columns
        positions = [at for at, column in enumerate(columns) if set(dict(column.factors)) == wanted]
        if not positions:
            raise InputError(f"The model has no term {term!r}. It has {cells.listed(self.terms)}.")
        return self._test_of(positions)

    def contrast(self, multiples: Mapping[str, float], title: str = "") -> Term:
        """The sum of these multiples of the coefficients, as in {"grade[T.3]": 1, "grade[T.2]":
        -1}."""
        if not isinstance(multiples, Mapping) or not multiples:
            raise InputTypeError(
                "A contrast is a dict of terms and their multiples, like {'age': 10}."
            )
        for name in multiples.keys() - self.terms.keys():
            raise InputError(f"The model has no term {name!r}. It has {cells.listed(self.terms)}.")
        positions = [list(self.terms).index(name) for name in multiples]
        factors = np.array(list(multiples.values()), float)
        estimate = factors @ [self.terms[name].estimate for name in multiples]
        variance = factors @ np.array(self.covariance)[np.ix_(positions, positions)] @ factors
        title = title or " ".join(f"{factor:+g} {name}" for name, factor in multiples.items())
        return Term.of(title, estimate, variance, self._df(positions))

    def within(self, term: str, by: str) -> Subgroups:
        """A term's estimates within each level of another, from a model that has `term * by`."""
        design, names = self._design, list(self.terms)
        effect, modifier = self._factor(term), self._factor(by)
        category = design.terms[modifier]
        by_factors = {
            frozenset(column.factors): name
            for column, name in zip(design.columns, names, strict=True)
        }
        main = [factors for factors in by_factors if [label for label, _ in factors] == [effect]]
        crossed = [
            at
            for at, column in enumerate(design.columns)
            if set(dict(column.factors)) == {effect, modifier}
        ]
        if not isinstance(category, Category) or not main or not crossed:
            raise InputError(f"Fit a model with {term} * C({by}) for estimates within subgroups.")
        levels: dict[str, dict[str, Term]] = {}
        for position, level in enumerate(category.levels):
            levels[level] = {}
            for factors in main:
                name = by_factors[factors]
                in_level = by_factors.get(factors | {(modifier, position)})
                multiples = dict.fromkeys(filter(None, (name, in_level)), 1)
                levels[level][name] = self.contrast(multiples, self.terms[name].title)
        return Subgroups(levels, self._test_of(crossed))

    def predict(
        self, table: Any, scale: Literal["response", "link"] = "response", **options: Any
    ) -> np.ndarray:
        """For each row of a table, which is read with these options, its expected outcome. For a
        model of hazards, that is its hazard over that of a row whose terms are all 0. Random
        effects are taken as 0. A row that lacks a variable gets NaN."""
        check_choice(option("scale"), scale, ("response", "link"))
        predictor = self._predictor
        cohort = frames.read(table, uses=predictor.inputs.texts, **options)
        predictor.inputs.resolved(cohort.variables, cohort.client)
        datasets = zip(cohort.clients.client_ids, cohort.clients.datasets(), strict=True)
        eta = np.concatenate([predictor.linear(Rows(rows, OPEN, name)) for name, rows in datasets])
        if np.isinf(eta).any():
            known = "; ".join(
                f"{label}: {cells.listed(names)}" for label, names in predictor.levels.items()
            )
            raise InputError(
                f"Row {np.isinf(eta).argmax() + 1} has a level that the model lacks. It has "
                f"{known}."
            )
        if scale == "link":
            return eta
        return FAMILIES[self.family].link.inverse(eta) if self.family else np.exp(eta)

    @property
    def measure(self) -> str:
        """What the coefficients mean to a reader. A ratio is the exponential of one."""
        if self.family is None:
            return "hazard ratio" if self.kind == "cox" else "subdistribution hazard ratio"
        if self.family in ("gaussian", "binomial"):
            return "difference" if self.family == "gaussian" else "odds ratio"
        return "risk ratio" if self.events is not None and self.offset is None else "rate ratio"

    def effect(self, estimate: float, se: float, df: float | None = None) -> tuple[float, ...]:
        """On the scale of the `measure`, with its 95% interval."""
        reach = inference.critical(df) * se
        ends = estimate, estimate - reach, estimate + reach
        with np.errstate(over="ignore"):
            return ends if self.measure == "difference" else tuple(np.exp(ends).tolist())

    @property
    def _predictor(self) -> Predictor:
        if self.model is None:
            raise InputError("This result was stored without its model. Fit it again.")
        return self.model

    @property
    def _design(self) -> Design:
        return self._predictor.design()

    def _parts(self, term: str) -> list[str]:
        """The factors of a product."""
        if term in self._design.factors or cells.find_column(self._names_of_factors, term):
            return [term]
        return term.split(":")

    @property
    def _names_of_factors(self) -> dict[str, str]:
        return {x.label: label for label, x in reversed(self._design.factors.items())}

    def _factor(self, text: str) -> str:
        """The label of the factor that is written so, or that is this variable's."""
        labels = self._names_of_factors | {label: label for label in self._design.factors}
        written = cells.find_column(labels, text.strip().strip("`"))
        if written is None:
            raise InputError(
                f"The model has no term {text!r}. It has {cells.listed(self._design.factors)}."
            )
        return labels[written]

    def _df(self, positions: list[int]) -> float:
        terms = list(self.terms.values())
        return min(terms[position].df or math.inf for position in positions)

    def _test_of(self, positions: list[int]) -> Test:
        values = np.array(list(self.params.values()))[positions]
        covariance = np.array(self.covariance)[np.ix_(positions, positions)]
        return inference.wald(values, covariance, self._df(positions))

    def _spline(self, model: ModelFrame, label: str) -> Spline:
        term, positions = model.design.terms[label], model.products[label]
        assert isinstance(term, NaturalSpline)
        reference = float(np.median(term.knots))
        x = np.linspace(term.knots[0], term.knots[-1], _POINTS)
        basis = (term.prepared(x) - term.prepared(np.array([reference]))).T
        estimate = basis @ np.array(list(self.params.values()))[positions]
        variance = np.sum(
            basis @ np.array(self.covariance)[np.ix_(positions, positions)] * basis, axis=1
        )
        title = model.label(model.design.factors[label])
        return Spline(
            title, reference, x.tolist(), estimate.tolist(), np.sqrt(np.abs(variance)).tolist()
        )
