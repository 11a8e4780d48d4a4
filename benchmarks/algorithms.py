"""Times SCAFFOLD and the kit's examples beside FedAvg on mlp: algorithms.py [NAME ...] [--torch].

FedAvg is given the same arithmetic in its local steps, and keeps nothing at the clients. Beside
FedDyn its gradient gains the same two terms. Beside SCAFFOLD it gains an offset, and the clients
send two tensors for each weight. Ditto trains twice, so FedAvg gets a second epoch, with a pull.
IFCA evaluates its two models first, so FedAvg's time includes two evaluations of the cohort.
"""

import argparse
import runpy
import statistics
import time
from pathlib import Path

import contender
import jax
from harness import workload

from covey import learning
from covey.learning import kit

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def seconds(clients, processes, clock, rounds=12):
    """The median time of a round for each `(process, extra work)`. They take turns."""
    states, laps = [process.initialize() for process, _ in processes], [[] for _ in processes]
    for number in range(rounds):
        cohort = clients.datasets(workload.cohort("mlp", number))
        for index, (process, extra) in enumerate(processes):
            start = clock()
            states[index], _ = process.next(states[index], cohort)
            extra(cohort)
            laps[index].append(clock() - start)
    return [statistics.median(own[1:]) for own in laps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    variant = "torch" if args.torch else "jax"
    clock = time.process_time if args.cpu_time else time.perf_counter
    clients = contender.batched(workload.clients(), workload.BATCH_SIZE)
    model = contender.image_model("mlp", variant)
    optimizer, evaluate = (
        contender.client_optimizer(variant),
        learning.build_federated_evaluation(model),
    )
    start = getattr(model.initial_weights, "trainable", model.initial_weights)

    def evaluate_twice(cohort):
        return [evaluate(model.initial_weights, cohort) for _ in range(2)]

    fed_avg = learning.build_fed_avg(model, optimizer)

    def corrected(*steps, **options):
        return kit.build_algorithm("fed_avg", model, *steps, client_optimizer=optimizer, **options)

    def zeros(weights):
        return jax.tree.map(lambda x: 0 * x, weights)

    def with_an_offset(client):
        result = client.train(offset=client.shared)
        return result.send((result.change, jax.tree.map(lambda d: d / result.steps, result.change)))

    def with_both_terms(client):
        return client.train(pull=0.01, offset=client.shared)

    def with_a_pulled_epoch(client):
        first = client.train()
        return first.send(client.train(first, pull=0.1).change)

    cases = {
        "fed_nova": ({}, fed_avg, len),
        "fed_dyn": (
            {"alpha": 0.01, "num_clients": workload.NUM_CLIENTS},
            corrected(with_both_terms, shared=zeros),
            len,
        ),
        "ditto": ({"strength": 0.1}, corrected(with_a_pulled_epoch), len),
        "ifca": ({"starts": [start, start]}, fed_avg, evaluate_twice),
        "scaffold": (
            {"num_clients": workload.NUM_CLIENTS},
            corrected(with_an_offset, lambda server, sent: server.apply(sent[0]), shared=zeros),
            len,
        ),
    }
    print("| Algorithm | s a round | FedAvg's | Ratio |\n|---|---|---|---|")
    for name in args.names or cases:
        options, baseline, extra = cases[name]
        if name == "scaffold":
            process = learning.build_scaffold(model, workload.CLIENT_LEARNING_RATE, **options)
        else:
            process = runpy.run_path(EXAMPLES / f"{name}.py")["build"](model, optimizer, **options)
        own, plain = seconds(clients, [(process, len), (baseline, extra)], clock)
        print(f"| {name} | {own:.3f} | {plain:.3f} | {own / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
