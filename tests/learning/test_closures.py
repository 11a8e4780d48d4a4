"""Processes, models and preprocessing that are built in a loop each keep their own setting."""

# ruff: noqa: B023
import types
import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from learning.regression import slow

import covey
from covey import learning
from covey.core.errors import InputError

SPEC = "<x=float32[?,1],y=float32[?]>"
ROWS = {"x": np.ones((5, 1), np.float32), "y": np.ones(5, np.float32)}
DATA = covey.Dataset.from_tensor_slices(ROWS)
SCALE = 1.0


def squared(output, label):
    return (output.reshape(-1) - label) ** 2


def functional(predict=lambda w, x, training: x @ w, loss=squared, **more):
    weights = np.zeros(1, np.float32)
    return learning.FunctionalModel(
        initial_weights=weights, predict_on_batch=predict, loss=loss, input_spec=SPEC, **more
    )


def flax_model(loss=squared, **more):
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.zeros(1))

        def __call__(self, x):
            return SCALE * x @ self.w[...]

    return learning.from_flax(Net(), loss=loss, input_spec=SPEC, **more)


def torch_model(loss=squared, **more):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x):
            return SCALE * x @ self.w

    return learning.from_torch(Net(), loss=loss, input_spec=SPEC, **more)


def keras_model(loss=squared, **more):
    import keras

    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    net = keras.Sequential([keras.Input((1,)), dense, keras.layers.Lambda(lambda x: SCALE * x)])
    return learning.from_keras(net, loss=loss, input_spec=SPEC, **more)


def scaled_model():
    return functional(lambda w, x, training: SCALE * x @ w)


def one_round(process, clients=None):
    """One step from w = 0 on the loss (scale * w - 1) ** 2 gives w = 2 * rate * scale."""
    state, metrics = process.next(process.initialize(), clients or [DATA.batch(5)])
    (weight,) = learning.trees.leaves(process.get_model_weights(state))
    return pytest.approx(weight.item()), metrics["train"]


@pytest.fixture
def set_scale(monkeypatch):
    return lambda value: monkeypatch.setitem(globals(), "SCALE", value)


def test_schedules_and_weightings_keep_their_settings():
    config, processes = types.SimpleNamespace(), []
    for rate, config.server, power in ((0.1, 1.0, 0), (0.4, 0.5, 1)):
        schedule, server = lambda r: optax.sgd(rate * 0.9**r), optax.sgd(lambda _: config.server)
        processes.append(
            learning.build_fed_avg(
                functional(), schedule, server, weighting=lambda work: work.examples**power
            )
        )
    other = covey.Dataset.from_tensor_slices({"x": ROWS["x"][:1], "y": np.float32([7])})
    found = [one_round(p, [DATA.batch(5), other.batch(5)])[0] for p in processes]
    assert found == [0.2 * (1 + 7) / 2, 0.5 * 0.8 * (5 + 7) / 6]


@pytest.mark.parametrize("make", [functional, *map(slow, (flax_model, keras_model, torch_model))])
def test_losses_and_metrics_keep_their_settings(make):
    config, models = {}, []
    for config["factor"] in (1.0, 3.0):
        metrics = {"factor": lambda output, label: config["factor"] * label}
        models.append(
            make(loss=lambda out, label: config["factor"] * squared(out, label), metrics=metrics)
        )
    processes = [learning.build_fed_avg(model, optax.sgd(0.1)) for model in models]
    config["factor"] = 100.0
    found = [(weight, train["factor"]) for weight, train in map(one_round, processes)]
    assert found == [(0.2, 1), (0.6, 3)]


@pytest.mark.parametrize("make", [scaled_model, slow(flax_model), slow(torch_model)])
@pytest.mark.parametrize("shared", [False, True], ids=["a model each", "one model"])
def test_a_model_keeps_the_global_that_it_reads(make, shared, set_scale):
    model, processes = make(), []
    for scale in (2.0, 3.0):
        set_scale(scale)
        processes.append(learning.build_fed_avg(model if shared else make(), optax.sgd(0.1)))
    set_scale(100.0)
    assert [one_round(process)[0] for process in processes] == [0.4, 0.6]


@pytest.mark.slow
def test_a_keras_layer_whose_global_has_changed_is_refused(set_scale):
    process = learning.build_fed_avg(keras_model(), optax.sgd(0.1))
    set_scale(2.0)
    with pytest.raises(InputError, match="has changed since it was built"):
        one_round(process)


@pytest.mark.slow
def test_a_pytorch_optimiser_keeps_its_rate():
    import torch

    model = torch_model()
    processes = [
        learning.build_fed_avg(model, lambda parameters: torch.optim.SGD(parameters, lr=rate))
        for rate in (0.1, 0.4)
    ]
    assert [one_round(process)[0] for process in processes] == [0.2, 0.8]


def test_an_evaluation_is_the_same_for_a_batch_size_that_it_meets_later(set_scale):
    evaluate = learning.build_federated_evaluation(scaled_model())
    for size in (5, 2):
        assert evaluate(np.float32([3]), [DATA.batch(size)])["eval"]["loss"] == 4
        set_scale(3.0)


def test_preprocessing_keeps_its_settings():
    clients = covey.data.FromTensorSlicesClientData({"a": ROWS})
    taken = [clients.preprocess(lambda rows: rows.take(count)) for count in (1, 2)]
    skipped = [clients.preprocess_by_round(lambda rows, *_: rows.skip(n)) for n in (1, 2)]
    assert [len(each.in_round(1).dataset("a")) for each in taken + skipped] == [1, 2, 4, 3]


def test_numpys_noise_in_a_model_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(InputError, match="parameter named `key`"):
        model = functional(lambda w, x, training: (x + rng.normal()) @ w)
        learning.build_fed_avg(model, optax.sgd(0.1))


def test_a_wide_integer_in_a_model_keeps_its_value():
    held = {"scale": np.array([2**32 + 2**31])}
    model = functional(lambda w, x, training: (x * held["scale"] / 2**30).astype("float32") @ w)
    assert one_round(learning.build_fed_avg(model, optax.sgd(0.1)))[0] == 0.2 * 6


def test_a_setting_that_is_edited_between_rounds_is_named_and_others_are_not(set_scale):
    config = {"rate": 0.1, "rounds": 0}
    process = learning.build_fed_avg(scaled_model(), lambda _: optax.sgd(config["rate"]))
    one_round(process)
    config["rounds"] += 1
    with warnings.catch_warnings(action="error"):
        one_round(process)
    config["rate"] = 0.0
    with pytest.warns(UserWarning, match=r"^config\['rate'\] changed.*function of the round"):
        assert one_round(process)[0] == 0.2
    set_scale(3.0)
    with pytest.warns(UserWarning, match="^SCALE changed"):
        assert one_round(process)[0] == 0.2
