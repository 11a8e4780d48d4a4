"""Saves time in a process that is the command's alone."""

import atexit
import gc
import os
import sys
from importlib.abc import MetaPathFinder


def hurry() -> None:
    """The libraries make many objects that live to the end, so looking for garbage among them,
    often at the start and again on exit, finds none."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # or JAX would start any GPU, for nothing
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Arrow imports pandas, if it can, just to see whether a list is one of its columns. It tries
    # once. Readers that need pandas can still import it.
    sys.meta_path.insert(0, finder := _NoPandas())
    import pyarrow

    pyarrow.array([0])
    sys.meta_path.remove(finder)


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object) -> None:  # type: ignore[override]
        if name == "pandas":
            raise ModuleNotFoundError(name=name)
