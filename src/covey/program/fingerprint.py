"""Hashes of what code does, by which a resumed run notices that it was edited.

A computation counts by its IR, and JAX code by its jaxpr: so names, comments and layout do not
matter, and everything that it calls or captures does. Other Python counts by the user's own
bytecode and the values that it reads. A library's code counts only by its name.
"""

import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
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
from covey.core.traversal import postorder
from covey.core.user_code.bytecode import nested
from covey.data import digest

PACKAGE = Path(__file__).parents[1]
_LIBRARIES = tuple(
    str(Path(folder, "_"))[:-1]
    for folder in (
        str(PACKAGE),
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
_WRITES = {"STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR"}
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
_CLOCKS = {"time", "perf_counter", "monotonic", "process_time"}
_NAMESPACES = ("SimpleNamespace", "Namespace", "_Module")  # the last is a frozen module
_DEEPEST = 60


class Fingerprint(NamedTuple):
    """`arrays` covers arrays of floats, whose last bits can differ by processor, and `code` all
    the rest."""

    code: str
    arrays: str


def fingerprint(*functions: Any) -> Fingerprint:
    survey = _Hasher(set(), set())
    while True:  # what matters of an object depends on the code, some of which only it leads to
        hasher = _Hasher(set(survey.read), set(survey.written))
        hasher.add(functions)
        if (hasher.read, hasher.written) == (survey.read, survey.written):
            return Fingerprint(hasher.code.hexdigest()[:16], hasher.arrays.hexdigest()[:16])
        survey = hasher


class _Hasher:
    """`read` has the names and texts in the user's code: only such attributes of an object count.
    `written` has the variables that it changes. Those are logs, counters or caches, and do not."""

    def __init__(self, read: set[str], written: set[str]) -> None:
        self.read, self.written = read, written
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
            if isinstance(value, tuple | frozenset | Jaxpr | ClosedJaxpr | types.CodeType):
                del self._seen[id(value)]  # whether equal ones are one object is up to a cache

    def _array(self, value: Any) -> None:
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        self.note(array.dtype.name, array.shape)
        if array.dtype.kind in "OT":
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
                named = [key for key in value if key in self.read]  # as in config["rate"]
                return [(key, value[key]) for key in named or value]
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
            case functools.partial():
                return value.func, value.args, sorted(value.keywords.items())
            case types.MethodType():
                return value.__func__, value.__self__
            case types.FunctionType():
                return self._function(value)
            case types.CodeType():
                return self._instructions(value)
        return self._object(value)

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

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        code, cells = function.__code__, function.__closure__ or ()
        pairs = zip(code.co_freevars, cells, strict=True)
        known = {name: cell.cell_contents for name, cell in pairs if cell != types.CellType()}
        if _is_library(code.co_filename):
            yield code.co_qualname  # what it was given may be the user's; its lists may be caches
            yield from (v for v in known.values() if not isinstance(v, list | dict | set))
            return
        yield from (code, function.__defaults__, sorted((function.__kwdefaults__ or {}).items()))
        steps = [step for each in nested(code) for step in dis.get_instructions(each)]
        names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
        known |= {
            name: function.__globals__[name] for name in names if name in function.__globals__
        }
        if any(step.argval in _CLOCKS for step in steps if step.opcode in dis.hasname):
            known = {name: v for name, v in known.items() if not isinstance(v, float)}  # a start
        yield from self._unwritten(known)

    def _instructions(self, code: types.CodeType) -> Iterator[Any]:
        steps = list(dis.get_instructions(code))
        real = [step for step in steps if step.opname not in ("NOP", "EXTENDED_ARG")]
        offsets, variables = [step.offset for step in real], dict[Any, int]()
        writes = set()
        for step in real:
            argument = step.argval
            if step.opname in _WRITES or (step.opcode in dis.hasname and argument in _MUTATORS):
                writes.add(_start(step))
            if step.opcode in dis.hasjrel:
                argument = int(np.searchsorted(offsets, argument))
            elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
                argument = variables.setdefault(argument, len(variables))
            elif step.opname == "KW_NAMES":
                argument = code.co_consts[step.arg or 0]
            elif isinstance(argument, str):
                self.read.add(argument)
            yield from (step.opname, argument)
        # In `log.rows.append(x)` and `seen[key] = x`, the names begin where the write does.
        self.written |= {
            step.argval for step in real if isinstance(step.argval, str) and _start(step) in writes
        }

    def _object(self, value: Any) -> Iterator[Any]:
        home = value if isinstance(value, type | types.ModuleType) else type(value)
        module = home if isinstance(home, types.ModuleType) else sys.modules.get(home.__module__)
        if not _is_library_module(module) or home.__name__ in _NAMESPACES:
            found: dict[str, Any] = {}
            for kind in reversed(getattr(home, "__mro__", ())):
                if not _is_library_module(sys.modules.get(kind.__module__)):
                    found |= {k: _plain(v) for k, v in vars(kind).items()}
            found |= {k: _plain(v) for k, v in getattr(value, "__dict__", {}).items()}
            wanted = (self.read | {"__call__", "forward"}) & found.keys()
            yield from self._unwritten({k: found[k] for k in sorted(wanted - {"__name__"})})
            return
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

    def _unwritten(self, variables: Mapping[str, Any]) -> list[Any]:
        return [v for name, v in variables.items() if callable(v) or name not in self.written]


def _plain(member: Any) -> Any:
    """The function in a class's attribute."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen"))


def _is_library_module(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = vars(module).get("__file__")
    return file is None or _is_library(file)
