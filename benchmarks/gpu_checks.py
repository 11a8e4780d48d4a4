"""What `gpu.py` compares between the CPU and the card. Each check gives a tree of arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpu_models import BATCH, made_up

import covey
from covey import aggregators, learning

SPEC = "<x=float32[?,784],y=int32[?]>"
LOSS = optax.softmax_cross_entropy_with_integer_labels


def cohort(count=40):
    clients = covey.data.FromTensorSlicesClientData(made_up("mlp", count))
    return clients.preprocess(lambda ds: ds.batch(BATCH)).datasets()


def plain_model():
    rng = np.random.default_rng(0)
    shapes = {"body": (784, 32), "head": (32, 10)}
    weights = {name: np.float32(rng.normal(0, 0.05, shape)) for name, shape in shapes.items()}
    return learning.FunctionalModel(
        initial_weights=learning.ModelWeights(weights),
        predict_on_batch=lambda w, x, _: jnp.tanh(x @ w.trainable["body"]) @ w.trainable["head"],
        loss=LOSS,
        input_spec=SPEC,
    )


def two_rounds(process, clients):
    state = process.initialize()
    for _ in range(2):
        state, metrics = process.next(state, clients)
    return process.get_model_weights(state), metrics["train"]["loss"]


def arithmetic():
    """TF32 would show in the product, and 32 bits in the others."""

    @covey.federated_computation("{<float32[64,64],float64[8,8],int64>}@CLIENTS")
    def program(values):
        own = covey.federated_map(lambda a, b, n: (a @ a, b @ b - 8, 3 * n), values)
        return own, covey.federated_sum(own), covey.federated_max(own)

    rng = np.random.default_rng(0)
    values = [
        (rng.standard_normal((64, 64), "f4"), 1 + rng.random((8, 8)) * 2**-30, 2**53 + n)
        for n in range(70)
    ]
    return program(values)


def algorithms():
    model, clients, sgd = plain_model(), cohort(), optax.sgd(0.05)
    processes = [
        learning.build_fed_prox(model, optax.sgd(0.05, 0.9), mu=0.1, epochs=2, shuffle=True),
        learning.build_fed_sgd(model, sgd),
    ]
    found = [two_rounds(process, clients) for process in processes]
    return found, learning.build_federated_evaluation(model)(model.initial_weights, clients)


def client_states():
    model, clients, sgd = plain_model(), cohort(), optax.sgd(0.05)
    processes = [
        learning.build_scaffold(model, 0.05, num_clients=len(clients)),
        learning.build_fed_per(model, sgd, local="head"),
    ]
    return [two_rounds(process, clients) for process in processes]


def other_aggregators():
    model, clients, sgd = plain_model(), cohort(), optax.sgd(0.05)
    private = aggregators.private_mean(
        noise_multiplier=1.0, clip_norm=0.1, clients_per_round=len(clients), seed=0
    )
    return [
        two_rounds(
            learning.build_fed_avg(model, sgd, aggregator=each, weighting="uniform"), clients
        )
        for each in (
            private,
            aggregators.clipped(aggregators.mean(), max_norm=0.1),
            aggregators.median(),
        )
    ]


def flax_with_batchnorm_and_dropout():
    from flax import nnx

    with jax.default_device("cpu"):
        r = nnx.Rngs(0)
        module = nnx.Sequential(
            *(
                lambda x: x.reshape(-1, 28, 28, 1),
                nnx.Conv(1, 8, (3, 3), 2, use_bias=False, rngs=r),
            ),
            *(nnx.BatchNorm(8, rngs=r), nnx.gelu, nnx.Dropout(0.2, rngs=r)),
            nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=r),
            *(lambda x: x.mean((1, 2)), nnx.Linear(8, 10, rngs=r)),
        )
    model = learning.from_flax(module, loss=LOSS, input_spec=SPEC)
    return two_rounds(learning.build_fed_avg(model, optax.sgd(0.05)), cohort())


def beyond_the_budget():
    """Its runtime has `SMALL_BUDGET`, a quarter of which does not hold the rows."""
    return two_rounds(learning.build_fed_avg(plain_model(), optax.sgd(0.05)), cohort(200))


SMALL_BUDGET = 64 << 20
CHECKS = [
    arithmetic,
    algorithms,
    client_states,
    other_aggregators,
    flax_with_batchnorm_and_dropout,
    beyond_the_budget,
]
