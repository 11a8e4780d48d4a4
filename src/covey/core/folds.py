"""The arithmetic of the built-in aggregations, as the kernels zero, accumulate, merge and report.

It is written once, for NumPy and JAX alike (`xp` is either), so that it can join a compiled loop
over clients or follow Python code. A `Fold` aggregates one tensor, and `Parts` a struct of them.
"""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

from covey.core.errors import InputError, RangeError
from covey.core.kernel import Kernel
from covey.core.representation import structs
from covey.core.representation.tensors import Tensor, is_tracer, kind_of
from covey.core.representation.values import RuntimeValue
from covey.core.types import FunctionType, StructType, TensorType, Type, TypeSpec, map_leaves

State = tuple[Tensor, ...]
Code = Callable[[ModuleType, RuntimeValue], RuntimeValue]  # takes `numpy` or `jax.numpy` first


class Builtin(Kernel):
    """One part of a built-in operator, such as the `merge` of `federated_sum`."""

    parts: "Parts | None" = None  # of the aggregation that it belongs to

    def __init__(
        self, operator: str, part: str, type_: FunctionType, function: Code, obstacle: str | None
    ) -> None:
        self.operator, self.part, self.name = operator, part, f"{operator}.{part}"
        self.type, self.function, self.obstacle = type_, function, obstacle

    def run(self, argument: RuntimeValue) -> RuntimeValue:
        with np.errstate(all="ignore"):  # integers wrap on purpose, and infinities pass through
            return self.function(np, structs.apply(np.asarray, argument))

    def trace(self, argument: RuntimeValue) -> RuntimeValue:
        if self.obstacle:
            return super().trace(argument)
        tracer = next(filter(is_tracer, structs.flatten(argument)), None)
        if tracer is None:
            return self.run(argument)
        return self.function(tracer.__array_namespace__(), argument)


class Fold(abc.ABC):
    """How one tensor is aggregated. Clients may be taken in any order, so `merge` must commute."""

    can_refuse = False  # whether `report` looks at values in order to raise an error
    adds = False  # whether `report` needs only the sum of the values, which can then be masked

    def __init__(self, type_: TensorType) -> None:
        self.type = type_
        self.dtype = type_.dtype

    @abc.abstractmethod
    def zero(self) -> State: ...

    @abc.abstractmethod
    def lift(self, xp: ModuleType, value: Tensor) -> State:
        """The state of one value."""

    @abc.abstractmethod
    def merge(self, xp: ModuleType, a: State, b: State) -> State: ...

    def report(self, state: State) -> Tensor:
        return state[0].astype(self.dtype)

    def of_total(self, total: Tensor) -> State:
        """Where it `adds`: the state of values with this sum."""
        return total, *self.zero()[1:]


def widened(dtype: np.dtype) -> np.dtype:
    """A sum in 16-bit floats would stall: in bfloat16, 256 + 1 is 256."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


class FloatSum(Fold):
    adds = True

    def zero(self) -> State:
        return (np.zeros(self.type.dims, widened(self.dtype)),)

    def lift(self, xp: ModuleType, value: Tensor) -> State:
        return (xp.asarray(value, widened(self.dtype)),)

    def merge(self, xp: ModuleType, a: State, b: State) -> State:
        return (a[0] + b[0],)


class CompensatedSum(FloatSum):
    """Also adds up what each addition rounds away. A sequence is summed in one long run, in
    which float32 would drift, and stall at 2**24."""

    def zero(self) -> State:
        return super().zero() * 2

    def lift(self, xp: ModuleType, value: Tensor) -> State:
        return *super().lift(xp, value), 0

    def merge(self, xp: ModuleType, a: State, b: State) -> State:
        x, y = a[0], b[0] + (a[1] + b[1])
        total = x + y
        share = total - x
        lost = (x - (total - share)) + (y - share)
        return total, xp.where(xp.isfinite(lost), lost, 0)


class IntegerSum(Fold):
    """A wrapping sum, and the net number of times it wrapped: exact in any order."""

    can_refuse = adds = True

    def zero(self) -> State:
        return np.zeros(self.type.dims, self.dtype), np.zeros(self.type.dims, np.int32)

    def lift(self, xp: ModuleType, value: Tensor) -> State:
        return value, np.int32(0)

    def merge(self, xp: ModuleType, a: State, b: State) -> State:
        x, y = a[0], b[0]
        total, top = x + y, 8 * self.dtype.itemsize - 1
        if self.dtype.kind == "u":
            wraps = ((x & y) | ((x | y) & ~total)) >> top
        else:  # it wrapped if its sign differs from both of theirs, in the direction of their sign
            wraps = (((x ^ total) & (y ^ total)) >> top) & ((y >> top) | 1)
        return total, a[1] + b[1] + wraps.astype(np.int32)

    def report(self, state: State) -> Tensor:
        if state[1].any():
            raise overflow(self.dtype)
        return state[0]


def overflow(dtype: np.dtype) -> RangeError:
    wider = "a wider type, such as int64" if dtype.itemsize < 8 else "float64"
    return RangeError(f"The sum does not fit in {dtype}. Cast the values to {wider} first.")


class SecureSum(IntegerSum):
    """An integer sum that also keeps the least and the greatest input, to check them. A real site
    checks its own, and sends the sum alone."""

    def zero(self) -> State:
        return (*super().zero(), np.zeros((), self.dtype), np.zeros((), self.dtype))

    def lift(self, xp: ModuleType, value: Tensor) -> State:
        return (*super().lift(xp, value), xp.min(value, initial=0), xp.max(value, initial=0))

    def merge(self, xp: ModuleType, a: State, b: State) -> State:
        return (*super().merge(xp, a, b), xp.minimum(a[2], b[2]), xp.maximum(a[3], b[3]))


def check_secure_range(name: str, least: int, greatest: int, limit: int) -> None:
    if least < 0 or greatest > limit:
        raise InputError(
            f"{name} takes inputs in [0, {limit}], but a client sent "
            f"{least if least < 0 else greatest}. Clip the values, or raise the bound."
        )


class Maximum(Fold):
    """The greatest value. With no clients it is the dtype's last finite value, as in TFF."""

    least = False

    def zero(self) -> State:
        return np.full(self.type.dims, extreme(self.dtype, self.least), self.dtype), np.False_

    def lift(self, xp: ModuleType, value: Tensor) -> State:
        return value, np.True_

    def merge(self, xp: ModuleType, a: State, b: State) -> State:
        both = xp.minimum(a[0], b[0]) if self.least else xp.maximum(a[0], b[0])
        return xp.where(a[1] & b[1], both, xp.where(a[1], a[0], b[0])), a[1] | b[1]


class Minimum(Maximum):
    least = True


def extreme(dtype: np.dtype, least: bool) -> Any:
    limits = ml_dtypes.finfo(dtype) if kind_of(dtype) == "f" else np.iinfo(dtype)
    return limits.max if least else limits.min


def no_weight() -> InputError:
    return InputError(
        "federated_mean is undefined: there are no clients, or their weights add up to zero. "
        "To allow that, divide two federated_sums yourself."
    )


FoldFor = Callable[[TensorType], Fold]


def plain_sum(leaf: TensorType) -> Fold:
    return IntegerSum(leaf) if leaf.dtype.kind in "iu" else FloatSum(leaf)


def long_sum(leaf: TensorType) -> Fold:
    return IntegerSum(leaf) if leaf.dtype.kind in "iu" else CompensatedSum(leaf)


class Parts:
    """The four kernels of the operator `name`, on values of type `member`."""

    def __init__(self, name: str, fold: FoldFor, member: Type) -> None:
        self.name, self.member = name, member
        self.folds = [fold(leaf) for leaf in member.tensors]
        self.state = StructType(
            StructType(TensorType(array.dtype, array.shape) for array in fold.zero())
            for fold in self.folds
        )
        refuses = "it checks for overflow" if any(f.can_refuse for f in self.folds) else None
        self.zero = self.kernel("zero", None, self.state, self._zero)
        self.accumulate = self.kernel("accumulate", (self.state, member), self.state, self._add)
        self.merge = self.kernel("merge", (self.state, self.state), self.state, self._merge)
        self.report = self.kernel("report", self.state, member, self._report, refuses)

    def kernel(
        self, part: str, takes: TypeSpec | None, gives: Type, code: Code, why: str | None = None
    ) -> Builtin:
        made = Builtin(self.name, part, FunctionType(takes, gives), code, why)
        made.parts = self
        return made

    def terms(self, xp: ModuleType, given: RuntimeValue) -> list[Tensor]:
        """What one client brings to each of the folds."""
        return structs.flatten(given)

    def _zero(self, xp: ModuleType, _: None) -> State:
        return tuple(fold.zero() for fold in self.folds)

    def _add(self, xp: ModuleType, pair: State) -> State:
        triples = zip(self.folds, pair[0], self.terms(xp, pair[1]), strict=True)
        return tuple([fold.merge(xp, state, fold.lift(xp, x)) for fold, state, x in triples])

    def _merge(self, xp: ModuleType, pair: State) -> State:
        return tuple([fold.merge(xp, a, b) for fold, a, b in zip(self.folds, *pair, strict=True)])

    def _report(self, xp: ModuleType, state: State) -> Any:
        reports = (fold.report(part) for fold, part in zip(self.folds, state, strict=True))
        return structs.unflatten(reports, self.member)


class SecureParts(Parts):
    """Its report takes the bound as well as the state."""

    def __init__(self, name: str, fold: FoldFor, member: Type, bound: Type) -> None:
        super().__init__(name, fold, member)
        self.report = self.kernel("report", (self.state, bound), member, self._check, "it checks")

    def _check(self, xp: ModuleType, pair: State) -> Any:
        state, bound = pair
        bounds = structs.flatten(bound) if type(bound) is tuple else [bound] * len(state)
        for (*_, least, greatest), limit in zip(state, bounds, strict=True):
            check_secure_range(self.name, int(least), int(greatest), self.limit(int(limit)))
        return self._report(xp, state)

    def limit(self, bound: int) -> int:
        return bound


class BitwidthParts(SecureParts):
    """Its bound is a number of bits."""

    def limit(self, bound: int) -> int:
        return 2 ** min(bound, 64) - 1 if bound >= 0 else bound


class MeanParts(Parts):
    """Sums `<value * weight, weight>`, in floats as wide as the widest of them, and divides."""

    def __init__(self, name: str, fold: FoldFor, member: Type, weight: Type | None = None) -> None:
        self.weighted = weight is not None
        given = StructType([member, weight]) if weight else member
        wide = any(leaf.dtype in (np.float64, np.complex128) for leaf in given.tensors)
        self.scale = np.dtype(np.float64 if wide else np.float32)
        self.mean = member
        terms = map_leaves(
            lambda leaf: TensorType(np.result_type(widened(leaf.dtype), self.scale), leaf.shape),
            member,
        )
        super().__init__(name, fold, StructType([terms, TensorType(self.scale)]))
        self.accumulate = self.kernel("accumulate", (self.state, given), self.state, self._add)
        self.report = self.kernel("report", self.state, member, self._divide, "it checks")

    def terms(self, xp: ModuleType, given: RuntimeValue) -> list[Tensor]:
        value, weight = given if self.weighted else (given, 1)
        weight = xp.asarray(weight, self.scale)
        leaves = zip(structs.flatten(value), self.folds, strict=False)
        terms = [xp.asarray(leaf, fold.dtype) for leaf, fold in leaves]
        return [*(term * weight if self.weighted else term for term in terms), weight]

    def _divide(self, xp: ModuleType, state: State) -> Any:
        *totals, (weight,) = state
        if weight == 0:
            raise no_weight()
        if np.isinf(weight):
            raise RangeError(
                f"The weights of federated_mean add up to more than {self.scale} holds. "
                "Scale them down."
            )
        pairs = zip(totals, self.mean.tensors, strict=True)
        means = ((total / weight).astype(leaf.dtype) for (total,), leaf in pairs)
        return structs.unflatten(means, self.mean)
