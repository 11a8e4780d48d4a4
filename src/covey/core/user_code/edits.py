"""Says so when a setting is edited between two calls of code that has kept its earlier value."""

import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from covey.core.errors import warn
from covey.core.user_code import reach, write_through
from covey.core.user_code.freezing import can_copy
from covey.core.user_code.reach import ATOMS, Reach, is_users
from covey.core.user_code.summary import Selection

AS_AN_ARGUMENT = "To vary it, pass it as an argument."
_SMALL_ARRAY = 1 << 16  # bytes
_MOST = 2_000  # settings that are watched
_GONE = object()  # the value of a setting that has been deleted


class Edits:
    """Watches what the `code` reads, and the plain attributes or items of the named `objects`, from
    its first `check` on. So code that was built in a loop over settings, and is run later, is
    quiet.

    `guards` are called at each check too. Another process gets an empty one.
    """

    def __init__(
        self,
        *code: Any,
        objects: Mapping[str, Any] | None = None,
        guards: Iterable[Callable[[], None]] = (),
        cure: str = AS_AN_ARGUMENT,
    ) -> None:
        self._code, self._objects, self._guards = code, dict(objects or {}), list(guards)
        self._cure = cure
        self._settings: list[_Setting] | None = None

    def including(self, *code: Any, cure: str = AS_AN_ARGUMENT) -> "Edits":
        """A new watch over this one's code and more."""
        return Edits(*self._code, *code, objects=self._objects, guards=self._guards, cure=cure)

    def check(self) -> None:
        for guard in self._guards:
            guard()
        if self._settings is None:
            self._settings = list(self._collect().values())[:_MOST]
        edited = [setting for setting in self._settings if setting.is_edited()]
        if edited:
            self._settings = [setting for setting in self._settings if setting not in edited]
            names = ", ".join(dict.fromkeys(setting.name for setting in edited[:5]))
            warn(
                f"{names} changed since the last call, which has no effect: code keeps the values "
                f"that it had when it was built. {self._cure}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Edits, ()

    def _collect(self) -> dict[Any, "_Setting"]:
        settings: dict[Any, _Setting] = {}
        pending, seen = [self], set[int]()
        while pending:
            edits = pending.pop()
            if id(edits) in seen:
                continue
            seen.add(id(edits))
            for path, holder in edits._objects.items():
                settings.update(_settings_of(holder, path))
            pending += (root for root in edits._code if isinstance(root, Edits))
            for root in edits._code:
                reached = Reach(root, can_copy)
                settings.update(_settings_in(root, reached))
                called = (
                    reach.attributes(each).get("_function_edits")
                    for each in reached.objects.values()
                )
                pending += (each for each in called if isinstance(each, Edits))
        return settings


class _Setting:
    def __init__(
        self, name: str, read: Callable[[], Any], is_log: Callable[[], bool] = lambda: False
    ) -> None:
        self.name, self._read, self._is_log = name, read, is_log
        self._value = self._current()
        self._checksum = _checksum(self._value)

    def _current(self) -> Any:
        try:
            return self._read()
        except (LookupError, AttributeError, ValueError):
            return _GONE

    def is_edited(self) -> bool:
        value = self._current()
        if self._checksum is not None:
            same = _checksum(value) == self._checksum
        elif type(value) in ATOMS or isinstance(value, np.generic):
            same = value is self._value or repr(value) == repr(self._value)
        else:
            same = value is self._value or value is _GONE
        return not same and not self._is_log()


def _checksum(value: Any) -> int | None:
    """Of a small array or a library's configuration, which can be edited in place."""
    if type(value) is np.ndarray:
        return reach.checksum(value) if value.nbytes <= _SMALL_ARRAY else None
    return None if type(value) in ATOMS else reach.settings_mark(value)


def _settings_of(holder: Any, path: str) -> Iterator[tuple[Any, _Setting]]:
    """The items of a dict or a list, the plain attributes of an object, or of a tensor whether it
    is frozen."""
    if isinstance(holder, dict | list):
        yield from _settings_in(holder, Reach(holder, can_copy), path)
        return
    is_tensor = hasattr(type(holder), "requires_grad")
    for name, value in ({"requires_grad": True} if is_tensor else vars(holder)).items():
        if name[0] == "_" or name == "training":
            continue
        if type(value) in (*ATOMS, tuple):
            read = functools.partial(getattr, holder, name)
            yield (id(holder), name), _Setting(f"{path}.{name}", read)
        elif type(value) in (dict, list):
            yield from _settings_of(value, f"{path}.{name}")


def _settings_in(root: Any, reached: Reach, start: str = "") -> Iterator[tuple[Any, _Setting]]:
    """Each by where it is stored, and named by the shortest way to it from the user's code."""
    selection, paths, queue = Selection(reached), {id(root): start}, [root]
    for holder in queue:
        is_function = isinstance(holder, types.FunctionType)
        is_watched = is_users(holder) if is_function else bool(paths[id(holder)])
        for name, part in selection.links_of(holder, every=not is_watched):
            path = _path(paths[id(holder)], holder, name) if is_watched else ""
            read = _reader(holder, name) if path else None
            if read and not (selection.is_log(holder) or selection.is_log(part)):
                key = name[0] if isinstance(name, tuple) else name
                is_log = functools.partial(write_through.was_written, holder, key)
                yield (id(holder), name), _Setting(path, read, is_log)
            if id(part) in reached.objects and id(part) not in paths:
                paths[id(part)] = "" if type(part).__module__.startswith("covey.") else path
                queue.append(part)


def _path(start: str, holder: Any, name: Any) -> str:
    if isinstance(holder, types.FunctionType):
        return str(name)
    if isinstance(name, tuple):
        return f"{start}[{name[0]!r}]"
    return f"{start}[{name}]" if isinstance(holder, list | tuple) else f"{start}{name}"


def _reader(holder: Any, name: Any) -> Callable[[], Any] | None:
    """A function that reads the link anew, if it can be assigned."""
    if isinstance(holder, types.FunctionType):
        if name in (cells := reach.cells(holder)):
            return functools.partial(getattr, cells[name], "cell_contents")
        is_global = name in holder.__globals__ and name not in holder.__code__.co_varnames
        return functools.partial(operator.getitem, holder.__globals__, name) if is_global else None
    if isinstance(name, tuple):
        return functools.partial(dict.get, holder, name[0])
    if isinstance(holder, list | tuple) and isinstance(name, int) and name >= 0:
        return functools.partial(operator.getitem, holder, name)
    if not isinstance(name, str) or not name.startswith(".") or name == ".training":
        return None
    if isinstance(holder, type | types.ModuleType):
        return functools.partial(vars(holder).get, name[1:])
    return functools.partial(object.__getattribute__, holder, name[1:])
