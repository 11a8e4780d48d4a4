"""An analysis plan: one file that is the pre-registration, the sites' allow-list and the batch of
work.

`read_plan` checks one, `mock` makes up files for it, and `run` runs it in simulation under the
sites' policy. `covey.sites.run_study` runs it at real sites. The names load on first use.
"""

from typing import TYPE_CHECKING

from covey.core.checks import lazy_names

if TYPE_CHECKING:
    from covey.plans.mocking import mock
    from covey.plans.plan import Plan
    from covey.plans.reading import read_plan
    from covey.plans.running import Progress, run

__all__ = ["Plan", "Progress", "mock", "read_plan", "run"]
_NAMES = {
    ".mocking": ["mock"],
    ".plan": ["Plan"],
    ".reading": ["read_plan"],
    ".running": ["Progress", "run"],
}
__getattr__, __dir__ = lazy_names(__name__, __all__, _NAMES)
