"""An analysis plan: one file that is the pre-registration, the sites' allow-list and the batch of
work.

`read_plan` checks one, `mock` makes up files for it, and `run` runs it in simulation under the
sites' policy. `covey.sites.run_study` runs it at real sites. The names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.plans.mocking import mock
    from covey.plans.plan import Plan
    from covey.plans.reading import read_plan
    from covey.plans.running import Progress, run

__all__ = ["Plan", "Progress", "mock", "read_plan", "run"]
_MODULES = {
    "Plan": "plan",
    "Progress": "running",
    "mock": "mocking",
    "read_plan": "reading",
    "run": "running",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
