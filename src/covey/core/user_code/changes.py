"""Finds what some code changes itself, such as a log, a counter or a cache."""

import collections
import functools
import inspect
import types
from typing import Any

from covey.core.user_code import reach
from covey.core.user_code.bytecode import CHANGING_METHODS, usage
from covey.core.user_code.reach import Reach

SETTING_UP = ("__init__", "__post_init__", "__setattr__", "__setitem__", "__setstate__")


class Changes:
    """It goes by names, since a method's `self` may be any object.

    `containers` are the ids of the dicts, lists and arrays that are written to. `attributes` are
    the names, with their dot, that are assigned, and `holders` the ids of the objects with one.
    `cells` (by id) and `globals` (by name) are the variables that are assigned.
    """

    def __init__(self, reached: Reach) -> None:
        self.containers, self.holders, self.cells = set[int](), set[int](), set[int]()
        self.attributes, self.globals = set[str](), set[str]()
        self._by_holder: dict[int, set[Any]] = collections.defaultdict(set)
        self._on_any_holder: set[str] = set()
        for holder, _, part in reached.links:
            called: Any = part.__func__ if inspect.ismethod(part) else part
            both = inspect.isfunction(holder) and inspect.isfunction(called)
            if both and reached.owns(called) and usage(called.__code__).changes_arguments:
                self._by_holder[id(holder)] |= usage(holder.__code__).passed
        for value in reached.objects.values():
            self._read(value, reached)
        for holder, name, part in reached.links:
            if name in self.attributes:
                self.holders.add(id(holder))
            written = name in self._on_any_holder or name in self._by_holder.get(id(holder), ())
            # `optimizer.update(...)` and `np.add(...)` change nothing.
            if written and (isinstance(part, set) or hasattr(type(part), "__setitem__")):
                self.containers.add(id(part))

    def is_variable(self, function: types.FunctionType, name: str) -> bool:
        """Whether some code assigns this variable of the function."""
        cell = reach.cells(function).get(name)
        return name in self.globals if cell is None else id(cell) in self.cells

    def _read(self, value: Any, reached: Reach) -> None:
        changed = self._by_holder[id(value)]
        if isinstance(value, types.FunctionType) and (reached.owns(value) or value.__closure__):
            use, cells = usage(value.__code__), reach.cells(value)
            changed |= use.changed
            self.cells |= {id(cells[name]) for name in use.assigned_cells & cells.keys()}
            if reached.owns(value):
                self.globals |= use.assigned_globals
            if reached.owns(value) and value.__name__ not in SETTING_UP:
                self.attributes |= {f".{name}" for name in use.assigned_attributes}
                self._on_any_holder |= {name for name in changed if name.startswith(".")}
        elif isinstance(value, types.BuiltinMethodType) and value.__name__ in CHANGING_METHODS:
            self.containers.add(id(value.__self__))
        elif isinstance(value, functools.partial) and inspect.isfunction(value.func):
            code = value.func.__code__
            names = usage(code).changed
            changed |= names | {i for i, name in enumerate(code.co_varnames, 1) if name in names}
