"""Chooses the hyperparameters from the options and the table's size, and builds the process."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import optax

from covey import aggregators, learning, privacy
from covey.core.errors import InputError, option, warn
from covey.tabular.label import Amount
from covey.tabular.networks import Array, Layers
from covey.tabular.options import Budget, Recipe
from covey.tabular.preprocessing import Preprocessing

_ADAPTIVE = {
    "fedadam": (learning.fed_adam, 0.05),
    "fedyogi": (learning.fed_yogi, 0.05),
    "fedadagrad": (learning.fed_adagrad, 0.3),
}
_PRIVATE_CLIP = 0.1


@dataclass(frozen=True)
class Plan:
    """The hyperparameters. None depends on the number of rounds, so that a run can be extended."""

    clients: int
    clients_per_round: int
    batch_size: int
    epochs: int
    learning_rate: float
    weight_decay: float


def plan(recipe: Recipe, budget: Budget, model: Preprocessing, sizes: list[int]) -> Plan:
    """Fills in what the recipe leaves open, so that an average client takes some tens of steps."""
    if (cohort := recipe.clients_per_round or min(len(sizes), 100)) > len(sizes):
        raise InputError(
            f"{option('clients_per_round')} is {cohort}, but only {len(sizes)} clients have "
            "training rows."
        )
    if budget.delta is not None and budget.delta * len(sizes) >= 1:
        warn(
            f"With {len(sizes):,} clients, {option('delta', budget.delta)} allows for giving away "
            "some client's data whole. Make it far smaller than 1/clients."
        )
    usual = sum(sizes) / len(sizes)
    batch = recipe.batch_size or min(max(2 ** round(math.log2(usual / 16)), 8), 512)
    epochs = recipe.epochs or min(math.ceil(8 * batch / usual), 4)
    rate = 0.1
    if isinstance(model.label, Amount):  # squared errors diverge above 2 / the largest eigenvalue
        rate = min(0.05, 1 / len(model.features))
    decay = (1 if recipe.model == "linear" else 4) / sum(sizes)
    return Plan(len(sizes), cohort, batch, epochs, recipe.learning_rate or rate, decay)


def build(
    recipe: Recipe, chosen: Plan, budget: Budget, model: learning.FunctionalModel, accountant: str
) -> learning.LearningProcess:
    def rate(round_number: Array, first: float = chosen.learning_rate) -> Array:
        return first / (1 + round_number / 20)

    def matrices(layers: Layers) -> list[dict[str, bool]]:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, layers)

    def client(round_number: Array) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(5.0),
            optax.add_decayed_weights(chosen.weight_decay, matrices),
            optax.sgd(rate(round_number)),
        )

    common: dict[str, Any] = {
        "seed": recipe.seed,
        "aggregator": _aggregator(recipe, chosen, budget, accountant),
    }
    local = {"epochs": chosen.epochs, "shuffle": True, **common}
    match recipe.algorithm:
        case "fedavg":
            return learning.build_fed_avg(model, client, **local)
        case "fedprox":
            return learning.build_fed_prox(model, client, mu=0.1, **local)
        case "fedsgd":
            return learning.build_fed_sgd(
                model, lambda number: optax.chain(optax.trace(0.9), client(number)), **common
            )
        case "mime-lite":
            return learning.build_mime_lite(
                model,
                lambda number: optax.chain(optax.ema(0.9, debias=False), client(number)),
                **local,
            )
        case "scaffold":
            return learning.build_scaffold(model, rate, num_clients=chosen.clients, **local)
        case _:
            optimizer, first = _ADAPTIVE[recipe.algorithm]
            first /= 1 if recipe.model == "linear" else 5
            return learning.build_fed_avg(
                model, client, lambda number: optimizer(rate(number, first)), **local
            )


def sampling(chosen: Plan, budget: Budget) -> dict[str, Any]:
    """The arguments of `program.train` that choose the cohorts."""
    if budget.epsilon is not None:
        return {"sampling_rate": chosen.clients_per_round / chosen.clients}
    everyone = chosen.clients_per_round == chosen.clients
    return {} if everyone else {"clients_per_round": chosen.clients_per_round}


def check(recipe: Recipe, budget: Budget) -> None:
    """Refuses options that do not go together, before any file is read."""
    robust, private = recipe.aggregator != "mean", budget.epsilon is not None
    algorithm, epsilon = option("algorithm", recipe.algorithm), option("epsilon")
    if robust and private:
        raise InputError(
            f"{epsilon} needs the mean, not {option('aggregator', recipe.aggregator)}."
        )
    if recipe.algorithm == "scaffold" and (robust or private):
        raise InputError(
            f"{algorithm} needs the exact mean of the clients' updates, so it goes with neither "
            f"{option('aggregator')} nor {epsilon}. Try {option('algorithm', 'fedprox')}."
        )
    if recipe.algorithm == "fedsgd" and recipe.epochs is not None:
        raise InputError(f"{algorithm} takes no local steps. Leave out {option('epochs')}.")


def _aggregator(
    recipe: Recipe, chosen: Plan, budget: Budget, accountant: str
) -> aggregators.Aggregator:
    cohort = chosen.clients_per_round
    if budget.epsilon is not None and budget.delta is not None:
        noise = privacy.noise_for(
            privacy.Poisson(sampling(chosen, budget)["sampling_rate"]),
            epsilon=budget.epsilon,
            delta=budget.delta,
            rounds=recipe.rounds,
            accountant=accountant,
        )
        return aggregators.private_mean(
            noise_multiplier=noise, clip_norm=_PRIVATE_CLIP, clients_per_round=cohort
        )
    match recipe.aggregator:
        case "clipped":
            return aggregators.clipped(aggregators.mean(), aggregators.Quantile(0.5))
        case "median":
            return aggregators.median()
        case "trimmed-mean":
            return aggregators.trimmed_mean(0.25)
        case "krum":
            return aggregators.krum(math.ceil(cohort / 5), keep=cohort)
    return aggregators.mean()
