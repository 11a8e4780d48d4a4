"""`Computation` and `Polymorphic`, which the decorators return, and the logic that they share.

A call goes to the thread's `Context`: a runtime runs it, and a trace records it.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, overload

from covey.core import ir
from covey.core.errors import FederatedTypeError, InputTypeError, add_user_line
from covey.core.kernel import Kernel
from covey.core.representation.values import type_of
from covey.core.traversal import kernels
from covey.core.types import FunctionType, StructType, Type, TypeSpec, to_type
from covey.core.user_code.edits import Edits
from covey.core.user_code.freezing import frozen

Python = Callable[..., Any]  # a user's function

TYPED = "a computation with declared types"  # for messages: a Polymorphic is not one
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class ClientState(NamedTuple):
    """Says that a computation's last parameter is what the clients keep between calls, which is
    `start` at first. If it `advances`, so is its last result. Real sites release neither."""

    start: Any
    advances: bool


class Computation:
    """A typed function. `node` is its IR; calling it runs it, or adds it to the program being
    traced."""

    _client_state: ClientState | None = None
    _function_edits = Edits()  # over the user's function, of which the kernels have copies
    _resident: frozenset[int] = frozenset()  # the parameter's leaves that every party holds
    _readable: Python | None = None  # what a result passes through on its way to the caller

    def __init__(self, node: ir.Node, name: str = "computation") -> None:
        if not isinstance(getattr(node, "type_signature", None), FunctionType):
            raise InputTypeError(f"A computation needs an IR node of function type, not {node!r}.")
        self.node = node
        self.__name__ = name
        self._keyword: str | None = None  # the name of its parameter, if it has just one
        self._captured: frozenset[Any] = frozenset()  # the traces whose values it refers to

    @property
    def type_signature(self) -> FunctionType:
        assert isinstance(self.node.type_signature, FunctionType)
        return self.node.type_signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args and kwargs.keys() == {self._keyword}:
            args, kwargs = tuple(kwargs.values()), {}
        argument = pack(self.__name__, self.type_signature.parameter, args, kwargs)
        context = active_context() or Defaults.runtime()
        if not context.runs:
            return context.call(self, argument)
        self._edits.check()
        result = context.call(self, argument)
        return self._readable(result) if self._readable else result

    @functools.cached_property
    def _edits(self) -> Edits:
        """Code that is not pure sees every change."""
        is_pure = all(kernel.pure for kernel in kernels(self.node))
        return self._function_edits if is_pure else Edits()

    def __repr__(self) -> str:
        return f"<computation {self.__name__}: {self.type_signature}>"


class Context(abc.ABC):
    """What handles a call of a computation: a runtime, or the function that is being traced."""

    runs = False  # whether a call gives real values

    @abc.abstractmethod
    def call(self, computation: Computation, argument: object) -> Any:
        """Applies a computation to the user's argument, which is None if it takes none."""


class Defaults:
    """What the language needs from the layers built on it. They set these when imported."""

    runtime: Callable[[], Context]  # runs the calls made outside any `with runtime:` block
    backend: Builder  # turns an undecorated function into a local computation


_context: ContextVar[Context | None] = ContextVar("covey_context", default=None)
active_context = _context.get


@contextlib.contextmanager
def use_context(context: Context | None) -> Iterator[None]:
    """Makes `context` handle this thread's calls. None stands for the default runtime."""
    token = _context.set(context)
    try:
        yield
    finally:
        _context.reset(token)


def pack(name: str, parameter: Type | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Makes a computation's one argument out of a call's arguments."""
    if parameter is None and not args and not kwargs:
        return None
    if parameter is not None and len(args) == 1 and not kwargs:
        return args[0]
    if isinstance(parameter, StructType) and len(args) + len(kwargs) == len(parameter):
        rest = parameter.names[len(args) :]
        if kwargs.keys() == set(rest):
            return (*args, *(kwargs[key] for key in rest if key))
    given = f"{len(args)} arguments" + (f" and the keywords {list(kwargs)}" if kwargs else "")
    raise InputTypeError(f"{name} takes {parameter or 'no arguments'} but was given {given}.")


class Function:
    """A user's Python function, with the way in which one argument fills its parameters.

    `spread` holds, for each element of a struct argument, its keyword, or None if it goes by
    position. Where `spread` is None the argument is passed whole.
    """

    def __init__(
        self, python: Python, parameter: Type | None, spread: Sequence[str | None] | None = None
    ) -> None:
        self.python = python
        self.parameter = parameter
        self.spread = spread
        self.name = name_of(python)

    @property
    def types(self) -> tuple[Type, ...]:
        """The type of each argument that the Python function gets."""
        if self.parameter is None:
            return ()
        return (self.parameter,) if self.spread is None else self.parameter.parts

    def __call__(self, argument: Any, convert: Callable[[Any, Type], Any]) -> Any:
        """Calls it on an indexable `argument`, each part of which passes through `convert`."""
        if self.spread is None:
            return self.python(*(convert(argument, type_) for type_ in self.types))
        parts = [convert(argument[index], type_) for index, type_ in enumerate(self.types)]
        pairs = list(zip(self.spread, parts, strict=True))
        positional = [part for keyword, part in pairs if keyword is None]
        return self.python(*positional, **{keyword: part for keyword, part in pairs if keyword})

    def returned(self, result: object) -> object:
        """`result`, unless the function lacks a `return`."""
        if result is None:
            raise FederatedTypeError(f"{self.name} returns nothing. Add a `return`.")
        return result


Builder = Callable[[Function], Computation | Kernel]


class Polymorphic:
    """A computation without declared types. It is traced once for each type of argument."""

    def __init__(self, python: Python, build: Builder, edits: Edits | None = None) -> None:
        self.__name__, self._function_edits = name_of(python), edits
        functools.update_wrapper(self, python, updated=())
        self._python = python
        self._build = build
        self._instances: dict[Any, Computation] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        types = [type_of(value) for value in (*args, *kwargs.values())]
        if len(args) == 1 and not kwargs:
            return self.instance(types[0], spread=False)(*args)
        keywords = [None] * len(args) + list(kwargs)
        _bind(self._python, keywords)
        parameter = StructType(zip(keywords, types, strict=True)) if types else None
        return self._instance(parameter, keywords if types else None)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<polymorphic computation {self.__name__}>"

    def instance(self, parameter: Type | None, spread: bool) -> Computation:
        """The computation for one argument type. A struct fills several parameters if only that
        fits the function, or if both ways do and `spread` is true."""
        return self._instance(parameter, _choose_spread(self._python, parameter, spread))

    def _instance(self, parameter: Type | None, spread: Sequence[str | None] | None) -> Computation:
        key = parameter and parameter.key, None if spread is None else tuple(spread)
        if key not in self._instances:
            instance = _define(Function(self._python, parameter, spread), self._build)
            instance._function_edits = self._function_edits or instance._function_edits
            self._instances[key] = instance
        return self._instances[key]


Decorates = Callable[[Python], Computation]


class Decorator(Protocol):
    """The forms `@d(*types)`, `d(function, *types)` and `@d`, for the type checker."""

    @overload
    def __call__(self, *types: TypeSpec) -> Decorates: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Python, first: TypeSpec, /, *rest: TypeSpec) -> Computation: ...
    @overload
    def __call__(self, function: Callable[[], object], /) -> Computation: ...
    @overload
    def __call__(self, function: Python, /) -> Polymorphic: ...


def typed_decorator(function: Python) -> Decorator:
    return function


def decorator(build: Builder, args: Sequence[Any], keep: Python = frozen) -> Any:
    """Serves the forms `@d`, `@d(*types)` and `d(function, *types)`. `keep` copies a function
    that is built only when it is called."""
    if args and callable(args[0]) and not isinstance(args[0], type):
        return _decorate(build, keep, [to_type(spec) for spec in args[1:]], args[0])
    return functools.partial(_decorate, build, keep, [to_type(spec) for spec in args])


def _decorate(build: Builder, keep: Python, types: list[Type], python: Python) -> Any:
    if not callable(python):
        raise InputTypeError(f"Only a function can become a computation, not {python!r}.")
    names = [p.name for p in _signature(python).parameters.values() if p.kind in _POSITIONAL]
    if not types and _signature(python).parameters:
        return Polymorphic(keep(python), build, Edits(python) if keep is frozen else None)
    if len(types) <= 1:
        parameter = types[0] if types else None
        function = Function(python, parameter, _choose_spread(python, parameter, spread=False))
    else:
        _bind(python, [None] * len(types))
        labels = names if len(names) >= len(types) else [None] * len(types)
        parameter = StructType(zip(labels, types, strict=False))
        function = Function(python, parameter, [None] * len(types))
    computation = _define(function, build)
    computation._keyword = names[0] if names and function.spread is None else None
    return computation


def _define(function: Function, build: Builder) -> Computation:
    edits = Edits(function.python)
    try:
        built = build(function)
    except FederatedTypeError as error:
        add_user_line(error)
        raise
    computation = Computation(ir.Local(built)) if isinstance(built, Kernel) else built
    computation.__name__, computation.__doc__ = function.name, function.python.__doc__
    computation._function_edits = edits
    return computation


def _choose_spread(python: Python, parameter: Type | None, spread: bool) -> list[str | None] | None:
    if not isinstance(parameter, StructType):
        _bind(python, [] if parameter is None else [None])
        return None
    # Names that the function does not have are no keywords, and must not be matched by position.
    keywords = list(parameter.names)
    if _can_bind(python, keywords) and (spread or not _can_bind(python, [None])):
        return keywords
    _bind(python, [None] if _can_bind(python, [None]) else keywords)
    return None


def _bind(python: Python, keywords: Sequence[str | None]) -> None:
    positional = [None for keyword in keywords if keyword is None]
    try:
        _signature(python).bind(*positional, **dict.fromkeys(filter(None, keywords)))
    except TypeError as error:
        named = list(filter(None, keywords))
        given = f"{len(positional)} arguments" + (f" and the keywords {named}" if named else "")
        raise FederatedTypeError(
            f"{name_of(python)}{_signature(python)} cannot take {given}: {error}. "
            "Give one value, or one type, for each parameter."
        ) from None


def _can_bind(python: Python, keywords: Sequence[str | None]) -> bool:
    try:
        _bind(python, keywords)
    except FederatedTypeError:
        return False
    return True


def _signature(python: Python) -> inspect.Signature:
    try:
        return inspect.signature(python)
    except ValueError:  # some builtins have none
        return inspect.signature(lambda *args: None)


def name_of(python: Python) -> str:
    while isinstance(python, functools.partial):
        python = python.func
    return getattr(python, "__name__", type(python).__name__).strip("<>")
