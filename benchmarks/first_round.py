"""Times building a Flax ResNet's FedAvg and its first round, beside one `jax.jit` of its step.

Each figure comes from a new process. "Cached" is a second process with the same cache on disk.
"""

import os
import subprocess
import sys
import tempfile
import time

import jax
import optax
from flax import nnx
from harness import workload

import covey
import covey.data
import covey.learning

LOSS = optax.softmax_cross_entropy_with_integer_labels


def resnet(kind):
    rngs = nnx.Rngs(0)

    def layer(before, after, stride=1):
        convolve = nnx.Conv(before, after, (3, 3), stride, use_bias=False, rngs=rngs)
        groups = {"num_groups": 2} if kind == "GroupNorm" else {}
        return nnx.Sequential(convolve, getattr(nnx, kind)(after, **groups, rngs=rngs))

    class Residual(nnx.Module):
        def __init__(self, before, after, stride):
            self.body = nnx.Sequential(layer(before, after, stride), nnx.relu, layer(after, after))
            options = {"use_bias": False, "rngs": rngs}
            self.skip = nnx.Conv(before, after, (1, 1), stride, **options) if stride > 1 else None

        def __call__(self, x):
            return nnx.relu(self.body(x) + (self.skip(x) if self.skip else x))

    return nnx.Sequential(
        *(lambda x: x.reshape(-1, 28, 28, 1), layer(1, 16), nnx.relu),
        *(Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)),
        *(lambda x: x.mean((1, 2)), nnx.Linear(64, 10, rngs=rngs)),
    )


def one_jit(module, data):
    graph, weights, rest = nnx.split(module, nnx.Param, ...)

    def loss(weights, rest, x, y):
        module = nnx.merge(graph, weights, rest, copy=True)
        return LOSS(module(x), y).mean(), nnx.state(module, nnx.Not(nnx.Param))

    def step(weights, *more):
        gradient, rest = jax.grad(loss, has_aux=True)(weights, *more)
        return jax.tree.map(lambda w, g: w - 0.05 * g, weights, gradient), rest

    batch = max(data.values(), key=lambda own: len(own["y"]))
    jax.block_until_ready(jax.jit(step)(weights, rest, batch["x"][:20], batch["y"][:20]))


def first_round(module, data):
    clients = covey.data.FromTensorSlicesClientData(data).preprocess(lambda ds: ds.batch(20))
    model = covey.learning.from_flax(module, loss=LOSS, input_spec=clients.element_type)
    process = covey.learning.build_fed_avg(model, optax.sgd(0.05))
    process.next(process.initialize(), clients.datasets(workload.cohort("cnn", 0)))


def main():
    if sys.argv[1:]:
        module, data, began = resnet(sys.argv[1]), workload.clients(), time.perf_counter()
        {"jit": one_jit, "covey": first_round}[sys.argv[2]](module, data)
        return print(time.perf_counter() - began)
    print("| Norm | One jit, s | covey, s | Ratio | Cached, s |\n|---|---|---|---|---|")
    for kind in ("GroupNorm", "BatchNorm"):
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"COVEY_COMPILATION_CACHE": folder}
            commands = ([sys.executable, __file__, kind, who] for who in ("jit", "covey", "covey"))
            jit, cold, warm = (float(subprocess.check_output(c, env=environment)) for c in commands)
        print(f"| {kind} | {jit:.1f} | {cold:.1f} | {cold / jit:.1f} | {warm:.1f} |", flush=True)


if __name__ == "__main__":
    main()
