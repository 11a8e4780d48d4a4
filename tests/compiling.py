import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """A list that grows whenever JAX compiles, on any thread."""
    found = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            found.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
