"""Converts runtime values for JAX code, and lets that code call other computations."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from covey.backends.evaluate import bind, evaluate
from covey.backends.jax.packing import device_of
from covey.backends.jax.traced_dataset import key_data
from covey.compiler.staging import to_stages
from covey.core.computation import Computation, Context, active_context, use_context
from covey.core.datasets.dataset import Dataset
from covey.core.errors import PlacementError
from covey.core.kernel import Kernel
from covey.core.representation import structs
from covey.core.representation.tensors import is_tracer
from covey.core.representation.values import RuntimeValue, from_python, to_python
from covey.core.traversal import kernels
from covey.core.types import FederatedType, Type
from covey.core.user_code.write_through import DictCopy

Traced = TypeVar("Traced")

jax.tree_util.register_pytree_with_keys(
    DictCopy,
    lambda copy: (
        [(jax.tree_util.DictKey(key), copy[key]) for key in sorted(copy)],
        (*sorted(copy),),
    ),
    lambda keys, values: dict(zip(keys, values, strict=True)),  # type: ignore[arg-type, return-value]
)


class Needs64Bits(Exception):
    """Code that is being traced with 32 bits turns out to use 64."""


class EagerDataset(Dataset):
    """A dataset whose elements are JAX arrays, for code that runs without being compiled."""

    __slots__ = ()

    def shuffle(self, *, seed: Any = 0) -> "EagerDataset":
        return super().shuffle(seed=key_data(seed))

    def repeat(self, count: int, *, reshuffle: Any = None) -> "EagerDataset":
        return super().repeat(count, reshuffle=key_data(reshuffle))

    def _leaf(self, array: Any) -> Any:
        return jnp.asarray(array)


def retyped(value: Any, kind: type[Dataset]) -> Any:
    """Turns the datasets in a value into instances of `kind`."""

    def convert(x: RuntimeValue) -> RuntimeValue:
        return kind(x._table, x._start, x._stop, x._cuts, x._owner) if isinstance(x, Dataset) else x

    return structs.apply(convert, value)


def to_jax(value: Any, type_: Type) -> Any:
    return to_python(retyped(value, EagerDataset), type_, jnp.asarray)


class _Inline(Context):
    """Lets JAX code call other computations, as if they were plain functions."""

    pure = True  # until it has called one that is not

    def __init__(self, traces: dict[Hashable, Any]) -> None:
        self.traces = traces

    def call(self, computation: Computation, argument: object) -> Any:
        type_ = computation.type_signature
        if type_.contains(FederatedType):
            raise PlacementError(
                f"A local computation cannot call {computation.__name__}, of type {type_}. "
                "Call it from a federated computation."
            )
        self.pure &= all(kernel.pure for kernel in kernels(computation.node))
        staged = to_stages(computation)
        given = structs.flatten(from_python(argument, type_.parameter)) if type_.parameter else []
        names = {reference.name: leaf for reference, leaf in zip(staged.inputs, given, strict=True)}
        bind(staged.server, names, _call_inline)
        results = [evaluate(output, names) for output in staged.outputs]
        return to_jax(structs.unflatten(results, type_.result), type_.result)


def _call_inline(kernel: Kernel, argument: RuntimeValue) -> RuntimeValue:
    if kernel.needs_x64 and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        raise Needs64Bits
    if kernel.obstacle and not is_tracer(jnp.zeros(()) + 0):
        return kernel.run(retyped(argument, Dataset))
    return kernel.trace(argument)


@contextlib.contextmanager
def on_cpu(x64: bool) -> Iterator[None]:
    """For all JAX code but a stage's loop. Where there is a GPU, JAX would take most of its memory
    and multiply less exactly. The settings hold for this thread only."""
    with jax.enable_x64(x64), jax.default_device(device_of("cpu")):
        yield


@contextlib.contextmanager
def jax_scope(x64: bool, traces: dict[Hashable, Any] | None = None) -> Iterator[_Inline]:
    with on_cpu(x64), use_context(inline := _Inline({} if traces is None else traces)):
        yield inline


def traced_once(key: Hashable, trace: Callable[[], Traced]) -> Traced:
    """`trace()`, kept by the running kernel, whose code is traced for several sizes of data."""
    scope = active_context()
    traces = scope.traces if isinstance(scope, _Inline) else {}
    if key not in traces:
        traces[key] = trace()
    return traces[key]
