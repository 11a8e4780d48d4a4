"""Fine and Gray's (1999) model of the cumulative incidence of one cause, among competing ones."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from covey.core.errors import InputError, option
from covey.frame import Cohort, ModelFrame
from covey.stats.methods.cox import HazardModel
from covey.stats.survival import competing


@dataclass(frozen=True)
class FineGray(HazardModel):
    """Fits a formula to the subdistribution hazard of one `cause`.

    `event` is the column that has the cause, the value or values that stand for `censored` (by
    default 0), and competing causes. Each stratum has its own baseline and its own distribution of
    censoring. The errors are robust. The other keywords are those of `cox`.
    """

    method, text = "fine_gray", ("formula", "time", "event", "strata")
    _: KW_ONLY
    cause: competing.Code
    censored: competing.Codes = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(competing.as_levels(self.cause)) != 1:
            raise InputError(f"{option('cause')} is one value of {self.event!r}.")
        self._set("cause", competing.as_levels(self.cause)[0])
        self._set("censored", competing.as_levels(self.censored))

    def roles(self, cohort: Cohort | None) -> dict[str, Any]:
        return competing.roles(
            cohort, self.event, str(self.cause), competing.as_levels(self.censored)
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
