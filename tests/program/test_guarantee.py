"""Which rounds get an epsilon."""

import dataclasses

import optax
import pytest
from program import runs
from program.runs import chain, letters, own_round

import covey
from covey import aggregators, federated_broadcast, federated_map, federated_mean, learning
from covey.program import train


@pytest.fixture(autouse=True)
def dp(need):
    need("dp_accounting")


def noisy(noise=2.0, make=aggregators.private_mean, **options):
    return make(noise_multiplier=noise, clip_norm=1, clients_per_round=5, **options)


PRIVATE = noisy()


def through(values, aggregator=PRIVATE):
    state = aggregator.init(covey.to_type("float32"))
    return aggregator.update(state, values, covey.federated_value(1.0, covey.CLIENTS)).result


def add(*values):
    return federated_map(lambda a, b: a + b, values)


def leak(state, value, weight):
    after, result, found = PRIVATE.update(state, value, weight)
    return after, add(result, federated_mean(value)), found


def count():
    return covey.federated_sum(covey.federated_value(1.0, covey.CLIENTS))


FLAWED = {
    "unused": (federated_mean, "never uses"),
    "dropped": (lambda x: (through(x), federated_mean(x))[1], "never uses"),
    "beside": (lambda x: add(through(x), federated_mean(x)), "around it"),
    "counted": (lambda x: add(through(x), count()), "around it"),
    "twice": (lambda x: add(through(x), through(x)), "2 times"),
    "chained": (lambda x: through(add(x, federated_broadcast(through(x)))), "2 times"),
    "quieter": (lambda x: through(x, noisy(0.5)), "multiplier 0.5"),
    "centred": (lambda x: through(add(x, federated_broadcast(federated_mean(x)))), "other clients"),
    "indexed": (lambda x: through(add(x, covey.federated_index())), "other clients"),
    "wrapped": (lambda x: through(x, dataclasses.replace(PRIVATE, update=leak)), "around it"),
    "same noise": (lambda x: through(x, noisy(seed=1)), "noise repeats"),
}


@pytest.mark.parametrize("name", FLAWED)
def test_a_round_that_does_not_bear_out_its_aggregator_is_refused_a_budget(name):
    result, reason = FLAWED[name]
    process = own_round(lambda state, sums: (result(sums), {}), PRIVATE)
    with pytest.raises(ValueError, match=reason):
        train(process, letters(), rounds=1, epsilon=10.0)


def test_without_a_budget_it_runs_with_no_guarantee():
    with pytest.warns(UserWarning, match=r"plain Python.*no privacy guarantee"):
        run = train(chain(aggregator=PRIVATE), letters(), rounds=1)
    assert run.privacy is None and "epsilon" not in run.history[0]
    unnamed = own_round(lambda state, sums: (through(sums), {}))
    assert train(unnamed, letters(), rounds=1).privacy is None


def test_exact_metrics_beside_the_state_are_named():
    def finish(state, result, mean):
        return state + result, {"noisy": result, "loss": mean}

    def step(state, sums):
        result = through(sums, aggregators.clipped(PRIVATE, 3.0))
        return tuple(federated_map(finish, (state, result, federated_mean(sums))))

    guarantee = train(own_round(step, PRIVATE), letters(), rounds=1).privacy
    assert guarantee.epsilon == pytest.approx(1.9931, abs=1e-4)
    assert "the round's metrics without noise: loss" in guarantee.unprotected


BUILDERS = {
    "fed_avg": learning.build_fed_avg,
    "fed_sgd": learning.build_fed_sgd,
    "mime_lite": learning.build_mime_lite,
    "fed_prox": lambda *given, **options: learning.build_fed_prox(*given, mu=0.1, **options),
    "fed_per": lambda *given, **options: learning.build_fed_per(*given, local="b", **options),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_the_algorithms_bear_out_every_private_aggregator(name):
    adaptive = {"clip_norm": aggregators.Quantile(0.5), "clients_per_round": 100}
    for aggregator in (
        aggregators.zeroed(noisy(seed=3), 9.0),
        noisy(make=aggregators.private_tree_mean),
        aggregators.private_mean(noise_multiplier=1, **adaptive),
    ):
        process = BUILDERS[name](runs.linear(), optax.sgd(0.1), aggregator=aggregator)
        assert covey.privacy.flow.audit(process.round, aggregator.mechanism).flaw is None
