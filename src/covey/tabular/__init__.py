"""From a table whose rows belong to many clients to its statistics and a tested model.

Each function does the work of the command of its name, and takes that command's flags as
keywords. They load on first use, so that the command can read `options` without importing JAX.
"""

from typing import TYPE_CHECKING

from covey.core.checks import lazy_names

if TYPE_CHECKING:
    from covey.tabular.describing import inspect, stats, top_words
    from covey.tabular.model import Model, load
    from covey.tabular.training.fitting import train

__all__ = ["Model", "inspect", "load", "stats", "top_words", "train"]
_NAMES = {
    ".describing": ["inspect", "stats", "top_words"],
    ".model": ["Model", "load"],
    ".training.fitting": ["train"],
}
__getattr__, __dir__ = lazy_names(__name__, __all__, _NAMES)
