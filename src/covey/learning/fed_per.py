"""FedPer (Arivazhagan et al., "Federated Learning with Personalization Layers", 2019).

FedAvg on the base layers. A client trains its personal layers along with them, keeps those from
round to round, and never sends them. With the BatchNorm layers as the personal ones it is FedBN
(Li et al., 2021).
"""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from covey.aggregators import Aggregator
from covey.core import structs
from covey.core.errors import InputError
from covey.learning.local_work import LocalWork
from covey.learning.model import ClientResult, Model, Parts, Received
from covey.learning.optimizers import or_plain_step
from covey.learning.process import LearningProcess
from covey.learning.rounds import Algorithm, build_process
from covey.learning.server import descending
from covey.learning.settings import describing, require_model
from covey.learning.trees import select


class Personal(NamedTuple):
    """A client's own layers, by name. Until it has `trained`, it uses the server's."""

    trained: Any
    trainable: Any
    buffers: Any


def build_fed_per(
    model: Model,
    client_optimizer: Any,
    server_optimizer: Any = None,
    *,
    local: str | Sequence[str],
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: str = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedAvg with layers that stay at the clients. The other options are FedAvg's.

    `local` names them by their path in the weights, such as "head" or "layers.2.bias"; `*` stands
    for any text. `process.get_model_weights(state, client_id=...)` gives a client's whole model.
    """
    require_model(model)
    work, server_optimizer = (
        LocalWork(epochs, steps, shuffle, seed),
        or_plain_step(server_optimizer),
    )
    patterns = [local] if isinstance(local, str) else list(local)
    base, train = _BaseLayers(model, patterns), model.training(client_optimizer, work)

    def train_with_own_layers(received: Received, data: Any, kept: Personal) -> ClientResult:
        own = select(kept.trained, kept, received.weights.frozen[0])
        result = train(received._replace(weights=base.whole(received.weights, own)), data)
        update, own_update = base.trainable.split(result.update)
        buffers, own_buffers = base.buffers.split(result.buffers)
        own = Personal(True, jax.tree.map(jnp.add, own.trainable, own_update), own_buffers)
        return result._replace(update=update, buffers=buffers, kept=own)

    def client_weights_of(state: Any, kept: Personal) -> Any:
        own = kept if kept.trained else state.weights.frozen[0]
        return model.join(base.whole(state.weights, own))

    algorithm = Algorithm(
        "fed_per",
        base,
        client=train_with_own_layers,
        server=descending(server_optimizer),
        describe=describing(model, client_optimizer, server_optimizer, work, local=patterns),
        client_state=base.split(model.initial_weights).frozen[0],
    )
    process = build_process(algorithm, aggregator, weighting, client_results)
    return dataclasses.replace(process, client_weights_of=client_weights_of)


class _BaseLayers:
    """A model as the server sees it: its copy of the personal layers is frozen."""

    def __init__(self, model: Model, patterns: list[str]) -> None:
        self.model, self.finalize_metrics = model, model.finalize_metrics
        self.initial_weights, self.input_spec = model.initial_weights, model.input_spec
        parts = model.split(model.initial_weights)
        self.trainable = _Division(parts.trainable, patterns)
        self.buffers = _Division(parts.buffers, patterns)
        names = self.trainable.names + self.buffers.names
        for pattern in patterns or [""]:
            if not any(_matches(name, pattern) for name in names):
                raise InputError(f"`local` names {pattern!r}, but the weights are {names}.")
        if len(self.trainable.local) == len(self.trainable.names):
            raise InputError("`local` names every trainable weight. Leave some to be shared.")

    def split(self, weights: Any) -> Parts:
        parts = self.model.split(weights)
        trainable, own_trainable = self.trainable.split(parts.trainable)
        buffers, own_buffers = self.buffers.split(parts.buffers)
        return Parts(
            trainable, buffers, (Personal(False, own_trainable, own_buffers), parts.frozen)
        )

    def join(self, parts: Parts) -> Any:
        return self.model.join(self.whole(parts, parts.frozen[0]))

    def whole(self, base: Parts, own: Personal) -> Parts:
        trainable = self.trainable.join(base.trainable, own.trainable)
        return Parts(trainable, self.buffers.join(base.buffers, own.buffers), base.frozen[1])


class _Division:
    """Divides trees like `example` into two dicts by path: the shared leaves and the local."""

    def __init__(self, example: Any, patterns: list[str]) -> None:
        self.outline = structs.outline(example)
        self.names = structs.paths(self.outline)
        self.local = {name for name in self.names if any(_matches(name, p) for p in patterns)}
        if len(set(self.names)) < len(self.names):
            raise InputError(f"Two weights have the same path among {self.names}. Rename one.")

    def split(self, tree: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        named = list(zip(self.names, structs.leaves_of(tree, self.outline), strict=True))
        shared = {name: leaf for name, leaf in named if name not in self.local}
        return shared, {name: leaf for name, leaf in named if name in self.local}

    def join(self, shared: dict[str, Any], local: dict[str, Any]) -> Any:
        return structs.build(map((shared | local).get, self.names), self.outline)


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[./]*")
