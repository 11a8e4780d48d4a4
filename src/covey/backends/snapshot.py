"""Freezes the variables that a function refers to.

A JAX computation over data of unknown size is traced again when it first runs. By then a loop
variable in its closure may have moved on, and the result would be silently wrong.
"""

import functools
import types
from typing import Any


def snapshot(function: Any) -> Any:
    """A copy of `function` that keeps today's values of its closure and globals, as do the
    functions of its own module that it refers to. Objects that it mutates stay shared."""
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    return _copy(function, getattr(inner, "__globals__", None), {})


def _copy(value: Any, home: Any, done: dict[int, Any]) -> Any:
    if type(value) is functools.partial:
        return functools.partial(_copy(value.func, home, done), *value.args, **value.keywords)
    if not isinstance(value, types.FunctionType) or value.__globals__ is not home:
        return value
    if id(value) in done:
        return done[id(value)]
    cells = [types.CellType() for _ in value.__closure__ or ()]
    names = {
        name: home[name] for name in ("__builtins__", "__name__", "__package__") if name in home
    }
    copy = types.FunctionType(value.__code__, names, None, value.__defaults__, tuple(cells))
    copy.__kwdefaults__ = value.__kwdefaults__
    vars(copy).update(vars(value))
    done[id(value)] = copy
    names.update((n, _copy(home[n], home, done)) for n in _names_in(value.__code__) if n in home)
    for new, old in zip(cells, value.__closure__ or (), strict=True):
        if old != types.CellType():  # an empty cell is a variable that has no value yet
            new.cell_contents = _copy(old.cell_contents, home, done)
    return copy


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*nested)
