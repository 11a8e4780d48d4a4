"""Runs whose clients have weights of their own."""

import functools
import warnings

import numpy as np
import optax
import pytest

import covey
from covey import learning
from covey.program import EarlyStopping, open_run, train


def clients(**heights):
    zeros = np.zeros(4, np.float32)
    rows = {name: {"x": zeros, "y": zeros + height} for name, height in heights.items()}
    return covey.data.FromTensorSlicesClientData(rows).preprocess(lambda ds: ds.batch(4))


@functools.cache
def built():
    """Each round takes a client's head half of the way to its height."""
    model = learning.FunctionalModel(
        initial_weights={"body": 0.0, "head": 0.0},
        predict_on_batch=lambda weights, x, training: weights["body"] * x + weights["head"],
        loss=lambda output, label: (output - label) ** 2,
        input_spec="<x=float32[?],y=float32[?]>",
    )
    process = learning.build_fed_per(model, optax.sgd(0.25), local="head")
    return process, learning.build_federated_evaluation(model)


def test_each_client_is_evaluated_with_its_own_layers():
    (process, evaluate), data = built(), clients(a=8, b=-8)
    with warnings.catch_warnings(action="error"):
        options = {"cohorts": [["a"], ["a", "b"]], "evaluate": evaluate, "eval_data": data}
        run = train(process, data, rounds=2, **options)
        assert process.evaluate(evaluate, run.state, data.datasets())["eval"]["loss"] == 10
    found = [(record["eval"]["loss"], record["untrained_clients"]) for record in run.history]
    assert found == [((16 + 64) / 2, 1), ((4 + 16) / 2, 0)]


def test_early_stopping_keeps_the_clients_layers_of_the_best_round(tmp_path):
    (process, evaluate), held_out = built(), clients(a=6, b=-6)
    options = {"evaluate": evaluate, "eval_data": held_out, "early_stopping": EarlyStopping()}
    for rounds in (3, 4):
        run = train(process, clients(a=8, b=-8), rounds=rounds, directory=tmp_path, **options)
        assert run.weights_round == 2
        assert process.get_model_weights(run.weights_state, client_id="b")["head"] == -6
    for each in (run, open_run(tmp_path)):
        with pytest.warns(UserWarning, match="local layers is untrained: head"):
            assert each.weights["head"] == 0


def test_where_the_servers_layers_are_used_it_says_so():
    (process, evaluate), data = built(), clients(a=8)
    with pytest.warns(UserWarning, match="gets only the server's"):
        run = train(process, data, rounds=1, evaluate=lambda weights: {})
    with pytest.warns(UserWarning, match="1 clients of eval_data never train"):
        train(process, data, rounds=1, evaluate=evaluate, eval_data=clients(c=1))
    with pytest.warns(UserWarning, match="1 of the clients have not taken part"):
        process.evaluate(evaluate, run.state, clients(c=1).datasets())
    with pytest.raises(TypeError, match="build_federated_evaluation"):
        process.evaluate(lambda weights, cohort: {}, run.state, data.datasets())
