"""Federated averaging (McMahan et al., 2017), with an optimiser at the server (Reddi et al., 2021).

Each client trains from the server's weights and sends the change. The server takes the mean
change, negated, as a gradient.
"""

from typing import Any

from covey.aggregators import Aggregator
from covey.learning.local_work import LocalWork
from covey.learning.model import Model
from covey.learning.optimizers import or_plain_step
from covey.learning.process import LearningProcess
from covey.learning.rounds import Algorithm, build_process
from covey.learning.server import descending
from covey.learning.settings import describing, require_model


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
    require_model(model)
    work, server_optimizer = (
        LocalWork(epochs, steps, shuffle, seed),
        or_plain_step(server_optimizer),
    )
    algorithm = Algorithm(
        "fed_avg",
        model,
        client=model.training(client_optimizer, work),
        server=descending(server_optimizer),
        describe=describing(model, client_optimizer, server_optimizer, work),
    )
    return build_process(algorithm, aggregator, weighting, client_results)
