"""At sites: clients that run their own code, and frozen weights that never travel."""

import numpy as np
import pytest
from sites.helpers import audit, in_process

import covey

pytestmark = pytest.mark.slow

OWN = """
import numpy as np
from covey import learning

class Rows:
    def __init__(self, count):
        self.values = np.arange(count, dtype="f4")

def load(path):
    return Rows(int(path))

def fit(weights, data, info):
    return {"mean": data.values.mean()}, len(data.values), {"largest": data.values.max()}

process = learning.build_fed_avg(learning.from_functions({"mean": 0.0}, fit=fit))
"""
FROZEN = """
import numpy as np, optax
import covey
from covey import learning

def load(path):
    x = np.float32(np.random.default_rng(int(path)).normal(size=(9, 2)))
    return covey.Dataset.from_tensor_slices({"x": x, "y": x[:, 0]}).batch(4)

model = learning.FunctionalModel(
    initial_weights=learning.ModelWeights(np.zeros(100, "f4"), np.ones((2, 50_000), "f4")),
    predict_on_batch=lambda w, x, training: (x @ w.non_trainable)[:, :100] @ w.trainable,
    loss=lambda output, label: (output - label) ** 2,
    input_spec="<x=float32[?,2],y=float32[?]>",
)
process = learning.build_fed_avg(model, optax.sgd(0.001))
evaluate = learning.build_federated_evaluation(model)
"""
PATHS = {"a": "6", "b": "7", "c": "12"}


def test_functions_get_what_load_gave_and_their_metrics_are_masked_sums(tmp_path):
    with in_process(PATHS, OWN) as sites:
        process = sites.program.process
        assert "in the clear" not in covey.explain(process.round)
        run = covey.program.train(process, sites, rounds=1, directory=tmp_path)
    assert run.weights["mean"] == pytest.approx((15 + 21 + 66) / 25)
    assert run.history[0]["train"]["largest"] == pytest.approx((6 * 5 + 7 * 6 + 12 * 11) / 25)


def test_the_coordinator_cannot_repeat_the_noise_that_fit_adds():
    program = OWN.replace("data.values.mean()", "np.random.normal(size=3)").replace(
        "0.0", "np.zeros(3)"
    )
    with in_process(PATHS, program) as sites:
        process, load = sites.program.process, sites.program.load
        simulated = covey.data.ClientData.from_function(PATHS, lambda name: load(PATHS[name]))
        real, again, guess, same_guess = (
            covey.program.train(process, data, rounds=1).weights["mean"]
            for data in (sites, sites, simulated, simulated)
        )
    assert np.array_equal(guess, same_guess)
    assert not np.allclose(real, guess) and not np.allclose(real, again)


def test_only_a_hash_of_the_frozen_weights_travels():
    with in_process(PATHS, FROZEN) as sites:
        program = sites.program
        simulated = covey.data.ClientData.from_function(PATHS, lambda s: program.load(PATHS[s]))
        runs = [
            covey.program.train(
                program.process, data, rounds=2, evaluate=program.evaluate, eval_data=data
            )
            for data in (sites, simulated)
        ]
        np.testing.assert_allclose(*(run.weights.trainable for run in runs), rtol=1e-4)
        orders = [entry for entry in audit(sites.study, "a") if "broadcast" in entry]
        assert len(orders) == 4 and all(each["broadcast"]["size"] < 2 * 400 for each in orders)
        other = runs[0].weights._replace(non_trainable=np.zeros((2, 50_000), "f4"))
        with pytest.raises(covey.sites.SiteError, match="frozen weights are not the coordinator's"):
            program.evaluate(other, sites.datasets())
