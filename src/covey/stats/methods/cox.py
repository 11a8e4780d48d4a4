"""Cox's proportional hazards model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from covey import frame as frames
from covey.core.checks import check_choice, check_instance
from covey.core.errors import InputError, option
from covey.frame import Cohort, Frame, ModelFrame
from covey.queries import Request, together
from covey.stats import outcomes
from covey.stats.base import Statistic, Weights, name_for
from covey.stats.regression import by_site, fitting, subgroups
from covey.stats.regression.fit import Fit
from covey.stats.survival import curves, hazard_models, timeline
from covey.stats.survival.partial_likelihood import (
    CoxOwnFit,
    CoxSiteScores,
    CoxStart,
    PartialLikelihood,
)
from covey.stats.survival.timeline import Grid

Ties = Literal["efron", "breslow"]


@dataclass(frozen=True)
class HazardModel(Statistic[Fit]):
    """What Cox's model shares with Fine and Gray's."""

    formula: str
    _: KW_ONLY
    time: str
    event: str
    stratify: bool = True
    strata: str | None = None
    ties: Ties = "efron"
    grid: Grid = None
    weights: Weights = None
    robust: bool | Literal["client"] | None = None
    subgroups: Sequence[str] = ()
    by_site: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(option("ties"), self.ties, get_args(Ties))
        check_instance(option("stratify"), self.stratify, bool, "True or False")
        fitting.check_robust(self.robust)
        if frames.sides(self.formula)[0] is not None:
            raise InputError(f"The formula is like 'age + sex', without ~. See {option('time')}.")
        if self.stratify and self.grid is not None:
            raise InputError(
                f"Stratified by client, the times are exact. Leave out {option('grid')}."
            )
        self._set("grid", timeline.checked_grid(self.grid))
        self._set("subgroups", subgroups.checked(self.subgroups))

    def roles(self, cohort: Cohort | None) -> dict[str, Any]:
        """The roles of its frame that differ between the two models. Without a `cohort`, any that
        read the same columns."""
        raise NotImplementedError

    async def outcome(
        self, model: ModelFrame, codes: dict[str, Any], totals: dict[str, Any]
    ) -> str:
        """Checks the event, and says in words what it is."""
        raise NotImplementedError

    async def check_censoring(self, fitter: fitting.Fitter) -> None:
        """Cox's model lets censoring depend on its terms."""

    def uses(self) -> list[str]:
        return self.reading(*replace(self._frame(None), weights=None).texts, *self.subgroups)

    def details(self) -> str:
        """The end of a sentence on its settings."""
        strata = [*(["site"] if self.stratify else []), *filter(None, [self.strata])]
        parts = [f"stratified by {' and '.join(strata)}" if strata else "not stratified"]
        parts += [f"weighted by {self.weights_in_words}"] if self.weights else []
        parts += [f"also within subgroups of {', '.join(self.subgroups)}"] if self.subgroups else []
        return ", ".join([*parts, *(["with each site's own estimates"] if self.by_site else [])])

    def requests(self, cohort: Cohort) -> list[Request]:
        weighted = self.weighted(cohort)
        likelihood = self._likelihood(weighted)
        frame = likelihood.frame
        asked = [*frames.frame_requests(weighted, frame), *outcomes.requests(weighted, frame)]
        asked += [curves.PersonTime(frame), *hazard_models.requests(likelihood, self.stratify)]
        asked += [CoxOwnFit(likelihood), CoxSiteScores(likelihood)] if self.by_site else []
        for analysis in subgroups.analyses(self, frame).values():
            asked += analysis.requests(cohort)
        return [*self.weight_requests(), *asked]

    async def run(self, cohort: Cohort) -> Fit:
        if self.by_site:
            cohort.policy.require_by_site(option("by_site"))
        weighted = self.weighted(cohort)
        likelihood = self._likelihood(weighted)

        def first(draft: ModelFrame) -> Any:
            times = timeline.opening(draft, "events", self.grid)
            totals = draft.ask(curves.PersonTime(draft.frame))
            return together(outcomes.first(draft), draft.ask(CoxStart(likelihood)), times, totals)

        fit = frames.analyse(weighted, likelihood.frame, self._fit, first)
        return await subgroups.with_subgroups(self, cohort, likelihood.frame, fit)

    async def _fit(self, model: ModelFrame, first: Any) -> Fit:
        codes, start_sums, times, totals = first
        asked: dict[str, Any] = {"kind": self.method.replace("_", "-"), "formula": self.formula}
        asked["outcome"] = await self.outcome(model, codes, totals)
        if not model.sums["outcome"]:
            raise InputError(f"No complete row has the event, {asked['outcome']}.")
        has_competing = model.frame.competing is not None
        clusters = fitting.clusters_for(model, self.robust, bool(self.propensity) or has_competing)
        fitter = hazard_models.fitter(
            model, self._likelihood(model.cohort), clusters, self.stratify
        )
        beginning = fitter.begin(fitter.starts(start_sums, 0), times, self.grid)
        (beta, point), _ = await together(beginning, self.check_censoring(fitter))
        own_fits = [by_site.own_fits(fitter, beta)] if self.by_site else []
        estimates, *sites = await together(fitter.fit(beta, point), *own_fits)
        fields: dict[str, Any] = {"person_time": float(totals["time"])}
        fields["events"] = int(fitter.timeline.marked.sum())
        if has_competing:
            hidden = model.policy.withholds(totals["competing"])
            (fields["competing_events"],) = curves.shown([totals["competing"].rows], hidden)
        if sites:
            local = hazard_models.Stratified(model, fitter.likelihood, clusters)
            fields |= {
                "sites": sites[0],
                "random_effects": await by_site.summaries(local, estimates, sites[0]),
            }
        # The model's own variance holds only if each person is at risk once at a time, unweighted.
        overlap = model.has_repeats and model.frame.entry is None and clusters == "people"
        needs_robust = has_competing or overlap or bool(model.census["fractional_weights"])
        if not needs_robust or clusters in ("rows", "people"):
            fields["proportional_hazards"] = fitter.proportional_hazards(estimates, needs_robust)
        if isinstance(fitter, hazard_models.Pooled):
            fields["grid"] = _grid(fitter)
        frame = model.frame
        asked |= {
            "ties": self.ties,
            "time": self.time,
            "strata": self.strata,
            "offset": frame.offset,
        }
        asked |= {"weights": self.weights_in_words, "entry": frame.entry, "stratify": self.stratify}
        asked["censoring"] = next(iter(frame.described), None)
        fit = Fit.of(model, estimates, **asked, **fields)
        fit.name = name_for(model.cohort, asked, fit.robust, self.grid)
        return fit

    def _frame(self, cohort: Cohort | None) -> Frame:
        shared: dict[str, Any] = {
            "time": self.time,
            "groups": self.strata,
            "weights": self.weight_column,
        }
        return Frame(self.formula, **shared, **self.roles(cohort), baseline=True)

    def _likelihood(self, cohort: Cohort) -> PartialLikelihood:
        frame = self._frame(cohort).resolved(cohort.variables, cohort.client)
        return PartialLikelihood(frame, self.robust == "client", self.ties == "efron")


def _grid(fitter: hazard_models.Pooled) -> list[float] | None:
    curves.note_later_events(fitter.timeline)
    if fitter.timeline.is_exact:
        return None
    times = [curves.times_of(fitter.timeline, intervals) for intervals in fitter.intervals]
    return np.unique(np.concatenate(times)).tolist()


@dataclass(frozen=True)
class Cox(HazardModel):
    """Fits a formula like `age + C(grade)` to the time until an event, and tests proportional
    hazards.

    `event` is a column, or a comparison such as `status == 2`. A row is at risk after its `entry`,
    so a person may have several. Each client has its own baseline hazard unless `stratify` is
    False, and so has each level of `strata`. Without `stratify`, sites add up their events in
    intervals, which `grid` may give as a step or a list of times. The other keywords are those of
    `glm`.
    """

    method, text = "cox", ("formula", "time", "event", "entry", "strata", "offset")
    _: KW_ONLY
    entry: str | None = None
    offset: str | None = None

    def roles(self, cohort: Cohort | None) -> dict[str, Any]:
        return {"outcome": self.event, "entry": self.entry, "offset": self.offset}

    async def outcome(
        self, model: ModelFrame, codes: dict[str, Any], totals: dict[str, Any]
    ) -> str:
        return (await outcomes.settle(model, codes, binary=True)).label

    def in_words(self) -> str:
        entry = f" from {self.entry}" if self.entry else ""
        return (
            f"A Cox model of {self.time}{entry} until {self.event}, on {self.formula}, "
            f"{self.details()}."
        )


cox = Cox.function()
