"""Checks and records what an algorithm is built from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from covey.core.errors import InputTypeError
from covey.learning.jax_model import JaxModel
from covey.learning.local_work import LocalWork
from covey.learning.model import Model
from covey.learning.optimizers import describe_optimizer


def require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise InputTypeError(
            "Expected a FunctionalModel, or the result of from_flax, from_keras or from_torch, "
            f"but got {model!r}."
        )
    for leaf in jax.tree.leaves(model.initial_weights):
        if dataclasses.is_dataclass(leaf):
            raise InputTypeError(
                f"To train weights that are held in a {type(leaf).__name__}, JAX must see inside "
                "it. Decorate the class with @jax.tree_util.register_dataclass."
            )


def require_jax_model(model: Any, algorithm: str) -> JaxModel:
    require_model(model)
    if not isinstance(model, JaxModel):
        raise InputTypeError(
            f"{algorithm} works on the clients' gradients in JAX, so it cannot train a PyTorch "
            "model. Use build_fed_avg, with any server optimiser, or write the model as a "
            "FunctionalModel, in Flax or in Keras."
        )
    return model


def describing(
    model: Model, client_optimizer: Any, server_optimizer: Any, work: LocalWork, **own: Any
) -> Callable[[], dict[str, Any]]:
    """The settings as JSON, on demand: finding them runs the model and the optimisers."""

    def describe() -> dict[str, Any]:
        trainable = model.split(model.initial_weights).trainable
        server = {"server optimizer": describe_optimizer(server_optimizer, trainable)}
        return model.describe(client_optimizer) | dataclasses.asdict(work) | server | own

    return describe
