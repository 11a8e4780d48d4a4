"""Generalised linear models: linear, logistic and Poisson regression, and those for counts that
vary more than Poisson's. With random terms they are mixed models."""

import itertools
import math
from collections.abc import Awaitable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import special

from covey import frame as frames
from covey.core.checks import check_choice
from covey.core.errors import InputError, option
from covey.frame import Cases, Cohort, Frame, ModelFrame
from covey.queries import Request, together
from covey.stats import outcomes
from covey.stats.base import Statistic, Weights, name_for
from covey.stats.regression import (
    by_site,
    fitting,
    likelihood,
    mixed,
    newton,
    random_effects,
    subgroups,
)
from covey.stats.regression.families import FAMILIES, NegativeBinomial
from covey.stats.regression.fit import Fit
from covey.stats.regression.fitting import Estimates, Fitter
from covey.stats.regression.likelihood import NO_MEAT, Likelihood, Queries, Scaling
from covey.stats.regression.newton import NoEstimate, Point

FamilyName = Literal["gaussian", "binomial", "poisson", "quasipoisson", "negative_binomial"]


@dataclass(frozen=True)
class GlmLikelihood(Likelihood):
    """Its value is minus half the deviance. A negative binomial one is Poisson's until it is given
    a `theta`, and then has the derivatives by its logarithm as `more`."""

    family: FamilyName

    @property
    def is_quadratic(self) -> bool:  # type: ignore[override]
        return self.family == "gaussian"

    def queries(self) -> Queries:
        return Queries(GlmStart(self), GlmStep(self), GlmOwnFit(self), GlmSiteScores(self))

    def intercept(self, cases: Cases) -> float:
        weight, family = cases.weight, FAMILIES[self.family]
        mean = (weight @ cases.outcome + weight.mean() / 2) / (weight.sum() + weight.mean())
        offset = 0 if cases.offset is None else np.average(cases.offset, weights=weight)
        return (
            0.0 if self.is_quadratic else float(np.nan_to_num(family.link.of_mean(mean) - offset))
        )

    def dispersion(self, point: Point, spare_rows: float) -> float | None:
        return (
            point.more["pearson"] / max(spare_rows, 1) if FAMILIES[self.family].has_scale else None
        )

    def at(
        self,
        cases: Cases,
        scaling: Scaling,
        beta: np.ndarray,
        clusters: str = "",
        theta: float = math.inf,
    ) -> Point:
        family = FAMILIES[self.family]
        if isinstance(family, NegativeBinomial):
            family = NegativeBinomial(theta) if theta < math.inf else FAMILIES["poisson"]
        score, information = np.zeros(len(beta)), np.zeros((len(beta), len(beta)))
        sums, of_theta, scores = np.zeros(5), np.zeros(4), []
        for part in cases.chunks():
            x, weight, y = part.matrix(scaling.centre, scaling.scale), part.weight, part.outcome
            eta = x @ beta if part.offset is None else x @ beta + part.offset
            residual, curvature, loss = family.terms(y, eta)
            squares = residual**2
            sums += (
                np.array([loss, curvature, squares / curvature, squares - y, curvature**2]) @ weight
            )
            score += (weight * residual) @ x
            if clusters:
                scores.append(x * (weight * residual)[:, None])
            if isinstance(family, NegativeBinomial):
                value, slope, bend = family.of_theta(y, eta)
                of_theta += np.array([value, slope, bend, slope**2]) @ weight
            x *= np.sqrt(weight * curvature)[:, None]
            information += x.T @ x
        meat = self.meat(cases, np.concatenate(scores), clusters) if clusters else NO_MEAT
        more = {"pearson": sums[2], "excess": sums[3], "squared_means": sums[4], "theta": of_theta}
        return Point(-sums[0], score, information, np.diag(information), sums[1], meat, more)


@dataclass(frozen=True)
class GlmStart(likelihood.Start):
    likelihood: GlmLikelihood


@dataclass(frozen=True)
class GlmStep(likelihood.NewtonStep):
    most_asks = 2 * likelihood.NewtonStep.most_asks
    likelihood: GlmLikelihood


@dataclass(frozen=True)
class GlmOwnFit(by_site.OwnFit):
    likelihood: GlmLikelihood


@dataclass(frozen=True)
class GlmSiteScores(by_site.SiteScores):
    likelihood: GlmLikelihood


@dataclass(frozen=True)
class Glm(Statistic[Fit]):
    """Fits a formula like `outcome ~ age + C(grade) + rx * sex + (1 | site)` to the complete cases.

    `offset` and the weights are columns or expressions, such as `log(years)`. `weights` are
    statsmodels' `var_weights`, or the result of `propensity`. `robust` gives sandwich errors (HC0),
    or with "client", errors that are clustered by client. It is the default for weights that are
    not whole numbers, and for several rows of a person. `subgroups` adds the first term's estimates
    within the levels of these variables, and `by_site` each client's estimates with a
    random-effects summary.
    """

    method, text = "glm", ("formula", "offset", "freq_weights")
    formula: str
    _: KW_ONLY
    family: FamilyName = "gaussian"
    offset: str | None = None
    weights: Weights = None
    freq_weights: str | None = None
    robust: bool | Literal["client"] | None = None
    subgroups: Sequence[str] = ()
    by_site: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(option("family"), self.family, FAMILIES)
        fitting.check_robust(self.robust)
        self._set("subgroups", subgroups.checked(self.subgroups))
        if self.random_terms is not None:
            self._check_mixed()
        if self.by_site and self.family == "negative_binomial":
            raise InputError(f"For {option('by_site')}, use {option('family', 'quasipoisson')}.")

    def uses(self) -> list[str]:
        frame = self._frame()
        return self.reading(*replace(frame, weights=None).texts, *self.subgroups)

    def in_words(self) -> str:
        weighted = f", weighted by {self.weights_in_words}" if self.weights else ""
        within = f", also within subgroups of {', '.join(self.subgroups)}" if self.subgroups else ""
        by_site = ", with each site's own estimates" if self.by_site else ""
        model = "mixed model" if self.random_terms else "regression"
        return (
            f"A {FAMILIES[self.family].title} {model}, {self.formula}{weighted}{within}{by_site}."
        )

    def requests(self, cohort: Cohort) -> list[Request]:
        weighted = self.weighted(cohort)
        model = self.likelihood(weighted)
        asked = [
            *frames.frame_requests(weighted, model.frame),
            *outcomes.requests(weighted, model.frame),
        ]
        queries = model.queries()
        asked += [queries.start, queries.step, *frames.outlier_requests(model.frame)]
        asked += [queries.own_fit, queries.site_scores] if self.by_site else []
        if self.random_terms is not None:
            asked += mixed.requests(
                *mixed.settings(model.frame, self.family, self.random_terms, cohort.variables)
            )
        for analysis in subgroups.analyses(self, model.frame).values():
            asked += analysis.requests(cohort)
        return [*self.weight_requests(), *asked]

    def likelihood(self, cohort: Cohort) -> GlmLikelihood:
        frame = self._frame().resolved(cohort.variables, cohort.client)
        return GlmLikelihood(frame, self.robust == "client", self.family)

    async def run(self, cohort: Cohort) -> Fit:
        if self.by_site:
            cohort.policy.require_by_site(option("by_site"))
        weighted = self.weighted(cohort)
        model = self.likelihood(weighted)
        fit = frames.analyse(weighted, model.frame, self.fit, self.first)
        return await subgroups.with_subgroups(self, cohort, model.frame, fit)

    def first(self, draft: ModelFrame) -> Any:
        return together(outcomes.first(draft), draft.ask(GlmStart(self.likelihood(draft.cohort))))

    async def fit(self, model: ModelFrame, first: Any, tolerance: float = newton.TOLERANCE) -> Fit:
        codes, start_sums = first
        outcome = await self._outcome(model, codes)
        clusters = (
            ""
            if self.random_terms
            else fitting.clusters_for(model, self.robust, bool(self.propensity))
        )
        fitter = Fitter(model, self.likelihood(model.cohort), clusters)
        fitter.tolerance = tolerance
        mean = model.sums["weighted_outcome"] / model.sums["weight"]
        family = FAMILIES[self.family]
        if not family.lowest < mean < family.highest:
            raise InputError(f"The outcome, {outcome.label}, is the same in all complete rows.")
        intercept = family.link.of_mean(mean) - model.sums["weighted_offset"] / model.sums["weight"]
        estimating = self._estimates(fitter, fitter.starts(start_sums, intercept))
        if outcome.is_binary:
            estimates, fields = await estimating
        else:
            estimates, fields = await _without_outliers(fitter, estimating)
        if (
            self.family in ("poisson", "quasipoisson")
            and not outcome.is_binary
            and not self.random_terms
        ):
            fields["dispersion"] = self._dispersion(model, estimates)
        if outcome.is_binary:
            fields["events"] = round(model.sums["outcome"])
        if self.freq_weights:
            fields["frequency"] = float(model.sums["frequency"])
        asked: dict[str, Any] = {
            "kind": "glm",
            "formula": self.formula,
            "family": self.family,
            "outcome": outcome.label,
        }
        asked |= {
            "offset": self.offset,
            "weights": self.weights_in_words,
            "freq_weights": self.freq_weights,
        }
        fit = Fit.of(model, estimates, **asked, **fields)
        fit.name = name_for(model.cohort, asked, fit.robust)
        return fit

    async def _outcome(self, model: ModelFrame, codes: dict[str, Any]) -> outcomes.Outcome:
        shares = bool(self.weights or self.freq_weights)
        outcome = await outcomes.settle(model, codes, self.family == "binomial", shares)
        family = FAMILIES[self.family]
        if (outcome.is_negative and family.lowest == 0) or (
            outcome.is_above_one and family.highest == 1
        ):
            raise InputError(
                f"In a {self.family} model, {outcome.label!r} must hold {family.outcomes}."
            )
        return outcome

    async def _estimates(
        self, fitter: Fitter, starts: list[np.ndarray]
    ) -> tuple[Estimates, dict[str, Any]]:
        if self.random_terms is not None:
            model = mixed.MixedModel(fitter, self.family, self.random_terms)
            (beta, point), _ = await together(fitter.first(starts), model.count())
            if len(starts) == 1:  # no site's own fit was of use
                beta = (await fitter.fit(beta, point)).scaled
            estimates, variances = await model.fit(beta)
            return estimates, {"random": variances}
        beta, point = await fitter.first(starts)
        if self.family == "negative_binomial":
            return await _negative_binomial(fitter, beta, point)
        if not self.by_site:
            return await fitter.fit(beta, point), {}
        estimates, sites = await together(fitter.fit(beta, point), by_site.own_fits(fitter, beta))
        return estimates, {
            "sites": sites,
            "random_effects": await by_site.summaries(fitter, estimates, sites),
        }

    def _dispersion(self, model: ModelFrame, estimates: Estimates) -> float:
        pearson = float(estimates.point.more["pearson"])
        spare = max(model.sums["frequency"] - len(estimates.beta), 1)
        is_beyond_chance = pearson > 1.1 * spare and special.chdtrc(spare, pearson) < 0.01
        if is_beyond_chance and self.family == "poisson" and not estimates.clusters:
            model.warn(
                f"The counts vary {pearson / spare:.2g} times as much as Poisson's model assumes "
                "(its dispersion), so its errors are too small. Use "
                f"{option('family', 'negative_binomial')}, {option('family', 'quasipoisson')} or "
                "robust errors."
            )
        return pearson / spare

    @property
    def random_terms(self) -> random_effects.RandomTerms | None:
        return random_effects.split(self.formula.partition("~")[2])[1]

    def _frame(self) -> Frame:
        left, tilde, right = self.formula.partition("~")
        fixed, random = random_effects.split(right)
        roles: dict[str, Any] = {
            "offset": self.offset,
            "weights": self.weight_column,
            "freq_weights": self.freq_weights,
        }
        if random is None:
            return Frame.of(self.formula, **roles)
        return Frame.of(left + tilde + fixed, **roles, random=random.terms, cluster=random.group)

    def _check_mixed(self) -> None:
        if self.family not in ("gaussian", "binomial", "poisson"):
            raise InputError("A model with random terms is gaussian, binomial or poisson.")
        for name in ("weights", "freq_weights", "robust", "by_site"):
            if getattr(self, name):
                raise InputError(f"A model with random terms takes no {option(name)}.")


async def _without_outliers(
    fitter: Fitter, estimating: Awaitable[tuple[Estimates, dict[str, Any]]]
) -> tuple[Estimates, dict[str, Any]]:
    """Refuses a fit that would give a few people's outcomes, or withholds its robust errors."""
    model = fitter.model
    (estimates, fields), hidden = await together(estimating, frames.columns_with_outliers(model))
    if not (fitter.clusters and hidden.any()):
        return estimates, fields
    names = list(itertools.compress(fitter.names, hidden))
    model.warn(
        f"The robust errors of {', '.join(names)} are withheld: at one of their levels, a few "
        "outliers hold most of the outcome's variance. Merge levels, or if the outcome is very "
        "skewed, take its logarithm."
    )
    for name in names:  # a summary of the sites may rest on the same error
        fields.get("random_effects", {}).pop(name, None)
    return estimates.without_errors(hidden), fields


async def _negative_binomial(
    fitter: Fitter, beta: np.ndarray, point: Point
) -> tuple[Estimates, dict[str, Any]]:
    """From Poisson's fit. Theta and the coefficients are orthogonal, so each takes its own step."""
    poisson = await newton.maximise(fitter.evaluate, beta, point, fitter.names, tolerance=1e-3)
    excess, squared_means = poisson.point.more["excess"], poisson.point.more["squared_means"]
    if not excess > 1e-6 * squared_means:
        raise NoEstimate(
            "The counts vary no more than Poisson's, so theta is at its boundary, infinity. Use "
            f"{option('family', 'poisson')}, which gives the same estimates."
        )
    width = len(beta)

    async def evaluate(both: np.ndarray, is_last: bool) -> Point:
        at = await fitter.evaluate(both[:-1], is_last, theta=math.exp(min(both[-1], 50)))
        value, slope, bend, squares = at.more["theta"]
        information = np.zeros((width + 1, width + 1))
        information[:width, :width] = at.information
        information[-1, -1] = max(bend, squares / 4, abs(slope))
        score, more = np.append(at.score, slope), {"of_beta": at}
        return Point(value, score, information, np.diag(information), at.curvature, NO_MEAT, more)

    start = np.append(poisson.beta, math.log(squared_means / excess))
    both = await newton.maximise(
        evaluate, start, await evaluate(start, False), [*fitter.names, "theta"]
    )
    maximum = newton.Maximum(both.beta[:-1], both.point.more["of_beta"], poisson.steps + both.steps)
    fitter.fixed = {"theta": math.exp(both.beta[-1])}
    return await fitter.estimates(maximum), dict(fitter.fixed)


glm = Glm.function()
