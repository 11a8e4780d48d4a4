"""JAX code as a local computation: inferring its result type by tracing, and running it."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from covey.backends.jax import packing
from covey.backends.jax.constants import Guard, Watch, large_numbers
from covey.backends.jax.packing import Layout, Packed
from covey.backends.jax.traced_dataset import MAX_SIZES
from covey.backends.jax.values import Needs64Bits, jax_scope, on_cpu, retyped, to_jax
from covey.backends.jax.xla import tuned_jit
from covey.backends.python import FunctionKernel, detach
from covey.compiler.fusion import has_64_bits
from covey.core.computation import Function
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import row_type_of
from covey.core.errors import FederatedTypeError, add_context
from covey.core.kernel import Untraceable
from covey.core.representation import structs
from covey.core.representation.values import RuntimeValue, type_of
from covey.core.types import STRING, FunctionType, SequenceType, StructType, TensorType, Type, join
from covey.core.user_code.freezing import frozen

# Unknown sizes are tried with these until two work. A size that then differs is unknown too. One
# is small and the others divisible, so that `x[:30]` and `x.reshape(-1, 4)` both come out right.
_SIZES = (3, 840, 1680, 2)

_NEEDS_CONTENT = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class JaxKernel(FunctionKernel):
    jaxpr: ClosedJaxpr | None = None  # kept where it is valid for every argument
    example: ClosedJaxpr | None = None  # for one size of argument; it shows what the code does
    size = 0  # that of the example
    guard: Guard | None = None

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        try:
            _infer(self)
        except _NEEDS_CONTENT as error:
            add_context(
                error,
                f"{function.name} is compiled as JAX code, so Python's `if` and NumPy cannot read "
                "its values. Use jax.numpy, as in jnp.where and jnp.sqrt, or decorate the function "
                "with @covey.python_computation.",
            )
            raise
        self.untraceable: set[Any] = set()  # the layouts of data for which compiling failed

    def __getstate__(self) -> dict[str, Any]:
        self._require_unchanged()
        return {
            k: v
            for k, v in vars(self).items()
            if k not in ("compiled", "jaxpr", "example", "guard", "traces")
        }

    def _require_unchanged(self) -> None:
        if self.guard:
            self.guard.check(functools.partial(_traced_again, self, self.needs_x64))

    def trace(self, argument: RuntimeValue) -> RuntimeValue:
        if self.obstacle:
            return super().trace(argument)
        with jax_scope(self.needs_x64, self.traces):
            if self.jaxpr is not None and self.guard:
                self.guard.require_constants()
                leaves = jaxpr_as_fun(self.jaxpr)(*self._leaves(argument))
            else:
                self._require_unchanged()
                leaves = _result_leaves(self.function(argument, to_jax), self.type.result)
        result = structs.unflatten(leaves, self.type.result)
        return result if self.jaxpr is not None else self._checked(result, "traced")

    def run(self, argument: RuntimeValue) -> RuntimeValue:
        leaves = self._leaves(argument)
        datasets = [leaf for leaf in leaves if isinstance(leaf, Dataset)]
        if self.obstacle or not all(map(packing.is_packable, datasets)):
            return self.interpret(argument)
        device = packing.device_of("cpu")
        with on_cpu(self.needs_x64):
            for sized in (False, True):
                packed = [
                    packing.pack([leaf], 1, device, sized) if isinstance(leaf, Dataset) else leaf
                    for leaf in leaves
                ]
                layouts = tuple(p.layout for p in packed if isinstance(p, Packed))
                if layouts not in self.untraceable:
                    try:
                        return self.compiled(*packed)
                    except Untraceable:
                        self.untraceable.add(layouts)
        return self.interpret(argument)

    def interpret(self, argument: RuntimeValue) -> RuntimeValue:
        """Runs the code step by step, with Python loops over its datasets."""
        self._require_unchanged()
        with jax_scope(self.needs_x64, self.traces):
            result = self._checked(self.function(argument, to_jax), "traced")
        return detach(retyped(result, Dataset), argument)

    @functools.cached_property
    def traces(self) -> dict[Any, Any]:
        """What the code has stored with `traced_once`."""
        return {}

    @functools.cached_property
    def compiled(self) -> Any:
        def run(*leaves: Any) -> Any:
            pairs = zip(leaves, self.parameter.leaves, strict=True)
            traced = (leaf.dataset(0, t.parts[0]) if t.parts else leaf for leaf, t in pairs)
            return self.trace(structs.unflatten(traced, self.parameter))

        run.__name__ = self.name
        return tuned_jit(run)


def _infer(kernel: JaxKernel) -> None:
    """Traces the code to fill in the kernel's type and properties, with 64 bits only if needed."""
    function, parameter = kernel.function, kernel.parameter
    if text := [leaf for leaf in parameter.tensors if leaf.dtype == STRING]:
        raise FederatedTypeError(
            f"{function.name} is JAX code, which cannot take {text[0]} (in {function.parameter}). "
            "Use a python_computation for text, or pass only the numbers."
        )
    watch = Watch(function.python)
    if has_64_bits(parameter) or not _fits_32_bits(kernel, watch):
        _examine(kernel, x64=True)
    if kernel.example is not None:
        kernel.guard = Guard(function, kernel.example)
        if function.parameter is not None:  # else it may well draw a model's first weights
            watch.refuse_draws(kernel.guard, lambda: _traced_again(kernel, kernel.needs_x64))


def _fits_32_bits(kernel: JaxKernel, watch: Watch) -> bool:
    """Examines the code in JAX's 32-bit mode, which turns NumPy's 2**40 + 5 into 5 silently."""
    if watch.holds_wide_integers():
        _examine(kernel, x64=True)
        if kernel.example is None or large_numbers(kernel.example):
            return False
    try:
        with warnings.catch_warnings():  # JAX would narrow what was asked for, and warn
            warnings.filterwarnings("error", "Explicitly requested dtype")
            _examine(kernel, x64=False)
    except Needs64Bits:
        return False
    except UserWarning as warning:
        if "Explicitly requested dtype" not in str(warning):
            raise
        return False
    if kernel.example is not None and watch.may_compute_integers():
        with contextlib.suppress(TypeError, ValueError):  # its dtypes fit only in 32-bit mode
            return large_numbers(_traced_again(kernel, x64=True)) <= large_numbers(kernel.example)
    return True


def _traced_again(kernel: JaxKernel, x64: bool) -> ClosedJaxpr:
    """Traces a new copy of the code, because JAX remembers the functions that it has traced."""
    twin = copy.copy(kernel.function)
    twin.python = frozen(twin.python)
    with jax_scope(x64), warnings.catch_warnings(action="ignore"):
        return _jaxpr(twin, kernel.parameter, kernel.size, lambda: None)[0]


def _examine(kernel: JaxKernel, x64: bool) -> None:
    # While a trace lives, JAX gives its arrays the same width again, whatever the mode.
    kernel.obstacle = kernel.caveat = kernel.jaxpr = kernel.example = None
    kernel.needs_x64, kernel.function.python = x64, frozen(kernel.function.python)
    parameter = kernel.parameter
    rows = [_rows(leaf) for leaf in parameter.leaves]
    sizes = _SIZES[:1] if parameter.is_static else _SIZES
    kernel.traces.clear()
    with jax_scope(x64, kernel.traces) as scope:
        try:
            if not all(row.is_static for row in rows if row):
                raise Untraceable("the elements of its dataset differ in shape")
            tensors = (leaf for leaf in parameter.leaves if isinstance(leaf, TensorType))
            once = all(leaf.is_static for leaf in tensors)
            results = _try_sizes(functools.partial(_traced, kernel), sizes, 1 if once else 2)
        except Untraceable as obstacle:
            kernel.obstacle, kernel.jaxpr, kernel.example = str(obstacle), None, None
            results = _try_sizes(functools.partial(_eager, kernel), sizes, min(len(sizes), 2))
    kernel.pure = scope.pure
    result = _in_given_order(functools.reduce(join, results), parameter)
    if any(leaf.dtype == STRING for leaf in result.tensors):
        raise FederatedTypeError(
            f"{kernel.name} is JAX code, which cannot return text. Use a python_computation."
        )
    if has_64_bits(result) and not x64:
        raise Needs64Bits
    kernel.type = FunctionType(kernel.function.parameter, result)


def _try_sizes(attempt: Callable[[int], Type], sizes: Sequence[int], wanted: int) -> list[Type]:
    results, errors = [], []
    for size in sizes:
        try:
            results.append(attempt(size))
        except Untraceable:
            raise
        except (TypeError, ValueError, IndexError) as error:
            errors.append(error)
        if len(results) == wanted:
            return results
    raise errors[0]


def _sized(leaf: TensorType, size: int) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of a stand-in, with `size` for every unknown dimension."""
    shape = (None,) * (1 + size % 2) if leaf.shape is None else leaf.shape
    return tuple(size if each is None else each for each in shape), leaf.dtype


def _rows(leaf: Type) -> Type | None:
    return (row_type_of(leaf.element) or leaf.element) if isinstance(leaf, SequenceType) else None


def _traced(kernel: JaxKernel, size: int) -> Type:
    def exact_sizes() -> None:
        kernel.caveat = (
            f"gets batches of over {MAX_SIZES} rows: it reduces over exact sizes, so it is then "
            "compiled for each size of last batch, and called for each client"
        )

    kernel.example, result = _jaxpr(kernel.function, kernel.parameter, size, exact_sizes)
    kernel.jaxpr, kernel.size = kernel.example if kernel.parameter.is_static else None, size
    return result


def _jaxpr(
    function: Function, parameter: Type, size: int, exact_sizes: Callable[[], None]
) -> tuple[ClosedJaxpr, Type]:
    found: list[Type] = []

    def stand_in(leaf: Type) -> Any:
        if (rows := _rows(leaf)) is None:
            return jax.ShapeDtypeStruct(*_sized(leaf.tensors[0], size))
        columns = [jax.ShapeDtypeStruct((size, *t.dims), t.dtype) for t in rows.tensors]
        layout = Layout(size, size, (size,)) if row_type_of(leaf.parts[0]) else Layout(None)
        return Packed(columns, jax.ShapeDtypeStruct((1, 4), np.int32), None, layout)

    def flat(*arrays: Any) -> list[Any]:
        pairs = zip(arrays, parameter.leaves, strict=True)
        leaves = [a.dataset(0, t.parts[0], exact_sizes) if t.parts else a for a, t in pairs]
        result = function(structs.unflatten(leaves, parameter), to_jax)
        found.append(type_of(function.returned(result)))
        return _result_leaves(result, _in_given_order(found[0], parameter))

    return jax.make_jaxpr(flat)(*map(stand_in, parameter.leaves)), found[0]


def _eager(kernel: JaxKernel, size: int) -> Type:
    def zeros(type_: Type) -> Any:
        return structs.build((np.zeros(*_sized(leaf, size)) for leaf in type_.tensors), type_)

    def stand_in(leaf: Type) -> Any:
        if not isinstance(leaf, SequenceType):
            return zeros(leaf)
        return Dataset.from_elements([zeros(leaf.element)] * (2 + size % 2), leaf.element)

    function, parameter = kernel.function, kernel.parameter
    argument = structs.unflatten(map(stand_in, parameter.leaves), parameter)
    return type_of(function.returned(function(argument, to_jax)))


def _result_leaves(result: Any, type_: Type) -> list[Any]:
    """The arrays of a traced result, with the dtypes of its type."""
    if type_.contains(SequenceType):
        raise Untraceable("it returns a dataset")
    pairs = zip(structs.leaves_of(result, type_), type_.tensors, strict=True)
    return [jnp.asarray(leaf, dtype=tensor.dtype) for leaf, tensor in pairs]


def _in_given_order(result: Type, parameter: Type) -> Type:
    """JAX sorts a dict's keys. Those that came in as an argument get their order back."""
    if not isinstance(result, StructType):
        return result
    result = result.with_members(_in_given_order(member, parameter) for member in result)
    keys = result.container.keys
    if result.container.kind is dict and keys and None not in result.names:
        for given in parameter.walk():
            if isinstance(given, StructType) and given.container.kind is dict:
                if given.names == result.names:
                    return result
                if sorted(map(str, given.names)) == list(result.names):
                    return given.with_members(result[str(name)] for name in given.names)
    return result
