"""Reads a PyTorch module with `torch.export` into a list of steps, and runs those as JAX."""

import contextlib
import io
import itertools
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from covey.core.errors import InputError
from covey.learning.models.pytorch import private
from covey.learning.models.pytorch.compiled import layers, operators
from covey.learning.models.pytorch.replicas import to_numpy

_RULES = operators.RULES | layers.RULES
_UNUSED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "copy", "dtype"}
# What torch.export says, and what that means for the module.
_FAILURES = {
    "Constraints violated": "it needs the number of rows in Python, as in len(x) (x.size(0) works)",
    "fake tensor in the exported": "it writes to a tensor's .data",
    "data-dependent": "it reads values in Python, as `if` and BatchNorm(momentum=None) do",
}


class NotCompiled(InputError):
    """The message says why something needs the native engine."""


@dataclass(frozen=True)
class Slot:
    number: int


class OperatorCall(NamedTuple):
    """One ATen operator. `dtype` is its result's, if that is one tensor. An operator that works in
    place also puts its result in the slots that it `overwrites`."""

    result: Slot
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: np.dtype | None
    differentiable: bool
    overwrites: list[Slot]


@dataclass
class Graph:
    """Plain data. `wide` says that 32 bits would not do for it."""

    steps: list[OperatorCall] = field(default_factory=list)
    inputs: list[tuple[Slot, np.dtype]] = field(default_factory=list)
    weights: dict[str, Slot] = field(default_factory=dict)
    constants: dict[Slot, np.ndarray] = field(default_factory=dict)
    outputs: list[Slot] = field(default_factory=list)
    wide: bool = False

    def run(
        self, weights: Mapping[str, Any], inputs: Sequence[Any], draws: layers.Draws
    ) -> tuple[list[jax.Array], dict[str, jax.Array]]:
        """The outputs, and the weights afterwards. The first is NaN where PyTorch would raise."""
        values = {slot: jnp.asarray(weights[name]) for name, slot in self.weights.items()}
        values |= {slot: _cast(array, array.dtype) for slot, array in self.constants.items()}
        values |= {slot: _cast(x, t) for (slot, t), x in zip(self.inputs, inputs, strict=True)}
        conditions = []
        for result, name, args, kwargs, dtype, differentiable, overwrites in self.steps:
            args, kwargs = jax.tree.map(
                lambda x: values[x] if isinstance(x, Slot) else x, (args, kwargs)
            )
            if name in operators.PROMOTING and dtype is not None:
                args = jax.tree.map(lambda x, t=dtype: _cast(x, t) if _is_array(x) else x, args)
            if name in operators.REQUIRES:
                conditions.append(operators.REQUIRES[name](*args))
            found = _RULES[name](*[draws] * (name in layers.RANDOM), *args, **kwargs)
            found = found if differentiable else jax.lax.stop_gradient(found)
            found, *changed = found if name in layers.WRITES else [found]
            values[result] = found if dtype is None else _cast(found, dtype)
            values.update(
                zip(overwrites, changed or itertools.repeat(values[result]), strict=False)
            )
        outputs = [values[slot] for slot in self.outputs]
        for condition in conditions:
            outputs[0] = operators.poisoned(outputs[0], condition)
        return outputs, {n: values[s] for n, s in self.weights.items()}


def read(
    module: torch.nn.Module,
    function: Any,
    inputs: Sequence[torch.Tensor],
    buffers: Collection[str],
) -> Graph:
    """The graph of `function(*inputs)`, which calls `module` and gives a list of tensors. It holds
    for any number of rows. Only the `buffers` may be written to."""
    program = _exported(module, function, inputs)
    own = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
    held = {**program.constants, **program.state_dict}
    for name, tensor in (
        *module.named_parameters("inner", remove_duplicate=False),
        *module.named_buffers("inner", remove_duplicate=False),
    ):
        held[name] = tensor
    reader, slots, given = _Reader(), [], iter(inputs)
    graph = reader.graph
    for spec in program.graph_signature.input_specs:
        tensor, slot = next(given) if spec.target is None else held[spec.target], reader.new()
        if spec.target is None:
            graph.inputs.append((slot, to_numpy(tensor).dtype))
        elif id(tensor) in own:
            slot = graph.weights.setdefault(own[id(tensor)], slot)
            reader.lasting[slot] = own[id(tensor)] in buffers
        else:
            graph.constants[slot], reader.lasting[slot] = to_numpy(tensor).copy(), False
            graph.wide |= _is_large(graph.constants[slot])
        slots.append(slot)
    graph.outputs = reader.follow(program.graph_module, slots, differentiable=True)
    return graph


def _exported(module: torch.nn.Module, function: Any, inputs: Sequence[torch.Tensor]) -> Any:
    class Whole(torch.nn.Module):
        def forward(self, *columns: torch.Tensor) -> Any:
            return function(*columns)

    whole, rows = Whole(), torch.export.Dim("rows")
    whole.inner, sizes = module, (tuple({0: rows} for _ in inputs),)
    try:  # on failure PyTorch prints the graph so far
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            return torch.export.export(whole, tuple(inputs), dynamic_shapes=sizes, strict=False)
    except Exception as error:
        said = str(error).strip().partition("\n")[0][:200]
        said = next((plain for words, plain in _FAILURES.items() if words in str(error)), said)
        raise NotCompiled(f"torch.export cannot read it for every size of batch: {said}") from error


class _Reader:
    """Turns nodes into steps. JAX has no views, so it refuses a write that another tensor sees."""

    def __init__(self) -> None:
        self.graph, self._numbers = Graph(), itertools.count()
        self.lasting: dict[Slot, bool] = {}  # what outlives a call, and whether it may change
        self._bases: dict[Slot, Slot] = {}  # for each view, whose memory it has
        self._stale: set[Slot] = set()

    def new(self) -> Slot:
        return Slot(next(self._numbers))

    def follow(self, traced: Any, given: Sequence[Any], differentiable: bool) -> list[Any]:
        slots = dict(zip(traced.graph.find_nodes(op="placeholder"), given, strict=True))

        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(plain, value))
            if isinstance(value, torch.fx.Node):
                if isinstance(slots[value], Slot) and slots[value] in self._stale:
                    raise NotCompiled("it writes in place to a part or a view of a tensor")
                return slots[value]
            self.graph.wide |= type(value) is int and _is_large(value)
            return None if type(value).__module__ == "torch" else value  # a dtype or a device

        for node in traced.graph.nodes:
            name = getattr(node.target, "__name__", "").partition(".")[0]
            if node.op == "output":
                return list(plain(node.args[0]))
            if node.op != "call_function" or name.startswith(("_assert_tensor", "sym_constrain")):
                continue
            if name == "wrap_with_set_grad_enabled":
                enabled, inner, *rest = node.args
                slots[node] = self.follow(getattr(traced, inner.target), plain(rest), enabled)
            elif name == "getitem" and isinstance(slots[node.args[0]], list):
                slots[node] = slots[node.args[0]][node.args[1]]
            else:
                slots[node] = self._step(node, name, plain, differentiable)
        return []

    def _step(self, node: Any, name: str, plain: Any, differentiable: bool) -> Slot:
        schema, args = private.schema(node.target), list(node.args)
        alias = schema.returns[0].alias_info if schema and schema.returns else None
        in_place = bool(alias and alias.is_write)
        name = name.strip("_") if in_place or name.endswith("__") else name
        if name == "_assert_scalar":
            raise NotCompiled("a shape in it depends on values, as after indexing by a mask")
        if name not in _RULES or getattr(node.target, "namespace", "aten") != "aten":
            raise NotCompiled(
                f"covey has no JAX form of the operator {node.target if schema else name}"
            )
        named = {key: value for key, value in node.kwargs.items() if key not in _UNUSED}
        for argument in schema.arguments[len(args) :] if schema else ():
            if not argument.kwarg_only:
                args.append(named.pop(argument.name, argument.default_value))
        found, kwargs = plain(args), {key: plain(value) for key, value in named.items()}
        value, result, dtype = node.meta.get("val"), self.new(), None
        if isinstance(value, torch.Tensor):
            dtype = to_numpy(torch.empty(0, dtype=value.dtype)).dtype
            grows = dtype == np.int64 and name in ("mul", "pow", "prod")
            self.graph.wide |= dtype == np.float64 or grows
        written = [found[i] for i in layers.WRITES.get(name, (0,) * in_place) if found[i]]
        if name in layers.WRITES and not found[5]:  # it does not train
            written = []
        if in_place and name != "detach":
            self._write(found[0])
        elif (alias or name == "getitem") and name != "lift_fresh_copy":
            self._bases[result] = self._bases.get(found[0], found[0])
        self.graph.steps.append(
            OperatorCall(result, name, found, kwargs, dtype, differentiable, written)
        )
        return found[0] if in_place else result

    def _write(self, slot: Slot) -> None:
        base = self._bases.get(slot, slot)
        if base in self.lasting and (base != slot or not self.lasting[base]):
            raise NotCompiled("it writes in place to a weight, a constant, or a view of a buffer")
        views = {view for view, owner in self._bases.items() if owner == base}
        self._stale |= (views | {base}) - {slot}


def _is_large(value: Any) -> bool:
    """Slices end at 2**63 - 1."""
    sizes = np.abs(np.asarray(value, np.float64))
    return np.asarray(value).dtype.kind == "i" and bool(((sizes >= 2**31) & (sizes < 2**63)).any())


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array) or jax.export.is_symbolic_dim(value)


def _cast(value: Any, dtype: np.dtype) -> jax.Array:
    return jnp.asarray(value).astype(jax.dtypes.canonicalize_dtype(dtype))
