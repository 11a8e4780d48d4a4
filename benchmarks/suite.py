"""FedAvg on the models of suite_models.py: covey's engines beside a plain and a channels-last loop.

The contenders take turns, a round each, and the median counts. The rows are random numbers.
"""

import argparse
import copy
import json
import os
import statistics
import time

os.environ["COVEY_COMPILATION_CACHE"] = "off"

import numpy as np
import torch
from suite_models import CASES

import covey
from covey import learning

RATE = 0.01


def population(case):
    """Clients of 20 to 120 rows, of which none ends in a batch of one."""
    rng, clients = np.random.default_rng(0), {}
    for number, size in enumerate(2 * rng.integers(10, 61, case.clients)):
        shape = (size, *case.shape)
        x = rng.integers(case.tokens, size=shape) if case.tokens else rng.normal(size=shape)
        x = x.astype(np.int32 if case.tokens else np.float32)
        clients[str(number)] = {"x": x, "y": rng.integers(10, size=size, dtype=np.int32)}
    return clients


def loop(case, module, clients, layout):
    server, local = (copy.deepcopy(module).to(memory_format=layout) for _ in range(2))
    rows = [
        (
            torch.tensor(each["x"], dtype=torch.long if case.tokens else None),
            torch.tensor(each["y"]).long(),
        )
        for each in clients.values()
    ]
    examples = sum(len(y) for _, y in rows)

    def one_round():
        start = server.state_dict()
        mean = {name: torch.zeros_like(x, dtype=torch.float32) for name, x in start.items()}
        for x, y in rows:
            local.load_state_dict(start)
            optimizer = torch.optim.SGD(local.parameters(), lr=RATE)
            for inputs, labels in zip(x.split(case.batch), y.split(case.batch), strict=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(local(inputs), labels).backward()
                optimizer.step()
            for name, value in local.state_dict().items():
                mean[name].add_(value, alpha=len(y) / examples)
        server.load_state_dict(mean)

    return one_round, None


def in_covey(case, module, clients, engine):
    data = covey.data.FromTensorSlicesClientData(clients).preprocess(
        lambda ds: ds.batch(case.batch)
    )
    loss = torch.nn.CrossEntropyLoss()
    model = learning.from_torch(module, loss=loss, input_spec=data.element_type, engine=engine)
    process = learning.build_fed_avg(model, lambda own: torch.optim.SGD(own, lr=RATE))
    state = process.initialize()

    def one_round():
        nonlocal state
        state, _ = process.next(state, data.datasets())

    return one_round, "compiled" if "is compiled," in covey.explain(process.round) else "native"


def measure(name, engines, rounds, clock):
    case = CASES[name]
    torch.manual_seed(0)
    module, clients = case.build(), population(case)
    contenders = {"loop": (loop, torch.contiguous_format)}
    if any(weight.ndim == 4 for weight in module.parameters()):
        contenders["channels-last"] = loop, torch.channels_last
    contenders |= {engine: (in_covey, engine) for engine in engines}
    result, runs = {"model": name, "first": {}}, {}
    for contender, (build, option) in contenders.items():
        began = clock()
        runs[contender], engine = build(case, module, clients, option)
        runs[contender]()
        result["first"][contender] = round(clock() - began, 2)
        if contender == "auto":
            result["chose"] = engine
    times = {contender: [] for contender in runs}
    for _ in range(rounds):
        for contender, one_round in runs.items():
            time.sleep(0.02)  # PyTorch's threads spin for a while after their work
            began = clock()
            one_round()
            times[contender].append(clock() - began)
    return result | {contender: round(statistics.median(t), 5) for contender, t in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--engines", nargs="+", default=["auto"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one-core", action="store_true", help="CPU time, with one thread")
    args = parser.parse_args()
    if args.one_core:
        torch.set_num_threads(1)
    clock, gains = time.process_time if args.one_core else time.perf_counter, []
    with covey.runtime.local(workers=1 if args.one_core else None):
        for name in args.models:
            result = measure(name, args.engines, args.rounds, clock)
            best = min(result["loop"], result.get("channels-last", np.inf))
            gains.append(best / result[args.engines[0]])
            print(json.dumps(result | {"speed-up": round(gains[-1], 2)}), flush=True)
    print(f"Geometric mean {statistics.geometric_mean(gains):.2f}, slowest {min(gains):.2f}")


if __name__ == "__main__":
    main()
