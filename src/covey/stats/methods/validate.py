"""A fitted model's calibration and discrimination on other clients."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey import frame as frames
from covey.core.errors import InputError, InputTypeError
from covey.frame import Cases, Cohort, Frame, Learned, ModelFrame, summaries
from covey.queries import Query, Request, Rows, sum_by, together
from covey.report import Axis, Block, Chart, Note, Points, Reference, Table
from covey.report.wording import interval
from covey.stats.base import Statistic, Stored, name_for
from covey.stats.methods.cox import Cox
from covey.stats.methods.glm import Glm
from covey.stats.regression.families import FAMILIES
from covey.stats.regression.fit import Fit
from covey.stats.regression.inference import critical
from covey.stats.regression.predictor import PREDICTION, Predictions
from covey.stats.survival import timeline

_COLUMN = frames.quoted(PREDICTION)
_GROUPS, _BINS = 10, 4000


@dataclass(frozen=True)
class Validated:
    """What is needed of a fit. Without a `family` it is Cox's."""

    predictions: Predictions
    family: str | None


@dataclass(frozen=True)
class Calibration(Query):
    sends = "Counts and sums of the outcome in bins of the prediction"
    frame: Frame
    family: str

    def measure(
        self, rows: Rows, learned: Learned, cuts: np.ndarray, ends: np.ndarray
    ) -> dict[str, Any]:
        """The groups are between the `cuts`. For a binary outcome, many narrow bins lie between the
        `ends`."""
        cases = self.frame.cases(rows, learned)
        eta, y = cases.factors[PREDICTION], cases.outcome
        group, expected = np.searchsorted(cuts, eta), FAMILIES[self.family].link.inverse(eta)
        size, bins = len(cuts) + 1, _BINS if self.family == "binomial" else 1
        narrow = np.searchsorted(np.linspace(ends[0], ends[1], bins - 1), eta)
        return {
            "count": cases.rows.count(group, size),
            "above": cases.rows.count(np.where(y > 0, group, -1), size),
            "zero": cases.rows.count(np.where(y == 0, group, -1), size),
            "sums": sum_by(group, np.array([y, expected]).T, size),
            "squares": np.array([np.square(y - expected).sum(), np.square(y).sum()]),
            "bins": np.bincount(2 * narrow + (y > 0), minlength=2 * bins).reshape(bins, 2),
        }


@dataclass(frozen=True)
class Concordance(Query):
    sends = (
        "The numbers of pairs of its rows that the model orders rightly, and that can be ordered"
    )
    frame: Frame

    def measure(self, rows: Rows, learned: Learned) -> np.ndarray:
        cases = self.frame.cases(rows, learned)
        return sum(
            (_pairs(cases.take(cases.group == g)) for g in range(len(cases.design.groups))),
            np.zeros(2),
        )


def _pairs(cases: Cases) -> np.ndarray:
    """Harrell's: each event against those at risk then who have none then. Ties count as half."""
    rank = np.unique(cases.factors[PREDICTION], return_inverse=True)[1]
    event = cases.outcome > 0
    times = np.unique(cases.time[event])
    at = np.searchsorted(times, cases.time[event])
    leaves = np.where(
        event, np.searchsorted(times, cases.time), np.searchsorted(times, cases.time, "right")
    )
    enters = (
        np.zeros(len(cases), np.intp)
        if cases.entry is None
        else np.searchsorted(times, cases.entry, "right")
    )

    def at_risk_below(limits: np.ndarray) -> int:
        return _dominated(rank, leaves, limits, at) - _dominated(rank, enters, limits, at)

    lower, not_higher = at_risk_below(rank[event]), at_risk_below(rank[event] + 1)
    return np.array([(lower + not_higher) / 2, at_risk_below(np.full(len(at), len(cases)))])


def _dominated(ranks: np.ndarray, ends: np.ndarray, limits: np.ndarray, moments: np.ndarray) -> int:
    """The pairs of a row and a moment where the row's rank is below the limit, and its end is after
    the moment. The ranks below a limit are one block for each of its bits."""
    pairs, span = 0, int(ends.max(initial=0)) + int(moments.max(initial=0)) + 2
    for bit in range(int(limits.max(initial=0)).bit_length()):
        keys, has_bit = np.sort((ranks >> bit) * span + ends), (limits >> bit) % 2 == 1
        block = ((limits[has_bit] >> bit) - 1) * span
        after = np.searchsorted(keys, block + span) - np.searchsorted(
            keys, block + moments[has_bit], "right"
        )
        pairs += int(after.sum())
    return pairs


@dataclass(frozen=True)
class Measure:
    estimate: float
    se: float | None = None


@dataclass(frozen=True)
class Bin:
    rows: int
    expected: float
    observed: float


@dataclass(kw_only=True)
class Validation(Stored):
    """`measures` by name, and the `calibration` in groups of the prediction."""

    outcome: str
    measures: dict[str, Measure]
    calibration: list[Bin] | None = None

    def subject(self) -> str:
        return "Calibration and discrimination"

    def body(self) -> list[Block | None]:
        rows, records = [], []
        for name, measure in self.measures.items():
            estimate = measure.estimate
            shown = (
                interval(estimate, *_ends(name, measure))
                if (measure.se or 0) > 1e-12
                else f"{estimate:.3f}"
            )
            rows.append([name.replace("_", " "), shown])
            records.append({"measure": name, **vars(measure)})
        remark = (
            f"Outcome: {self.outcome}. A calibrated model has a slope of 1 and an intercept of 0."
        )
        blocks: list[Block | None] = [
            Table(["measure", "estimate (95% CI)"], rows, records=records),
            Note(remark),
        ]
        if self.calibration:
            table = [list(vars(each).values()) for each in self.calibration]
            _, expected, observed = zip(*table, strict=True)
            layers = [Reference(diagonal=True), Points(expected, observed)]
            blocks.append(Chart("Calibration", layers, Axis("expected"), Axis("observed")))  # type: ignore[arg-type]
            blocks.append(Table(["rows", "expected", "observed"], table, name="calibration"))
        return blocks

    def methods(self) -> list[str]:
        sentence = (
            "Calibration was measured by regressing the outcome on the model's linear predictor."
        )
        if "concordance" in self.measures:
            sentence += " Harrell's concordance compares pairs within a site."
        return [sentence, *super().methods()]


@dataclass(frozen=True)
class Validate(Statistic[Validation]):
    """How well a `fit` of `glm` or `cox` predicts these clients' outcomes.

    It gives the calibration's slope and intercept, and observed against expected outcomes in ten
    groups. A binary outcome also gets the area under the ROC curve and Brier's score, and a time
    Harrell's concordance.
    """

    method = "validate"
    fit: Any

    def __post_init__(self) -> None:
        fit = self.fit
        if isinstance(fit, Fit):
            if fit.model is None or fit.kind == "fine-gray":
                raise InputError(
                    "Only a fit of glm or cox can be validated, and none stored by an older covey."
                )
            self._set("fit", Validated(Predictions(**vars(fit.model)), fit.family))
        elif not isinstance(fit, Validated):
            raise InputTypeError(
                f"Expected the result of glm or cox, but got a {type(fit).__name__}."
            )

    def uses(self) -> list[str]:
        return replace(
            self._fitted, weights=None, freq_weights=None, random=None, cluster=None
        ).texts

    def in_words(self) -> str:
        return (
            f"The calibration and discrimination of the model of {self._fitted.outcome} on "
            f"{self._fitted.formula}."
        )

    def requests(self, cohort: Cohort) -> list[Request]:
        cohort = self._with_predictions(cohort)
        frame = self._frame(cohort)
        asked = [request for model in self._models() for request in model.requests(cohort)]
        asked += [*frames.frame_requests(cohort, frame), *summaries.requests(frame)]
        own = Calibration(frame, self.fit.family) if self.fit.family else Concordance(frame)
        return [self.fit.predictions, *asked, own]

    async def run(self, cohort: Cohort) -> Validation:
        cohort = self._with_predictions(cohort)

        def first(draft: ModelFrame) -> Any:
            return summaries.first_pass(draft, [PREDICTION] if self.fit.family else [])

        scoring = frames.analyse(cohort, self._frame(cohort), self._scores, first)
        (measures, calibration), slope, *level = await together(
            scoring, *(m.run(cohort) for m in self._models())
        )
        terms = {"calibration_slope": slope.terms[PREDICTION]}
        if level:
            terms["calibration_intercept"] = level[0].terms["Intercept"]
        measures |= {name: Measure(term.estimate, term.se) for name, term in terms.items()}
        asked: dict[str, Any] = {
            "kind": "validate",
            "formula": self._fitted.formula,
            "outcome": slope.outcome,
        }
        return Validation(
            name=name_for(cohort, asked, None, cohort.clients.client_ids),
            kind="validate",
            outcome=slope.outcome,
            measures=measures,
            calibration=calibration,
            flow=slope.flow,
            notes=slope.notes,
        )

    @property
    def _fitted(self) -> Frame:
        return self.fit.predictions.frame

    def _with_predictions(self, cohort: Cohort) -> Cohort:
        if self._fitted.uses_site(cohort.clients):
            raise InputError("A model with the site as a term cannot predict for other sites.")
        replace(self._fitted, weights=None).resolved(cohort.variables, cohort.client)
        return replace(cohort, clients=self.fit.predictions.of(cohort.clients))

    def _models(self) -> list[Any]:
        fitted = self._fitted
        if self.fit.family is None:
            roles: dict[str, Any] = {
                "time": fitted.time,
                "event": fitted.outcome,
                "entry": fitted.entry,
                "strata": fitted.groups,
            }
            return [Cox(_COLUMN, **roles)]
        family: Any = (
            "quasipoisson"
            if self.fit.family in ("poisson", "negative_binomial")
            else self.fit.family
        )
        slope = Glm(f"{fitted.outcome} ~ {_COLUMN}", family=family)
        return [slope, Glm(f"{fitted.outcome} ~ 1", family=family, offset=PREDICTION)]

    def _frame(self, cohort: Cohort) -> Frame:
        fitted = self._fitted
        roles: dict[str, Any] = {
            "outcome": fitted.outcome,
            "time": fitted.time,
            "entry": fitted.entry,
            "groups": fitted.groups,
        }
        return Frame(_COLUMN, **roles, described=(PREDICTION,)).resolved(
            cohort.variables, cohort.client
        )  # type: ignore[arg-type]

    async def _scores(
        self, model: ModelFrame, first: Any
    ) -> tuple[dict[str, Measure], list[Bin] | None]:
        family = self.fit.family
        if family is None:
            right, pairs = await model.ask(Concordance(model.frame))
            return {"concordance": Measure(float(right / pairs))}, None
        summary = (
            await summaries.summarise(model, first, [n / _GROUPS for n in range(1, _GROUPS)])
        )[PREDICTION]
        cuts = np.unique(summary.quantiles[0][np.isfinite(summary.quantiles[0])])
        ends = model.means[-1] + model.scale[-1] * np.array([-4, 4])
        sums = await model.ask(Calibration(model.frame, family), cuts=cuts, ends=ends)
        rows, (errors, squares) = model.flow.analysed, sums["squares"]
        if family == "binomial":
            area, error = summaries.auc_of_bins(*sums["bins"].T)
            # DeLong's error is that of independent rows.
            auc = Measure(area, None if model.has_repeats or math.isnan(error) else error)
            measures = {"auc": auc, "brier_score": Measure(float(errors / rows))}
        else:
            measures = {
                "r_squared": Measure(
                    float(1 - errors / (squares - model.sums["outcome"] ** 2 / rows))
                )
            }
        return measures, _bins(model, sums, family != "gaussian")


def _ends(name: str, measure: Measure) -> tuple[float, float]:
    """Of its 95% interval. That of the AUC is taken on the log odds, and so stays below 1."""
    estimate, reach = measure.estimate, critical() * (measure.se or math.nan)
    if name != "auc":
        return estimate - reach, estimate + reach
    odds, factor = estimate / (1 - estimate), math.exp(reach / (estimate * (1 - estimate)))
    return odds / (odds + factor), odds * factor / (1 + odds * factor)


def _bins(model: ModelFrame, sums: dict[str, Any], counts_events: bool) -> list[Bin]:
    """Neighbours are joined until each has enough people, with the event and without."""
    rows, people = sums["count"].rows, sums["count"].people
    if counts_events and not model.policy.is_open:
        people = np.minimum(
            sums["above"].people, sums["zero"].people if sums["zero"].rows.any() else people
        )
    lasts = timeline.runs(rows, people, model.policy.least)
    totals = np.diff(
        np.cumsum(np.column_stack([rows, sums["sums"]]), axis=0)[lasts], axis=0, prepend=0
    )
    return [
        Bin(round(size), expected / size, observed / size)
        for size, observed, expected in totals.tolist()
    ]


validate = Validate.function()
