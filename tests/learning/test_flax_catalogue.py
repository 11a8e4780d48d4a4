"""Ordinary Flax NNX models, against Flax's own training step."""

import jax
import jax.numpy as jnp
import optax
import pytest
from learning.catalogue import (
    CLASSES,
    IMAGES,
    NUMBERS,
    SERIES,
    TABLE,
    TOKENS,
    WEIGHTS,
    batches,
    client,
    mean_over_rows,
    one_round,
    same,
)

from covey import learning

pytestmark = pytest.mark.slow
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def mlp(*middle):
    def build(nnx, r):
        layers = [layer(nnx, r) for layer in middle]
        return nnx.Sequential(nnx.Linear(5, 4, rngs=r), *layers, nnx.gelu, nnx.Linear(4, 3, rngs=r))

    return build


def then_head(layer):
    def build(nnx, r):
        def pool(x):
            return x.mean(range(1, x.ndim - 1))

        return nnx.Sequential(*layer(nnx, r), pool, nnx.Linear(4, 3, rngs=r))

    return build


def with_flag(nnx, r):
    class Net(nnx.Module):
        def __init__(self):
            self.norm, self.out = nnx.BatchNorm(5, rngs=r), nnx.Linear(5, 3, rngs=r)

        def __call__(self, x, train=False):
            return self.out(self.norm(x, use_running_average=not train))

    return Net()


def counting(nnx, r):
    class Net(nnx.Module):
        def __init__(self):
            self.calls, self.out = nnx.Variable(jnp.int32(0)), nnx.Linear(5, 3, rngs=r)

        def __call__(self, a, b):
            self.calls[...] += 1
            return self.out(a) * b * self.calls[...]

    return Net()


def tied(nnx, r):
    layer = nnx.Linear(5, 5, rngs=r)
    return nnx.Sequential(layer, nnx.tanh, layer)


def norm(**options):
    return lambda nnx, r: nnx.BatchNorm(4, rngs=r, **options)


def pooled(nnx, r):
    return nnx.Conv(2, 4, (3, 3), rngs=r), nnx.relu, lambda x: nnx.max_pool(x, (2, 2), (2, 2))


CASES = {
    "mlp": (mlp(), TABLE),
    "batch norm": (mlp(norm()), TABLE),
    "frozen batch norm": (mlp(norm(use_running_average=True), norm()), TABLE),
    "dropout turned off": (
        mlp(lambda nnx, r: nnx.Dropout(0.5, deterministic=True, rngs=r), norm()),
        TABLE,
    ),
    "layer norm": (mlp(lambda nnx, r: nnx.LayerNorm(4, rngs=r)), TABLE),
    "lora": (mlp(lambda nnx, r: nnx.LoRALinear(4, 4, lora_rank=2, rngs=r)), TABLE),
    "cnn": (then_head(pooled), IMAGES),
    "group norm": (
        then_head(lambda nnx, r: [*pooled(nnx, r), nnx.GroupNorm(4, 2, rngs=r)]),
        IMAGES,
    ),
    "embedding": (then_head(lambda nnx, r: [nnx.Embed(9, 4, rngs=r)]), TOKENS),
    "lstm": (then_head(lambda nnx, r: [nnx.RNN(nnx.LSTMCell(4, 4, rngs=r))]), SERIES),
    "attention": (
        then_head(lambda nnx, r: [nnx.MultiHeadAttention(2, 4, decode=False, rngs=r)]),
        SERIES,
    ),
    "tied": (tied, TABLE),
    "mode as an argument": (with_flag, TABLE),
    "two inputs and a counter": (counting, (TABLE, NUMBERS)),
    "sample weight": (mlp(), TABLE),
    "mean loss": (mlp(), TABLE),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_flax_does(need, name):
    nnx, (build, x) = need("flax.nnx"), CASES[name]
    module, columns = build(nnx, nnx.Rngs(0)), {"x": x, "y": CLASSES}
    columns |= {"sample_weight": WEIGHTS} if name == "sample weight" else {}
    loss = (lambda out, y: cross_entropy(out, y).mean()) if name == "mean loss" else cross_entropy
    model = learning.from_flax(module, loss=loss, input_spec=client(columns).element_type)
    weights, reported = one_round(model, optax.sgd(0.1, 0.5), columns)

    def own_loss(module, batch):
        inputs = batch["x"] if isinstance(x, tuple) else [batch["x"]]
        output = module(*inputs, **({"train": True} if build is with_flag else {}))
        return (cross_entropy(output, batch["y"]) * batch.get("sample_weight", 1)).mean()

    @nnx.jit
    def step(module, optimizer, batch):
        value, gradient = nnx.value_and_grad(own_loss)(module, batch)
        optimizer.update(module, gradient)
        return value

    optimizer = nnx.Optimizer(module, optax.sgd(0.1, 0.5), wrt=nnx.Param)
    same(reported, mean_over_rows([step(module, optimizer, batch) for batch in batches(columns)]))
    trained = build(nnx, nnx.Rngs(1))
    model.assign_weights(trained, weights)
    jax.tree.map(
        same, *(jax.tree.leaves(nnx.state(m, nnx.Not(nnx.RngState))) for m in (trained, module))
    )


def test_a_module_left_in_eval_mode_gets_a_warning(need):
    nnx = need("flax.nnx")
    module = mlp(norm())(nnx, nnx.Rngs(0))
    module.eval()
    with pytest.warns(UserWarning, match=r"call module.train\(\) first"):
        learning.from_flax(module, loss=cross_entropy, input_spec="<x=float32[?,5],y=int32[?]>")
