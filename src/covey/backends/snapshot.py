"""Copies a function together with the current values of its closure and globals.

A local computation is run, or traced again, long after it was defined. By then a loop
variable in its closure may have moved on, and the result would be silently wrong.
"""

import copy
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from covey.core.computation import Polymorphic


def snapshot(function: Any, with_globals: bool = True) -> Any:
    """A copy of `function` that keeps today's values of its closure and of its module's globals,
    as do the functions that it refers to. Objects that it mutates stay shared, and so do the
    variables that it assigns to."""
    return _Copier(_globals_of(function) if with_globals else None)(function)


def constants(function: Any) -> list[Any]:
    """The values other than functions that a snapshot of `function` would keep."""
    copier = _Copier(_globals_of(function))
    copier(function)
    return copier.constants


def _globals_of(function: Any) -> dict[str, Any] | None:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__globals__", None)


class _Copier:
    def __init__(self, home: dict[str, Any] | None) -> None:
        self.home = home
        self.done: dict[int, Any] = {}
        self.constants: list[Any] = []

    def __call__(self, value: Any) -> Any:
        if id(value) in self.done:
            return self.done[id(value)]
        if type(value) is functools.partial:
            keywords = {key: self(given) for key, given in value.keywords.items()}
            return functools.partial(self(value.func), *map(self, value.args), **keywords)
        if type(value) is Polymorphic:
            twin = self.done[id(value)] = copy.copy(value)
            twin._instances, twin._python = dict(value._instances), self(value._python)
            return twin
        if type(value) is not types.FunctionType:
            self.constants.append(value)
            return value
        # Another module's function matters only as a wrapper made on the spot, like jax.grad(f).
        exported = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
        wraps = value.__closure__ and not exported
        return self.function(value) if wraps or value.__globals__ is self.home else value

    def function(self, old: types.FunctionType) -> types.FunctionType:
        code, at_home = old.__code__, old.__globals__ is self.home
        assigned = _assigned(code)
        shared = dict(zip(code.co_freevars, old.__closure__ or (), strict=True))
        cells = {
            name: cell if name in assigned or not _has_value(cell) else types.CellType()
            for name, cell in shared.items()
        }
        names = {} if at_home else old.__globals__
        if at_home:
            names.update((n, old.__globals__[n]) for n in _MODULE if n in old.__globals__)
        new = self.done[id(old)] = types.FunctionType(
            code, names, old.__name__, None, tuple(cells.values())
        )
        new.__defaults__ = old.__defaults__ and tuple(map(self, old.__defaults__))
        new.__kwdefaults__ = old.__kwdefaults__
        vars(new).update(vars(old))
        if at_home:
            used = {name for each in _nested(code) for name in each.co_names}
            names.update((n, self(old.__globals__[n])) for n in used if n in old.__globals__)
        for name, cell in cells.items():
            if cell is not shared[name]:
                cell.cell_contents = self(shared[name].cell_contents)
        return new


_MODULE = ("__builtins__", "__name__", "__package__")


def _has_value(cell: types.CellType) -> bool:
    return cell != types.CellType()


@functools.lru_cache(maxsize=1024)
def _assigned(code: types.CodeType) -> frozenset[str]:
    """The variables of its closure that this code assigns to."""
    users = (each for each in _nested(code) if each.co_freevars)
    steps = (step for each in users for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "STORE_DEREF")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
