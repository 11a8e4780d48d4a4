"""Gives a user's code seeded random numbers from the global generators, one client at a time."""

import random
import sys
import threading
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from covey.core.user_code.freezing import can_copy
from covey.core.user_code.reach import Reach

TURNS = threading.RLock()  # held by whoever has set a global generator
_seeds_pytorch = ContextVar("covey_seeds_pytorch", default=False)


class SeededDraws:
    """Within it, Python's and NumPy's global generators and the `others` follow from `words`.

    Entered again, it goes on where it stopped. Outside, the generators are as they were.
    """

    def __init__(self, words: Iterable[Any], others: Sequence[Any] = ()) -> None:
        self._words, self._generators = [int(word) for word in words], [random, np.random, *others]
        self._inside: list[Any] | None = None
        self._outside: list[Any] = []
        self._depth = 0

    def __enter__(self) -> None:
        TURNS.acquire()
        self._depth += 1
        if self._depth > 1:
            return
        self._outside = list(map(_state, self._generators))
        self._token = _seeds_pytorch.set(any(g in self._generators for g in pytorchs_generator()))
        if self._inside is None:
            for number, generator in enumerate(self._generators):
                reseed(generator, [*self._words, number, len(self._words)])
        else:
            _set_states(self._generators, self._inside)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._inside = list(map(_state, self._generators))
            _set_states(self._generators, self._outside)
            _seeds_pytorch.reset(self._token)
        TURNS.release()


def in_a_turn() -> bool:
    """Whether this thread has seeded PyTorch's global generator, as for reading a batch."""
    return _seeds_pytorch.get()


def pytorchs_generator() -> list[Any]:
    """PyTorch's global generator, if PyTorch is in use."""
    return [sys.modules["torch"].default_generator] if "torch" in sys.modules else []


def is_generator(value: Any) -> bool:
    kinds = np.random.Generator, np.random.RandomState, *map(type, pytorchs_generator())
    return isinstance(value, kinds) or type(value) is random.Random


def generators_in(code: Any) -> tuple[list[Any], bool]:
    """The generators that some code reaches, and whether it names a module `random`."""
    reached = Reach(code, can_copy)
    names_module = "random" in reached.names or {id(random), id(np.random)} & reached.objects.keys()
    return list(filter(is_generator, reached.objects.values())), bool(names_module)


def may_use_pytorchs_generator(code: Any) -> bool:
    """Such code must hold `TURNS`, or it would take numbers from a client that trains meanwhile."""
    names = Reach(code, can_copy).names if "torch" in sys.modules else set()
    return any("rand" in name or name == "manual_seed" for name in names)


def global_position() -> int:
    """A number that differs once Python's or NumPy's global generator has been used."""
    state: Any = np.random.get_state(legacy=False)
    parts = (np.asarray(part).tobytes() for part in state["state"].values())
    return hash((random.getstate(), state["has_gauss"], *parts))


def reseed(generator: Any, words: Sequence[int]) -> None:
    seed = np.random.SeedSequence(words).generate_state(4)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(int(seed[0]))  # PyTorch uses only 32 bits
    else:
        generator.seed(seed if hasattr(generator, "get_state") else seed.astype("<u4").tobytes())


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (getattr(generator, "getstate", None) or generator.get_state)()


def _set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            (getattr(generator, "setstate", None) or generator.set_state)(state)
