"""TensorFlow code as a local computation. It is traced once, into a graph for every size."""

import threading
from typing import Any, NoReturn

from covey.backends.python import detach
from covey.backends.snapshot import snapshot
from covey.backends.tensorflow.values import as_arrays, from_tensors, specs_of, tf
from covey.core import ir, operator_table, structs
from covey.core.computation import Computation, Context, Function, use_context
from covey.core.errors import FederatedTypeError, add_user_line
from covey.core.kernel import Kernel, require_local
from covey.core.types import FunctionType, SequenceType, StructType, Type
from covey.core.values import from_python, type_of

_tracing = threading.RLock()


class TensorFlowKernel(Kernel):
    obstacle = "it is a tf_computation"

    def __init__(self, function: Function) -> None:
        require_local(function.name, function.parameter)
        self.name = function.name
        self.function = function
        self.parameter = function.parameter or StructType([])
        try:
            self._graph, result = self._trace()
        except FederatedTypeError as error:
            add_user_line(error)
            raise
        function.python = snapshot(function.python)  # another process traces it again
        self.type = FunctionType(function.parameter, result)
        self.pure = not any(op.op_def.is_stateful for op in self._graph.graph.get_operations())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graph": None}

    def run(self, argument: Any) -> Any:
        with _tracing:
            if self._graph is None:
                self._graph, _ = self._trace()
        leaves = [] if argument is None else structs.flatten(argument)
        outputs = self._graph(*map(as_arrays, leaves, self.parameter.leaves))
        results = (output.numpy() if tf.is_tensor(output) else output for output in outputs)
        result = from_python(structs.unflatten(results, self.type.result), self.type.result)
        return detach(result, argument)

    def call_in_graph(self, leaves: list[Any]) -> Any:
        """Calls the user's code on tensors and datasets. Returns those, in its own containers."""
        result = self.function(structs.unflatten(leaves, self.parameter), _in_containers)
        if result is None:
            raise FederatedTypeError(f"{self.name} returns nothing. Add a `return`.")
        outline = structs.outline(result)
        return structs.build(map(self._output, structs.leaves_of(result, outline)), outline)

    def _trace(self) -> tuple[Any, Type]:
        found: list[Type] = []

        def flat(*inputs: Any) -> list[Any]:
            with use_context(_Inline()), tf.variable_creator_scope(self._refuse_variable):
                result = self.call_in_graph(list(map(from_tensors, inputs, self.parameter.leaves)))
            found.append(type_of(result))
            return structs.leaves_of(result, found[0])

        specs = map(specs_of, self.parameter.leaves)
        return tf.function(flat, autograph=False).get_concrete_function(*specs), found[0]

    def _output(self, leaf: Any) -> Any:
        if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
            raise FederatedTypeError(
                f"{self.name} returns a {type(leaf).__name__}, which has no type here. Return its "
                "parts, such as `values` and `row_splits`."
            )
        return leaf if isinstance(leaf, tf.data.Dataset) else tf.convert_to_tensor(leaf)

    def _refuse_variable(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FederatedTypeError(
            f"{self.name} creates a tf.Variable, which would carry one client's state to the "
            "next. Keep state in tensors, for example with dataset.reduce or tf.while_loop."
        )


def _in_containers(value: Any, type_: Type) -> Any:
    return structs.build(structs.flatten(value), type_)


class _Inline(Context):
    """Lets TensorFlow code call other TensorFlow computations, as if they were plain functions."""

    def call(self, computation: Computation, argument: Any) -> Any:
        kernel = getattr(computation.node, "kernel", None)
        if not isinstance(kernel, TensorFlowKernel):
            raise FederatedTypeError(
                f"TensorFlow code cannot call {computation.__name__}, which is not a "
                "tf_computation. Call the two one after the other in a federated computation."
            )
        given = structs.leaves_of(argument, kernel.parameter)
        return kernel.call_in_graph(list(map(_argument, given, kernel.parameter.leaves)))


def _argument(value: Any, type_: Type) -> Any:
    if not isinstance(type_, SequenceType):
        value = tf.convert_to_tensor(value, dtype_hint=specs_of(type_).dtype)
    operator_table.require("A tf_computation", type_, type_of(value))
    return value


def build_tensorflow(function: Function) -> Computation:
    return Computation(ir.Local(TensorFlowKernel(function)))
