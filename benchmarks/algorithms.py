"""Times SCAFFOLD and the kit's examples beside FedAvg on mlp: algorithms.py [NAME ...] [--torch].

FedAvg is given the same arithmetic, but its clients keep nothing: they read a shared value in the
place of a state, and send what they would keep. IFCA evaluates its two models first, so FedAvg's
time includes two evaluations of the cohort. The last column is against plain FedAvg.

Every client has taken part before the clock starts, as in most of a long run. With `--new-clients`
none has, and the times include what the system takes to give the process memory for their states.
"""

import argparse
import operator
import runpy
import statistics
import time
from pathlib import Path

import contender
from harness import workload
from jax.tree import map as each

from covey import learning
from covey.learning import kit

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def seconds(clients, processes, clock, warm, rounds=12):
    """The median time of a round for each `(process, extra work)`. They take turns."""
    states, laps = [process.initialize() for process, _ in processes], [[] for _ in processes]
    if warm:
        states[0], _ = processes[0][0].next(states[0], clients.datasets())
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
    parser.add_argument("--new-clients", action="store_true")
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

    def stateless(step):
        def first(server, sent):
            return server.apply(sent[0])

        options = {"client_optimizer": optimizer, "shared": lambda w: each(lambda x: 0 * x, w)}
        return kit.build_algorithm("fed_avg", model, step, first, **options)

    def as_fed_dyn(client):
        result = client.train(pull=0.01, offset=client.shared)
        kept = each(lambda g, d: g + 0.01 * d, client.shared, result.change)
        return result.send((result.change, kept))

    def as_ditto(client):
        result = client.train()
        return result.send((result.change, client.train(result, pull=0.1).weights))

    def as_scaffold(client):
        result = client.train(offset=each(lambda c, w: c - 1e-6 * w, client.shared, client.weights))
        move = each(lambda c, d: -c - d / result.steps, client.shared, result.change)
        return result.send((result.change, move, each(operator.add, client.shared, move)))

    population = {"num_clients": workload.NUM_CLIENTS}
    cases = {
        "fed_nova": ({}, fed_avg, len),
        "fed_dyn": ({"alpha": 0.01, **population}, stateless(as_fed_dyn), len),
        "ditto": ({"strength": 0.1}, stateless(as_ditto), len),
        "ifca": ({"starts": [start, start]}, fed_avg, evaluate_twice),
        "scaffold": (population, stateless(as_scaffold), len),
    }
    print("| Algorithm | s a round | FedAvg's | Ratio | To plain FedAvg |\n|---|---|---|---|---|")
    for name in args.names or cases:
        options, baseline, extra = cases[name]
        if name == "scaffold":
            process = learning.build_scaffold(model, workload.CLIENT_LEARNING_RATE, **options)
        else:
            process = runpy.run_path(EXAMPLES / f"{name}.py")["build"](model, optimizer, **options)
        turns = [(process, len), (baseline, extra), (fed_avg, len)]
        own, same, plain = seconds(clients, turns, clock, warm=not args.new_clients)
        cells = f"{own:.3f} | {same:.3f} | {own / same:.2f} | {own / plain:.2f}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
