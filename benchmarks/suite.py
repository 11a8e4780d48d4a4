"""FedAvg on ordinary PyTorch models: covey's engines beside a plain and a channels-last loop.

Each contender has a new process of its own. Its first round includes building, with an empty cache
on disk. Then they take turns, a round each, and the median counts. The rows are random numbers.
"""

import argparse
import contextlib
import copy
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from suite_fresh import FRESH
from suite_models import CASES, PRETRAINED

RATE = 0.01
MODELS = CASES | FRESH | PRETRAINED
GROUPS = {"suite": list(CASES), "fresh": list(FRESH)}
LAYOUTS = {"plain": torch.contiguous_format, "channels-last": torch.channels_last}
PAUSE = 0.05  # PyTorch's threads spin for a while after their work

_one_round = None  # of this process's contender


def population(case):
    """Clients of 20 to 120 rows, of which none ends in a batch of one."""
    rng, clients = np.random.default_rng(0), {}
    for number, size in enumerate(2 * rng.integers(10, 61, case.clients)):
        shape = (size, *case.shape)
        x = rng.integers(case.tokens, size=shape) if case.tokens else rng.normal(size=shape)
        x = x.astype(np.int32 if case.tokens else np.float32)
        clients[str(number)] = {"x": x, "y": rng.integers(10, size=size, dtype=np.int32)}
    return clients


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=RATE)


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
            optimizer = sgd(local.parameters())
            for inputs, labels in zip(x.split(case.batch), y.split(case.batch), strict=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(local(inputs), labels).backward()
                optimizer.step()
            for name, value in local.state_dict().items():
                mean[name].add_(value, alpha=len(y) / examples)
        server.load_state_dict(mean)

    return one_round


def import_covey():
    """Only in covey's processes, and before the clock starts, as PyTorch is imported."""
    global covey
    import covey.data
    import covey.learning
    import covey.program


def adapted(case, module, clients, engine):
    data = covey.data.FromTensorSlicesClientData(clients).preprocess(
        lambda ds: ds.batch(case.batch)
    )
    loss, spec = torch.nn.CrossEntropyLoss(), data.element_type
    return covey.learning.from_torch(module, loss=loss, input_spec=spec, engine=engine), data


def in_covey(case, module, clients, engine):
    model, data = adapted(case, module, clients, engine)
    process = covey.learning.build_fed_avg(model, sgd)
    state = process.initialize()

    def one_round():
        nonlocal state
        state, _ = process.next(state, data.datasets())

    return one_round, process


def first_round(name, contender):
    """Its seconds, and the engine that ran."""
    global _one_round
    torch.manual_seed(0)
    case, process = MODELS[name], None
    module, clients = case.build(), population(case)
    if contender not in LAYOUTS:
        import_covey()
    began = time.perf_counter()
    if contender in LAYOUTS:
        _one_round = loop(case, module, clients, LAYOUTS[contender])
    else:
        _one_round, process = in_covey(case, module, clients, contender)
    _one_round()
    seconds = time.perf_counter() - began
    is_compiled = process and "is compiled," in covey.explain(process.round)
    return seconds, "compiled" if is_compiled else "native"


def next_round():
    time.sleep(PAUSE)
    began = time.perf_counter()
    _one_round()
    return time.perf_counter() - began


def sweep(name, engine, rounds):
    """The seconds that three algorithms take with two seeds each."""
    import_covey()
    case = MODELS[name]
    clients, learning = population(case), covey.learning
    algorithms = {
        "FedAvg": lambda model, seed: learning.build_fed_avg(model, sgd, seed=seed),
        "FedProx": lambda model, seed: learning.build_fed_prox(model, sgd, mu=0.1, seed=seed),
        "SCAFFOLD": lambda model, seed: learning.build_scaffold(
            model, RATE, num_clients=case.clients, seed=seed
        ),
    }

    def trial(seed, algorithm):
        model, data = adapted(case, case.build(), clients, engine)
        return {"process": algorithm(model, seed), "data": data}

    began = time.perf_counter()
    covey.program.sweep(trial, {"algorithm": algorithms}, seeds=2, rounds=rounds, progress=False)
    return time.perf_counter() - began


@contextlib.contextmanager
def new_process():
    """Gives a function that calls another there, and waits for its result."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context) as process:
        process.submit(use_cache, cache).result()
        yield lambda *call: process.submit(*call).result()


def use_cache(folder):
    os.environ["COVEY_COMPILATION_CACHE"] = folder


def measure(name, rounds, both):
    convolves = any(weight.ndim == 4 for weight in MODELS[name].build().parameters())
    loops = list(LAYOUTS)[: 1 + convolves]
    calls, first, engines = {}, {}, {}
    with contextlib.ExitStack() as stack:

        def start(contender):
            calls[contender] = stack.enter_context(new_process())
            first[contender], engines[contender] = calls[contender](first_round, name, contender)

        for contender in (*loops, "auto"):
            start(contender)
        other = "native" if engines["auto"] == "compiled" else "compiled"
        if both:
            start(other)
        turns = [{each: call(next_round) for each, call in calls.items()} for _ in range(rounds)]
    times = {each: statistics.median(turn[each] for turn in turns) for each in calls}
    best = min(loops, key=times.get)
    return {
        "model": name,
        "auto chose": engines["auto"],
        "loop, ms": round(1000 * times[best]),
        "speed-up": times[best] / times["auto"],
        **({"other engine": times[best] / times[other]} if both else {}),
        "first round, s": first["auto"],
        "over the loop's": first["auto"] / first[best],
    }


def measure_sweep(name, rounds):
    times = {}
    for engine in ("auto", "native"):
        with new_process() as call:
            times[f"{engine}, s"] = call(sweep, name, engine, rounds)
    return {"model": name, **times, "ratio": times["auto, s"] / times["native, s"]}


def summary(results):
    if "ratio" in results[0]:
        return f"Geometric mean {statistics.geometric_mean(r['ratio'] for r in results):.2f}"
    gains, firsts = ([r[key] for r in results] for key in ("speed-up", "over the loop's"))
    lines = [
        f"Speed-up: geometric mean {statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}",
        f"First round over the loop's: median {statistics.median(firsts):.1f}, "
        f"most {max(firsts):.1f}",
    ]
    if "other engine" in results[0]:
        shares = [min(1, r["speed-up"] / r["other engine"]) for r in results]
        native = [r["speed-up" if r["auto chose"] == "native" else "other engine"] for r in results]
        lines.append(f"auto has at least {min(shares):.2f} of the better engine's speed")
        lines.append(f"The native engine over the loop: {min(native):.2f} to {max(native):.2f}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["suite"], help=", ".join(GROUPS | MODELS))
    parser.add_argument("--both", action="store_true", help="also time the other engine")
    parser.add_argument("--sweep", action="store_true", help="time a sweep, as auto and natively")
    parser.add_argument("--rounds", type=int, help="that are timed, 9; or of a sweep's runs, 20")
    parser.add_argument("--json", type=argparse.FileType("a"), help="add a line for each model")
    args = parser.parse_args()
    names = [name for each in args.models for name in GROUPS.get(each, [each])]
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"no such model: {unknown[0]}")
    results = []
    for name in names:
        if args.sweep:
            result = measure_sweep(name, args.rounds or 20)
        else:
            result = measure(name, args.rounds or 9, args.both)
        if not results:
            print(f"| {' | '.join(result)} |\n|{'---|' * len(result)}")
        cells = (f"{x:.2f}" if isinstance(x, float) else str(x) for x in result.values())
        print(f"| {' | '.join(cells)} |", flush=True)
        if args.json:
            print(json.dumps(result), file=args.json, flush=True)
        results.append(result)
    print(summary(results))


if __name__ == "__main__":
    main()
