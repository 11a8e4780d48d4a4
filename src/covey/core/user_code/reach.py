"""Finds all that a function can reach: its variables, and what those hold in turn."""

import collections
import contextlib
import functools
import itertools
import pickle
import site
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from covey.core.representation import resident
from covey.core.user_code.bytecode import usage

ATOMS = (type(None), bool, int, float, complex, str, bytes)
COLLECTIONS = (list, tuple, set, collections.deque)
WIDEST = 2_000  # a container with more items is data, and is not searched
ARRAY_BYTES = 32 << 20  # are copied for one function, smallest first. The rest is data.
_MOST = 50_000  # objects

_SETTINGS = ("pandas.core.generic", "pydantic.main", "ml_collections", "transformers.configuration")
_COVEY = str(Path(__file__).parents[2])
_LIBRARIES = (_COVEY, "<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages())


def is_users(value: Any) -> bool:
    """Whether a function, class or module is neither covey's, Python's nor an installed one."""
    if isinstance(value, types.FunctionType):
        return _is_users_file(value.__code__.co_filename)
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    if file is None:
        return module.__spec__ is None and "." not in module.__name__
    return _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    return not file.startswith(_LIBRARIES) and "site-packages" not in file


def is_exported(value: Any) -> bool:
    """Whether a function can be imported by its name."""
    module = sys.modules.get(value.__module__)
    return module is not None and vars(module).get(value.__name__) is value


def is_jitted(value: Any) -> bool:
    return type(value).__name__ == "PjitFunction" and hasattr(value, "__wrapped__")


def attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, found without running its code."""
    found = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    found[name] = slot.__get__(value)
                except AttributeError:
                    continue
    try:
        return found | object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return found


def members(kind: type) -> dict[str, Any]:
    """The methods and attributes that a class has from the user's code."""
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        own = vars(base)
        found = found | dict(own) if is_users(base) else {n: found[n] for n in found - own.keys()}
    return {
        name: member
        for name, member in found.items()
        if not isinstance(member, types.MemberDescriptorType)
        and not name.startswith("_abc_")
        and (isinstance(member, types.FunctionType) or not name.startswith("__"))
    }


def cells(function: types.FunctionType) -> dict[str, types.CellType]:
    """The variables of its closure that have a value."""
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in pairs if cell != types.CellType()}


def variables(function: types.FunctionType, with_globals: bool) -> dict[str, Any]:
    """The values of a function's closure, defaults and perhaps globals."""
    code, scope = function.__code__, function.__globals__
    used = usage(code).globals if with_globals else ()
    last_first = code.co_varnames[: code.co_argcount][::-1]
    return {
        **{name: scope[name] for name in used if name in scope},
        **dict(zip(last_first, (function.__defaults__ or ())[::-1], strict=False)),
        **(function.__kwdefaults__ or {}),
        **{name: cell.cell_contents for name, cell in cells(function).items()},
    }


def checksum(array: np.ndarray, whole: bool = True) -> int:
    if whole and array.flags.forc and not array.dtype.hasobject:
        return zlib.crc32(np.asarray(array).ravel("K").view(np.uint8).data)
    return zlib.crc32(array.flat[:: 1 if whole else 1 + array.size // 4096].tobytes())


def settings_mark(value: Any) -> int | None:
    """A checksum of a library's object that holds settings, such as a ConfigParser or a pandas
    Series, if it is small and can be copied whole. Nothing is ever unpickled."""
    homes = [kind.__module__ for kind in type(value).__mro__]
    if isinstance(value, dict) or homes[0] == "os" or homes[0].startswith("covey."):
        return None
    if isinstance(value, Mapping) or any(home.startswith(_SETTINGS) for home in homes):
        with contextlib.suppress(Exception):  # it holds a file or a lock, say
            size = 0
            if isinstance(value, Mapping):
                size = len(value)
            elif homes[0].startswith("pandas"):
                size = value.size
            return zlib.crc32(pickle.dumps(value)) if size <= _MOST else None
    return None


class Reach:
    """The `objects` that `root` leads to by way of those that `enters` accepts, by their ids, and
    the `links` between them: holder, name and value. An attribute's name begins with a dot.

    Of the user's modules and classes it takes the members that some reached code `names`.
    """

    def __init__(self, root: Any, enters: Callable[[Any], bool]) -> None:
        self.objects: dict[int, Any] = {}
        self.links: list[tuple[Any, Any, Any]] = []
        self.names: set[str] = set()
        # The code that is being defined is the user's, even if it has been installed.
        fresh = isinstance(root, types.FunctionType) and not is_exported(root)
        theirs = fresh and not root.__code__.co_filename.startswith(_COVEY)
        self._home = root.__code__.co_filename if theirs else None
        queue, waiting = collections.deque([root]), list[tuple[Any, Any, Any]]()
        while queue and len(self.objects) < _MOST:
            value = queue.popleft()
            if type(value) not in ATOMS and id(value) not in self.objects:
                self.objects[id(value)] = value
                if enters(value):
                    waiting += ((value, name, part) for name, part in self._parts(value))
            if not queue:
                due = [self._is_due(*link) for link in waiting]
                self.links += itertools.compress(waiting, due)
                queue += (part for _, _, part in itertools.compress(waiting, due))
                waiting = [link for link, taken in zip(waiting, due, strict=True) if not taken]

    def owns(self, function: types.FunctionType) -> bool:
        """Whether its globals are the user's."""
        return is_users(function) or function.__code__.co_filename == self._home

    def contents(self, without: Container[int] = ()) -> dict[Any, Any]:
        """A mark of each variable's value, by where it is stored. Covey's own objects fill caches,
        which is no change. Of data it reads a sample."""
        marks: dict[Any, Any] = {}
        for holder, name, part in self.links:
            if isinstance(holder, types.FunctionType) and name in holder.__code__.co_freevars:
                holder = cells(holder)[name]
            elif isinstance(holder, types.FunctionType) and name in usage(holder.__code__).globals:
                holder = holder.__globals__
            ours = type(holder).__module__.startswith("covey.") and not isinstance(holder, dict)
            if id(holder) not in without and not ours:
                marks[id(holder), name] = repr(part) if type(part) in ATOMS else id(part)
                if isinstance(part, (dict, *COLLECTIONS)) and id(part) not in without:
                    marks[id(part)] = len(part)
            if type(part) in ATOMS or id(part) in without:
                continue
            if isinstance(part, np.ndarray):
                is_data = part.nbytes > ARRAY_BYTES or resident.held(part) is not None
                marks[id(part)] = checksum(part, whole=not is_data)
            elif mark := settings_mark(part):
                marks[id(part)] = mark
        return marks

    def _is_due(self, holder: Any, name: Any, part: Any) -> bool:
        if isinstance(holder, types.ModuleType):
            return name[1:] in self.names
        if isinstance(holder, type) and isinstance(part, types.FunctionType):
            called_by_a_library = not all(map(is_users, holder.__mro__[:-1]))
            return called_by_a_library or name.startswith(".__") or name[1:] in self.names
        return True

    def _parts(self, value: Any) -> Iterator[tuple[Any, Any]]:
        named: dict[str, Any] = {}
        if isinstance(value, types.FunctionType):
            if self.owns(value) or (value.__closure__ and not is_exported(value)):
                self.names |= usage(value.__code__).names
                yield from variables(value, self.owns(value)).items()
            named = vars(value) if self.owns(value) else {}
        elif isinstance(value, functools.partial):
            yield from enumerate((value.func, *value.args))
            yield from value.keywords.items()
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            yield from enumerate((value.__self__, getattr(value, "__func__", None)))
        elif isinstance(value, staticmethod | classmethod) or is_jitted(value):
            yield 0, value.__wrapped__
        elif isinstance(value, property):
            yield 0, value.fget
        elif isinstance(value, types.ModuleType):
            named = vars(value) if is_users(value) else {}
        elif isinstance(value, type):
            named = members(value) if is_users(value) else {}
            yield from enumerate(filter(is_users, value.__bases__))
        else:
            if isinstance(value, dict) and len(value) <= WIDEST:
                yield from (((key,), part) for key, part in list(dict.items(value)))
            elif isinstance(value, COLLECTIONS) and len(value) <= WIDEST:
                yield from enumerate(list(value))
            if is_users(type(value)):
                yield -1, type(value)
            named = attributes(value)
        yield from ((f".{name}", part) for name, part in list(named.items()))
