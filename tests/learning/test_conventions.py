"""The order of a loss's arguments, logits against probabilities, and shapes that broadcast."""

import numpy as np
import optax
import pytest

from covey import learning
from covey.learning import Metric, metrics

SPEC = "<x=float32[?,1],y=float32[?]>"
DATA = [[{"x": [[5.0], [7.0], [9.0]], "y": [1.0, 1.0, 1.0]}]]


def evaluated(model):
    return learning.build_federated_evaluation(lambda: model)(model.initial_weights, DATA)["eval"]


def identity(loss=lambda o, y: o[:, 0] - y, label_first=None, **metrics):
    return learning.FunctionalModel(
        initial_weights=1.0,
        predict_on_batch=lambda w, x, training: w * x,
        loss=loss,
        label_first=label_first,
        metrics=metrics,
        input_spec=SPEC,
    )


@pytest.mark.parametrize(
    "gap",
    [
        lambda y_true, y_pred: y_pred[:, 0] - y_true,
        lambda target, p: p[:, 0] - target,
        lambda y, logits: logits[:, 0] - y,
        lambda p, labels: p[:, 0] - labels,
        lambda a, b: a[:, 0] - b,
    ],
)
@pytest.mark.filterwarnings("ignore:.*State the order")
def test_names_decide_the_order(gap):
    result = evaluated(identity(gap, mean=gap, total=Metric(gap, lambda total: total)))
    assert result == {"loss": 6, "mean": 6, "total": 18, "num_examples": 3}


def test_a_guess_is_told_and_a_stated_order_holds(recwarn):
    with pytest.warns(UserWarning, match=r"\(y, logits\), and is called as \(label, output\)"):
        identity(lambda y, logits: logits[:, 0] - y)
    with pytest.warns(UserWarning, match=r"\(y, p\), and is called as \(output, label\)"):
        identity(lambda y, p: y[:, 0] - p)
    named = {"own": lambda out, y: out[:, 0] - y, "same": lambda y, p: p[:, 0] - y}
    found = evaluated(identity(lambda y, p: p[:, 0] - y, label_first=True, **named))
    assert found == {"loss": 6, "own": 6, "same": 6, "num_examples": 3}
    assert evaluated(identity(lambda target, p: target[:, 0] - p, label_first=False))["loss"] == 6
    assert not recwarn


def with_spec(spec):
    return learning.FunctionalModel(
        initial_weights=1.0,
        predict_on_batch=lambda w, x, training: w * x.sum(1),
        loss=lambda output, label: (output - label) ** 2,
        input_spec=spec,
    )


def test_a_sample_weight_multiplies_the_loss():
    model = with_spec(("float32[?,1]", "float32[?]", "float32[?]"))
    batch = np.float32([[2], [3], [4]]), np.zeros(3, "f"), np.float32([2, 0, 1])
    process = learning.build_fed_avg(model, optax.sgd(0.1))
    state, metrics = process.next(process.initialize(), [[batch]])
    assert metrics["train"]["loss"] == (2 * 4 + 16) / 3
    assert process.get_model_weights(state) == pytest.approx(1 - 0.1 * 2 * 8)
    with pytest.warns(UserWarning, match="does not use the field 'weights'"):
        with_spec("<x=float32[?,1],y=float32[?],weights=float32[?]>")


def test_batches_may_differ_in_width():
    model = with_spec(("float32[?,?]", "float32[?]"))
    cohort = [[(np.ones((n, width), "f"), np.zeros(n, "f"))] for n, width in ((1, 2), (3, 4))]
    process = learning.build_fed_avg(model, optax.sgd(0.01))
    state, metrics = process.next(process.initialize(), cohort)
    assert metrics["train"] == {"loss": (4 + 3 * 16) / 4, "num_examples": 4}
    assert process.get_model_weights(state) == pytest.approx(1 - 0.01 * 2 * 13)


def test_rows_on_two_axes_are_refused():
    with pytest.raises(TypeError, match="Squeeze the output") as caught:
        evaluated(identity(lambda o, y: o - y))
    assert "reduce" not in str(caught.value).lower()
    with pytest.raises(TypeError, match="'gap' have the examples along two axes"):
        evaluated(identity(gap=Metric(lambda o, y: o - y, lambda total: total)))
    three_wide = Metric(lambda o, y: o * np.float32([1, 2, 3]), lambda total: total)
    assert evaluated(identity(wide=three_wide))["wide"].tolist() == [21, 42, 63]


@pytest.mark.slow
def test_keras_refuses_to_guess(need, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    keras = need("keras")

    def adapt(activation, loss, functional=False, **metrics):
        start, layer = (
            keras.Input((1,)),
            keras.layers.Dense(1, activation, kernel_initializer="ones"),
        )
        model = keras.Model(start, layer(start)) if functional else keras.Sequential([start, layer])
        return learning.from_keras(model, loss=loss, metrics=metrics, input_spec=SPEC)

    assert evaluated(adapt(None, lambda labels, logits: logits[:, 0] - labels))["loss"] == 6
    with pytest.raises(TypeError, match="do not say whether the label comes first"):
        adapt(None, lambda y, p: p[:, 0] - y)
    for case in [
        ("sigmoid", keras.losses.MeanSquaredError()),
        ("sigmoid", keras.losses.MeanSquaredError(), True),
        (None, keras.losses.BinaryCrossentropy()),
        (None, keras.losses.SparseCategoricalCrossentropy()),
        (None, keras.losses.binary_crossentropy),
    ]:
        with pytest.raises(ValueError, match=r"'recall' reads logits.*probabilities=True"):
            adapt(*case, recall=metrics.recall())
    told = metrics.recall(probabilities=True)
    assert evaluated(adapt("sigmoid", keras.losses.BinaryCrossentropy(), r=told))["r"] == 1


@pytest.mark.slow
def test_pytorch_follows_the_same_rules(need):
    nn = need("torch").nn

    def adapt(last, loss, **metrics):
        return learning.from_torch(nn.Sequential(last), loss=loss, metrics=metrics, input_spec=SPEC)

    def gap(target, output):
        return output[:, 0] - target

    assert evaluated(adapt(nn.Identity(), gap, gap=gap)) == {"loss": 6, "gap": 6, "num_examples": 3}
    for case in [(nn.Sigmoid(), gap), (nn.Identity(), nn.BCELoss(reduction="none"))]:
        with pytest.raises(ValueError, match="probabilities=True"):
            adapt(*case, accuracy=metrics.accuracy())
