"""A client's work as a Python computation, whose result's type is found by a short trial."""

import contextvars
import functools
import operator
from collections.abc import Callable, Mapping

import numpy as np

from covey.backends.jax.values import on_cpu
from covey.backends.python import PythonKernel
from covey.core.computation import Function
from covey.core.datasets.dataset import Dataset
from covey.core.representation.values import type_of
from covey.core.types import SequenceType, StructType, TensorType, Type, map_leaves
from covey.learning.models.batches import example_batch
from covey.learning.trees import Tree

# A trial, which only finds the types of a client's results, takes one step.
MOST_STEPS = contextvars.ContextVar[int | None]("covey_most_steps", default=None)


def is_trial() -> bool:
    return MOST_STEPS.get() is not None


def python_kernel(
    typed: Function,
    known: tuple[Tree, ...],
    wide: bool,
    pure: bool = True,
    returns: Type | None = None,
    call: Callable[..., Tree] = operator.call,
) -> PythonKernel:
    """The function runs on NumPy arrays. Where NumPy's rules make float64 of float32 and an
    integer, its result is rounded to the float32 that JAX would give, unless the model is `wide`.
    The trial uses the `known` values for the arguments that have their types. Where the type that
    it `returns` is given, there is none. Every call goes through `call(function, *arguments)`."""
    function = typed.python

    def on_numpy(*arguments: Tree) -> Tree:
        with np.errstate(all="ignore"), on_cpu(wide):
            return function(*arguments)

    @functools.wraps(function)
    def run(*arguments: Tree) -> Tree:
        return call(on_numpy, *arguments)

    def narrowed(leaf: TensorType) -> TensorType:
        return TensorType(np.float32, leaf.shape) if leaf.dtype == np.float64 else leaf

    def result_type(*types: Type) -> Type:
        values = {type_of(value).key: value for value in known}
        trial = contextvars.copy_context()
        trial.run(MOST_STEPS.set, 1)
        found = type_of(trial.run(run, *(_stand_in(type_, values) for type_ in types)))
        return found if wide else map_leaves(narrowed, found)

    wrapped = Function(run, typed.parameter, typed.spread)
    return PythonKernel(
        wrapped, result_type if returns is None else returns, pure=pure, keep=lambda python: python
    )


def _stand_in(type_: Type, known: Mapping[str, Tree]) -> Tree:
    """A value of `type_` for a trial: a known one, or else zeros, and ones for a batch."""
    if type_.key in known:
        return known[type_.key]
    if isinstance(type_, StructType):
        return type_.container.build(_stand_in(member, known) for member in type_)
    if isinstance(type_, SequenceType):
        return Dataset.from_elements([example_batch(type_.element)], type_.element)
    return np.zeros(type_.tensors[0].dims, type_.tensors[0].dtype)[()]
