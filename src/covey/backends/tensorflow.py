"""TensorFlow code as a local computation. It is traced once, into a graph for every size.

A dataset goes in as tensors, from which the graph makes a `tf.data.Dataset`, so no Python runs for
each element.
"""

import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from covey.backends.python import FunctionKernel, detach
from covey.core import operator_table
from covey.core.checks import require
from covey.core.computation import Computation, Context, Function, use_context
from covey.core.errors import FederatedTypeError
from covey.core.representation import structs
from covey.core.representation.values import RuntimeValue, from_python, type_of
from covey.core.types import STRING, FunctionType, SequenceType, StructType, TensorType, Type
from covey.core.user_code.freezing import frozen

tf = require("tensorflow", extra="tensorflow")

_tracing = threading.RLock()


class TensorFlowKernel(FunctionKernel):
    obstacle = "it is a tf_computation"

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._graph, result = self._trace()
        function.python = frozen(function.python)  # another process traces it again
        self.type = FunctionType(function.parameter, result)
        self.pure = not any(op.op_def.is_stateful for op in self._graph.graph.get_operations())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graph": None}

    def run(self, argument: RuntimeValue) -> RuntimeValue:
        with _tracing:
            if self._graph is None:
                self._graph, _ = self._trace()
        outputs = self._graph(*map(_as_arrays, self._leaves(argument), self.parameter.leaves))
        results = (output.numpy() if tf.is_tensor(output) else output for output in outputs)
        result = from_python(structs.unflatten(results, self.type.result), self.type.result)
        return detach(result, argument)

    def call_in_graph(self, leaves: list[Any]) -> Any:
        """Calls the user's code on tensors and datasets. Returns those, in its own containers."""
        result = self.function(structs.unflatten(leaves, self.parameter), _in_containers)
        outline = structs.outline(self.function.returned(result))
        return structs.build(map(self._output, structs.leaves_of(result, outline)), outline)

    def _trace(self) -> tuple[Any, Type]:
        found: list[Type] = []

        def flat(*inputs: Any) -> list[Any]:
            with use_context(_Inline()), tf.variable_creator_scope(self._refuse_variable):
                result = self.call_in_graph(list(map(_from_tensors, inputs, self.parameter.leaves)))
            found.append(type_of(result))
            return structs.leaves_of(result, found[0])

        specs = map(_specs_of, self.parameter.leaves)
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

    def call(self, computation: Computation, argument: object) -> Any:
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
        value = tf.convert_to_tensor(value, dtype_hint=_specs_of(type_).dtype)
    operator_table.require("A tf_computation", type_, type_of(value))
    return value


def _specs_of(leaf: Type) -> Any:
    """What stands for a tensor or a sequence in a graph's signature.

    A sequence of one shape is its columns. Otherwise each column is all its values and all its
    shapes, each joined into a vector, with the offsets at which the elements start.
    """
    if isinstance(leaf, TensorType):
        return _spec(leaf, leaf.shape)
    if _has_one_shape(leaf):
        return [_spec(each, (None, *each.dims)) for each in leaf.tensors]
    sizes = tf.TensorSpec([None], tf.int64)
    return [[_spec(each, (None,)), sizes, sizes, sizes] for each in leaf.tensors]


def _as_arrays(value: Any, leaf: Type) -> Any:
    """The value of `_specs_of(leaf)`."""
    if isinstance(leaf, TensorType):
        return _tensor(value, leaf)
    dataset = value._as(leaf.parts[0])
    if _has_one_shape(leaf):
        return list(map(_tensor, dataset._table.read(dataset._start, dataset._stop), leaf.tensors))
    elements = [structs.leaves_of(element, leaf.parts[0]) for element in dataset]
    return [
        _ragged([element[index] for element in elements], each)
        for index, each in enumerate(leaf.tensors)
    ]


def _from_tensors(given: Any, leaf: Type) -> Any:
    """The inverse of `_as_arrays`, inside the graph."""
    if isinstance(leaf, TensorType):
        return given
    element = _for_tf_data(leaf.parts[0])
    if _has_one_shape(leaf):
        return tf.data.Dataset.from_tensor_slices(structs.build(given, element))

    def read(index: Any) -> Any:
        def part(joined: Any, offsets: Any) -> Any:
            return joined[offsets[index] : offsets[index + 1]]

        tensors = (tf.reshape(part(*column[:2]), part(*column[2:])) for column in given)
        shaped = map(tf.ensure_shape, tensors, (each.shape for each in leaf.tensors))
        return structs.build(shaped, element)

    count = tf.size(given[0][1], tf.int64) - 1
    return tf.data.Dataset.range(count).map(tf.autograph.experimental.do_not_convert(read))


def _has_one_shape(sequence: Type) -> bool:
    return all(each.has_known_shape for each in sequence.tensors)


def _spec(leaf: TensorType, shape: Any) -> Any:
    return tf.TensorSpec(shape, tf.string if leaf.dtype == STRING else leaf.dtype)


def _array(value: Any, leaf: TensorType) -> np.ndarray:
    return np.asarray(value, object if leaf.dtype == STRING else leaf.dtype)


def _tensor(value: Any, leaf: TensorType) -> Any:
    return tf.convert_to_tensor(_array(value, leaf), _spec(leaf, None).dtype)


def _ragged(values: Sequence[Any], leaf: TensorType) -> list[Any]:
    def joined(parts: list[np.ndarray], type_: TensorType) -> list[Any]:
        whole = np.concatenate([_array([], type_), *parts])
        return [_tensor(whole, type_), tf.constant(np.cumsum([0, *map(len, parts)]), tf.int64)]

    arrays = [_array(value, leaf) for value in values]
    shapes = [np.array(array.shape, np.int64) for array in arrays]
    return joined([a.ravel() for a in arrays], leaf) + joined(shapes, TensorType(np.int64))


def _for_tf_data(type_: Type) -> Type:
    """`tf.data` knows only tuples and dicts, so other containers become those."""
    if not isinstance(type_, StructType):
        return type_
    kind = type_.container.kind
    known = isinstance(kind, type) and issubclass(kind, tuple | dict)
    members = zip(type_.names, map(_for_tf_data, type_), strict=True)
    return StructType(members, type_.container if known else None)
