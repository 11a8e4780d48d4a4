"""Chooses the hyperparameters from the options and the table's size, and builds the process."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import optax

import covey
from covey import aggregators, learning, privacy
from covey.core.checks import check_number
from covey.core.errors import InputError, Refusal, option, warn
from covey.data import ClientData
from covey.data.built_ins import question
from covey.data.remote import MIN_ROWS, RemoteClients
from covey.tabular import networks, reading, trees
from covey.tabular.features import Category
from covey.tabular.label import Amount
from covey.tabular.networks import Array, Layers
from covey.tabular.options import Protection, Recipe
from covey.tabular.preprocessing import Counts, Json, Preprocessing

_ADAPTIVE = {
    "fedadam": (learning.fed_adam, 0.05),
    "fedyogi": (learning.fed_yogi, 0.05),
    "fedadagrad": (learning.fed_adagrad, 0.3),
}
_PRIVATE_CLIP = 0.1
_IN_THE_CLEAR = ("median", "trimmed-mean", "krum")


@dataclass(frozen=True)
class Plan:
    """The hyperparameters. None depends on the number of rounds, so that a run can be extended."""

    clients: int
    clients_per_round: int
    batch_size: int
    epochs: int
    learning_rate: float
    weight_decay: float


def plan(
    recipe: Recipe, budget: Protection, model: Preprocessing, clients: int, holders: int, rows: int
) -> Plan:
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
    return Plan(clients, cohort, batch, epochs, recipe.learning_rate or rate, decay)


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
    recipe: Recipe, model: Preprocessing, counts: Counts, examples: ClientData
) -> trees.Boosting:
    """Trees start from the classes' shares, and grow deeper the more rows there are."""
    logs = [math.log(count + 0.5) for count in counts.classes.values()] or [0.0]
    return trees.Boosting(
        element=str(examples.element_type),
        classes=len(counts.classes),
        start=[logs[1] - logs[0]] if len(logs) == 2 else logs,
        widths=[feature.bins for feature in model.features],
        unordered=[at for at, f in enumerate(model.features) if isinstance(f, Category)],
        depth=recipe.depth or min(max(round(math.log2(counts.rows / 40)), 3), 8),
        learning_rate=recipe.learning_rate or 0.3,
        least=reading.fewest_rows(examples),
    )


def build(
    recipe: Recipe, chosen: Plan, budget: Protection, network: Json, accountant: str, at_sites: bool
) -> learning.LearningProcess:
    noise = None
    if budget.epsilon is not None and budget.delta is not None:
        noise = privacy.noise_for(
            privacy.Poisson(chosen.clients_per_round / chosen.clients),
            epsilon=budget.epsilon,
            delta=budget.delta,
            rounds=recipe.rounds,
            accountant=accountant,
        )
    method = {name: getattr(recipe, name) for name in ("algorithm", "aggregator", "seed")}
    keywords = {"network": network, "plan": vars(chosen), "noise": noise, **method}
    if at_sites and recipe.aggregator in _IN_THE_CLEAR:
        return _in_the_clear(**keywords)
    return _process(**keywords)


@question("tabular.training_in_the_clear", clear="updates")
def _in_the_clear(**keywords: Any) -> learning.LearningProcess:
    """The same process, in which a site with too few rows to hide one takes no part."""
    process = _process(**keywords)

    @covey.python_computation(returns=lambda rows: rows)
    def enough(rows: covey.Dataset) -> covey.Dataset:
        if 0 < rows.num_examples < MIN_ROWS.get():
            raise Refusal("An update in the clear must rest on as many rows as any other result.")
        return rows

    def guarded(state: Any, data: Any) -> Any:
        return process.round(state, covey.federated_map(enough, data))

    takes: Any = process.round.type_signature.parameter
    return dataclasses.replace(process, round=covey.federated_computation(guarded, *takes))


@question("tabular.training")
def _process(
    *, network: Json, plan: Json, noise: float | None, **method: Any
) -> learning.LearningProcess:
    chosen, model = Plan(**plan), networks.model(network)
    check_number("The weight decay", chosen.weight_decay)
    given = {name: plan[name] for name in ("clients_per_round", "epochs", "learning_rate")}
    recipe = Recipe("", network["kind"], **method, **given)  # which checks them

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
    if given := given + ["epsilon"] * (private and recipe.model == "trees"):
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


def check_at_sites(recipe: Recipe, budget: Protection, sites: RemoteClients) -> None:
    """Refuses what the study's rules do not allow, before any site is asked."""
    rules, cohort = sites._link.rules, recipe.clients_per_round
    if recipe.aggregator in _IN_THE_CLEAR and "updates" not in rules.clear:
        raise Refusal(
            f"{option('aggregator', recipe.aggregator)} needs each site's update in the clear, and "
            f"the study gives no leave for 'updates'. Use {option('aggregator', 'clipped')}."
        )
    sampled = budget.epsilon is not None and budget.protect == "clients"
    if cohort is not None and cohort < (len(sites) if sampled else rules.quorum):
        raise Refusal(
            f"With {option('clients_per_round', cohort)}, a round could have fewer sites than the "
            f"study's quorum of {rules.quorum}. Leave it out."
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
