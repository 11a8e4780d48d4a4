"""Flax NNX modules as models."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.checks import require
from covey.core.errors import InputTypeError, warn
from covey.learning.metrics.conventions import Order, takes_probabilities
from covey.learning.metrics.sums import MetricSet
from covey.learning.models.adapted import AdaptedJaxModel, Called
from covey.learning.models.base import ModelWeights
from covey.learning.models.batches import Examples, call_with, row_losses
from covey.learning.trees import Array, Tree

# The names of the arguments and attributes by which a module learns its mode.
_TRAINS, _INFERS = ("train", "training", "is_training"), ("deterministic", "use_running_average")


def from_flax(
    module: Any,
    *,
    loss: Callable[[Any, Any], Any],
    input_spec: Any,
    metrics: Mapping[str, Any] | None = None,
    trainable: Any = None,
    label_first: bool | None = None,
) -> "FlaxModel":
    """Adapts an `nnx.Module` that is called as `module(x)`. The module is left as it is.

    `trainable` is an NNX filter that picks among the `nnx.Param`s, by default all; the others are
    frozen. A layer that is in inference mode stays so. `loss` may also give the batch's mean. The
    remaining arguments are those of `FunctionalModel`. To put trained weights back,
    call `model.assign_weights(module, weights)`.
    """
    if not isinstance(module, _nnx().Module):
        raise InputTypeError(f"from_flax takes an instance of flax.nnx.Module, not {module!r}.")
    return FlaxModel(module, loss, input_spec, metrics, trainable, Order(label_first))


class FlaxModel(AdaptedJaxModel):
    def __init__(
        self, module: Any, loss: Any, input_spec: Any, metrics: Any, chosen: Any, order: Order
    ) -> None:
        nnx = _nnx()
        module = nnx.clone(module)
        wanted = nnx.Param if chosen is None else nnx.All(nnx.Param, chosen)
        trainable, frozen, random, rest = nnx.state(module, wanted, nnx.Param, nnx.RngState, ...)
        self._graphs = _graphs_by_mode(module)
        self._names = jax.tree.map_with_path(lambda path, _: _name(path), nnx.state(module))
        self._streams = {name: (x.shape, _is_key(x)) for name, x in _named(random).items()}
        self._changeable = list(_named(rest))
        self._signature, self.loss = inspect.signature(module.__call__), order.of_loss(loss)
        weights = ModelWeights(_named(trainable), _named(rest) | _named(frozen))
        super().__init__(weights, input_spec, MetricSet(metrics, takes_probabilities(loss), order))
        self._keep("_graphs")

    def call(
        self, values: dict[str, Array], batch: Examples, key: jax.Array, training: bool | None
    ) -> Called:
        nnx = _nnx()
        values = dict[str, Any](values)
        for number, (name, (shape, is_key)) in enumerate(self._streams.items(), 1):
            keys = jax.random.split(jax.random.fold_in(key, number), shape)
            values[name] = keys if is_key else jnp.zeros(shape, jnp.uint32)
        state = jax.tree.map(values.__getitem__, self._names)
        module = nnx.merge(self._graphs[training], state, copy=True)
        asked, trains = self._signature.parameters, training is not False
        extra: dict[str, Any] = {name: trains for name in _TRAINS if name in asked}
        # Flax's own layers take these too, but default to None and then go by their attribute.
        extra |= {n: not trains for n in _INFERS if n in asked and asked[n].default is not None}
        if "rngs" in asked:
            extra["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        output = call_with(module, self._signature, batch.x, **extra)
        after = _named(nnx.state(module))
        losses = row_losses(self.loss(output, batch.y), batch)
        return Called(losses, output, {name: after[name] for name in self._changeable})

    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]:
        return {name: jnp.shape(value) for name, value in _named(_weights_in(target)).items()}

    def _assign(self, target: Any, values: Mapping[str, Any]) -> None:
        def value_at(path: Any, _: Any) -> Any:
            return jnp.asarray(values[_name(path)])

        _nnx().update(target, jax.tree.map_with_path(value_at, _weights_in(target)))


def _graphs_by_mode(module: Any) -> dict[bool | None, Any]:
    """The module in evaluation, in training as its user set it, and with every layer training."""
    nnx = _nnx()
    layers = [layer for _, layer in nnx.iter_graph(module) if isinstance(layer, nnx.Module)]
    flags = [(layer, name) for layer in layers for name in _INFERS if name in vars(layer)]
    inferring = [(layer, name) for layer, name in flags if getattr(layer, name) is True]
    if len(inferring) == len(flags) > 0:
        warn(
            "Every dropout and normalisation layer is in inference mode, and will train that way. "
            "If that is only left from module.eval(), call module.train() first."
        )
    graphs: dict[bool | None, Any] = {}
    for mode, switch in ((False, module.eval), (None, module.train)):
        switch()
        graphs[mode] = nnx.graphdef(module)
    for layer, name in inferring:
        setattr(layer, name, True)
    return graphs | {True: nnx.graphdef(module)}


def _nnx() -> Any:
    return require("flax.nnx", extra="flax")


def _weights_in(module: Any) -> Any:
    nnx = _nnx()
    return nnx.state(module, nnx.Not(nnx.RngState))


def _named(state: Tree) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _name(path: Any) -> str:
    """The path of attributes, without the step into the variable at its end."""
    steps = path[:-1] if isinstance(path[-1], jax.tree_util.GetAttrKey) else path
    return jax.tree_util.keystr(steps, simple=True, separator=".")


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
