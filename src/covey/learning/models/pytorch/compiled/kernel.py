"""Compiled code cannot raise an error, and gives NaN instead. PyTorch then takes that client."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from covey.backends.jax.kernel import JaxKernel
from covey.core.computation import Function
from covey.core.datasets.dataset import Dataset
from covey.core.kernel import Kernel
from covey.core.representation import structs
from covey.core.representation.tensors import kind_of
from covey.core.representation.values import RuntimeValue
from covey.core.types import Type


class CompiledKernel(JaxKernel):
    """`native(result type)` builds the same code on the native engine, whose result or error
    stands. It also takes the clients whose batches a `DataLoader` makes anew for each pass."""

    falls_back = True

    def __init__(self, function: Function, native: Callable[[Type], Kernel]) -> None:
        super().__init__(function)
        self._build_native = native

    def doubts(self, result: RuntimeValue) -> RuntimeValue:
        """Looks at the sums, such as the loss, or else at one element of each array."""
        tensors = (leaf for leaf in structs.flatten(result) if hasattr(leaf, "dtype"))
        floats = [leaf for leaf in tensors if kind_of(leaf.dtype) == "f" and leaf.size]
        telling = [leaf for leaf in floats if not leaf.ndim] or [x.ravel()[0] for x in floats]
        return jnp.any(jnp.array([jnp.isnan(each) for each in telling], bool))

    def run(self, argument: RuntimeValue) -> RuntimeValue:
        return self._checked_run(super().run, argument)

    def interpret(self, argument: RuntimeValue) -> RuntimeValue:
        return self._checked_run(super().interpret, argument)

    def _checked_run(self, compiled: Callable[[Any], Any], argument: RuntimeValue) -> RuntimeValue:
        if not any(isinstance(leaf, Dataset) and leaf.is_lazy for leaf in self._leaves(argument)):
            result = compiled(argument)
            if not self.doubts(result):
                return result
        return self._native.run(argument)

    @functools.cached_property
    def _native(self) -> Kernel:
        return self._build_native(self.type.result)
