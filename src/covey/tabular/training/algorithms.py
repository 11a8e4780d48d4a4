"""Chooses the hyperparameters from the options and the table's size, and builds the process."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import optax

from covey import aggregators, learning, privacy
from covey.core.checks import check_number
from covey.core.errors import InputError, Refusal, option, warn
from covey.data import ClientData
from covey.queries import Policy, Routine
from covey.tabular.inputs.counting import Counts
from covey.tabular.inputs.features import Category
from covey.tabular.inputs.label import Amount
from covey.tabular.inputs.preprocessing import Json, Preprocessing
from covey.tabular.options import Protection, Recipe
from covey.tabular.training import trees
from covey.tabular.training.networks import Array, Layers, OfNetwork

_ADAPTIVE = {
    "fedadam": (learning.fed_adam, 0.05),
    "fedyogi": (learning.fed_yogi, 0.05),
    "fedadagrad": (learning.fed_adagrad, 0.3),
}
_PRIVATE_CLIP = 0.1
IN_THE_CLEAR = ("median", "trimmed-mean", "krum")


@dataclass(frozen=True)
class Hyperparameters:
    """None of them depends on the number of rounds, so that a run can be extended."""

    clients: int
    clients_per_round: int
    batch_size: int
    epochs: int
    learning_rate: float
    weight_decay: float


def choose(
    recipe: Recipe, budget: Protection, model: Preprocessing, clients: int, holders: int, rows: int
) -> Hyperparameters:
    """Fills in what the recipe leaves open, so that an average client takes some tens of steps.
    Of the `clients`, only `holders` have any of the `rows`."""
    cohort = cohort_size(recipe.clients_per_round or min(clients, 100), clients, holders)
    warn_of_delta(budget, clients)
    usual = rows / holders
    batch = recipe.batch_size or min(max(2 ** round(math.log2(usual / 16)), 8), 512)
    epochs = recipe.epochs or min(math.ceil(8 * batch / usual), 4)
    rate = 0.1
    if isinstance(model.label, Amount):  # squared errors diverge above 2 / the largest eigenvalue
        rate = min(0.05, 1 / len(model.features))
    decay = (1 if recipe.model == "linear" else 4) / rows
    return Hyperparameters(clients, cohort, batch, epochs, recipe.learning_rate or rate, decay)


def cohort_size(wanted: int, clients: int, holders: int) -> int:
    if wanted > clients:
        raise InputError(
            f"{option('clients_per_round')} is {wanted}, but only {holders} clients have "
            "training rows."
        )
    return wanted


def warn_of_delta(budget: Protection, protected: int) -> None:
    if budget.delta is not None and budget.delta * protected >= 1:
        unit = budget.protect
        warn(
            f"With {protected:,} {unit}, {option('delta', budget.delta)} allows for giving away "
            f"some {unit[:-1]}'s data whole. Make it far smaller than 1/{unit}."
        )


def boosting(
    recipe: Recipe,
    model: Preprocessing,
    counts: Counts,
    examples: ClientData,
    gradients: trees.Gradients,
) -> trees.Boosting:
    """Trees start from the classes' shares, and grow deeper the more rows there are."""
    logs = [math.log(count + 0.5) for count in counts.classes.values()] or [0.0]
    least = counts.policy.min_rows
    if least and model.flags.get("by_person"):
        least = counts.policy.least_rows(counts.labelled)
    return trees.Boosting(
        element=str(examples.element_type),
        classes=len(counts.classes),
        start=[logs[1] - logs[0]] if len(logs) == 2 else logs,
        widths=[feature.bins for feature in model.features],
        unordered=[at for at, f in enumerate(model.features) if isinstance(f, Category)],
        depth=recipe.depth or min(max(round(math.log2(counts.rows / 40)), 3), 8),
        learning_rate=recipe.learning_rate or 0.3,
        least=least,
    ).asking(gradients)


def noise_for(
    recipe: Recipe, chosen: Hyperparameters, budget: Protection, accountant: str
) -> float | None:
    if budget.epsilon is None or budget.delta is None:
        return None
    return privacy.noise_for(
        privacy.Poisson(chosen.clients_per_round / chosen.clients),
        epsilon=budget.epsilon,
        delta=budget.delta,
        rounds=recipe.rounds,
        accountant=accountant,
    )


def check_chosen(chosen: Any, given: Json) -> None:
    """Refuses hyperparameters that differ from the options that were `given`."""
    for name, value in given.items():
        if value is not None and getattr(chosen, name, value) != value:
            raise Refusal(f"The training's {name} is not the {value} of its settings.")


@dataclass(frozen=True, kw_only=True)
class TrainingRound(OfNetwork, Routine):
    """`given` has the options that the `chosen` hyperparameters must keep."""

    sends = "Updates of the model, in each round"
    learned = ("label", "inputs", "chosen", "noise")
    algorithm: str
    aggregator: str
    is_private: bool
    given: Json
    chosen: Hyperparameters | None = None
    noise: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_chosen(self.chosen, self.given)
        if self.chosen is not None and self.is_private != bool(self.noise):
            raise Refusal("The training's noise does not fit its settings.")

    def define(self) -> learning.LearningProcess:
        if self.chosen is None:
            raise Refusal("The training has no hyperparameters.")
        check_number("The weight decay", self.chosen.weight_decay)
        names = ("clients_per_round", "epochs", "learning_rate")
        options = {name: getattr(self.chosen, name) for name in names}
        options |= {"model": self.kind, "algorithm": self.algorithm, "aggregator": self.aggregator}
        recipe = Recipe(self.outcome, seed=self.seed, **options)  # which checks them
        return _process(self.model(), recipe, self.chosen, self.noise)


@dataclass(frozen=True, kw_only=True)
class UnmaskedRound(TrainingRound):
    sends = "The site's own update of the model, in each round and without a mask"
    clear = "updates"


def _process(
    model: learning.FunctionalModel, recipe: Recipe, chosen: Hyperparameters, noise: float | None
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
        "aggregator": _aggregator(recipe.aggregator, chosen.clients_per_round, noise),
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


def sampling(chosen: Any, budget: Protection, clients: int) -> dict[str, Any]:
    """The arguments of `program.train` that choose the cohorts from so many clients."""
    if budget.epsilon is not None and budget.protect == "clients":
        return {"sampling_rate": chosen.clients_per_round / chosen.clients}
    everyone = chosen.clients_per_round >= clients
    return {} if everyone else {"clients_per_round": chosen.clients_per_round}


def check(recipe: Recipe, budget: Protection) -> None:
    """Refuses options that do not go together, before any file is read."""
    robust, private = recipe.aggregator != "mean", budget.epsilon is not None
    algorithm, epsilon = option("algorithm", recipe.algorithm), option("epsilon")
    of_steps = ("clients_per_round", "epochs", "batch_size", "algorithm", "aggregator")
    unused = of_steps if recipe.model == "trees" else ("depth",)
    given = [name for name in unused if getattr(recipe, name) != getattr(Recipe, name)]
    if private and recipe.model == "trees":
        given.append("epsilon")
    if given:
        raise InputError(f"{option('model', recipe.model)} does not go with {option(given[0])}.")
    if budget.protect == "rows" and recipe.algorithm != Recipe.algorithm:
        raise InputError(f"{option('protect', 'rows')} trains by DP-SGD. Leave out {algorithm}.")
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


def check_policy(recipe: Recipe, leave_one_out: bool, policy: Policy) -> None:
    """Refuses what needs the sites' updates in the clear, unless the policy allows that."""
    if policy.allows_clear("updates"):
        return
    if recipe.aggregator in IN_THE_CLEAR:
        raise Refusal(
            f"{option('aggregator', recipe.aggregator)} needs each site's update in the clear, and "
            f"the study does not allow 'updates'. Use {option('aggregator', 'clipped')}."
        )
    if leave_one_out:
        raise Refusal(
            f"{option('leave_one_out').rstrip('=')} needs a study that allows 'updates': totals "
            "with and without a site show that site's own. Make it with --clear updates."
        )


def check_quorum(recipe: Recipe, budget: Protection, sites: int, quorum: int) -> None:
    cohort = recipe.clients_per_round
    is_sampled = budget.epsilon is not None and budget.protect == "clients"
    if cohort is not None and cohort < (sites if is_sampled else quorum):
        raise Refusal(
            f"With {option('clients_per_round', cohort)}, a round could have fewer sites than the "
            f"study's quorum of {quorum}. Leave it out."
        )


def _aggregator(name: str, cohort: int, noise: float | None) -> aggregators.Aggregator:
    if noise is not None:
        return aggregators.private_mean(
            noise_multiplier=noise, clip_norm=_PRIVATE_CLIP, clients_per_round=cohort
        )
    match name:
        case "clipped":
            return aggregators.clipped(aggregators.mean(), aggregators.Quantile(0.5))
        case "median":
            return aggregators.median()
        case "trimmed-mean":
            return aggregators.trimmed_mean(0.25)
        case "krum":
            return aggregators.krum(math.ceil(cohort / 5), keep=cohort)
    return aggregators.mean()
