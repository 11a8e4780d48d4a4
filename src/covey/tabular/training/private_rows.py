"""Chooses the settings of training that is private for each row, and builds its process.

They follow from the options and from the numbers of clients and rows, which count as public.
"""

import math
from dataclasses import dataclass
from typing import Self

import jax
import optax

from covey import learning, privacy
from covey.core.checks import check_integer, check_number
from covey.core.errors import Refusal, option, warn
from covey.queries import Routine
from covey.tabular.inputs.label import Amount
from covey.tabular.inputs.preprocessing import Json, Preprocessing
from covey.tabular.options import Protection, Recipe
from covey.tabular.training import algorithms
from covey.tabular.training.networks import OfNetwork

_BATCH, _MOST_STEPS = 512, 10


@dataclass(frozen=True)
class Hyperparameters:
    """In a round a client takes `steps` steps, on each row with the chance `sampling_rate`."""

    clients: int
    clients_per_round: int
    sampling_rate: float
    steps: int
    clip_norm: float
    noise_multiplier: float
    learning_rate: float


def choose(
    recipe: Recipe, budget: Protection, model: Preprocessing, clients: int, rows: int
) -> Hyperparameters:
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
    return Hyperparameters(clients, cohort, rate, steps, clip, noise, recipe.learning_rate or usual)


@dataclass(frozen=True, kw_only=True)
class PrivateRound(OfNetwork, Routine):
    """One of so many rounds as it has `times`, which together keep within `epsilon` and `delta`."""

    sends = "Updates of the model with the site's own noise, in each round"
    learned = ("label", "inputs", "chosen")
    epsilon: float
    delta: float
    given: Json
    chosen: Hyperparameters | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        algorithms.check_chosen(self.chosen, self.given)

    @classmethod
    def from_settings(cls, settings: Json) -> Self:
        """At a site, which works out for itself whether the noise is enough."""
        routine = super().from_settings(settings)
        if routine.chosen is not None:
            spent = privacy.epsilon(
                noise_multiplier=routine.chosen.noise_multiplier,
                sampling_rate=routine.chosen.sampling_rate,
                rounds=routine.times * routine.chosen.steps,
                delta=routine.delta,
                accountant="pld",
            )
            if spent > routine.epsilon * (1 + 1e-6):
                raise Refusal(f"The noise is too little for an epsilon of {routine.epsilon:g}.")
        return routine

    def define(self) -> learning.LearningProcess:
        if self.chosen is None:
            raise Refusal("The training has no hyperparameters.")
        return _process(self.model(), self.chosen, check_integer("rounds", self.times, least=1))


def _process(
    model: learning.FunctionalModel, chosen: Hyperparameters, rounds: int
) -> learning.LearningProcess:
    first = check_number("The learning rate", chosen.learning_rate)

    def client(round_number: jax.Array) -> optax.GradientTransformation:
        return optax.sgd(first * (1 - round_number / rounds))

    return learning.build_dp_sgd(
        model,
        client,
        noise_multiplier=chosen.noise_multiplier,
        clip_norm=chosen.clip_norm,
        sampling_rate=chosen.sampling_rate,
        steps=check_integer("steps", chosen.steps, 1, 10**6),
    )
