"""Copies of objects that hold settings beside something that the code writes, such as a log.

Writes reach the user's own object, and what has been written is read from there. Everything else
keeps the value that it had, as in any other copy.
"""

import collections
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

DICTS = (dict, collections.defaultdict)


class _Writes:
    """The keys of one container that its copies have written to."""

    def __init__(self, container: Any) -> None:
        self.container, self.keys = container, dict[Any, None]()


_writes = weakref.WeakValueDictionary[int, _Writes]()  # by the container's id


def _writes_to(container: Any) -> _Writes:
    return _writes.setdefault(id(container), _Writes(container))


def was_written(container: Any, key: Any) -> bool:
    """Whether a copy has written this entry of a dict, or any entry of a list."""
    writes = _writes.get(id(container))
    return writes is not None and (None if isinstance(container, list) else key) in writes.keys


_dict: Any = dict  # its own methods reach the settings, past those of the mapping


class DictCopy(MutableMapping[Any, Any], _dict):
    def __init__(self, original: dict[Any, Any], settings: dict[Any, Any]) -> None:
        _dict.__init__(self, settings)
        self._original, self._writes = original, _writes_to(original)

    def __getitem__(self, key: Any) -> Any:
        is_default = hasattr(self._original, "__missing__") and not _dict.__contains__(self, key)
        if is_default:
            self._writes.keys[key] = None
        return self._original[key] if key in self._writes.keys else _dict.__getitem__(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._original[key], self._writes.keys[key] = value, None

    def __delitem__(self, key: Any) -> None:
        del self._original[key]
        self._writes.keys[key] = None

    def __contains__(self, key: object) -> bool:
        return key in self._original if key in self._writes.keys else _dict.__contains__(self, key)

    def __iter__(self) -> Iterator[Any]:
        keys = dict.fromkeys([*_dict.__iter__(self), *list(self._writes.keys)])
        return (key for key in keys if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(key, default) if key in self else default

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _writing(name: str) -> Callable[..., Any]:
    def write(self: "ListCopy", *arguments: Any, **options: Any) -> Any:
        result = getattr(self._original, name)(*arguments, **options)
        self._writes.keys[None] = None
        list.__init__(self, self._original)
        return self if result is self._original else result

    return write


class ListCopy(list[Any]):
    """From its first write on, it follows the original."""

    def __init__(self, original: list[Any]) -> None:
        super().__init__(original)
        self._original, self._writes = original, _writes_to(original)

    append, extend, insert, pop = map(_writing, ("append", "extend", "insert", "pop"))
    remove, clear, sort, reverse = map(_writing, ("remove", "clear", "sort", "reverse"))
    __setitem__, __delitem__, __iadd__ = map(_writing, ("__setitem__", "__delitem__", "__iadd__"))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _Forwarded:
    """An attribute that is read and written on another object."""

    def __init__(self, original: Any, name: str) -> None:
        self._original, self._name = original, name

    def __get__(self, *_: Any) -> Any:
        return getattr(self._original, self._name)

    def __set__(self, _: Any, value: Any) -> None:
        setattr(self._original, self._name, value)


def forwarding_class(kind: type, original: Any, names: Iterable[str]) -> type:
    """A subclass for the copy of `original`, in which these attributes are the original's."""
    forwarded = {name: _Forwarded(original, name) for name in names}
    head = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
    detach = functools.partialmethod(_detached, kind, list(forwarded))
    return type(kind)(kind.__name__, (kind,), head | forwarded | {"__deepcopy__": detach})


def _detached(value: Any, kind: Any, names: list[str], memo: dict[int, Any]) -> Any:
    """A deep copy, which writes to nothing else."""
    twin = memo[id(value)] = kind.__new__(kind)
    state = vars(value) | {name: getattr(value, name) for name in names if hasattr(value, name)}
    vars(twin).update(copy.deepcopy(state, memo))
    return twin
