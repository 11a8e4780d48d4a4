"""JAX code as a local computation."""

import copy
import functools
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from covey.backends.jax import packing
from covey.backends.jax.inference import examine, result_leaves
from covey.backends.jax.values import jax_scope, retyped, to_jax
from covey.backends.jax.xla import tuned_jit
from covey.backends.python import checked, detach
from covey.backends.snapshot import snapshot
from covey.core import structs
from covey.core.computation import Function
from covey.core.datasets.dataset import Dataset
from covey.core.errors import add_context
from covey.core.kernel import Kernel, Untraceable, require_local
from covey.core.types import FunctionType, StructType

_NEEDS_CONTENT = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class JaxKernel(Kernel):
    def __init__(self, function: Function) -> None:
        require_local(function.name, function.parameter)
        try:
            findings = examine(function)
        except _NEEDS_CONTENT as error:
            add_context(
                error,
                f"{function.name} is compiled as JAX code, so Python's `if` and NumPy cannot read "
                "its values. Use jax.numpy, as in jnp.where and jnp.sqrt, or decorate the function "
                "with @covey.python_computation.",
            )
            raise
        self.name = function.name
        self.type = FunctionType(function.parameter, findings.result)
        self.needs_x64, self.pure = findings.x64, findings.pure
        self.obstacle, self.caveat = findings.obstacle, findings.caveat
        self.jaxpr = findings.jaxpr
        self.function = copy.copy(function)
        self.function.python = snapshot(function.python)
        self.parameter = function.parameter or StructType([])
        self.untraceable: set[Any] = set()  # the layouts of data for which compiling failed

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "compiled"} | {"jaxpr": None}

    def trace(self, argument: Any) -> Any:
        if self.obstacle:
            return super().trace(argument)
        with jax_scope(self.needs_x64):
            if self.jaxpr is not None:
                leaves = jaxpr_as_fun(self.jaxpr)(*self._leaves(argument))
            else:
                leaves = result_leaves(self.function(argument, to_jax), self.type.result)
        result = structs.unflatten(leaves, self.type.result)
        return result if self.jaxpr is not None else checked(self, result, "traced")

    def run(self, argument: Any) -> Any:
        leaves = self._leaves(argument)
        datasets = [leaf for leaf in leaves if isinstance(leaf, Dataset)]
        if self.obstacle or not all(map(packing.is_packable, datasets)):
            return self.interpret(argument)
        device = packing.device_of("cpu")
        with jax.enable_x64(self.needs_x64), jax.default_device(device):
            for sized in (False, True):
                packed = [
                    packing.pack([leaf], 1, device, sized) if isinstance(leaf, Dataset) else leaf
                    for leaf in leaves
                ]
                layouts = tuple(p.layout for p in packed if isinstance(p, packing.Packed))
                if layouts not in self.untraceable:
                    try:
                        return self.compiled(*packed)
                    except Untraceable:
                        self.untraceable.add(layouts)
        return self.interpret(argument)

    def interpret(self, argument: Any) -> Any:
        """Runs the code step by step, with Python loops over its datasets."""
        with jax_scope(self.needs_x64):
            result = checked(self, self.function(argument, to_jax), "traced")
        return detach(retyped(result, Dataset), argument)

    @functools.cached_property
    def compiled(self) -> Any:
        def run(*leaves: Any) -> Any:
            pairs = zip(leaves, self.parameter.leaves, strict=True)
            traced = (leaf.dataset(0, t.parts[0]) if t.parts else leaf for leaf, t in pairs)
            return self.trace(structs.unflatten(traced, self.parameter))

        run.__name__ = self.name
        return tuned_jit(run)

    def _leaves(self, argument: Any) -> list[Any]:
        return [] if argument is None else structs.flatten(argument)
