import tracemalloc

import jax
import numpy as np
import optax
import pytest
from learning.regression import CLIENTS, COHORTS, SPEC, assert_fast, linear, run
from numpy.testing import assert_equal

import covey
from covey.learning import LearningProcess, StateWithClients, build_fed_per, build_scaffold
from covey.learning.client_states import ClientStates

VISITS = [["a", "b"], ["b", "c"], ["a", "b"]]


@covey.federated_computation
def initialize():
    return covey.federated_value(0.0, covey.SERVER)


@covey.federated_computation("float32@SERVER", f"{{{SPEC}*}}@CLIENTS", "{int32}@CLIENTS")
def count(state, data, visits):
    visits = covey.federated_map(lambda n: n + 1, visits)
    return state, {"most": covey.federated_max(visits)}, visits


COUNTER = LearningProcess(initialize, count, client_state=0)


def test_a_counter():
    state, history = run(COUNTER, VISITS)
    assert state.clients == {"a": 2, "b": 3, "c": 1}
    assert [metrics["most"] for metrics in history] == [1, 2, 3]
    assert_fast(COUNTER.round)


def test_a_round_leaves_the_state_before_it_alone():
    before = StateWithClients(0.0, {"a": 5})
    after, _ = COUNTER.next(before, CLIENTS.datasets(["b", "a"]))
    assert (before.clients, after.clients) == ({"a": 5}, {"a": 6, "b": 1})


def test_by_default_the_weights_are_the_servers_state():
    state = COUNTER.set_model_weights(run(COUNTER, VISITS)[0], 2.0)
    assert (COUNTER.get_model_weights(state), state.clients["b"]) == (2, 3)


@pytest.mark.parametrize(
    "build",
    [
        lambda: COUNTER,
        pytest.param(lambda: build_scaffold(linear(), 0.1, num_clients=4), marks=pytest.mark.slow),
        pytest.param(
            lambda: build_fed_per(linear(), optax.sgd(0.1), local="b"), marks=pytest.mark.slow
        ),
    ],
)
def test_checkpoints_hold_the_clients_states(build, tmp_path):
    process = build()
    for rounds in (2, 4):
        resumed = covey.program.train(
            process, CLIENTS, rounds=rounds, cohorts=COHORTS, directory=tmp_path, progress=False
        )
    jax.tree.map(assert_equal, resumed.state, run(process)[0])


def test_cohorts_need_distinct_ids():
    with pytest.raises(ValueError, match="'b' keeps state"):
        run(COUNTER, [["a", "b", "b"]])
    with pytest.raises(TypeError, match=r"clients.datasets\(ids\)"):
        COUNTER.next(COUNTER.initialize(), [list(CLIENTS.dataset("a"))])


@pytest.mark.slow
def test_scaffold_refuses_more_clients_than_it_was_told_of():
    with pytest.raises(ValueError, match="whole population"):
        run(build_scaffold(linear(), 0.1, num_clients=2), VISITS)


def test_a_round_must_fit_the_client_state():
    with pytest.raises(TypeError, match="without `client_state`"):
        LearningProcess(initialize, count)
    with pytest.raises(TypeError, match="int32"):
        LearningProcess(initialize, count, client_state=0.5)


def test_client_states_act_like_dicts_that_are_copied():
    rng, versions = np.random.default_rng(0), [(ClientStates(), {})]
    for number in range(300):
        states, plain = versions[-1 if rng.random() < 0.95 else rng.integers(len(versions))]
        changes = dict.fromkeys(map(str, rng.integers(200, size=rng.integers(4))), number)
        versions.append((states.updated(changes), plain | changes))
    for states, plain in versions:
        assert (list(states.items()), len(states)) == (list(plain.items()), len(plain))


def test_a_round_does_not_copy_all_the_clients():
    many = ClientStates(dict.fromkeys(map(str, range(100_000)), 0))
    state, _ = COUNTER.next(StateWithClients(0.0, many), CLIENTS.datasets(["a"]))
    tracemalloc.start()
    state, _ = COUNTER.next(state, CLIENTS.datasets(["a", "b"]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * len(many)
    assert len(state.clients) == 100_002
