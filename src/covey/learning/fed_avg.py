"""Federated averaging (McMahan et al., 2017), with an optimiser at the server (Reddi et al., 2021).

Each client trains from the server's weights and sends the change. The server takes the mean
change, negated, as a gradient.
"""

import dataclasses
from typing import Any

import optax

from covey.aggregators import Aggregator
from covey.learning.local_work import LocalWork
from covey.learning.model import Model
from covey.learning.optimizers import describe_optimizer
from covey.learning.process import LearningProcess
from covey.learning.rounds import build_process, descending


def build_fed_avg(
    model: Model,
    client_optimizer: Any,
    server_optimizer: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    aggregator: Aggregator | None = None,
    weighting: str = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedAvg. Either optimiser may be a function of the round number, counted from 0.

    The server's is `optax.sgd(1.0)` unless given, which makes the new weights the clients' mean.
    Clients train for `epochs` passes (one by default) or for `steps` batches. `weighting` is
    "examples" or "uniform". With `client_results`, `metrics["clients"]` lists each client's own
    metrics and update.
    """
    if not isinstance(model, Model):
        raise TypeError(f"Expected a FunctionalModel, or an adapted model, but got {model!r}.")
    work = LocalWork(epochs, steps, shuffle, seed)
    server_optimizer = server_optimizer or optax.sgd(1.0)
    trainable = model.split(model.initial_weights).trainable
    return build_process(
        "fed_avg",
        model,
        model.training(client_optimizer, work),
        descending(server_optimizer),
        describe=lambda: {
            **model.describe(client_optimizer),
            **dataclasses.asdict(work),
            "server optimizer": describe_optimizer(server_optimizer, trainable),
        },
        aggregator=aggregator,
        weighting=weighting,
        client_results=client_results,
    )
