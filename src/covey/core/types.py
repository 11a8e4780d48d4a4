"""The type system: tensors, structs, sequences, functions and placed values.

`str(type)` writes TFF's notation, and `to_type` parses it.
"""

from __future__ import annotations

import enum
import json
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn, TypeGuard

import ml_dtypes
import numpy as np

from covey.core.checks import check_instance
from covey.core.errors import FederatedTypeError, InputError, UnknownIndexError, UnknownKeyError
from covey.core.representation.containers import TUPLE, Container, split

STRING = np.dtype(np.str_)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_NUMBERS = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
DTYPES: dict[str, np.dtype] = {name: np.dtype(name) for name in _NUMBERS.split()} | {"str": STRING}
_PYTHON_DTYPES = {int: "int32", float: "float32", complex: "complex64"}


class Placement(enum.Enum):
    """Where a value lives."""

    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


SERVER = Placement.SERVER
CLIENTS = Placement.CLIENTS


class Type:
    """The base of all types. Types are immutable and compare by value."""

    parts: tuple[Type, ...] = ()  # the types directly inside this one

    def is_assignable_from(self, other: TypeSpec) -> bool:
        """Whether a value of type `other` may be used where this type is expected."""
        return _accepts(self, to_type(other))

    def is_equivalent_to(self, other: TypeSpec) -> bool:
        """Whether each of the two types accepts the other."""
        return self.is_assignable_from(other) and to_type(other).is_assignable_from(self)

    def contains(self, kinds: type | tuple[type, ...]) -> bool:
        """Whether this type, or one inside it, is of one of the classes `kinds`."""
        return any(issubclass(kind, kinds) for kind in self._kinds)

    def walk(self) -> Iterator[Type]:
        """Yields this type and every type inside it."""
        yield self
        for part in self.parts:
            yield from part.walk()

    @cached_property
    def leaves(self) -> tuple[Type, ...]:
        """The types that remain when structs are flattened, in order."""
        if isinstance(self, StructType):
            return tuple(leaf for member in self.members for leaf in member.leaves)
        return (self,)

    @cached_property
    def tensors(self) -> tuple[TensorType, ...]:
        """Every tensor type inside this one, in order."""
        return tuple(part for part in self.walk() if isinstance(part, TensorType))

    @cached_property
    def is_static(self) -> bool:
        """Whether this is made of structs and numeric tensors of known shape alone."""
        return all(
            isinstance(leaf, TensorType) and leaf.has_known_shape and leaf.dtype != STRING
            for leaf in self.leaves
        )

    @cached_property
    def nbytes(self) -> int | None:
        """The size of one value, or None where the type does not fix it."""
        if not self.is_static:
            return None
        return sum(leaf.dtype.itemsize * math.prod(leaf.dims) for leaf in self.tensors)

    @cached_property
    def key(self) -> str:
        """A cache key that, unlike equality, also tells Python containers apart."""
        structs = (part for part in self.walk() if isinstance(part, StructType))
        return f"{self} {[(struct.container, hash(struct.container.kind)) for struct in structs]}"

    @cached_property
    def _kinds(self) -> frozenset[type]:
        return frozenset([type(self)]).union(*(part._kinds for part in self.parts))

    def __repr__(self) -> str:
        return f"to_type({str(self)!r})"


# What `to_type` takes, apart from the frameworks' own specs and other containers.
TypeSpec = Type | str | type | np.dtype | Sequence[Any] | Mapping[Any, Any]


def _set(instance: Type, **fields: object) -> None:
    vars(instance).update(fields)  # the classes are frozen, and normalise what they are given


@dataclass(frozen=True, init=False, repr=False)
class TensorType(Type):
    """An array. A dimension of None is unknown, and a shape of None leaves the rank unknown."""

    dtype: np.dtype
    shape: tuple[int | None, ...] | None

    def __init__(self, dtype: Any, shape: Iterable[int | None] | None = ()) -> None:
        if getattr(shape, "rank", 0) is None:  # TensorFlow's way to leave the rank unknown
            shape = None
        if shape is not None:
            shape = tuple(None if size is None else operator.index(size) for size in shape)
            if any(size is not None and size < 0 for size in shape):
                raise InputError(f"The shape {shape} is negative. Write an unknown size as None.")
        _set(self, dtype=to_dtype(dtype), shape=shape)

    @property
    def has_known_shape(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, with 0 for what is unknown."""
        return tuple(size or 0 for size in self.shape or ())

    def fits(self, shape: tuple[int | None, ...] | None) -> bool:
        """Whether an array of this shape is allowed."""
        if self.shape is None or self.shape == shape:
            return True
        if shape is None or len(shape) != len(self.shape):
            return False
        return all(want in (None, got) for want, got in zip(self.shape, shape, strict=True))

    def __str__(self) -> str:
        name = "str" if self.dtype == STRING else self.dtype.name
        if self.shape is None:
            return f"'{name}'(shape=None)"
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{name}[{sizes}]" if sizes else name


@dataclass(frozen=True, init=False, repr=False)
class StructType(Type):
    """An ordered group of values. `elements` is a mapping, or types and (name, type) pairs."""

    names: tuple[str | None, ...]
    members: tuple[Type, ...]
    container: Container = field(compare=False)

    def __init__(self, elements: Iterable[Any], container: Container | None = None) -> None:
        if isinstance(elements, Mapping):
            elements = elements.items()
        pairs = [item if _is_named(item) else (None, item) for item in elements]
        names = tuple(name for name, _ in pairs)
        given = [name for name in names if name is not None]
        if len(set(given)) < len(given):
            twice = next(name for name in given if given.count(name) > 1)
            raise InputError(f"The name {twice!r} is used twice in one struct. Rename one.")
        if container is None:
            container = Container(dict, names) if given and None not in names else TUPLE
        members = tuple(to_type(member) for _, member in pairs)
        _set(self, names=names, members=members, parts=members, container=container)

    @staticmethod
    def of(container: Container, members: Iterable[TypeSpec]) -> StructType:
        """The type of a Python container whose children have the types `members`."""
        members = list(members)
        return StructType(zip(container.names(len(members)), members, strict=True), container)

    def with_members(self, members: Iterable[Type]) -> StructType:
        return StructType(zip(self.names, members, strict=True), self.container)

    def items(self) -> Iterator[tuple[str | None, Type]]:
        return zip(self.names, self.members, strict=True)

    def index(self, key: int | str) -> int:
        """The position of a member given by name or by (possibly negative) position."""
        if isinstance(key, str):
            if key not in self.names:
                raise UnknownKeyError(f"{self} has no field {key!r}.")
            return self.names.index(key)
        if not -len(self) <= key < len(self):
            raise UnknownIndexError(f"{self} has no element {key}.")
        return key % len(self)

    def __getitem__(self, key: int | str) -> Type:
        return self.members[self.index(key)]

    def __iter__(self) -> Iterator[Type]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return "<" + ",".join(f"{label(name)}{member}" for name, member in self.items()) + ">"


@dataclass(frozen=True, init=False, repr=False)
class SequenceType(Type):
    """A dataset: any number of elements of one type."""

    element: Type

    def __init__(self, element: TypeSpec) -> None:
        element = to_type(element)
        if element.contains((FederatedType, SequenceType, FunctionType)):
            raise InputError(f"A sequence holds tensors and structs of them, not {element}.")
        _set(self, element=element, parts=(element,))

    def __str__(self) -> str:
        return f"{self.element}*"


@dataclass(frozen=True, init=False, repr=False)
class FunctionType(Type):
    """A computation. Several parameters make one struct; None stands for no parameter."""

    parameter: Type | None
    result: Type

    def __init__(self, parameter: TypeSpec | None, result: TypeSpec) -> None:
        takes, gives = None if parameter is None else to_type(parameter), to_type(result)
        _set(self, parameter=takes, result=gives, parts=(takes, gives) if takes else (gives,))

    @property
    def is_higher_order(self) -> bool:
        """Whether it takes or returns functions."""
        return any(part.contains(FunctionType) for part in self.parts)

    def __str__(self) -> str:
        return f"({self.parameter or ''} -> {self.result})"


@dataclass(frozen=True, init=False, repr=False)
class FederatedType(Type):
    """A value at SERVER or at CLIENTS. `all_equal` is by default true at the server only."""

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(
        self, member: TypeSpec, placement: Placement, all_equal: bool | None = None
    ) -> None:
        member = to_type(member)
        check_instance("A placement", placement, Placement, "covey.SERVER or covey.CLIENTS")
        if member.contains((FederatedType, FunctionType)):
            raise InputError(f"Only data without a placement can be placed, not {member}.")
        all_equal = placement is SERVER if all_equal is None else bool(all_equal)
        _set(self, member=member, placement=placement, all_equal=all_equal, parts=(member,))

    def __str__(self) -> str:
        member = str(self.member) if self.all_equal else f"{{{self.member}}}"
        return f"{member}@{self.placement}"


def label(name: str | None) -> str:
    """`name=` as the notation writes it: quoted unless it is a plain word."""
    if name is None:
        return ""
    plain = name.isascii() and name.replace("_", "a").isalnum()
    return f"{name if plain else json.dumps(name, ensure_ascii=False)}="


def is_at(type_: Type, placement: Placement) -> TypeGuard[FederatedType]:
    return isinstance(type_, FederatedType) and type_.placement is placement


def varies_by_client(type_: Type) -> TypeGuard[FederatedType]:
    return is_at(type_, CLIENTS) and not type_.all_equal


def map_leaves(function: Callable[[Any], Type], type_: Type) -> Type:
    """Replaces each type that is not a struct, and keeps the structs around them."""
    if isinstance(type_, StructType):
        return type_.with_members(map_leaves(function, member) for member in type_)
    return function(type_)


def unplaced(type_: Type) -> Type:
    """The same type with every placement removed."""
    match type_:
        case _ if not type_.contains(FederatedType):
            return type_
        case FederatedType(member):
            return member
        case FunctionType(parameter, result):
            return FunctionType(parameter and unplaced(parameter), unplaced(result))
    return map_leaves(unplaced, type_)


def join(a: Type, b: Type) -> Type:
    """`a`, with the sizes in which `b` differs made unknown. Other differences are ignored."""
    match a, b:
        case TensorType(dtype, tuple(left)), TensorType(_, tuple(right)) if len(left) == len(right):
            return TensorType(dtype, (m if m == n else None for m, n in zip(left, right)))  # noqa: B905
        case TensorType(dtype), TensorType():
            return TensorType(dtype, None)
        case StructType(), StructType() if len(a) == len(b):
            others = [b[name] for name in a.names if name] if reordered(a, b) else b
            return a.with_members(map(join, a, others))
        case SequenceType(), SequenceType():
            return SequenceType(join(a.element, b.element))
    return a


def reordered(a: StructType, b: StructType) -> bool:
    """Whether two structs have the same names in another order."""
    return a.names != b.names and None not in a.names and set(a.names) == set(b.names)


def _accepts(want: Type, got: Type) -> bool:
    match want, got:
        case _ if want is got:
            return True
        case TensorType(), TensorType():
            return want.dtype == got.dtype and want.fits(got.shape)
        case StructType(), StructType():
            return len(want) == len(got) and all(
                other in (None, name) and _accepts(a, b)
                for (name, a), (other, b) in zip(want.items(), got.items(), strict=True)
            )
        case SequenceType(), SequenceType():
            return _accepts(want.element, got.element)
        case FunctionType(a), FunctionType(b):
            return (_accepts(b, a) if a and b else a is b) and _accepts(want.result, got.result)
        case FederatedType(), FederatedType():
            placed = want.placement is got.placement and got.all_equal >= want.all_equal
            return placed and _accepts(want.member, got.member)
    return False


def to_dtype(spec: Any) -> np.dtype:
    """The NumPy dtype that stands for `spec`. All text and bytes are STRING."""
    if isinstance(spec, type):
        spec = _PYTHON_DTYPES.get(spec, spec)
    try:
        dtype = np.dtype(getattr(spec, "as_numpy_dtype", spec))
    except TypeError:
        dtype = None
    if dtype is not None and spec is not None:
        if dtype.kind in "USOT":
            return STRING
        if dtype.name in DTYPES:
            return DTYPES[dtype.name]
    cure = " Pass a JAX key as jax.random.key_data(key)." if "key<" in str(spec) else ""
    raise FederatedTypeError(f"covey has no dtype {spec}. It has {', '.join(DTYPES)}.{cure}")


def to_type(spec: Any) -> Type:
    """Makes a type from its notation, a dtype, a (dtype, shape) pair, or containers of those.

    >>> to_type({"x": (np.float32, [None, 2]), "y": "int32[?]"})
    to_type('<x=float32[?,2],y=int32[?]>')
    """
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, str):
        return _Parser(spec).parse()
    if isinstance(spec, type | np.dtype) or hasattr(spec, "as_numpy_dtype"):
        return TensorType(spec)
    if hasattr(spec, "dtype") and hasattr(spec, "shape"):
        return TensorType(spec.dtype, spec.shape)
    if hasattr(spec, "element_spec"):
        return SequenceType(spec.element_spec)
    if _is_tensor_spec(spec):
        return TensorType(*spec)
    if isinstance(spec, list) and spec and all(_is_named(i) and i[0] not in DTYPES for i in spec):
        return StructType(spec)
    if parts := split(spec):
        return StructType.of(*parts)
    raise FederatedTypeError(f"{spec!r} is not a type. Write one such as 'float32[?,784]'.")


def _is_tensor_spec(spec: Any) -> bool:
    if type(spec) is not tuple or len(spec) != 2 or not isinstance(spec[1], list | tuple):
        return False
    is_dtype = spec[0] in DTYPES if isinstance(spec[0], str) else not split(spec[0])
    sizes = all(size is None or isinstance(size, int | np.integer) for size in spec[1])
    return is_dtype and sizes and not isinstance(spec[0], Type)


def _is_named(item: Any) -> bool:
    pair = type(item) is tuple and len(item) == 2
    return pair and isinstance(item[0], str | None) and not _is_tensor_spec(item)


_MAX_DEPTH = 100
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\w+|->|\S')


class _Parser:
    """Reads the notation that `str(type)` writes, by recursive descent. The last token is empty."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [(match.group(), match.start()) for match in _TOKEN.finditer(text)]
        self.tokens += [("", len(text))] * 2
        self.at = 0

    def parse(self) -> Type:
        result = self.type(0)
        self.expect("")
        return result

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead][0]

    def take(self) -> str:
        self.at += 1
        return self.peek(-1)

    def skip(self, token: str) -> bool:
        found = self.peek() == token
        self.at += found
        return found

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.skip(token):
                self.fail(repr(token) if token else "the end")

    def fail(self, wanted: str) -> NoReturn:
        token, column = self.tokens[self.at]
        raise InputError(
            f"Cannot read the type {self.text[:200]!r}: expected {wanted} at column {column + 1}, "
            f"found {repr(token) if token else 'the end'}. "
            "Types look like '{<x=float32[?,2],y=int32[?]>*}@CLIENTS'."
        )

    def type(self, depth: int) -> Type:
        if depth > _MAX_DEPTH:
            self.fail(f"at most {_MAX_DEPTH} levels of nesting")
        result = self.atom(depth + 1)
        while self.peek() in ("*", "@"):
            if self.take() == "*":
                result = SequenceType(result)
            else:
                result = FederatedType(result, self.placement(), all_equal=True)
        return result

    def atom(self, depth: int) -> Type:
        if self.skip("{"):
            member = self.type(depth)
            self.expect("}", "@")
            return FederatedType(member, self.placement(), all_equal=False)
        if self.skip("("):
            parameter = None if self.peek() == "->" else self.type(depth)
            self.expect("->")
            result = self.type(depth)
            self.expect(")")
            return FunctionType(parameter, result)
        if self.skip("<"):
            return StructType(self.listed(">", lambda: (self.name(), self.type(depth))))
        unranked = self.skip("'")
        dtype = self.one_of(DTYPES, f"one of {', '.join(DTYPES)}")
        if unranked:
            self.expect("'", "(", "shape", "=", "None", ")")
            return TensorType(dtype, None)
        return TensorType(dtype, self.listed("]", self.size) if self.skip("[") else ())

    def name(self) -> str | None:
        if self.peek(1) != "=":
            return None
        if not re.fullmatch(r'\w+|".*"', self.peek()):
            self.fail("a name")
        try:
            name = json.loads(self.peek()) if self.peek().startswith('"') else self.peek()
        except json.JSONDecodeError:
            self.fail("a name in JSON's quotes")
        self.at += 2
        return name

    def one_of(self, words: Collection[str], wanted: str) -> str:
        if self.peek() not in words:
            self.fail(wanted)
        return self.take()

    def listed(self, end: str, item: Callable[[], Any]) -> list[Any]:
        items: list[Any] = []
        while not self.skip(end):
            if items and not self.skip(","):
                self.fail(f"',' or {end!r}")
            items.append(item())
        return items

    def size(self) -> int | None:
        if self.peek() != "?" and not self.peek().isdecimal():
            self.fail("a size or '?'")
        return None if self.skip("?") else int(self.take())

    def placement(self) -> Placement:
        return Placement[self.one_of(Placement.__members__, "SERVER or CLIENTS")]
