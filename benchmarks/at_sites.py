"""Times real sites, as processes on loopback with TLS: at_sites.py [CASE ...]. Linux only.

Each site adds one to what was broadcast, so nearly all the time is the protocol's. A party's memory
is its peak, less what it held after a round with a few numbers.
"""

import argparse
import contextlib
import multiprocessing
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import covey

# Sites, float32 numbers in the model, and rounds.
CASES = {
    "small": (4, 1000, 50),
    "100MB": (4, 25_000_000, 4),
    "10MB": (4, 2_500_000, 4),
    "10MB-50": (50, 2_500_000, 3),
    "small-50": (50, 1000, 10),
}
PROGRAM = """
import numpy as np
import covey

def load(path):
    return covey.Dataset.from_tensor_slices(np.zeros(10, np.float32))

def rounds_of(size):
    work = covey.python_computation(returns=f"float32[{size}]")(lambda weights, rows: weights + 1)

    @covey.federated_computation(f"float32[{size}]@SERVER", "{float32*}@CLIENTS")
    def one_round(weights, data):
        sent = covey.federated_broadcast(weights)
        return covey.federated_mean(covey.federated_map(work, (sent, data)))

    return one_round

warm_up, one_round = rounds_of(3), rounds_of(SIZE)
"""


def megabytes(process, field):
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024 / 1e6


@contextlib.contextmanager
def running(count, size):
    """In the current folder. Gives the ids of the sites' processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"https://127.0.0.1:{probe.getsockname()[1]}"
    Path("rounds.py").write_text(PROGRAM.replace("SIZE", str(size)))
    hub, *keys = map(covey.sites.keygen, ["hub", *(f"site{n}" for n in range(count))])
    public = [pair[1] for pair in keys]
    study = covey.sites.new_study("study", key=hub[0], url=url, sites=public, program="rounds.py")
    command = [
        sys.executable,
        "-m",
        "covey",
        "site",
        "study",
        "--data=.",
        "--approve",
        study.digest,
    ]
    with contextlib.ExitStack() as stack:
        ids = []
        for private, _ in keys:
            site = subprocess.Popen([*command, "--key", private], stderr=subprocess.DEVNULL)
            stack.enter_context(site)
            stack.callback(site.kill)
            ids.append(site.pid)
        yield ids


def measure(count, size, rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        running(count, size) as ids,
        covey.sites.connect("study", key="hub.key", deadline=600) as sites,
    ):
        sites.program.warm_up(np.zeros(3, np.float32), sites.datasets())
        before = {party: megabytes(party, "VmRSS") for party in ("self", *ids)}
        weights, times = np.zeros(size, np.float32), []
        for _ in range(rounds):
            began = time.perf_counter()
            weights = sites.program.one_round(weights, sites.datasets())
            times.append(time.perf_counter() - began)
        hub, *others = (megabytes(party, "VmHWM") - held for party, held in before.items())
    assert (weights == rounds).all()
    return statistics.median(times[1:]), hub, max(others), before[ids[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    print("| Sites | Model, MB | s a round | Coordinator, MB | A site, MB | An idle site, MB |")
    print("|---|---|---|---|---|---|")
    for case in parser.parse_args().cases:
        count, size, _ = CASES[case]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            seconds, *memory = fresh.submit(measure, *CASES[case]).result()
        cells = " | ".join(f"{each:.0f}" for each in memory)
        print(f"| {count} | {4 * size / 1e6:g} | {seconds:.3f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
