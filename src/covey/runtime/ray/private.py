"""Ray's private names, and what is done without them."""

import contextlib
import importlib
import os
from collections.abc import Iterator

from covey.core.errors import InputError

UV_HOOK = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"

try:
    _constants = importlib.import_module("ray._private.ray_constants")
except ImportError:
    _constants = None  # type: ignore[assignment]


@contextlib.contextmanager
def without_upload() -> Iterator[None]:
    """Under `uv run`, Ray sends the working folder to the cluster, with any data in it.

    It reads its switch from the environment on import, which may be past. Whoever sets the switch
    has chosen for themselves.
    """
    if UV_HOOK in os.environ:
        yield
    elif hasattr(_constants, UV_HOOK):
        before = getattr(_constants, UV_HOOK)
        setattr(_constants, UV_HOOK, False)
        try:
            yield
        finally:
            setattr(_constants, UV_HOOK, before)
    elif "UV_RUN_RECURSION_DEPTH" in os.environ:  # which `uv run` sets
        raise InputError(
            "Under `uv run`, this version of Ray may send your working folder to the cluster, and "
            f"covey cannot stop it. Set {UV_HOOK}=0, or run Python without `uv run`."
        )
    else:
        yield
