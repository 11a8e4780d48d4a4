"""Flax NNX modules as models."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.checks import require
from covey.core.errors import InputTypeError
from covey.learning.models.adapted import AdaptedJaxModel
from covey.learning.models.base import ModelWeights
from covey.learning.trees import Tree


def from_flax(
    module: Any,
    *,
    loss: Callable[[Any, Any], Any],
    input_spec: Any,
    metrics: Mapping[str, Any] | None = None,
    trainable: Any = None,
) -> "FlaxModel":
    """Adapts an `nnx.Module` that is called as `module(x)`. The module is left as it is.

    `trainable` is an NNX filter that picks among the `nnx.Param`s, by default all; the others are
    frozen. The remaining arguments are those of `FunctionalModel`. To put trained weights back,
    call `model.assign_weights(module, weights)`.
    """
    if not isinstance(module, _nnx().Module):
        raise InputTypeError(f"from_flax takes an instance of flax.nnx.Module, not {module!r}.")
    return FlaxModel(module, loss, input_spec, metrics, trainable)


class FlaxModel(AdaptedJaxModel):
    def __init__(self, module: Any, loss: Any, input_spec: Any, metrics: Any, chosen: Any) -> None:
        nnx = _nnx()
        module = nnx.clone(module)
        wanted = nnx.Param if chosen is None else nnx.All(nnx.Param, chosen)
        trainable, frozen, random, rest = nnx.state(module, wanted, nnx.Param, nnx.RngState, ...)
        self._graphs = {}
        for training, switch in ((False, module.eval), (True, module.train)):
            switch()
            self._graphs[training] = nnx.graphdef(module)
        self._names = jax.tree.map_with_path(lambda path, _: _name(path), nnx.state(module))
        self._streams = {name: (x.shape, _is_key(x)) for name, x in _named(random).items()}
        self._changeable = list(_named(rest))
        self._takes_rngs = "rngs" in inspect.signature(module.__call__).parameters
        weights = ModelWeights(_named(trainable), _named(rest) | _named(frozen))
        super().__init__(weights, loss, input_spec, metrics)

    def call(
        self, values: dict[str, Any], x: Tree, key: jax.Array, training: bool
    ) -> tuple[Any, Any, Any]:
        nnx = _nnx()
        values = dict(values)
        for number, (name, (shape, is_key)) in enumerate(self._streams.items(), 1):
            keys = jax.random.split(jax.random.fold_in(key, number), shape)
            values[name] = keys if is_key else jnp.zeros(shape, jnp.uint32)
        state = jax.tree.map(values.__getitem__, self._names)
        module = nnx.merge(self._graphs[training], state, copy=True)
        extra = {"rngs": nnx.Rngs(jax.random.fold_in(key, 0))} if self._takes_rngs else {}
        output = module(x, **extra)
        after = _named(nnx.state(module))
        return output, {name: after[name] for name in self._changeable}, 0.0

    def _shapes_in(self, target: Any) -> dict[str, tuple[int, ...]]:
        return {name: jnp.shape(value) for name, value in _named(_weights_in(target)).items()}

    def _assign(self, target: Any, values: Mapping[str, Any]) -> None:
        def value_at(path: Any, _: Any) -> Any:
            return jnp.asarray(values[_name(path)])

        _nnx().update(target, jax.tree.map_with_path(value_at, _weights_in(target)))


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
