"""A Keras model's loss. Where it is a plain mean over rows it is taken row by row, so that short
batches can be padded. In every other case Keras computes it, for the batch as a whole."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from covey.core.errors import InputError, InputTypeError
from covey.core.user_code.freezing import Holder
from covey.learning.metrics.conventions import Order
from covey.learning.metrics.sums import one_per_example
from covey.learning.models.batches import Examples, rows_in, weighted
from covey.learning.models.keras import private
from covey.learning.trees import Tree

_MEANS = ("sum_over_batch_size", "mean", "none", None)


class KerasLoss(Holder):
    def __init__(self, model: Any, loss: Any, order: Order) -> None:
        keras = sys.modules["keras"]
        compiled = getattr(model, "loss", None) if getattr(model, "compiled", False) else None
        self._model, self._custom = model, overrides(model, "compute_loss")
        if loss is None and compiled is None and not self._custom:
            raise InputTypeError("The Keras model is not compiled with a loss. Pass `loss`.")
        if self._custom and loss is not None and _identity(loss) != _identity(compiled):
            raise InputError(
                "The model overrides compute_loss, which uses the loss that it was compiled with. "
                "Compile it with that loss, and leave `loss` out here."
            )
        self._weights = compiled and private.loss_weights(model)
        self._plain = callable(loss) and not isinstance(loss, keras.Loss)
        self._given = compiled if loss is None else loss
        self.per_example: Callable[[Tree, Tree], jax.Array] | None = None
        # These names stand for one loss or another, by the shape of the output.
        is_alias = self._given in ("crossentropy", "ce")
        named = isinstance(self._given, str) and not is_alias
        self.single = keras.losses.get(self._given) if named else self._given
        if self._plain:
            self.per_example = ordered = order.of_loss(loss)
            self._given = lambda label, output: ordered(output, label)
        elif isinstance(self.single, keras.Loss) and self.single.reduction in _MEANS:
            unreduced = copy.copy(self.single)
            unreduced.reduction = None
            self.per_example = lambda output, label: _row_means(unreduced(label, output))
            self._unreduced = lambda output, label: unreduced.call(label, output)

    def __call__(
        self,
        batch: Examples,
        output: Tree,
        masked: bool,
        variables: tuple[list[Any], list[Any]],
        penalties: list[jax.Array],
        training: bool,
    ) -> tuple[jax.Array, jax.Array | float, list[Any]]:
        """Each example's loss, the regularisation loss, and the non-trainable variables after."""
        keras, (x, y, weight), rows = sys.modules["keras"], batch, rows_in(batch.x)
        penalty, state = sum(map(jnp.sum, penalties)), variables[1]
        if self.per_example and not self._custom and not self._weights:
            if self._plain:  # it may give a value for each example, as for any model
                values = self.per_example(output, y)
                if values.ndim and values.shape not in _by_step(output) and not has_mask(values):
                    return (
                        weighted(one_per_example("The loss", values, rows), weight),
                        penalty,
                        state,
                    )
            elif not masked and self._is_mean_of_rows(output, y, weight):
                return weighted(self.per_example(output, y), weight), penalty, state
        owner = self._model if self._custom else self._compiled_apart()
        with jax.ensure_compile_time_eval():  # the loss makes its variables when it is first used
            private.build_loss(owner, y, output)
        if not self._custom:
            with keras.StatelessScope():
                return jnp.full(rows, owner.compute_loss(x, y, output, weight)), penalty, state
        with private.with_penalties(owner, penalties):
            tracked = [variable.value for variable in owner.metrics_variables]
            total, (_, state, _) = owner.stateless_compute_loss(
                *variables, tracked, x, y, output, weight, training
            )
        return jnp.full(rows, total), 0.0, state

    def _is_mean_of_rows(self, output: Tree, label: Tree, weight: Any) -> bool:
        """With `ignore_class` a loss masks its own values, and Dice has one for the whole batch."""
        if not hasattr(output, "shape") or (weight is not None and weight.ndim != 1):
            return False
        label = jax.tree.map(lambda leaf: jnp.asarray(leaf, output.dtype), label)
        values = self._unreduced(output, label)
        return jnp.shape(values)[:1] == output.shape[:1] and not has_mask(values)

    def _compiled_apart(self) -> Any:
        """A model without layers, compiled with the loss, since the user's must stay as it is."""
        with jax.ensure_compile_time_eval():
            head = sys.modules["keras"].Model()
            head.output_names = getattr(self._model, "output_names", None)
            head.compile(optimizer=None, loss=self._given, loss_weights=self._weights or None)
        return head


def overrides(model: Any, method: str) -> bool:
    found = getattr(model, method, None)
    return found is not None and not found.__module__.startswith("keras.")


def has_mask(output: Tree) -> bool:
    """Keras hands a tensor's mask to any layer that asks for it, and has no other public way."""
    masks = []

    class Peek(sys.modules["keras"].Layer):  # type: ignore[name-defined, misc]
        def call(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
            masks.append(mask)
            return x

    for leaf in jax.tree.leaves(output):
        peek = Peek(name="peek", autocast=False)
        peek.supports_masking = True
        peek(leaf)
    return any(mask is not None for mask in masks)


def _identity(loss: Any) -> Any:
    """Equal for a loss's name, its function, and its class with the default settings."""
    losses = sys.modules["keras"].losses
    loss = losses.get(loss) if isinstance(loss, str) else loss
    is_default = (
        type(loss).__name__ in vars(losses)
        and hasattr(loss, "fn")
        and loss.get_config() == type(loss)().get_config()
    )
    if hasattr(loss, "get_config") and not is_default:
        return type(loss), loss.get_config()
    return loss.fn if is_default else loss


def _by_step(output: Tree) -> list[tuple[int, ...]]:
    """The shapes of a loss that has a value for each step or element of each example."""
    shape = getattr(output, "shape", ())
    return [each for each in (shape, shape[:-1]) if each[1:] not in ((), (1,))]


def _row_means(values: jax.Array) -> jax.Array:
    return values.mean(tuple(range(1, values.ndim)))
