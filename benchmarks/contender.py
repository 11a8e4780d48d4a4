"""Runs one workload in covey, and prints a line of JSON as the peers' scripts do.

The clock starts after imports and reading files. It includes building the ClientData, and in
every round choosing and preparing the cohort.
"""

import argparse
import contextlib
import importlib
import json
import sys
from pathlib import Path

import models
import optax
import speakers
from harness import SHARED, Clock, workload

import covey
import covey.data
import covey.learning

FRAMEWORKS = {"flax": "flax.nnx", "keras": "keras", "torch": "torch"}


def batched(data, size):
    """Empties `data`: a ClientData has its own copy, and the peers hold only one."""
    clients = covey.data.FromTensorSlicesClientData(data)
    data.clear()
    return clients.preprocess(lambda ds: ds.batch(size))


def score(model, weights, columns):
    test = covey.Dataset.from_tensor_slices(columns).batch(100)
    found = covey.learning.build_federated_evaluation(model)(weights, [test])["eval"]
    return found["accuracy"], found["loss"]


def image_model(name, variant):
    weights = workload.initial_weights(name)
    if variant in FRAMEWORKS:
        return getattr(importlib.import_module("frameworks"), f"{variant}_model")(name, weights)
    return models.image_model(weights)


def client_optimizer(variant):
    if variant == "torch":
        torch = sys.modules["torch"]
        return lambda parameters: torch.optim.SGD(parameters, lr=workload.CLIENT_LEARNING_RATE)
    return optax.sgd(workload.CLIENT_LEARNING_RATE)


def train(name, variant, rounds):
    data = workload.clients()
    clock = Clock()
    clients, model = batched(data, workload.BATCH_SIZE), image_model(name, variant)
    if variant == "by-hand":
        weights = model.initial_weights
        next_round = by_hand(model)
        for number in range(rounds):
            weights = next_round(weights, clients.datasets(workload.cohort(name, number)))
            clock.lap()
    else:
        process = covey.learning.build_fed_avg(model, client_optimizer(variant))
        state = process.initialize()
        for number in range(rounds):
            state, _ = process.next(state, clients.datasets(workload.cohort(name, number)))
            clock.lap()
        weights = process.get_model_weights(state)
    return clock, *score(model, weights, dict(zip("xy", workload.examples("t10k"), strict=True)))


def train_module(name, engine, rounds):
    """One of the modules in torch_models.py, written as PyTorch's users write them."""
    torch, own = map(importlib.import_module, ("torch", "torch_models"))
    name, data = name.removeprefix("torch-"), workload.clients()
    clock = Clock()
    clients, module = batched(data, workload.BATCH_SIZE), own.build(name)
    options = {"input_spec": clients.element_type, "engine": engine}
    model = covey.learning.from_torch(module, loss=torch.nn.CrossEntropyLoss(), **options)
    process = covey.learning.build_fed_avg(model, client_optimizer("torch"))
    state = process.initialize()
    for number in range(rounds):
        state, _ = process.next(state, clients.datasets(own.cohort(name, number)))
        clock.lap()
    model.assign_weights(module, process.get_model_weights(state))
    return clock, *own.test_metrics(module)


def by_hand(model):
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
    example = importlib.import_module("fed_avg_by_hand")

    def loss(weights, batch):
        return model.loss(models.predict(weights, batch["x"], True), batch["y"])

    rate = workload.CLIENT_LEARNING_RATE
    return example.build(model.initial_weights, loss, rate, model.input_spec).next


def evaluate(name, variant, rounds):
    data = workload.clients()
    clock = Clock()
    clients, model = batched(data, workload.BATCH_SIZE), image_model("mlp", variant)
    evaluation = covey.learning.build_federated_evaluation(model)
    for _ in range(rounds):
        found = evaluation(model.initial_weights, clients.datasets(clients.client_ids))["eval"]
        clock.lap()
    return clock, found["accuracy"], found["loss"]


def train_lstm(name, variant, rounds):
    data = speakers.clients(SHARED)
    names, test = list(data), speakers.test_rows(data)
    clock = Clock()
    clients = batched(data, speakers.BATCH_SIZE)
    model = models.character_model(speakers.initial_weights(), speakers.LENGTH)
    process = covey.learning.build_fed_avg(model, optax.sgd(speakers.LEARNING_RATE))
    state = process.initialize()
    for number in range(rounds):
        state, _ = process.next(state, clients.datasets(speakers.cohort(names, number)))
        clock.lap()
    return clock, *score(model, process.get_model_weights(state), test)


def top_words(name, variant, rounds):
    importlib.import_module("covey.analytics")
    data = {speaker: {"text": lines} for speaker, lines in speakers.speeches(SHARED).items()}
    clock = Clock()
    clients = covey.data.FromTensorSlicesClientData(data)
    for _ in range(rounds):
        top = covey.analytics.top_k_words(clients, k=30, column="text")
        clock.lap()
    print(json.dumps({"details": {"top": top}}))
    return clock, 0, 0


def runtime_for(variant):
    if variant == "ray":
        return importlib.import_module("ray_cluster").two_workers()
    return covey.runtime.local(device="gpu") if variant == "gpu" else contextlib.nullcontext()


def main():
    runs = {"softmax": train, "mlp": train, "cnn": train, "eval": evaluate}
    runs |= {"lstm": train_lstm, "topk": top_words}
    runs |= {f"torch-{name}": train_module for name in ("mlp", "transformer", "cnn", "resnet")}
    sys.dont_write_bytecode = True  # the shared folder is not ours
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=runs)
    parser.add_argument("--rounds", type=int, default=6)
    variants = ["jax", "by-hand", *FRAMEWORKS, "ray", "gpu", "auto", "compiled", "native"]
    parser.add_argument("--variant", choices=variants, default="jax")
    args = parser.parse_args()
    if args.variant in FRAMEWORKS:
        importlib.import_module("frameworks")
        importlib.import_module(FRAMEWORKS[args.variant])
    with runtime_for(args.variant):
        clock, accuracy, loss = runs[args.workload](args.workload, args.variant, args.rounds)
        clock.report(f"covey-{args.variant}", args.workload, accuracy, loss)


if __name__ == "__main__":
    main()
