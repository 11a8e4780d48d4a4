"""From a table whose rows belong to many clients to its statistics and a tested model.

Each function does the work of the command of its name, and takes that command's flags as
keywords. They load on first use, so that the command can read `options` without importing JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.tabular.describing import inspect, stats, top_words
    from covey.tabular.model import Model, load
    from covey.tabular.training.fitting import train

__all__ = ["Model", "inspect", "load", "stats", "top_words", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Model": "model", "load": "model", "train": "training.fitting"}.get(
        name, "describing"
    )
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
