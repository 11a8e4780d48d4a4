"""Watches the constants that JAX code takes from Python while it is traced.

Three things go wrong with them without a word: a random draw is made only once, 32-bit mode wraps
a large integer, and an object that could not be copied changes before the code is traced again.
Each shows when two traces are compared. Tracing is slow, so a look at what the code can reach
decides whether a second one is needed.
"""

import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from covey.core.computation import Function
from covey.core.errors import InputError
from covey.core.user_code import reach
from covey.core.user_code.bytecode import usage
from covey.core.user_code.freezing import Kept
from covey.core.user_code.reach import Reach

Tracing = Callable[[], core.ClosedJaxpr]

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ENTROPY = {"default_rng", "RandomState", "Generator", "Random", "SystemRandom", "seed", "rvs"}
_ENTROPY |= {"urandom", "secrets", "uuid4", "torch", "time", "time_ns", "now"}
_FILES = {"open", "load", "loadtxt", "genfromtxt", "fromfile", "read_text", "read_bytes"}
_FILES |= {"read_csv", "read_parquet", "environ", "getenv"}
# JAX's own code starts a minimum at the largest integer, which depends on the mode.
_ENDS = (-(2**63), 2**63 - 1, 2**64 - 1, -(2**31), 2**31 - 1, 2**32 - 1)
_CLOSED: tuple[str, ...] = (
    "covey.core",
    "covey.data",
    "covey.compiler",
    "covey.runtime",
    "covey.backends",
    "covey.learning.models.pytorch.compiled.graph",
)
_CLOSED += ("jax.", "jaxlib", "logging", "threading", "_pytest", "typing", "inspect")


class Watch:
    """What some code can reach, as it is now."""

    def __init__(self, root: object) -> None:
        self.found = found = Reach(root, _is_open)
        objects = found.objects.values()
        owned = {id(f): f for f in objects if isinstance(f, types.FunctionType) and found.owns(f)}
        self.names = {name for f in owned.values() for name in usage(f.__code__).names}
        arrays = [a for a in objects if isinstance(a, np.ndarray | np.generic)]
        self.holds_data = any(a.nbytes > reach.ARRAY_BYTES for a in arrays)
        self._integers = [a for a in arrays if a.dtype.char in "lLqQ" and a.size]
        read = (_home(part) for holder, _, part in found.links if id(holder) in owned)
        self._uses_numpy = any(home.startswith(("numpy", "pandas")) for home in read)
        self._own = [each for each in objects if isinstance(each, _GENERATORS)]
        if "random" in self.names or {id(random), id(np.random)} & found.objects.keys():
            self._own += [random, np.random]  # type: ignore[list-item]
        self._states = [_state(each) for each in (*self._own, random, np.random)]

    def holds_wide_integers(self) -> bool:
        return any(
            a.min() < -(2**31) or a.max() >> (31 + (a.dtype.kind == "u")) > 0
            for a in self._integers
        )

    def may_compute_integers(self) -> bool:
        return self._uses_numpy or bool(self._integers)

    def drew(self) -> bool:
        """Whether a generator of NumPy's or Python's has moved since."""
        return self._states != [_state(each) for each in (*self._own, random, np.random)]

    def refuse_draws(self, guard: "Guard", trace: Tracing) -> None:
        """A fixed seed, or a draw that the code keeps, gives the same trace again and passes."""
        states = [_state(each) for each in (*self._own, random, np.random)]
        if states == self._states and not self.names & _ENTROPY:
            return
        # Two tosses of a coin may agree, but they move the generator.
        if not guard.matches(trace()) or states[:-2] != list(map(_state, self._own)):
            raise InputError(
                f"{guard.name} draws random numbers with NumPy or Python, or reads something else "
                "that differs each time. JAX code is traced once, so every client and step would "
                "get the same draw. Use jax.random: give the model's function a parameter named "
                "`key`, as in predict_on_batch(weights, x, training, key), or use the framework's "
                "random layers. Outside a model, use a python_computation with pure=False."
            )


class Guard:
    """Refuses code that no longer gives the trace that it gave when it was built."""

    def __init__(self, function: Function, jaxpr: core.ClosedJaxpr) -> None:
        self.name, self._root, self._summary = function.name, function.python, _summary(jaxpr)
        self._jaxpr = jaxpr
        self._watch = Watch(self._root)  # it keeps the objects alive whose ids are compared
        self._contents = self._watch.found.contents()

    def check(self, trace: Tracing) -> None:
        watch = Watch(self._root)
        contents = watch.found.contents()
        if not self._contents.items() <= contents.items() or watch.names & _FILES:
            self.require(trace())
            self._watch, self._contents = watch, contents
        elif watch.holds_data:
            self.require_constants()

    def require_constants(self) -> None:
        """The first trace shares the arrays that were too large to copy."""
        self.require(self._jaxpr)

    def require(self, jaxpr: core.ClosedJaxpr) -> None:
        if not self.matches(jaxpr):
            raise InputError(
                f"Something that {self.name} reads has changed since it was built, so it would "
                "give other numbers. covey cannot keep a copy of a library's object (such as a "
                "Keras layer, with the variables that it reads), a very large array or a file. "
                "Leave those as they are and make new ones for other settings, or build it again."
            )

    def matches(self, jaxpr: core.ClosedJaxpr) -> bool:
        return _summary(jaxpr) == self._summary


def large_numbers(jaxpr: core.ClosedJaxpr) -> set[float]:
    """The sizes of the constants that no int32 holds. A large integer may have become a float."""
    found: set[float] = set()
    for constant in _constants(jaxpr, with_jax=False):
        if constant.dtype.kind in "iuf" and constant.size:
            if constant.size == 1 and constant.item() in _ENDS:
                continue
            if not -(2**31) < float(constant.min()) <= float(constant.max()) < 2**31:
                with np.errstate(over="ignore"):
                    sizes = np.abs(constant.astype(np.float32))
                found.update(np.unique(sizes[np.isfinite(sizes) & (sizes >= 2.0**31)]).tolist())
    return found


def _walk(closed: Any, with_jax: bool) -> Iterator[Any]:
    """The constants and equations at any depth, perhaps without those in JAX's own functions."""
    yield from getattr(closed, "consts", ())
    jaxpr = getattr(closed, "jaxpr", closed)
    yield from (atom.val for atom in jaxpr.outvars if isinstance(atom, core.Literal))
    for equation in jaxpr.eqns:
        yield equation
        yield from (atom.val for atom in equation.invars if isinstance(atom, core.Literal))
        for value in equation.params.values():
            for inner in value if type(value) is tuple else (value,):
                if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                    source = getattr(inner, "jaxpr", inner).debug_info.func_src_info or ""
                    if with_jax or "name" not in equation.params or jax.__path__[0] not in source:
                        yield from _walk(inner, with_jax)


def _constants(jaxpr: core.ClosedJaxpr, with_jax: bool) -> Iterator[np.ndarray]:
    for part in _walk(jaxpr, with_jax):
        is_key = jax.dtypes.issubdtype(getattr(part, "dtype", float), jax.dtypes.prng_key)
        if not is_key and not isinstance(part, core.JaxprEqn | jax.core.Tracer):
            yield np.asarray(part)


def _summary(jaxpr: core.ClosedJaxpr) -> list[Any]:
    """The constants and the steps, in a form that can be compared."""

    def plain(value: Any) -> bool:
        return all(map(plain, value)) if isinstance(value, tuple) else type(value) in reach.ATOMS

    steps = (each for each in _walk(jaxpr, True) if isinstance(each, core.JaxprEqn))
    return [*map(reach.checksum, _constants(jaxpr, with_jax=True))] + [
        (each.primitive, [v.aval for v in each.outvars], list(filter(plain, each.params.values())))
        for each in steps
    ]


def _is_open(value: Any) -> bool:
    module = type(value).__module__
    opaque = module.startswith(_CLOSED) and not callable(value)
    computation = module == "covey.core.computation"  # it has a guard of its own
    copied = module == Kept.__module__ and not isinstance(value, Kept)
    return copied or not (opaque or computation)


def _home(value: Any) -> str:
    """The name of the module that a value is, or that it comes from."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    return str(
        (value if isinstance(value, type | types.BuiltinFunctionType) else type(value)).__module__
    )


def _state(generator: Any) -> str:
    if isinstance(generator, random.SystemRandom):
        return str(generator.random())
    if isinstance(generator, np.random.Generator):
        return str(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return str(hash(generator.getstate()))
    state = generator.get_state(legacy=False)
    inner = {name: np.asarray(part).tobytes() for name, part in state["state"].items()}
    return str((state["has_gauss"], hash(tuple(inner.values())) if "key" in inner else state))
