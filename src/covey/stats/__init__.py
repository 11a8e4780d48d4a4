"""Regression, survival and cohort tables over many clients, as if their rows were pooled.

Each function does the work of the command of its name, by sums of a fixed shape, so it runs
unchanged at real sites. They load on first use, so that the command starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.stats.baseline import table_one
    from covey.stats.curves import kaplan_meier
    from covey.stats.hazards import cox
    from covey.stats.linear import glm
    from covey.stats.reporting.page import report

__all__ = ["cox", "glm", "kaplan_meier", "report", "table_one"]
_MODULES = ["hazards", "linear", "curves", "reporting.page", "baseline"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[__all__.index(name)]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
