"""JAX's private names. They are probed once, and without them compiled code is not kept on disk."""

import functools
from typing import Any, NamedTuple


class CacheHooks(NamedTuple):
    """`module._cache` is the store that JAX uses. `min_seconds(value)` is a context in which this
    thread caches what took so long to compile."""

    module: Any
    min_seconds: Any


@functools.cache
def cache_hooks() -> CacheHooks | None:
    try:
        from jax._src import compilation_cache, config
        from jax._src.compilation_cache_interface import CacheInterface

        seconds = config.persistent_cache_min_compile_time_secs
        with seconds(seconds.value):
            known = CacheInterface.__abstractmethods__ <= {"get", "put"}
    except (ImportError, AttributeError, TypeError):
        return None
    if not known or not hasattr(compilation_cache, "_cache"):
        return None
    return CacheHooks(compilation_cache, seconds)
