"""What a user's Python does, as a sequence of plain facts that can be hashed.

Names of variables, comments and layout do not count. Nor do logs, counters and caches, which the
code changes itself, or the members of an object that no code names.
"""

import bisect
import collections
import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from covey.core.user_code import reach, write_through
from covey.core.user_code.bytecode import nested, usage
from covey.core.user_code.changes import SETTING_UP, Changes
from covey.core.user_code.freezing import ModuleCopy
from covey.core.user_code.reach import Reach, is_users

_CLOCKS = {"time", "perf_counter", "monotonic", "process_time"}
_CALLED_BY_LIBRARIES = {"__call__", "forward"}
_WRAPPERS = (functools.partial, types.MethodType, staticmethod, classmethod, property)
_NAMESPACES = ("SimpleNamespace", "Namespace")


def is_code(value: Any) -> bool:
    """Whether `facts` looks inside the value: a function, or something of the user's own."""
    if isinstance(value, (types.FunctionType, ModuleCopy, *_WRAPPERS)):
        return True
    home = value if isinstance(value, type | types.ModuleType) else type(value)
    return is_users(home) or (home is not value and home.__name__ in _NAMESPACES)


def facts(root: Any, is_leaf: Callable[[Any], bool]) -> Iterator[Any]:
    """The instructions that `root` reaches and the values that they read, in a fixed order.

    Libraries' objects come as they are, and so does whatever `is_leaf` accepts.
    """

    def enters(value: Any) -> bool:
        return not is_leaf(value) and (is_code(value) or _is_small_container(value))

    reached = Reach(root, enters)
    selection = Selection(reached)
    pending, seen = [root], set[int]()
    while pending:
        value = pending.pop()
        if id(value) not in reached.objects or not enters(value):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, types.FunctionType):
                code = value.__code__
                yield from _instructions(code) if is_users(value) else [code.co_qualname]
            links = [link for link in selection.links_of(value) if not _is_log(link[1], selection)]
            yield len(links)
            for name, part in reversed(links):
                is_key = isinstance(name, tuple) or isinstance(value, functools.partial)
                pending += [part, name] if is_key else [part]


def _is_log(value: Any, selection: "Selection") -> bool:
    return selection.is_written(value) or isinstance(value, write_through.DictCopy)


def _is_small_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | collections.deque) and len(value) <= reach.WIDEST


class Selection:
    """Chooses the links that bear on what the code computes."""

    def __init__(self, reached: Reach) -> None:
        self._changes = Changes(reached)
        self._links = collections.defaultdict[int, dict[Any, Any]](dict)
        for holder, name, part in reached.links:
            self._links[id(holder)][name] = part
        self._named = set(_CALLED_BY_LIBRARIES)
        for value in reached.objects.values():
            is_own_function = isinstance(value, types.FunctionType) and is_users(value)
            if is_own_function and value.__name__ not in SETTING_UP:
                for code in nested(value.__code__):
                    self._named.update(code.co_names)
                    self._named.update(text for text in code.co_consts if isinstance(text, str))

    def is_written(self, value: Any) -> bool:
        return id(value) in self._changes.containers and not callable(value)

    def is_log(self, value: Any) -> bool:
        """Whether the code changes it, and it is no dict, which may hold settings too."""
        return self.is_written(value) and type(value) not in write_through.DICTS

    def links_of(self, holder: Any, every: bool = False) -> list[tuple[Any, Any]]:
        """Names, as `Reach` gives them, and values. The order does not depend on the names."""
        links = self._links[id(holder)]
        if every:
            return list(links.items())
        if isinstance(holder, types.FunctionType):
            names = self._variables(holder, links)
        elif isinstance(holder, dict):
            keys = [name for name in links if isinstance(name, tuple)]
            names = [key for key in keys if key[0] in self._named] or keys  # as in config["rate"]
        else:
            texts = sorted(name for name in links if isinstance(name, str))
            names = [name for name in links if isinstance(name, int)]
            names += [name for name in texts if self._is_read(name, links[name])]
        return [(name, links[name]) for name in names]

    def _is_read(self, name: str, part: Any) -> bool:
        if not name.startswith("."):  # a keyword of a partial
            return True
        is_assigned = name in self._changes.attributes and not callable(part)
        return name[1:] in self._named and name != ".__name__" and not is_assigned

    def _variables(self, function: types.FunctionType, links: dict[str, Any]) -> list[Any]:
        if not is_users(function):  # what it was given may be the user's; its lists may be caches
            return [name for name, x in links.items() if not isinstance(x, list | dict | set)]
        code = function.__code__
        order = [name for each in nested(code) for name in each.co_names]
        times_itself = bool(_CLOCKS & usage(code).names)  # so its floats may be starting times
        return [
            name
            for name in dict.fromkeys([*code.co_varnames, *code.co_freevars, *order])
            if name in links
            and not self._changes.is_variable(function, name)
            and not (times_itself and isinstance(links[name], float))
        ]


def _instructions(code: types.CodeType) -> Iterator[Any]:
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("NOP", "EXTENDED_ARG")]
    offsets, variables = [step.offset for step in steps], dict[Any, int]()
    for step in steps:
        argument = step.argval
        if step.opcode in dis.hasjrel:
            argument = bisect.bisect_left(offsets, argument)
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            argument = variables.setdefault(argument, len(variables))
        elif step.opname == "KW_NAMES":
            argument = code.co_consts[step.arg or 0]
        yield step.opname
        yield from _instructions(argument) if isinstance(argument, types.CodeType) else [argument]
