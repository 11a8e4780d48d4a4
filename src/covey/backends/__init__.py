"""Local computations, one module for each framework. A framework is imported when it is used."""

import functools
from typing import Any, overload

from covey.backends.python import PythonKernel, Returns
from covey.core.computation import (
    Decorates,
    Defaults,
    Function,
    active_context,
    decorator,
    typed_decorator,
)
from covey.core.kernel import Kernel
from covey.core.tracing import Trace
from covey.core.types import TypeSpec
from covey.core.user_code.freezing import frozen, with_own_closure


@typed_decorator
def jax_computation(*types: Any) -> Any:
    """Decorates JAX code that runs in one place.

    Give one type for each parameter, or none to have it traced for each type of argument. It
    keeps the values that its variables, and the objects in them, had when it was decorated.

    >>> jax_computation("float32", "float32")(lambda x, y: x * y)(2, 3)
    np.float32(6.0)
    """
    return decorator(_jax_kernel, types)


def _jax_kernel(function: Function) -> Kernel:
    from covey.backends.jax.kernel import JaxKernel

    return JaxKernel(function)


@overload
def python_computation(
    *types: TypeSpec, returns: Returns, pure: bool = ..., additive: bool = ...
) -> Decorates: ...
@overload
def python_computation(
    *types: Any, returns: Returns, pure: bool = ..., additive: bool = ...
) -> Any: ...
def python_computation(
    *types: Any, returns: Returns, pure: bool = True, additive: bool = False
) -> Any:
    """Decorates any Python code that runs in one place: NumPy, Arrow, strings or PyTorch.

    Its result is checked against `returns`: a type, or a function from the arguments' types to
    one. Arrays arrive read-only, and several threads may call it at once. Equal calls may be made
    only once, so pass `pure=False` if it draws random numbers or reads the world. Otherwise it
    keeps the values that its variables had when it was decorated.

    `additive` promises that its result for datasets put end to end is the sum of its results for
    each, as a count is. Where only that sum is used, a simulation may then call it once for many
    clients. On the `accumulate` of a `federated_aggregate`, it says that this is such a sum.

    >>> python_computation("str", returns="int32")(len)("naïve")
    np.int32(5)
    """
    # A loop in a federated computation is over before anything that it defined is run.
    in_a_program = isinstance(active_context(), Trace)
    keep = frozen if pure else with_own_closure if in_a_program else lambda python: python
    build = functools.partial(
        PythonKernel, returns=returns, pure=pure, additive=additive, keep=keep
    )
    return decorator(build, types, keep)


@typed_decorator
def tf_computation(*types: Any) -> Any:
    """Decorates TensorFlow code that runs in one place. A sequence arrives as a
    `tf.data.Dataset`. Needs the `tensorflow` extra."""
    from covey.backends.tensorflow import TensorFlowKernel

    return decorator(TensorFlowKernel, types)


Defaults.backend = _jax_kernel
