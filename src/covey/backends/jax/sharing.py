"""Makes the numbers in JAX code its arguments. Code that differs only in a rate or a seed is then
the same to the compiler, and is found in the cache on disk."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from covey.backends.jax import control_flow

_scopes: list[None] = []  # not a context variable: workers' threads compile too
_PLAIN = (0, 1, -1)  # these stay, since the compiler drops operations with them


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """Meanwhile `tuned_jit` compiles this way. Results may differ in rounding."""
    _scopes.append(None)
    try:
        yield
    finally:
        _scopes.pop()


def is_sharing() -> bool:
    return bool(_scopes)


def shared(fn: Callable[..., Any], jit: Callable[[Any], Any]) -> Callable[..., Any]:
    """Like `jit(fn)`, for arguments that are all arrays."""
    built: dict[Any, Callable[..., Any]] = {}

    lock = threading.Lock()

    def build(*args: Any) -> Callable[..., Any]:
        closed, result = jax.make_jaxpr(fn, return_shape=True)(*args)
        numbers = _Numbers(closed)

        def run(values: Any, *leaves: Any) -> Any:
            found = numbers.evaluate(values, closed, leaves)
            return jax.tree.unflatten(jax.tree.structure(result), found)

        return functools.partial(jit(run), numbers.values())

    def call(*args: Any) -> Any:
        leaves, outline = jax.tree.flatten(args)
        key = outline, *map(jax.typeof, leaves)
        with lock:
            if key not in built:
                built[key] = build(*args)
        return built[key](*leaves)

    return call


class _Numbers:
    """A jaxpr's scalar floats and uint32 words, in its loops and branches too."""

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        self._found: dict[str, list[np.ndarray]] = {}
        self._places: dict[int, tuple[str, int]] = {}  # by the id of the literal or variable
        self._holders: set[int] = set()  # the ids of the equations with a number inside
        self._collect(closed)

    def values(self) -> dict[str, np.ndarray]:
        return {dtype: np.stack(values) for dtype, values in self._found.items()}

    def _collect(self, closed: core.ClosedJaxpr) -> bool:
        jaxpr = closed.jaxpr
        atoms = [atom for each in jaxpr.eqns for atom in each.invars] + list(jaxpr.outvars)
        constants: list[Any] = [(a, a.val) for a in atoms if isinstance(a, core.Literal)]
        constants += zip(jaxpr.constvars, closed.consts, strict=True)
        lifted = [self._lift(*each) for each in constants]
        inner = [e for e in jaxpr.eqns if sum(map(self._collect, _bodies(e)))]
        self._holders.update(map(id, inner))
        return any(lifted) or bool(inner)

    def _lift(self, atom: Any, value: Any) -> bool:
        dtype = str(getattr(atom.aval, "dtype", ""))
        if dtype not in ("float32", "float64", "uint32") or atom.aval.shape:
            return False
        value = np.asarray(value, dtype)
        if dtype != "uint32" and (value in _PLAIN or not np.isfinite(value)):
            return False
        self._places[id(atom)] = dtype, len(own := self._found.setdefault(dtype, []))
        own.append(value)
        return True

    def evaluate(self, values: Any, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr, run = closed.jaxpr, functools.partial(self.evaluate, values)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

        def read(atom: Any) -> Any:
            if place := self._places.get(id(atom)):
                return lax.index_in_dim(values[place[0]], place[1], keepdims=False)
            return atom.val if isinstance(atom, core.Literal) else known[atom]

        for each in jaxpr.eqns:
            name, operands = each.primitive.name, list(map(read, each.invars))
            if id(each) not in self._holders:
                results = _alone(each, jaxpr, operands)
            elif name == "jit":
                results = run(each.params["jaxpr"], operands)
            else:
                results = control_flow.replayed(name, each.params, operands, run)
            known.update(zip(each.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def _bodies(equation: core.JaxprEqn) -> Sequence[core.ClosedJaxpr]:
    """JAX's own functions get a user's numbers as arguments, and so are left as they are."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        source = params["jaxpr"].jaxpr.debug_info.func_src_info or ""
        return [] if jax.__path__[0] in source else [params["jaxpr"]]
    if name not in control_flow.NAMES or "branches_platforms" in params:
        return []
    return params.get("branches") or [params[key] for key in params if key.endswith("jaxpr")]


def _alone(equation: core.JaxprEqn, jaxpr: core.Jaxpr, operands: list[Any]) -> Sequence[Any]:
    """JAX knows how to apply each kind of equation, as a jaxpr of its own."""
    inputs: list[Any] = [core.Var(atom.aval) for atom in equation.invars]
    outputs = [core.Var(each.aval) for each in equation.outvars]
    steps = [equation.replace(invars=inputs, outvars=outputs)]
    own = core.Jaxpr(
        [], inputs, outputs, steps, equation.effects, jaxpr.debug_info.with_unknown_names()
    )
    return core.jaxpr_as_fun(core.ClosedJaxpr(own, []))(*operands)
