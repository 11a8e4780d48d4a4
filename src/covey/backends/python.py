"""Plain Python as a local computation, and what the other backends share with it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from covey.core.computation import Function, Python
from covey.core.datasets.dataset import Dataset
from covey.core.errors import FederatedTypeError, PlacementError, add_context
from covey.core.kernel import Kernel
from covey.core.representation import structs
from covey.core.representation.values import RuntimeValue, borrowed, from_python, to_python
from covey.core.types import FederatedType, FunctionType, StructType, Type, TypeSpec, to_type

Returns = TypeSpec | Callable[..., Any]  # a type, or a function from the arguments' types to one


class FunctionKernel(Kernel):
    """The base of the backends' kernels, which run a function of the user's."""

    def __init__(self, function: Function) -> None:
        self.name, self.function = function.name, function
        self.parameter = function.parameter or StructType([])
        self._require_local(self.parameter)

    def _require_local(self, type_: Type) -> None:
        if type_.contains((FederatedType, FunctionType)):
            cure = "Only a federated_computation handles functions as values."
            if type_.contains(FederatedType):
                cure = "Write it for values without a placement, and apply it with federated_map."
            raise PlacementError(
                f"{self.name} is a local computation, so it cannot take or return {type_}. {cure}"
            )

    def _leaves(self, argument: RuntimeValue) -> list[RuntimeValue]:
        return [] if argument is None else structs.flatten(argument)

    def _checked(self, result: object, how: str) -> RuntimeValue:
        """What the function returned, checked against the result's type."""
        try:
            return from_python(result, self.type.result)
        except FederatedTypeError as error:
            add_context(error, f"  in the result of {self.name}, {how} as {self.type.result}")
            raise


class PythonKernel(FunctionKernel):
    obstacle = "it is a python_computation"

    def __init__(
        self, function: Function, returns: Returns, pure: bool, keep: Python, additive: bool = False
    ) -> None:
        super().__init__(function)
        function.python, self.additive = keep(function.python), additive and pure
        if callable(returns) and not isinstance(returns, type):
            returns = returns(*function.types)
        self.type = FunctionType(function.parameter, to_type(returns))
        self.pure = pure and function.parameter is not None  # else why call it at each client?
        self._require_local(self.type.result)

    def run(self, argument: RuntimeValue) -> RuntimeValue:
        result = self.function(argument, partial(to_python, tensor=borrowed))
        return detach(self._checked(result, "declared"), argument)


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
