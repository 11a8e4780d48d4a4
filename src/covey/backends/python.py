"""Plain Python as a local computation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from covey.backends.snapshot import snapshot
from covey.core import structs
from covey.core.computation import Function
from covey.core.datasets.dataset import Dataset
from covey.core.errors import FederatedTypeError, add_context
from covey.core.kernel import Kernel, require_local
from covey.core.types import FunctionType, TypeSpec, to_type
from covey.core.values import RuntimeValue, borrowed, from_python, to_python

Returns = TypeSpec | Callable[..., Any]  # a type, or a function from the arguments' types to one


class PythonKernel(Kernel):
    obstacle = "it is a python_computation"

    def __init__(self, function: Function, returns: Returns, pure: bool, frozen: bool) -> None:
        if frozen:
            function.python = snapshot(function.python, with_globals=False)
        require_local(function.name, function.parameter)
        if callable(returns) and not isinstance(returns, type):
            returns = returns(*function.types)
        self.function = function
        self.name = function.name
        self.type = FunctionType(function.parameter, to_type(returns))
        self.pure = pure and function.parameter is not None  # else why call it at each client?
        require_local(function.name, self.type.result)

    def run(self, argument: RuntimeValue) -> RuntimeValue:
        result = self.function(argument, partial(to_python, tensor=borrowed))
        return detach(checked(self, result, "declared"), argument)


def checked(kernel: Kernel, result: object, how: str) -> RuntimeValue:
    """What the user's code returned, checked against the kernel's result type."""
    try:
        return from_python(result, kernel.type.result)
    except FederatedTypeError as error:
        add_context(error, f"  in the result of {kernel.name}, {how} as {kernel.type.result}")
        raise


def detach(result: RuntimeValue, argument: RuntimeValue) -> RuntimeValue:
    """Copies the arrays that a function might go on writing to, and marks the datasets that it
    made as belonging to the client whose data it got."""
    if type(result) is tuple:
        return tuple([detach(child, argument) for child in result])
    if isinstance(result, Dataset) and result._owner is None:
        given = (leaf for leaf in structs.flatten(argument) if isinstance(leaf, Dataset))
        owner = next((dataset._owner for dataset in given), None)
        return result if owner is None else result._owned_by(owner)
    return result.copy() if isinstance(result, np.ndarray) and result.flags.writeable else result
