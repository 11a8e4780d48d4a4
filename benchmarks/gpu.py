"""Checks covey on a GPU against a plain PyTorch loop on the CPU, and times it beside the same loop
on the card. It makes its own data. `make gpu` installs what it needs, and runs it.

With --device cpu it tries the same code without a GPU. It exits with 1 if a result differs.
"""

import argparse
import copy
import os
import statistics
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax
import numpy as np
import optax
import torch
from torch import nn

import covey

SPEC, BATCH, RATE = "<x=float32[?,784],y=int32[?]>", 20, 0.05
TOLERANCE = 0.02  # of the distance that the weights move in a round


def module_for(name):
    torch.manual_seed(0)
    layers = {
        "mlp": [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10)],
        "cnn": [
            *(nn.Unflatten(1, (1, 28, 28)), nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(4608, 10)),
        ],
        "transformer": [
            *(nn.Unflatten(1, (28, 28)), nn.Linear(28, 64)),
            nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True),
            *(nn.Flatten(), nn.Linear(1792, 10)),
        ],
    }
    return nn.Sequential(*layers[name])


def made_up(count):
    rng = np.random.default_rng(0)
    rule = rng.normal(size=(784, 10))
    inputs = (rng.normal(size=(n, 784)).astype(np.float32) for n in rng.integers(5, 100, count))
    return {f"c{i}": {"x": x, "y": np.int32((x @ rule).argmax(1))} for i, x in enumerate(inputs)}


def loop(module, data, device):
    """Gives a function that runs a round of FedAvg from the module's weights."""
    local = copy.deepcopy(module).to(device)
    start = copy.deepcopy(local.state_dict())
    clients = [[torch.tensor(own[key], device=device) for key in "xy"] for own in data.values()]
    optimizer = torch.optim.SGD(local.parameters(), RATE)

    def run():
        total = {name: torch.zeros_like(p) for name, p in local.named_parameters()}
        for x, y in clients:
            local.load_state_dict(start)
            for inputs, labels in zip(x.split(BATCH), y.long().split(BATCH), strict=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(local(inputs), labels).backward()
                optimizer.step()
            for name, parameter in local.named_parameters():
                total[name].add_(parameter.detach(), alpha=len(y))
        rows = sum(len(y) for _, y in clients)
        return {name: value.cpu().numpy() / rows for name, value in total.items()}

    return run


def in_covey(module, data, engine):
    if engine == "jax":

        def predict(w, x, training):
            return jax.nn.relu(x @ w["0.weight"].T + w["0.bias"]) @ w["2.weight"].T + w["2.bias"]

        model = covey.learning.FunctionalModel(
            initial_weights=covey.learning.ModelWeights(arrays(module)),
            predict_on_batch=lambda weights, x, training: predict(weights.trainable, x, training),
            loss=optax.softmax_cross_entropy_with_integer_labels,
            input_spec=SPEC,
        )
        process = covey.learning.build_fed_avg(model, optax.sgd(RATE))
    else:
        options = {"loss": nn.CrossEntropyLoss(), "input_spec": SPEC, "engine": engine}
        model = covey.learning.from_torch(module, **options)
        process = covey.learning.build_fed_avg(model, lambda p: torch.optim.SGD(p, RATE))
    clients = covey.data.FromTensorSlicesClientData(data).preprocess(lambda ds: ds.batch(BATCH))
    state = process.initialize()
    return lambda: process.get_model_weights(process.next(state, clients.datasets())[0]).trainable


def arrays(module):
    return {name: parameter.detach().numpy() for name, parameter in module.named_parameters()}


def timed(run, rounds):
    """The first round's time and result, and the median time of the others."""
    times = []
    for _ in range(rounds):
        began, result = time.perf_counter(), run()
        times.append(time.perf_counter() - began)
    return times[0], statistics.median(times[1:]), result


def distance(a, b):
    return np.sqrt(sum(np.square(a[name] - b[name]).sum() for name in a))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mlp", "cnn", "transformer"])
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--lanes", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    runtime = covey.runtime.local(device=args.device, lanes=args.lanes)
    data, wrong = made_up(args.clients), False
    torch.backends.cudnn.allow_tf32 = False  # both sides compute in full float32
    jax.config.update("jax_default_matmul_precision", "highest")
    print("| Model | Engine | Error | First round, s | s a round | Speed-up over the loop |")
    print("|---|---|---|---|---|---|")
    for name in args.models:
        module = module_for(name)
        expected = loop(module, data, "cpu")()
        plain = timed(loop(module, data, "cuda" if args.device == "gpu" else "cpu"), args.rounds)
        for engine in ["loop", "compiled", "native", *["jax"] * (name == "mlp")]:
            with runtime:
                found = (
                    plain
                    if engine == "loop"
                    else timed(in_covey(module, data, engine), args.rounds)
                )
            first, later, weights = found
            error = distance(weights, expected) / distance(arrays(module), expected)
            wrong |= not error < TOLERANCE
            figures = f"{error:.1e} | {first:.2f} | {later:.3f} | {plain[1] / later:.1f}"
            print(f"| {name} | {engine} | {figures} |", flush=True)
    raise SystemExit("A result differs from the CPU's." if wrong else 0)


if __name__ == "__main__":
    main()
