"""From the flags and the table's size to a learning process."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from covey import aggregators, learning, privacy
from covey.cli.options import Aggregator, Algorithm, Budget, Model, Recipe
from covey.cli.tabular.label import Amount
from covey.cli.tabular.table_model import TableModel
from covey.core.errors import InputError

_ADAPTIVE = {
    Algorithm.FEDADAM: (learning.fed_adam, 0.05),
    Algorithm.FEDYOGI: (learning.fed_yogi, 0.05),
    Algorithm.FEDADAGRAD: (learning.fed_adagrad, 0.3),
}
_PRIVATE_CLIP = 0.1


@dataclass(frozen=True)
class Plan:
    """The recipe's open choices, made. None depends on the rounds, so that a run can go on."""

    clients: int
    clients_per_round: int
    batch_size: int
    epochs: int
    learning_rate: float
    weight_decay: float


def plan(recipe: Recipe, model: TableModel, sizes: list[int]) -> Plan:
    """A client of the usual size gets some tens of steps in a round, however large that is."""
    if (cohort := recipe.clients_per_round or min(len(sizes), 100)) > len(sizes):
        raise InputError(
            f"--clients-per-round is {cohort}, but only {len(sizes)} clients have training rows."
        )
    usual = sum(sizes) / len(sizes)
    batch = recipe.batch_size or min(max(2 ** round(math.log2(usual / 16)), 8), 512)
    epochs = recipe.epochs or min(math.ceil(8 * batch / usual), 4)
    rate = 0.1
    if isinstance(model.label, Amount):  # squared errors diverge above 2 / the largest eigenvalue
        rate = min(0.05, 1 / len(model.features))
    decay = (1 if recipe.model is Model.LINEAR else 4) / sum(sizes)
    return Plan(len(sizes), cohort, batch, epochs, recipe.learning_rate or rate, decay)


def build(
    recipe: Recipe, chosen: Plan, budget: Budget, model: learning.FunctionalModel
) -> learning.LearningProcess:
    def rate(round_number: Any, first: float = chosen.learning_rate) -> Any:
        return first / (1 + round_number / 20)

    def client(round_number: Any) -> Any:
        return optax.chain(
            optax.clip_by_global_norm(5.0),
            optax.add_decayed_weights(chosen.weight_decay, _matrices),
            optax.sgd(rate(round_number)),
        )

    common: dict[str, Any] = {
        "seed": recipe.seed,
        "aggregator": _aggregator(recipe, chosen, budget),
    }
    local = {"epochs": chosen.epochs, "shuffle": True, **common}
    match recipe.algorithm:
        case Algorithm.FEDAVG:
            return learning.build_fed_avg(model, client, **local)
        case Algorithm.FEDPROX:
            return learning.build_fed_prox(model, client, mu=0.1, **local)
        case Algorithm.FEDSGD:
            return learning.build_fed_sgd(
                model, lambda number: optax.chain(optax.trace(0.9), client(number)), **common
            )
        case Algorithm.MIME_LITE:
            return learning.build_mime_lite(
                model,
                lambda number: optax.chain(optax.ema(0.9, debias=False), client(number)),
                **local,
            )
        case Algorithm.SCAFFOLD:
            return learning.build_scaffold(model, rate, num_clients=chosen.clients, **local)
        case _:
            optimizer, first = _ADAPTIVE[recipe.algorithm]
            first /= 1 if recipe.model is Model.LINEAR else 5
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
    """Refuses flags that do not go together, before any file is read."""
    robust, private = recipe.aggregator is not Aggregator.MEAN, budget.epsilon is not None
    if robust and private:
        raise InputError(f"--epsilon needs the mean, not --aggregator {recipe.aggregator}.")
    if recipe.algorithm is Algorithm.SCAFFOLD and (robust or private):
        raise InputError(
            "--algorithm scaffold needs the exact mean of the clients' updates, so it goes with "
            "neither --aggregator nor --epsilon. Try --algorithm fedprox."
        )
    if recipe.algorithm is Algorithm.FEDSGD and recipe.epochs is not None:
        raise InputError("--algorithm fedsgd takes no local steps. Leave out --epochs.")


def _aggregator(recipe: Recipe, chosen: Plan, budget: Budget) -> aggregators.Aggregator:
    cohort = chosen.clients_per_round
    if budget.epsilon is not None and budget.delta is not None:
        noise = privacy.noise_for(
            privacy.Poisson(sampling(chosen, budget)["sampling_rate"]),
            epsilon=budget.epsilon,
            delta=budget.delta,
            rounds=recipe.rounds,
        )
        return aggregators.private_mean(
            noise_multiplier=noise, clip_norm=_PRIVATE_CLIP, clients_per_round=cohort
        )
    match recipe.aggregator:
        case Aggregator.CLIPPED:
            return aggregators.clipped(aggregators.mean(), aggregators.Quantile(0.5))
        case Aggregator.MEDIAN:
            return aggregators.median()
        case Aggregator.TRIMMED_MEAN:
            return aggregators.trimmed_mean(0.25)
        case Aggregator.KRUM:
            return aggregators.krum(math.ceil(cohort / 5), keep=cohort)
    return aggregators.mean()


def _matrices(layers: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.ndim(leaf) > 1, layers)
