"""All that covey takes from Keras's private names. One that is renamed costs only a feature."""

import contextlib
from collections.abc import Iterator
from typing import Any

from covey.core.errors import InputError
from covey.learning.trees import Tree


def loss_weights(model: Any) -> Any:
    """What a compiled model was given as `loss_weights`."""
    try:
        return model._compile_loss._user_loss_weights
    except AttributeError:  # the public way serialises the loss too, and warns of a lambda
        return model.get_compile_config()["loss_weights"]


def build_loss(model: Any, label: Tree, output: Tree) -> None:
    """Has the compiled loss make its variables now. Otherwise it does when it is first used."""
    loss = getattr(model, "_compile_loss", None)
    if loss and not loss.built:
        loss.build(label, output)


@contextlib.contextmanager
def with_penalties(model: Any, penalties: list[Any]) -> Iterator[None]:
    """Within it, `model.losses` are the `penalties`, as in Keras's own step."""
    if penalties and not hasattr(model, "_losses_override"):
        raise InputError(
            "With this version of Keras, covey cannot hand regularisers to your own compute_loss. "
            "Upgrade covey, or compile the model with a loss and leave compute_loss as it is."
        )
    model._losses_override = list(penalties)
    try:
        yield
    finally:
        model._losses_override = []
