"""`from_functions` and `from_flower`: clients that train with their own code."""

import random
import runpy
from pathlib import Path

import numpy as np
import optax
import pytest

import covey
from covey import aggregators, learning
from covey.data import ClientData

EXAMPLES = Path(__file__).parents[2] / "examples"
VALUES = {"a": [1.0, 2.0, 3.0], "b": [10.0], "empty": []}
CLIENTS = ClientData.from_function(VALUES, lambda name: {"values": VALUES[name], "any": object()})
START = {"mean": np.zeros(2, np.float32), "count": np.int64(0)}


def fit(weights, data, info):
    """Goes a part of the way to the client's mean."""
    values = data["values"]
    if values:
        weights["mean"] += info.settings.get("part", 1) * (np.mean(values) - weights["mean"])
    weights["count"] += len(values)
    return weights, len(values), {"loss": len(info.id) * sum(values), "round": info.round}


def evaluate(weights, data, info):
    errors = np.abs(weights["mean"][0] - data["values"])
    return len(errors), {"error": errors.sum() / max(len(errors), 1)}


def one_round(fit, clients=CLIENTS, **options):
    process = learning.build_fed_avg(learning.from_functions(START, fit=fit), **options)
    state, metrics = process.next(process.initialize(), clients.datasets())
    return process.get_model_weights(state), metrics


def test_a_run_averages_by_examples_evaluates_resumes_and_reports(tmp_path):
    model = learning.from_functions(
        START, fit=fit, evaluate=evaluate, settings=lambda number: {"part": 1 / (2 + number)}
    )
    process, evaluation = learning.build_fed_avg(model), learning.build_federated_evaluation(model)
    options = {"evaluate": evaluation, "eval_data": CLIENTS, "directory": tmp_path}
    for rounds in (1, 3):
        run = covey.program.train(process, CLIENTS, rounds=rounds, **options)
    np.testing.assert_allclose(run.weights["mean"], [3, 3])  # 4 * (1 - 1/2 * 2/3 * 3/4)
    assert (run.weights["count"], run.weights["count"].dtype) == (6, np.int64)  # 2.5 rounds to 2
    assert run.history[-1]["train"] == {"loss": (3 * 6 + 10) / 4, "round": 2, "num_examples": 4}
    assert run.history[-1]["eval"] == pytest.approx({"error": 2.5, "num_examples": 4})
    assert "error" in covey.program.report(tmp_path).read_text()
    other = ClientData.from_function(VALUES, lambda name: {"values": [5.0], "any": object()})
    with pytest.raises(covey.program.RunError, match="other settings or data"):
        covey.program.train(process, other, rounds=4, **options)


def test_aggregators_and_server_optimisers_apply():
    options = {"aggregator": aggregators.median(), "server_optimizer": optax.sgd(0.5)}
    three = ClientData.from_function(
        list("abc"), lambda name: {"values": [{"a": 1, "b": 2}.get(name, 9)]}
    )
    np.testing.assert_allclose(one_round(fit, three, **options)[0]["mean"], [1, 1])


def test_draws_follow_the_seed_and_leave_the_global_generators_alone():
    held = np.random.default_rng()

    def noisy(weights, data, info):
        draws = [np.random.normal() + held.normal(), random.random() + info.seed % 7]
        return weights | {"mean": draws}, 1, {}

    def updates(workers, seed):
        with covey.runtime.local(workers=workers):
            clients = one_round(noisy, seed=seed, client_results=True)[1]["clients"]
        return [tuple(client["update"]["mean"]) for client in clients]

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert updates(1, 0) == updates(3, 0) != updates(1, 1)
    assert len(set(updates(1, 0))) == 3
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (
            lambda w, _: (w | {"mean": np.zeros(3)}, 1, {}),
            r"client '\w+'.*'mean' with the shape \[3\]",
        ),
        (lambda w, _: ({"mean": w["mean"]}, 1, {}), "did not return the weight 'count'"),
        (lambda w, _: (list(w.values()), 1, {}), "Return a dict"),
        (lambda w, _: (w, 1), r"returns \(weights, num_examples, metrics\)"),
        (lambda w, _: (w | {"count": 0.4}, 1, {}), "fractions or NaN for the weight 'count'"),
        (lambda w, _: (w, -1, {}), "num_examples"),
        (lambda w, _: (w, 1, {"note": "text"}), "'note' must be one number"),
        (lambda w, info: (w, 1, {info.id: 1}), "different names"),
    ],
)
def test_a_result_of_the_wrong_form_is_named(output, message):
    with pytest.raises(covey.CoveyError, match=message):
        one_round(lambda weights, data, info: output(weights, info))


def test_settings_are_each_clients_own_and_an_edit_is_named():
    def popping(weights, data, info):
        return weights, 1, {"rate": info.settings["optimiser"].pop("rate", 0)}

    settings = {"optimiser": {"rate": 2}}
    process = learning.build_fed_avg(learning.from_functions(START, fit=popping, settings=settings))
    state, metrics = process.next(process.initialize(), CLIENTS.datasets())
    assert metrics["train"]["rate"] == 2
    settings["optimiser"]["rate"] = 3
    with pytest.warns(UserWarning, match=r"^settings\['optimiser'\]\['rate'\] changed"):
        assert process.next(state, CLIENTS.datasets()).metrics["train"]["rate"] == 2


def test_a_large_integer_moves_exactly():
    def counting(weights, data, info):
        return [weights[0], weights[1] + [2, -3], weights[2] - 1], 1, {}

    start = [np.zeros(1, np.float32), np.int64([2**24 + 1, 2**40]), np.uint32([2**32 - 1])]
    process = learning.build_fed_avg(learning.from_functions(start, fit=counting))
    _, wide, unsigned = covey.program.train(process, CLIENTS, rounds=1).weights
    assert [*wide, *unsigned] == [2**24 + 3, 2**40 - 3, 2**32 - 2]


def test_clients_that_are_held_out_keep_their_own_data():
    train, _ = covey.data.split_across_clients(CLIENTS)
    expected = sum(len(VALUES[name]) for name in train.client_ids)
    assert one_round(fit, train)[1]["train"]["num_examples"] == expected


def test_what_fit_would_ignore_is_refused():
    model = learning.from_functions(START, fit=fit)
    for build, message in [
        (lambda: learning.build_fed_avg(model, optax.sgd(0.1)), "server_optimizer"),
        (lambda: learning.build_fed_avg(model, epochs=2), "settings"),
        (lambda: learning.build_fed_sgd(model, optax.sgd(0.1)), "needs gradients"),
        (lambda: learning.build_federated_evaluation(model), "cannot be evaluated"),
    ]:
        with pytest.raises(covey.CoveyError, match=message):
            build()


def test_a_run_in_which_no_round_counted_is_an_error():
    model = learning.from_functions(START, fit=lambda w, *_: (w | {"mean": [np.nan, 0]}, 1, {}))
    with pytest.raises(covey.InputError, match=r"No round of the 2 counted.*not finite"):
        covey.program.train(learning.build_fed_avg(model), CLIENTS, rounds=2)


@pytest.mark.slow
def test_a_flower_client_trains_as_under_flowers_own_fed_avg(need):
    flower = need("flwr")
    common = need("flwr.common")

    class Regression(flower.client.NumPyClient):
        def __init__(self, number, count):
            rng = np.random.default_rng(number)
            self.x = rng.normal(number / count, size=(5 + 3 * number, 2))
            self.y = self.x @ [1, -2] + number

        def get_parameters(self, config):
            return [np.zeros(2), np.ones(1)]

        def fit(self, parameters, config):
            slope, height = parameters
            error = self.x @ slope + height - self.y
            steps = config["lr"] * error @ self.x / len(error), config["lr"] * error.mean()
            return (
                [slope - steps[0], height - steps[1]],
                len(error),
                {"lr": config["lr"], "by": "me"},
            )

        def evaluate(self, parameters, config):
            error = self.x @ parameters[0] + parameters[1] - self.y
            return float(np.mean(error**2)), len(error), {"bias": float(error.mean()), "loss": 0}

    def client_fn(context):
        config = context.node_config
        return Regression(config["partition-id"], config["num-partitions"]).to_client()

    def fit_config(server_round):
        return {"lr": 0.3 / server_round}

    strategy, theirs = (
        flower.server.strategy.FedAvg(),
        [Regression(n, 3).to_client() for n in range(3)],
    )
    parameters = common.ndarrays_to_parameters([np.zeros(2), np.ones(1)])
    for number in (1, 2, 3):
        order = common.FitIns(parameters, fit_config(number))
        parameters, _ = strategy.aggregate_fit(number, [(None, c.fit(order)) for c in theirs], [])
    results = [(None, c.evaluate(common.EvaluateIns(parameters, {}))) for c in theirs]
    loss, _ = strategy.aggregate_evaluate(3, results, [])

    model = learning.from_flower(client_fn, num_partitions=3, fit_config=fit_config)
    clients = ClientData.from_function(list("012"), lambda _: None)
    options = {"evaluate": learning.build_federated_evaluation(model), "eval_data": clients}
    run = covey.program.train(learning.build_fed_avg(model), clients, rounds=3, **options)
    for ours, expected in zip(run.weights, common.parameters_to_ndarrays(parameters), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-6)
    assert run.history[-1]["eval"]["loss"] == pytest.approx(loss, rel=1e-5)
    assert run.history[-1]["train"] == pytest.approx({"lr": 0.1, "num_examples": 24})

    config = {"lr": 0.1}
    process = learning.build_fed_avg(
        learning.from_flower(client_fn, num_partitions=3, fit_config=config)
    )
    state, _ = process.next(process.initialize(), clients.datasets())
    config["lr"] = 0.2
    with pytest.warns(UserWarning, match=r"^fit_config\['lr'\] changed"):
        process.next(state, clients.datasets())

    def remembering(context):
        context.state["seen"] = flower.app.ConfigRecord({"rounds": 1})
        return client_fn(context)

    with pytest.raises(covey.InputError, match=r"context\.state"):
        learning.from_flower(remembering, num_partitions=3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightnings_trainer_learns_the_circle(need):
    need("lightning")
    run = runpy.run_path(str(EXAMPLES / "lightning_trainer.py"))["main"](rounds=3)
    assert run.history[-1]["train"]["loss"] < 0.8 * run.history[0]["train"]["loss"]
    assert run.history[-1]["eval"]["accuracy"] > 0.75


def test_a_function_as_flowers_evaluate_config_is_refused_at_once():
    with pytest.raises(TypeError, match=r"evaluate_config is a dict.*Only fit_config"):
        learning.from_flower(lambda context: None, evaluate_config=lambda number: {})
