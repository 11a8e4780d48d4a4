"""Fine and Gray's (1999) model of the cumulative incidence of one cause, among competing ones."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from covey.core.errors import InputError, option
from covey.frame import Cohort, ModelFrame
from covey.queries import Request
from covey.stats.methods.cox import HazardModel
from covey.stats.regression.fitting import Fitter
from covey.stats.regression.inference import Test, quadratic_form
from covey.stats.survival import competing
from covey.stats.survival.partial_likelihood import CensoringScore

# Of the variance of the log hazard of censoring between rows. Two arms have it at a ratio of 2.2.
_MOST_DEPENDENCE = 0.15


@dataclass(frozen=True)
class FineGray(HazardModel):
    """Fits a formula to the subdistribution hazard of one `cause`.

    `event` is the column that has the cause, the value or values that stand for `censored` (by
    default 0), and competing causes. Each stratum has its own baseline and its own distribution of
    censoring. The method is biased where follow-up differs with the terms, so covey refuses that,
    unless `censoring` names a variable such as the arm. Each of its levels at each site then has
    its own distribution. The errors are robust. The other keywords are those of `cox`.
    """

    method, text = "fine_gray", ("formula", "time", "event", "strata", "censoring")
    _: KW_ONLY
    cause: competing.Code
    censored: competing.Codes = None
    censoring: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("cause", competing.checked_cause(self.cause, self.event))
        self._set("censored", competing.as_levels(self.censored))

    def roles(self, cohort: Cohort | None) -> dict[str, Any]:
        roles = competing.roles(
            cohort, self.event, str(self.cause), competing.as_levels(self.censored)
        )
        return {**roles, "described": () if self.censoring is None else (self.censoring,)}

    def requests(self, cohort: Cohort) -> list[Request]:
        return [*super().requests(cohort), CensoringScore(self._likelihood(self.weighted(cohort)))]

    async def check_censoring(self, fitter: Fitter) -> None:
        model = fitter.model
        for variable in model.design.described.values():
            if not model.design.is_site(variable):
                variable.kind(model.cohort.variables)  # it refuses what is no variable
        if self.censoring is not None:
            return
        query = CensoringScore(self._likelihood(model.cohort))
        point = await model.ask(query, **vars(fitter.scaling))
        test = Test.chi_squared(*quadratic_form(point.score, point.information))
        if test.p < 0.001 and test.statistic > _MOST_DEPENDENCE * point.curvature:
            raise InputError(
                "Follow-up differs much with the model's terms, which biases Fine and Gray's "
                f"estimates. Name the variable with which it differs, as in "
                f"{option('censoring', 'arm')}, or fit cox to the cause."
            )

    async def outcome(
        self, model: ModelFrame, codes: dict[str, Any], totals: dict[str, Any]
    ) -> str:
        censored = competing.as_levels(self.censored)
        return await competing.label(model, codes, censored, int(totals["competing"].rows))

    def in_words(self) -> str:
        event = f"{self.event} is {self.cause}, with its other causes competing"
        return (
            f"Fine and Gray's model of {self.time} until {event}, on {self.formula}, "
            f"{self.details()}."
        )


fine_gray = FineGray.function()
