"""Times the command: command.py [start] [growth]. Each time is on the clock, and then on the CPU.

`start` runs `covey stats` and `covey train` on the heart data, once to fill the cache of compiled
code and then in turns with `import jax`. `growth` calls them on a table with 5 and 10 times the
rows, columns or clients. Time that grows in proportion at most doubles between those two.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from harness import SHARED

from covey.tabular import stats, train

NAMES = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
USUAL = {"rows": 5_000, "columns": 20, "clients": 20}
REPEATS = 3


def seconds(call, *args, **kwargs):
    def now():
        return np.array([time.perf_counter(), sum(os.times()[:4])])

    before = now()
    call(*args, **kwargs)
    return now() - before


def shown(pair, unit):
    return f"{pair[0]:.2f}{unit} ({pair[1]:.2f}{unit})"


def start(folder):
    def turn(number):
        heart = [SHARED / "data/heart", "--columns", NAMES]
        label = ["--label", "num", "--one-vs-rest", "0", "--out", folder / f"run{number}"]
        commands = [["-c", "import jax"], ["-m", "covey", "stats", *heart]]
        commands.append(["-m", "covey", "train", *heart, *label])
        options = {"check": True, "capture_output": True}
        return [seconds(subprocess.run, [sys.executable, *words], **options) for words in commands]

    first, *later = map(turn, range(1 + REPEATS))
    jax, summary, training = np.median(later, axis=0)
    print("| Command | Time | Times `import jax` | Target |\n|---|---|---|---|")
    for name, took, target in [
        ("`import jax`", jax, ""),
        ("`covey stats`", summary, 1.5),
        ("`covey train`", training, 3),
        ("`covey train`, the first time", first[2], ""),
    ]:
        print(f"| {name} | {shown(took, ' s')} | {shown(took / jax, '')} | {target} |")


def write_table(path, rows, columns, clients):
    """Every tenth column holds text."""
    rng = np.random.default_rng(0)
    cells = rng.integers(0, 1000, (rows, columns))
    cells[:, 9::10] %= 5
    table = np.column_stack([np.arange(rows) % clients, cells[:, 0] > cells[:, 1], cells])
    formats = ["site%d", "%d", *("v%d" if at % 10 == 9 else "%d.5" for at in range(columns))]
    header = ",".join(["site", "y", *(f"x{at}" for at in range(columns))])
    np.savetxt(path, table, formats, ",", header=header, comments="")


def growth(folder):
    def times(**sizes):
        write_table(path := folder / "table.csv", **USUAL | sizes)
        summary = seconds(stats, path, client="site")
        return summary, seconds(train, path, client="site", label="y", rounds=10)

    warnings.simplefilter("ignore")
    os.environ["COVEY_COMPILATION_CACHE"] = "off"  # so that each size does the same work
    usual = times()
    print(f"\nThe usual table has {', '.join(f'{n:,} {name}' for name, n in USUAL.items())}.\n")
    print("| Command | More | Usual | 5 times | 10 times | 10 over 5 |\n|---|---|---|---|---|---|")
    for name, size in USUAL.items():
        half, whole = (times(**{name: size * factor}) for factor in (5, 10))
        for command, *took in zip(("stats", "train"), usual, half, whole, strict=True):
            cells = [*(shown(each, " s") for each in took), shown(took[2] / took[1], "")]
            print(f"| `covey {command}` | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["COVEY_COMPILATION_CACHE"] = f"{scratch}/compiled"
        for part in sys.argv[1:] or ["start", "growth"]:
            {"start": start, "growth": growth}[part](Path(scratch))
