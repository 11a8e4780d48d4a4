"""Hashes of what code does, by which a resumed run notices that it was edited.

A computation counts by its IR, and JAX code by its jaxpr: so names, comments and layout do not
matter, and everything that it calls or captures does. Other Python counts by its
`user_code.summary`. A library's code counts only by its name.
"""

import collections
import dataclasses
import enum
import hashlib
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from covey.compiler.simplify import simplify
from covey.core import ir
from covey.core.computation import Computation, Polymorphic
from covey.core.datasets.dataset import Dataset
from covey.core.kernel import Kernel
from covey.core.representation import resident
from covey.core.traversal import postorder
from covey.core.user_code import summary
from covey.data import digest

PACKAGE = Path(__file__).parents[1]
_DEEPEST = 60


class Fingerprint(NamedTuple):
    """`arrays` covers arrays of floats, whose last bits can differ by processor, and `code` all
    the rest."""

    code: str
    arrays: str


def fingerprint(*functions: Any) -> Fingerprint:
    hasher = _Hasher()
    hasher.add(functions)
    return Fingerprint(hasher.code.hexdigest()[:16], hasher.arrays.hexdigest()[:16])


class _Hasher:
    def __init__(self) -> None:
        self.code, self.arrays = hashlib.sha256(), hashlib.sha256()
        self._seen: dict[int, Any] = {}
        self._depth = 0

    def note(self, *facts: object) -> None:
        self.code.update(ascii(facts).encode())

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, int | float | complex | str | bytes | range | slice):
            self.note(value)
        elif isinstance(value, np.dtype | enum.Enum):
            self.note(str(value))
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            self._array(value)
        elif id(value) not in self._seen and self._depth < _DEEPEST:
            self._seen[id(value)] = value
            self._depth += 1
            for part in self._parts(value):
                self.add(part)
            self._depth -= 1
            if isinstance(value, tuple | frozenset | Jaxpr | ClosedJaxpr):
                del self._seen[id(value)]  # whether equal ones are one object is up to a cache

    def _array(self, value: Any) -> None:
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        self.note(array.dtype.name, array.shape)
        if resident.held(array) is not None:
            self.arrays.update(resident.digest(array))
        elif array.dtype.kind in "OT":
            self.add(array.tolist())
        else:
            hasher = self.arrays if array.ndim and array.dtype.kind in "fcV" else self.code
            hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _parts(self, value: Any) -> Iterable[Any]:
        match value:
            case tuple() | list() | collections.deque():
                return len(value), *value
            case set() | frozenset():
                return sorted(ascii(x) for x in value if isinstance(x, int | float | str | tuple))
            case dict():
                return list(value.items())
            case Dataset():
                return [digest.of_dataset(value)]
            case Computation():
                return self._nodes(simplify(value.node))
            case Kernel():
                traced = None if value.obstacle else getattr(value, "example", None)
                return [traced or getattr(getattr(value, "function", None), "python", value.name)]
            case Polymorphic():
                return [value._python]
            case ClosedJaxpr():
                return value.jaxpr, *value.consts
            case Jaxpr():
                return self._equations(value)
        if summary.is_code(value):
            return summary.facts(value, is_leaf=_has_own_hash)
        return self._library_object(value)

    def _nodes(self, root: ir.Node) -> Iterator[Any]:
        places: dict[int, int] = {}
        for node in postorder(root):
            places[id(node)] = len(places)
            self.note(type(node).__name__, [places[id(child)] for child in node.children])
            yield from (
                vars(node).get(key) for key in ("name", "names", "index", "value", "kernel")
            )

    def _equations(self, jaxpr: Jaxpr) -> Iterator[Any]:
        places = {id(v): at for at, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def operands(atoms: Iterable[Any]) -> list[Any]:
            return [np.asarray(a.val) if isinstance(a, Literal) else places[id(a)] for a in atoms]

        for number, step in enumerate(jaxpr.eqns):
            self.note(step.primitive.name)
            yield from operands(step.invars)
            for key, setting in sorted(step.params.items()):
                if key != "name":
                    yield from (key, setting)
            places |= {id(v): (number, at) for at, v in enumerate(step.outvars)}  # type: ignore[misc]
        yield from operands(jaxpr.outvars)

    def _library_object(self, value: Any) -> Iterator[Any]:
        home = value if isinstance(value, type | types.ModuleType) else type(value)
        name = vars(value).get("__name__") if hasattr(value, "__dict__") else None
        builtin = isinstance(value, types.BuiltinFunctionType | np.ufunc)
        yield value.__name__ if builtin else name if isinstance(name, str) else home.__name__
        if isinstance(value, type | types.ModuleType):
            return
        if hasattr(home, "untraced_code"):
            yield value.untraced_code()
        yield getattr(value, "__dict__", {}).get("__wrapped__")  # as of jax.jit or functools.cache
        if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
            yield from (getattr(value, field.name) for field in dataclasses.fields(value))


def _has_own_hash(value: Any) -> bool:
    """A user's subclass of one of these counts as that does."""
    return isinstance(value, enum.Enum | np.ndarray | Dataset | Computation | Kernel)
