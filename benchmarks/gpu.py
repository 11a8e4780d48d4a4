"""Checks covey on a GPU against the CPU, and times it beside a plain PyTorch loop on the card.
It makes its own data. `make gpu` installs what it needs, and runs it.

Name models or checks to run only those. With --device cpu it tries the same code without a GPU.
It exits with 1 if a result differs.
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # others share the card

import gpu_checks
import jax
import numpy as np
import torch
from gpu_models import BATCH, LAYERS, made_up, module_for
from torch import nn

import covey

RATE = 0.02
ROUNDING = 2e-5  # of an array's largest number. TF32 is off by ten times that.
TOLERANCE = 0.02  # of the distance that the weights move in a round
CHECKS = {check.__name__: check for check in gpu_checks.CHECKS}


def checked(name, device, lanes):
    """A check's largest error, and its faults."""
    expected, faults = jax.tree.leaves(CHECKS[name]()), []
    if (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        faults.append("the default runtime used the card")
    budget = gpu_checks.SMALL_BUDGET if name == "beyond_the_budget" else None
    with covey.runtime.local(device=device, lanes=lanes, memory_budget=budget):
        found, again = (jax.tree.leaves(CHECKS[name]()) for _ in range(2))
    error = np.max([0, *map(relative_error, found, expected)])
    faults += ["differs from the CPU"] * (not error < ROUNDING)
    faults += ["differs from run to run"] * (not all(map(np.array_equal, found, again)))
    return error, faults


def relative_error(found, expected):
    if expected.dtype.kind != "f":
        return float(not np.array_equal(found, expected))
    return np.abs(found - expected).max() / max(np.abs(expected).max(), 1e-30)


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
    clients = covey.data.FromTensorSlicesClientData(data).preprocess(lambda ds: ds.batch(BATCH))
    options = {"loss": nn.CrossEntropyLoss(), "input_spec": clients.element_type, "engine": engine}
    model = covey.learning.from_torch(module, **options)
    process = covey.learning.build_fed_avg(model, lambda p: torch.optim.SGD(p, RATE))
    state = process.initialize()
    return lambda: process.get_model_weights(process.next(state, clients.datasets())[0]).trainable


def on_the_cpu(name, clients):
    torch.set_num_threads(1)
    return loop(module_for(name), made_up(name, clients), "cpu")()


def timed(build, rounds):
    """The time of building with the first round, the median of the later ones, and the result."""
    times, began, run = [], time.perf_counter(), build()
    for _ in range(rounds):
        result = run()
        times.append(time.perf_counter() - began)
        began = time.perf_counter()
    return times[0], statistics.median(times[1:]), result


def contest(name, engines, args):
    module, data = module_for(name), made_up(name, args.clients)
    card, found = "cuda" if args.device == "gpu" else "cpu", {}
    with covey.runtime.local(device=args.device, lanes=args.lanes):
        for engine in engines:
            build = (loop, card) if engine == "loop" else (in_covey, engine)
            found[engine] = timed(lambda b=build: b[0](module, data, b[1]), args.rounds)
    return found


def distance(a, b):
    return np.sqrt(sum(np.square(a[name] - b[name]).sum() for name in b))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*CHECKS, *LAYERS])
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--lanes", type=int)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    models, wrong = [name for name in args.names if name not in CHECKS], False
    # Each job has a new process, so that it finds the card unused and nothing compiled.
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(**fresh) as pool:
        os.environ["COVEY_COMPILATION_CACHE"] = cache
        expected = {name: pool.submit(on_the_cpu, name, args.clients) for name in models}
        names = [name for name in args.names if name in CHECKS]
        checks = [pool.submit(checked, name, args.device, args.lanes) for name in names]
        print("| Check | Error | Faults |\n|---|---|---|")
        for name, check in zip(names, checks, strict=True):
            error, faults = check.result()
            wrong |= bool(faults)
            print(f"| {name} | {error:.1e} | {', '.join(faults) or 'none'} |", flush=True)
        expected = {name: job.result() for name, job in expected.items()}
        print("\n| Model | Engine | Error | First round, s | s a round | Speed-up over the loop |")
        print("|---|---|---|---|---|---|")
        for name in models:
            found = pool.submit(contest, name, ["loop", "auto", "native"], args).result()
            start = {key: p.detach().numpy() for key, p in module_for(name).named_parameters()}
            for engine, (first, later, weights) in found.items():
                error = distance(weights, expected[name]) / distance(start, expected[name])
                wrong |= not error < TOLERANCE
                figures = (
                    f"{error:.1e} | {first:.1f} | {later:.3f} | {found['loop'][1] / later:.1f}"
                )
                print(f"| {name} | {engine} | {figures} |", flush=True)
    raise SystemExit("A result differs from the CPU's." if wrong else 0)


if __name__ == "__main__":
    main()
