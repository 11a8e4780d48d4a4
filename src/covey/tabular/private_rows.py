"""Chooses the settings of training that is private for each row, and builds its process.

They follow from the options and from the numbers of clients and rows, which count as public.
"""

import math
from dataclasses import dataclass

import jax
import optax

from covey import learning, privacy
from covey.core.checks import check_integer, check_number
from covey.core.errors import option, warn
from covey.data.built_ins import question
from covey.tabular import algorithms, networks
from covey.tabular.label import Amount
from covey.tabular.options import Protection, Recipe
from covey.tabular.preprocessing import Json, Preprocessing

_BATCH, _MOST_STEPS = 512, 10


@dataclass(frozen=True)
class Plan:
    """In a round a client takes `steps` steps, on each row with the chance `sampling_rate`."""

    clients: int
    clients_per_round: int
    sampling_rate: float
    steps: int
    clip_norm: float
    noise_multiplier: float
    learning_rate: float


def plan(recipe: Recipe, budget: Protection, model: Preprocessing, clients: int, rows: int) -> Plan:
    assert budget.epsilon and budget.delta
    cohort = algorithms.cohort_size(recipe.clients_per_round or clients, clients, clients)
    algorithms.warn_of_delta(budget, rows)
    if rows < 20 * clients:
        warn(
            f"With {option('protect', 'rows')} each of the {clients:,} clients adds noise of its "
            f"own, which few rows cannot outweigh. Try {option('protect', 'clients')}."
        )
    rate = min((recipe.batch_size or _BATCH) * clients / rows, 1)
    steps = math.ceil(recipe.epochs / rate) if recipe.epochs else min(round(1 / rate), _MOST_STEPS)
    noise = privacy.noise_for(
        privacy.Poisson(rate),
        epsilon=budget.epsilon,
        delta=budget.delta,
        rounds=recipe.rounds * steps,
    )
    inputs = len(model.features) + 1
    clip = math.sqrt(inputs)  # with less, the chances of a rare class come out far too low
    # Over all steps, the noise moves each weight by about `drift` times the learning rate.
    drift = noise * clip * math.sqrt(recipe.rounds * steps / cohort) * clients / (rate * rows)
    most = min(2, 8 / inputs) / (4 if isinstance(model.label, Amount) else 1)
    usual = min(most, 0.3 / drift) / (1 if recipe.model == "linear" else 4)
    return Plan(clients, cohort, rate, steps, clip, noise, recipe.learning_rate or usual)


@question("tabular.private_training")
def process(*, network: Json, plan: Json, rounds: int) -> learning.LearningProcess:
    chosen, rounds = Plan(**plan), check_integer("rounds", rounds, least=1)
    first = check_number("The learning rate", chosen.learning_rate)

    def client(round_number: jax.Array) -> optax.GradientTransformation:
        return optax.sgd(first * (1 - round_number / rounds))

    return learning.build_dp_sgd(
        networks.model(network),
        client,
        noise_multiplier=chosen.noise_multiplier,
        clip_norm=chosen.clip_norm,
        sampling_rate=chosen.sampling_rate,
        steps=check_integer("steps", chosen.steps, 1, 10**6),
    )
