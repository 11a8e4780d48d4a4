"""Copies a function together with all that it reads, so that it keeps its meaning.

A computation is run, or traced again, long after it was built. By then a loop variable or a
setting may have moved on, and the result would be silently wrong.

What the code itself changes, such as a log, a counter or a cache, is not copied, so its side
effects reach the user's own objects; the settings beside it are. Libraries' objects, such as locks
and generators, are not copied unless they are mappings, tables or configurations.
"""

import abc
import argparse
import builtins
import collections
import contextlib
import copy
import dataclasses
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from covey.core.errors import warn
from covey.core.representation import resident
from covey.core.user_code import reach, write_through
from covey.core.user_code.bytecode import usage
from covey.core.user_code.changes import Changes
from covey.core.user_code.reach import COLLECTIONS, Reach, is_users

Held = TypeVar("Held")

_LONGEST = 200_000  # items in a container that is copied
_CONTAINERS = (dict, collections.OrderedDict, collections.defaultdict, *COLLECTIONS)
_PLAIN = (dict, abc.ABC, Generic, types.SimpleNamespace, *argparse.Namespace.__mro__)
_PLAIN_MODULES: tuple[str, ...] = ("collections.abc", "covey.learning", "torch.nn.modules.")
_PLAIN_MODULES += ("flax.nnx.graph", "flax.nnx.reprlib")
_CALLABLES = (
    *(types.FunctionType, types.MethodType, types.BuiltinMethodType),
    *(functools.partial, staticmethod, classmethod, property),
)
_WRAPPERS = ("custom_jvp", "custom_vjp", "Partial")  # JAX's
_JIT_OPTIONS = ("static_argnums", "static_argnames", "inline")
_MODULE = ("__builtins__", "__name__", "__package__", "__file__", "__spec__")

# The latest copy of an array, by the array's id. While they are equal, it serves again.
_copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
# For each copy of a function, class or module that can be imported, the original.
originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def frozen(value: Held) -> Held:
    """`value` as it is today: a function, or anything that holds functions or settings.

    >>> rates = {"client": 0.1}
    >>> rate = frozen(lambda: rates["client"])
    >>> rates["client"] = 0.4
    >>> rate()
    0.1
    """
    return _Copier(Reach(value, can_copy))(value)


def with_own_closure(function: Held) -> Held:
    """A function that keeps today's loop variables, but sees changes to globals and objects."""
    found = Reach(function, lambda value: isinstance(value, _CALLABLES))
    found.objects = {key: f for key, f in found.objects.items() if isinstance(f, _CALLABLES)}
    return _Copier(found, with_globals=False)(function)


class Holder:
    """An object of covey's that holds the user's functions, and that `frozen` therefore copies."""


class Kept(Generic[Held]):
    """Code that becomes part of computations later, as a model's does. `first` is its frozen copy.

    A variable may change in between for two reasons. If several models were made while it moved,
    each keeps its own value. Otherwise the new value is meant for the next computation.
    """

    _living: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, value: Held, leave: Callable[[Any], bool] = lambda value: False) -> None:
        """What `leave` accepts is not copied."""
        self.original, self._leave = value, leave
        self._copier = self._new_copier()
        self.first: Held = self._copier(value)
        self._contents = own = self._copier.contents()
        self._earlier, self._later = set[Any](), set[Any]()  # where others have another value
        for other in list(self._living):
            differing = {key for key in own if other._contents.get(key, own[key]) != own[key]}
            self._earlier |= set() if other._used else differing
            other._later |= differing
        self._used = False
        self._living.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # another process has only `first`

    def _new_copier(self) -> "_Copier":
        reached = Reach(self.original, lambda value: can_copy(value) and not self._leave(value))
        reached.objects = {key: x for key, x in reached.objects.items() if not self._leave(x)}
        return _Copier(reached)

    def for_building(self) -> Held:
        copier, self._used = self._new_copier(), True
        changed = {key for key, _ in copier.contents().items() ^ self._contents.items()}
        if not changed or changed & self._later:
            return self.first
        if not changed & self._earlier:
            return copier(self.original)
        warn(
            "A variable that this model reads has changed since the model was made, and the model "
            "keeps the value that it had then. To use the new value, make the model again."
        )
        return self.first


def can_copy(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS or kind in _CALLABLES or reach.is_jitted(value):
        return True
    if issubclass(kind, types.ModuleType):
        return is_users(value)
    if issubclass(kind, type):
        return is_users(value) and all(_is_plain(c) or _is_flax(c) for c in value.__mro__)
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    if kind.__module__.startswith("jax."):
        return kind.__name__ in _WRAPPERS
    if kind.__module__.startswith("covey."):
        return issubclass(kind, Holder) or kind.__module__.startswith("covey.learning.metrics")
    return all(map(_is_plain, kind.__mro__)) and kind is not object and not hasattr(kind, "__del__")


def _is_plain(kind: type) -> bool:
    """Whether the class keeps all of an instance's state in its attributes and items."""
    return kind in _PLAIN or kind.__module__.startswith(_PLAIN_MODULES) or is_users(kind)


def _is_record(value: Any) -> bool:
    """Whether an object is its `__dict__` and the user's methods, so that a subclass would do."""
    kind = type(value)
    if isinstance(value, type | dict) or not can_copy(value) or _is_pytree(kind):
        return False
    is_plain = all(each in _PLAIN or is_users(each) for each in kind.__mro__)
    hooks = "__init_subclass__", "__setitem__", "__setattr__"
    has_hooks = any(name in vars(each) for each in filter(is_users, kind.__mro__) for name in hooks)
    has_dict = reach.attributes(value).keys() == getattr(value, "__dict__", {}).keys()
    return is_plain and has_dict and hasattr(value, "__dict__") and not has_hooks


def _is_flax(kind: type) -> bool:
    return kind.__module__.startswith("flax.nnx.")


def _is_array(value: Any) -> bool:
    kind = type(value)
    if resident.held(value) is not None:
        return False
    if (kind.__module__, kind.__name__) == ("torch", "Tensor"):
        return not value.requires_grad and not value.is_sparse
    return kind is np.ndarray


class _Copier:
    def __init__(self, found: Reach, with_globals: bool = True) -> None:
        self.found, self.with_globals = found, with_globals
        changes = Changes(found)
        self.assigned_globals = changes.globals
        # A key is found by its identity.
        keys = {id(name[0]) for _, name, _ in found.links if isinstance(name, tuple)}
        self.kept = changes.containers | changes.holders | changes.cells | keys
        self.done: dict[int, Any] = {}
        self._assigned = [name[1:] for name in changes.attributes]
        self._written = (changes.containers | changes.holders) - keys
        self._written_dicts: list[dict[Any, Any]] = []
        room = reach.ARRAY_BYTES
        for array in sorted(filter(_is_array, found.objects.values()), key=lambda a: a.nbytes):
            room -= array.nbytes
            if room < 0:
                self.kept.add(id(array))

    def __call__(self, value: Any) -> Any:
        key = id(value)
        if key in self._written and type(value) in write_through.DICTS:
            return self._beside_writes(value)
        if key in self._written and _is_record(value):
            return self.done[key] if key in self.done else self._record(value)
        if key not in self.found.objects or key in self.kept:
            return value
        if key not in self.done:
            self.done[key] = value  # for a cycle through something that is made from its parts
            if _is_array(value):
                self.done[key] = _copy_of_array(value)
            elif can_copy(value):
                new = self.done[key] = self._copy(value)
                if new is not value and isinstance(new, Named):
                    _note_original(new, originals.get(value, value))
            elif reach.settings_mark(value):
                self.done[key] = copy.deepcopy(value)
        return self.done[key]

    def contents(self) -> dict[Any, Any]:
        settings = {
            (id(holder), key): repr(value)
            for holder in self._written_dicts
            for key, value in list(holder.items())
            if type(value) in reach.ATOMS and not write_through.was_written(holder, key)
        }
        return self.found.contents(without=self.kept) | settings

    def _beside_writes(self, old: Any) -> Any:
        """A container that the code writes to, or a part of one, to which it may write as well."""
        kind, key = type(old), id(old)
        if not isinstance(old, (dict, list, set, collections.deque)) and not _is_array(old):
            return self(old)
        if kind not in (*write_through.DICTS, list) or not 0 < len(old) <= reach.WIDEST:
            return old
        if kind is list:
            is_setting = key not in self._written and all(type(x) in reach.ATOMS for x in old)
            return write_through.ListCopy(old) if is_setting else old
        if not isinstance(self.done.get(key), write_through.DictCopy):
            new = self.done[key] = write_through.DictCopy(old, old)
            dict.update(new, {name: self._beside_writes(part) for name, part in list(old.items())})
            self._written_dicts.append(old)
        return self.done[key]

    def _record(self, old: Any) -> Any:
        """The copy of an object in which the code assigns attributes."""
        kind, attributes = type(old), vars(old)
        if self._is_unfinished(old):
            return old
        self.done[id(old)] = old  # for a cycle through its class
        kind = self(kind) if is_users(kind) and self._has_settings(kind, attributes) else kind
        names = [name for name in self._assigned if name in attributes or not hasattr(kind, name)]
        kind = write_through.forwarding_class(kind, old, names)
        base: Any = types.SimpleNamespace if isinstance(old, types.SimpleNamespace) else object
        new = self.done[id(old)] = base.__new__(kind)
        vars(new).update(
            {n: self._beside_writes(v) for n, v in attributes.items() if n not in names}
        )
        return new

    def _each(self, named: dict[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in named.items()}

    def _copy(self, old: Any) -> Any:
        kind = type(old)
        if kind is types.FunctionType:
            wraps = old.__closure__ and not reach.is_exported(old)  # as jax.grad(f) does
            return self._function(old) if wraps or self.found.owns(old) else old
        if isinstance(old, functools.partial):
            new = kind(self(old.func), *map(self, old.args), **self._each(old.keywords))
            vars(new).update(vars(old) | vars(new))
            return new
        if kind is types.MethodType:
            return kind(self(old.__func__), self(old.__self__))
        if kind is types.BuiltinMethodType:
            owner = self(old.__self__)
            return old if owner is old.__self__ else getattr(owner, old.__name__)
        if kind in (staticmethod, classmethod):
            return kind(self(old.__func__))
        if kind is property:
            return old.getter(self(old.fget))
        if reach.is_jitted(old):
            if (inner := self(old.__wrapped__)) is old.__wrapped__:
                return old
            try:
                options = {name: getattr(old._jit_info, name) for name in _JIT_OPTIONS}
            except AttributeError:  # they are private. It then keeps what JAX has traced.
                return old
            return sys.modules["jax"].jit(inner, **options)
        if isinstance(old, types.ModuleType):
            new = self.done[id(old)] = ModuleCopy(old)
            names = (self.found.names & vars(old).keys()) - self.assigned_globals
            vars(new).update({n: self(vars(old)[n]) for n in names if not n.startswith("__")})
            return new
        if isinstance(old, type):
            return self._class(old)
        if isinstance(old, Holder):
            new = copy.copy(old)
            vars(new).update(self._each(vars(new)))
            return new
        if isinstance(old, tuple):
            items = list(map(self, old))
            return old if _same(items, old) else tuple.__new__(kind, items)
        return self._container(old) if kind in _CONTAINERS else self._instance(old)

    def _container(self, old: Any) -> Any:
        if not 0 < len(old) <= _LONGEST:  # an empty one is there to be filled
            return old
        new = self.done[id(old)] = copy.copy(old)
        if len(old) <= reach.WIDEST and not isinstance(old, set):
            for key, item in list(new.items() if isinstance(new, dict) else enumerate(new)):
                new[key] = self(item)
        return new

    def _instance(self, old: Any) -> Any:
        kind, own = type(old), reach.attributes(old)
        if self._is_unfinished(old):
            return old
        if is_users(kind) and not _is_pytree(kind) and self._has_settings(kind, own):
            kind = self(kind)
        if kind is type(old) and not own and not isinstance(old, dict):
            return old  # it may be a marker, known by its identity
        bases = (dict, types.SimpleNamespace, object)
        new = next(base for base in bases if isinstance(old, base)).__new__(kind)
        self.done[id(old)] = new
        if isinstance(old, dict):
            dict.update(new, self._each(dict(dict.items(old))))
        if getattr(old, "__dict__", None) is old:
            object.__setattr__(new, "__dict__", new)
        for name, value in own.items():
            if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
                object.__setattr__(new, name, self(value))
            else:
                vars(new)[name] = self(value)
        return new

    def _is_unfinished(self, value: Any) -> bool:
        """Whether its `__init__` has yet to set an attribute that the code reads."""
        kind = type(value)
        start = getattr(kind.__init__, "__code__", None) if is_users(kind) else None
        expected = usage(start).assigned_attributes & self.found.names if start else ()
        return not all(hasattr(value, name) for name in expected)

    def _has_settings(self, kind: type, hidden: Iterable[str] = ()) -> bool:
        """Whether a class has attributes, or methods that read more than libraries."""

        def varies(member: Any) -> bool:
            if not isinstance(member, types.FunctionType):
                return True
            if id(member) not in self.found.objects or member.__code__.co_filename == "<string>":
                return False  # it is never called, or `dataclass` wrote it
            read = reach.variables(member, True).values() if is_users(member) else ()
            code = (types.ModuleType, type, types.FunctionType)
            return any(is_users(v) and v is not kind if isinstance(v, code) else True for v in read)

        own = (reach.members(each).items() for each in kind.__mro__ if is_users(each))
        return any(varies(m) for items in own for name, m in items if name not in hidden)

    def _class(self, old: type) -> type:
        """A subclass that overrides each member with a copy."""
        hooked = any("__init_subclass__" in vars(base) for base in old.__mro__ if is_users(base))
        meta = _Subclass if type(old) in (type, abc.ABCMeta) else type(old)
        if hooked or not (meta is _Subclass or _is_flax(meta)) or not self._has_settings(old):
            return old
        head = {"__module__": old.__module__, "__qualname__": old.__qualname__, "__slots__": ()}
        # With its bases' copies behind it, `super()` finds those.
        bases = [self(base) for base in old.__bases__ if self(base) is not base]
        new = self.done[id(old)] = meta(
            old.__name__, (old, *bases), head | {"__doc__": old.__doc__}
        )
        for name, member in reach.members(old).items():
            setattr(new, name, self(member))
        return new

    def _function(self, old: types.FunctionType) -> types.FunctionType:
        code, use = old.__code__, usage(old.__code__)

        def variable(name: str, value: Any) -> Any:
            if isinstance(value, type):  # where a subclass would not do
                record = dataclasses.is_dataclass(value) or _is_pytree(value)
                if "super" in use.names or name == "__class__" or (record and name in use.passed):
                    return value
            return self(value)

        own = {n: cell for n, cell in reach.cells(old).items() if id(cell) not in self.kept}
        pairs = zip(code.co_freevars, old.__closure__ or (), strict=True)
        cells = {name: types.CellType() if name in own else cell for name, cell in pairs}
        scope, settled = old.__globals__, set[str]()
        # Python assigns a global straight to the function's own dict, which must then be the real.
        if self.with_globals and self.found.owns(old) and not use.assigned_globals:
            settled = {name for name in use.globals - self.assigned_globals if name in scope}
            late = use.globals - settled - (vars(builtins).keys() - {"globals", "eval"})
            scope = _Globals(scope) if late else {}
            scope.update({n: old.__globals__[n] for n in _MODULE if n in old.__globals__})
        new = types.FunctionType(code, scope, old.__name__, None, tuple(cells.values()))
        self.done[id(old)] = new
        for label in functools.WRAPPER_ASSIGNMENTS:
            setattr(new, label, getattr(old, label))
        vars(new).update(self._each(vars(old)))
        new.__defaults__ = old.__defaults__ and tuple(map(self, old.__defaults__))
        new.__kwdefaults__ = old.__kwdefaults__ and self._each(old.__kwdefaults__)
        scope.update({name: variable(name, old.__globals__[name]) for name in settled})
        for name, cell in own.items():
            cells[name].cell_contents = variable(name, cell.cell_contents)
        return new


class _Globals(dict[str, Any]):
    """A function's own globals, and behind them its module's, for names that get a value later."""

    def __init__(self, module: dict[str, Any]) -> None:
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.module


class ModuleCopy:
    """Some of a module's variables, and behind them the module."""

    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_module"), name)


Named = types.FunctionType | type | ModuleCopy


class _Subclass(abc.ABCMeta):
    """The copy of a class takes the instances of the original for its own."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.__mro__[1])

    def __subclasscheck__(cls, subclass: type) -> bool:
        return cls.__mro__[1] in subclass.__mro__


def _note_original(new: Any, old: Any) -> None:
    if isinstance(old, types.ModuleType) or (
        reach.is_exported(old) and old.__module__ != "__main__"
    ):
        originals[new] = old


def _is_pytree(kind: type) -> bool:
    """JAX knows a container by its exact class."""
    with contextlib.suppress(KeyError, TypeError):
        return not sys.modules["jax"].tree_util.all_leaves([object.__new__(kind)])
    return False


def _same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _copy_of_array(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array.clone()
    known = _copies.get(id(array))
    if known is None or known.dtype != array.dtype or not _same_bytes(known, array):
        known = array.copy("K")
    view = known.view()  # JAX remembers by identity whether it has narrowed an array
    _copies[id(array)] = _copies[id(view)] = known
    return view


def _same_bytes(one: np.ndarray, other: np.ndarray) -> bool:
    return one.shape == other.shape and one.tobytes() == other.tobytes()
