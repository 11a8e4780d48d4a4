"""Every aggregator inside a learning round, and the examples."""

import runpy
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from aggregating import ALL, PRIVATE

import covey
from covey import aggregators as agg
from covey.program import train

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"

# One step of SGD(1) adds a client's mean label to each weight.
MODEL = covey.learning.FunctionalModel(
    initial_weights={"w": np.zeros(3, np.float32), "b": np.float32(0)},
    predict_on_batch=lambda weights, x, training: weights["w"].sum() + weights["b"] + 0 * x,
    loss=lambda output, y: -output * y,
    input_spec="<x=float32[?],y=float32[?]>",
)
LABELS = {"a": [1.0], "b": [0.5, 1.5], "c": [1.0], "d": [1.0], "bad": [np.nan], "empty": []}
CLIENTS = covey.data.FromTensorSlicesClientData(
    {name: {"x": np.zeros(len(y), np.float32), "y": np.float32(y)} for name, y in LABELS.items()}
).preprocess(lambda ds: ds.batch(2))


def fed_avg(aggregator):
    return covey.learning.build_fed_avg(MODEL, optax.sgd(1.0), aggregator=aggregator)


@pytest.mark.parametrize(
    "name", [n if n == "median" else pytest.param(n, marks=pytest.mark.slow) for n in ALL]
)
def test_bad_and_empty_clients_have_no_say(name):
    process = fed_avg(ALL[name])
    assert "fast path" in covey.explain(process.round)
    cohort = CLIENTS.datasets(["bad", "empty", "bad", "a", "b", "c", "d", "empty", "empty"])
    state, metrics = process.next(process.initialize(), cohort)
    weights = process.get_model_weights(state)
    np.testing.assert_allclose([*weights["w"], weights["b"]], 4 if "sum" in name else 1, atol=0.08)
    assert metrics["rejected"] == 2
    assert metrics["aggregator"]["bytes_uploaded"] > 0
    state, metrics = process.next(state, CLIENTS.datasets(["bad", "empty"]))
    moved = process.get_model_weights(state)["b"] != weights["b"]
    assert moved == (not metrics["skipped"]) == (name in PRIVATE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sample", "private_adaptive", "tree"])
def test_a_resumed_run_matches_one_that_never_stopped(name, tmp_path, need):
    need("dp_accounting")
    process = fed_avg(ALL[name])
    whole = train(process, CLIENTS, rounds=5, seed=0)
    train(process, CLIENTS, rounds=3, seed=0, directory=tmp_path)
    resumed = train(process, CLIENTS, rounds=5, seed=0, directory=tmp_path)
    np.testing.assert_array_equal(resumed.weights["w"], whole.weights["w"])
    assert getattr(resumed.privacy, "epsilon", 0) == getattr(whole.privacy, "epsilon", 0)


@pytest.mark.slow
def test_a_run_names_the_trees_key_as_not_covered(need):
    need("dp_accounting")
    tree = agg.private_tree_mean(noise_multiplier=1.0, clip_norm=1.0, clients_per_round=2)
    run = train(fed_avg(tree), CLIENTS, rounds=2, cohorts=[["a", "b"], ["c", "d"]])
    assert any("key in the aggregator's state" in name for name in run.privacy.unprotected)
    exact = covey.privacy.epsilon(noise_multiplier=1, rounds=2, delta=1e-5, accountant="pld")
    assert run.privacy.epsilon == pytest.approx(exact, rel=1e-3)


@pytest.fixture
def example(workload, need, tmp_path, monkeypatch, capsys):
    """Runs an example, and returns the accuracies that it prints."""
    need("matplotlib")
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path / "plot.png"), *flags])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
        lines = (line.rpartition(": ") for line in capsys.readouterr().out.splitlines())
        return {label: float(score.rstrip("%")) for label, _, score in lines}

    return run


@pytest.mark.slow
def test_the_median_survives_where_the_mean_does_not(example, tmp_path):
    found = runpy.run_path(str(EXAMPLES / "robust_median.py"))
    grid = {"aggregator": {name: found["AGGREGATORS"][name] for name in ("mean", "median")}}
    grid["attack"] = {"crude": found["ATTACKS"]["times -10"]}
    mean, median = found["main"](10, 1, tmp_path / "attacks.html", grid).rows
    assert median["eval/accuracy"] > 0.55 > 0.2 > mean["eval/accuracy"]


@pytest.mark.slow
def test_private_training_learns(example, need):
    need("dp_accounting")
    plain, *private = example(
        "privacy_tradeoff.py", "--rounds", "10", "--repeats", "1", "--epsilons", "8"
    ).values()
    assert len(private) == 5 and min(plain, *private) > 50
