"""DP-SGD (Abadi et al., "Deep learning with differential privacy", 2016) at each client, and
federated averaging of the results. Each row is protected, even against the server."""

from covey import InputError
from covey.aggregators import Aggregator
from covey.learning.kit import (
    Client,
    LearningProcess,
    Model,
    Optimizer,
    Weighting,
    build_algorithm,
    private_rows,
)


def build_dp_sgd(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    noise_multiplier: float,
    clip_norm: float,
    sampling_rate: float,
    steps: int,
    seed: int | None = None,
    aggregator: Aggregator | None = None,
    weighting: Weighting = "examples",
    client_results: bool = False,
) -> LearningProcess:
    """Builds FedAvg with differential privacy for each row.

    In each of a round's `steps`, a client takes each of its rows with the chance `sampling_rate`,
    however they are batched. It clips each row's gradient to an L2 norm of `clip_norm`, adds noise
    of deviation `noise_multiplier * clip_norm` to their sum, and divides by the expected number of
    rows. A row whose gradient is not finite adds nothing. The number of a client's rows is taken
    to be public, and is the only training metric.

    For the noise that spends a given epsilon, call `privacy.noise_for(privacy.Poisson(
    sampling_rate), epsilon=..., delta=..., rounds=rounds * steps)`. A `seed` makes the samples and
    the noise repeat, for experiments; real sites refuse it. The other options are FedAvg's.
    """
    if getattr(aggregator, "mechanism", None) is not None:
        raise InputError(
            "A run is accounted for one unit of privacy. For rows, leave the private aggregator "
            "out. For whole clients, give it to build_fed_avg."
        )
    private = private_rows(
        model,
        noise_multiplier=noise_multiplier,
        clip_norm=clip_norm,
        sampling_rate=sampling_rate,
        steps=steps,
        seed=seed,
    )
    return build_algorithm(
        "dp_sgd",
        private,
        Client.train,
        workload=lambda rows, _: steps * sampling_rate * rows,
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        steps=steps,
        aggregator=aggregator,
        weighting=weighting,
        client_results=client_results,
    )
