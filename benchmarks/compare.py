"""Times covey beside other simulators: compare.py PEERS [WORKLOAD ...]. Linux only.

PEERS is a folder of virtual environments named fedjax, pfl, flower and tff, made as
shared/bench/peers.md says. Those that are absent are left out. The contenders take turns, each
run in a new process and in a network that has only loopback, since some peers open ports.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from harness import SHARED
from loopback import LOOPBACK_ONLY

HERE = Path(__file__).resolve().parent

# For each peer: its environment, or None for this one, and its script.
PEERS = {
    "FedJAX": ("fedjax", SHARED / "bench/peer_fedjax.py"),
    "pfl": ("pfl", SHARED / "bench/peer_pfl.py"),
    "PyTorch loop": (None, SHARED / "bench/peer_torch_loop.py"),
    "PyTorch LSTM loop": (None, HERE / "torch_lstm.py"),
    "plain loop": (None, SHARED / "bench/peer_torch_models.py"),
    "channels-last loop": (None, SHARED / "bench/peer_torch_models.py", "--channels-last"),
    "Flower": ("flower", SHARED / "bench/peer_flower.py"),
    "TFF": ("tff", SHARED / "bench/peer_tff.py"),
}
TRAINERS = ["FedJAX", "pfl", "PyTorch loop"]
ADAPTED = ["covey flax", "covey keras", "covey torch", "covey ray"]
CONTENDERS = {
    "softmax": ["covey", "covey by-hand", *TRAINERS],
    "mlp": ["covey", "covey by-hand", *ADAPTED, *TRAINERS, "Flower"],
    "cnn": ["covey", *ADAPTED, *TRAINERS],
    "eval": ["covey", *TRAINERS],
    "lstm": ["covey", "PyTorch LSTM loop"],
    "topk": ["covey", "TFF"],
    "torch-mlp": ["covey", "covey native", "plain loop"],
    "torch-transformer": ["covey", "covey native", "plain loop"],
    "torch-cnn": ["covey", "covey compiled", "plain loop", "channels-last loop"],
    "torch-resnet": ["covey", "covey compiled", "plain loop", "channels-last loop"],
}
# These amplify rounding; the others get 1e-3.
LOSS_TOLERANCE = {"cnn": 0.08, "lstm": 0.01, "torch-cnn": 0.03, "torch-resnet": 0.05}


def command(contender, workload, peers):
    if contender not in PEERS:
        variant = contender.partition(" ")[2] or ("auto" if "torch" in workload else "jax")
        return [sys.executable, HERE / "contender.py", workload, "--variant", variant]
    environment, script, *flags = PEERS[contender]
    python = peers / environment / "bin/python" if environment else Path(sys.executable)
    words = [python, "-B", script, workload.removeprefix("torch-"), *flags]
    return words if python.exists() else None


def run_once(words):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment |= {"JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
    environment["COVEY_COMPILATION_CACHE"] = "off"  # or first rounds would compile nothing
    done = subprocess.run(
        [*LOOPBACK_ONLY, *map(str, words)], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, words))} failed:\n{done.stderr[-3000:]}")
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    return {key: value for line in lines for key, value in line.items()}


def require_agreement(workload, runs):
    first = runs["covey"][0]
    for contender, results in runs.items():
        for result in results:
            if workload == "topk":
                agrees = result["details"]["top"] == first["details"]["top"]
            else:
                gap = abs(result["test_loss"] - first["test_loss"])
                agrees = gap <= LOSS_TOLERANCE.get(workload, 1e-3)
            if not agrees:
                raise SystemExit(f"{contender} and covey disagree on {workload}: {result}, {first}")


def compare(workload, peers, repeats, only):
    wanted = [name for name in CONTENDERS[workload] if not only or name in ("covey", *only)]
    commands = {name: words for name in wanted if (words := command(name, workload, peers))}
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, words in commands.items():
            runs[name].append(run_once(words))
    require_agreement(workload, runs)
    figures = ("round_s", "setup_s", "peak_rss_mb")
    return {
        name: {key: statistics.median(result[key] for result in results) for key in figures}
        for name, results in runs.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("workloads", nargs="*", default=list(CONTENDERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", help="a contender to run beside covey")
    parser.add_argument("--json", type=Path, help="also write the medians here, for chart.py")
    args = parser.parse_args()
    print("| Workload | Contender | s a round | Times covey's | First round, s | Peak, MB |")
    print("|---|---|---|---|---|---|")
    found = {}
    for workload in args.workloads:
        medians = found[workload] = compare(workload, args.peers.resolve(), args.repeats, args.only)
        for name, own in medians.items():
            ratio = own["round_s"] / medians["covey"]["round_s"]
            cells = f"{own['round_s']:.4f} | {ratio:.2f} | {own['setup_s']:.2f}"
            print(f"| {workload} | {name} | {cells} | {own['peak_rss_mb']:.0f} |", flush=True)
    if args.json:
        args.json.write_text(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
