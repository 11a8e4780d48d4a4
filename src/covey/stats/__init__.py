"""Regression, survival, rates and cohort tables over many clients, as if their rows were pooled.

Each function does the work of the command of its name, and is a `method` of a plan. It asks only
for sums of a fixed shape, so it runs unchanged at real sites. They load on first use, and none
loads JAX.
"""

from typing import TYPE_CHECKING

from covey.core.checks import lazy_names

if TYPE_CHECKING:
    from covey.plans.reporting import report
    from covey.stats.methods.cox import cox
    from covey.stats.methods.cumulative_incidence import cumulative_incidence
    from covey.stats.methods.fine_gray import fine_gray
    from covey.stats.methods.glm import glm
    from covey.stats.methods.kaplan_meier import kaplan_meier
    from covey.stats.methods.propensity import propensity
    from covey.stats.methods.rates import rates
    from covey.stats.methods.table_one import table_one
    from covey.stats.methods.validate import validate

__all__ = [
    "cox",
    "cumulative_incidence",
    "fine_gray",
    "glm",
    "kaplan_meier",
    "propensity",
    "rates",
    "report",
    "table_one",
    "validate",
]
# A study's report takes prediction models too, so it lives above both packages.
_NAMES = {
    "covey.plans.reporting": ["report"],
    ".methods.cox": ["cox"],
    ".methods.cumulative_incidence": ["cumulative_incidence"],
    ".methods.fine_gray": ["fine_gray"],
    ".methods.glm": ["glm"],
    ".methods.kaplan_meier": ["kaplan_meier"],
    ".methods.propensity": ["propensity"],
    ".methods.rates": ["rates"],
    ".methods.table_one": ["table_one"],
    ".methods.validate": ["validate"],
}
__getattr__, __dir__ = lazy_names(__name__, __all__, _NAMES)
