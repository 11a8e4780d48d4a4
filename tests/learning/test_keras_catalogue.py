"""Ordinary Keras models, against Keras's own `fit` and `evaluate`."""

import numpy as np
import optax
import pytest
from learning.catalogue import (
    CLASSES,
    IMAGES,
    NUMBERS,
    SERIES,
    SIZE,
    TABLE,
    TOKENS,
    WEIGHTS,
    client,
    evaluated,
    one_round,
    same,
)

import covey
from covey import learning

pytestmark = pytest.mark.slow


@pytest.fixture
def keras(need):
    keras = need("keras")
    keras.utils.set_random_seed(0)
    return keras


def stack(k, x, *layers, out=3, kind=None):
    start = k.Input(x.shape[1:], dtype=x.dtype)
    return (kind or k.Sequential)([start, *layers, k.layers.Dense(out)])


def classifier(x, *layers, y=CLASSES, **more):
    def build(k):
        loss = k.losses.SparseCategoricalCrossentropy(from_logits=True)
        model = stack(k, x, *(layer(k.layers) for layer in layers), out=9)
        return model, {"loss": loss}, {"x": x, "y": y, **more}

    return build


def several(k):
    a, b = k.Input((5,), name="a"), k.Input((1,), name="b")
    both = k.layers.Dense(4, "tanh")(k.layers.concatenate([a, b]))
    outputs = {"kind": k.layers.Dense(3, "softmax")(both), "size": k.layers.Dense(1)(both)}
    options = {
        "loss": {"kind": "sparse_categorical_crossentropy", "size": "mse"},
        "loss_weights": {"kind": 1.0, "size": 0.2},
    }
    columns = {"x": {"a": TABLE, "b": NUMBERS}, "y": {"kind": CLASSES, "size": NUMBERS}}
    return k.Model({"a": a, "b": b}, outputs), options, columns


def listed(k):
    a, b = k.Input((5,)), k.Input((1,))
    model = k.Model([a, b], [k.layers.Dense(1)(a), k.layers.Dense(1)(b)])
    return model, {"loss": ["mae", "mse"]}, {"x": (TABLE, NUMBERS), "y": (NUMBERS, -NUMBERS)}


def subclassed(k):
    class Net(k.Model):
        def __init__(self):
            super().__init__()
            self.norm, self.out = k.layers.BatchNormalization(), k.layers.Dense(1)

        def call(self, x):  # no `training`, so Keras leaves the norm in inference mode
            hidden = self.norm(x)
            self.add_loss(k.ops.mean(hidden**2))
            return self.out(hidden)

    model = Net()
    model(TABLE)
    return model, {"loss": "mse"}, {"x": TABLE, "y": NUMBERS}


def own_loss(k):
    class Penalised(k.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            penalty = k.ops.sum(self.layers[-1].kernel ** 2) + k.ops.mean(x * y_pred)
            return super().compute_loss(x, y, y_pred, sample_weight, training) + penalty

    layer = k.layers.Dense(2, activity_regularizer="l2", kernel_regularizer="l1")
    return (
        stack(k, TABLE, layer, out=1, kind=Penalised),
        {"loss": "mse"},
        {"x": TABLE, "y": NUMBERS},
    )


def regression(loss, **more):
    return lambda k: (stack(k, TABLE, out=1), {"loss": loss(k)}, {"x": TABLE, "y": NUMBERS, **more})


def with_loss(loss, x, y, out=9, **more):
    return lambda k: (stack(k, x, out=out), {"loss": loss(k.losses)}, {"x": x, "y": y, **more})


def ignoring(losses):
    return losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)


def ignoring_function(losses):
    return lambda y_true, y_pred: losses.sparse_categorical_crossentropy(y_true, y_pred, True, 0)


def masking(layers):
    return layers.Embedding(9, 4, mask_zero=True)


def stepwise_function(k):
    def loss(y_true, y_pred):
        return k.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)

    return stack(k, TOKENS, masking(k.layers), out=9), {"loss": loss}, {"x": TOKENS, "y": TOKENS}


def attention(k):
    start = k.Input((6, 4))
    hidden = k.layers.LayerNormalization()(start + k.layers.MultiHeadAttention(2, 2)(start, start))
    model = k.Model(start, k.layers.Dense(1)(k.layers.GlobalAveragePooling1D()(hidden)))
    return model, {"loss": k.losses.Huber()}, {"x": SERIES, "y": NUMBERS}


CASES = {
    "mlp": classifier(TABLE, lambda n: n.Dense(4, "relu")),
    "batch norm": classifier(TABLE, lambda n: n.BatchNormalization()),
    "frozen batch norm": classifier(TABLE, lambda n: n.BatchNormalization(trainable=False)),
    "regularisers": classifier(
        TABLE, lambda n: n.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
    ),
    "cnn": classifier(
        IMAGES, lambda n: n.Conv2D(3, 3), lambda n: n.MaxPool2D(), lambda n: n.Flatten()
    ),
    "masked lstm": classifier(TOKENS, masking, lambda n: n.LSTM(3)),
    "masked steps": classifier(TOKENS, masking, y=TOKENS),
    "masked steps, function": stepwise_function,
    "weighted steps": classifier(SERIES, y=TOKENS, sample_weight=np.float32(TOKENS / 4)),
    "sample weight": classifier(TABLE, sample_weight=WEIGHTS),
    "normalised sample weight": regression(
        lambda k: k.losses.MeanSquaredError(reduction="mean_with_sample_weight"),
        sample_weight=WEIGHTS,
    ),
    "summed": regression(lambda k: k.losses.MeanAbsoluteError(reduction="sum")),
    "ignore_class": with_loss(ignoring, SERIES, TOKENS),
    "ignore_class, rows": with_loss(ignoring, TABLE, CLASSES, sample_weight=WEIGHTS),
    "ignore_class, function": with_loss(ignoring_function, TABLE, CLASSES),
    "whole_batch": with_loss(lambda losses: losses.Dice(), TABLE, np.float32(TABLE > 0), out=5),
    "attention": attention,
    "named inputs and outputs": several,
    "listed inputs and outputs": listed,
    "subclass": subclassed,
    "compute_loss": own_loss,
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_keras_does(keras, name):
    module, options, columns = CASES[name](keras)
    spec, given = client(columns).element_type, {}
    if name in ("mlp", "masked steps", "masked steps, function", "ignore_class, function"):
        given = options
    else:
        module.compile(keras.optimizers.SGD(0.1), **options)
    model = learning.from_keras(module, input_spec=spec, **given)
    weights, loss = one_round(model, optax.sgd(0.1), columns)
    tested = evaluated(model, client(columns))["loss"] if "mask" in name or "_" in name else None
    module.compile(keras.optimizers.SGD(0.1), **options)
    if tested is not None:
        same(
            tested, module.evaluate(**columns, batch_size=SIZE, verbose=0, return_dict=True)["loss"]
        )
    history = module.fit(**columns, batch_size=SIZE, shuffle=False, verbose=0).history
    same(loss, history["loss"][0])
    expected = module.get_weights()
    model.assign_weights(module, weights)
    for got, want in zip(module.get_weights(), expected, strict=True):
        same(got, want)


def test_what_covey_would_not_run_is_refused(keras):
    class Stepping(keras.Sequential):
        def train_step(self, state, data):
            raise NotImplementedError

    options = {"loss": "mse", "input_spec": "<x=float32[?,5],y=float32[?,1]>"}
    model = learning.from_keras(stack(keras, TABLE, out=1, kind=Stepping), **options)
    assert evaluated(model, client({"x": TABLE, "y": NUMBERS}))["num_examples"] == 10
    with pytest.raises(TypeError, match="overrides train_step"):
        learning.build_fed_avg(model, optax.sgd(0.1))
    module, _, _ = own_loss(keras)
    module.compile(loss="mae")
    with pytest.raises(ValueError, match="overrides compute_loss"):
        learning.from_keras(module, **options)
    module, options, columns = CASES["masked steps"](keras)
    options["input_spec"] = client(columns).element_type
    with pytest.raises(covey.CoveyError, match="would count the masked steps"):
        learning.from_keras(module, metrics={"right": learning.metrics.accuracy()}, **options)
