"""DP-SGD on each framework's models, against that framework's own gradients of single rows."""

import jax
import numpy as np
import optax
import pytest
from privacy.rows import SPEC, clipped_mean, dataset, dp_sgd, median_norm

from covey import learning

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(10, 4)).astype("f")
Y = np.arange(10, dtype="i") % 3
ROWS = [(X[i : i + 1], Y[i : i + 1]) for i in range(10)]
LOSS = optax.softmax_cross_entropy_with_integer_labels


def check(model, each, optimizer=None):
    """`each` has every row's gradients, in the order of the model's trainable weights."""
    process = dp_sgd(model, optimizer, clip_norm=median_norm(each))
    state, _ = process.next(process.initialize(), [dataset(X, Y)])
    start, end = model.initial_weights.trainable, process.get_model_weights(state).trainable
    for name, step in zip(start, clipped_mean(each, median_norm(each)), strict=True):
        np.testing.assert_allclose(start[name] - end[name], step, atol=1e-5)


def test_flax(need):
    nnx = need("flax.nnx")
    rngs = nnx.Rngs(0)

    def adapted(norm):
        module = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), norm, nnx.Linear(8, 3, rngs=rngs))
        return module, learning.from_flax(module, loss=LOSS, input_spec=SPEC)

    module, model = adapted(nnx.LayerNorm(8, rngs=rngs))
    gradient = nnx.jit(nnx.grad(lambda module, x, y: LOSS(module(x), y).sum()))
    check(model, [jax.tree.leaves(gradient(module, *row)) for row in ROWS])
    with pytest.raises(ValueError, match="affect each other"):
        dp_sgd(adapted(nnx.BatchNorm(8, rngs=rngs))[1])


def test_keras(need):
    keras = need("keras")
    keras.utils.set_random_seed(0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def adapted(layer):
        net = keras.Sequential([keras.Input((4,)), layer, keras.layers.Dense(3)])
        return net, learning.from_keras(net, loss=loss, input_spec=SPEC)

    net, model = adapted(keras.layers.Dense(8, "tanh", kernel_regularizer="l2"))

    @jax.jit
    @jax.grad
    def gradient(weights, x, y):
        return loss(y, net.stateless_call(weights, [], x)[0]) + 0.01 * (weights[0] ** 2).sum()

    check(model, [gradient(net.get_weights(), *row) for row in ROWS])
    with pytest.raises(ValueError, match="affect each other"):
        dp_sgd(adapted(keras.layers.BatchNormalization())[1])


@pytest.fixture
def torch(need):
    need("torch").manual_seed(0)
    return need("torch")


@pytest.mark.parametrize("engine", ["auto", "native"])
def test_pytorch(torch, engine):
    nn = torch.nn
    layers = nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 4, 3), nn.GroupNorm(2, 4), nn.Flatten()
    net, loss = nn.Sequential(*layers, nn.Linear(8, 3)), nn.CrossEntropyLoss()
    losses = (loss(net(torch.tensor(x)), torch.tensor(y).long()) for x, y in ROWS)
    each = [[g.numpy() for g in torch.autograd.grad(one, [*net.parameters()])] for one in losses]
    model = learning.from_torch(net, loss=loss, input_spec=SPEC, engine=engine)
    assert hasattr(model.clipper(1.0), "untraced_code") == (engine == "auto")
    check(model, each, lambda parameters: torch.optim.SGD(parameters, lr=1.0))


def test_what_pytorch_cannot_do_row_by_row_is_refused(torch):
    nn = torch.nn

    def build(layer, loss=None):
        net = nn.Sequential(layer, nn.Linear(4, 3))
        loss = loss or nn.CrossEntropyLoss()
        return dp_sgd(learning.from_torch(net, loss=loss, input_spec=SPEC, engine="native"))

    with pytest.raises(ValueError, match="affect each other"):
        build(nn.BatchNorm1d(4, track_running_stats=False))
    with pytest.raises(ValueError, match='reduction="none"'):
        build(nn.Identity(), nn.CrossEntropyLoss(torch.tensor([1.0, 3.0, 1.0])))
    with pytest.raises(ValueError, match="changes buffers"):
        build(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    process = build(nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Dropout()))
    with pytest.warns(UserWarning, match="labels out of range"):
        process.next(process.initialize(), [dataset(X, Y + 1)])
