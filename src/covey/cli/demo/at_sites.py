"""`covey demo --sites`: a coordinator, and four sites as processes of their own, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from covey import program, sites
from covey.report.terminal import Terminal
from covey.report.wording import Share

NAMES, ROUNDS = ("north", "south", "east", "west"), 10


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        study = _study(folder)
        for name in NAMES:
            site = stack.enter_context(_site(folder, name, study.digest))
            stack.callback(site.terminate)
        with sites.connect(study.path, key=folder / "hub.key", deadline=300) as clients:
            process, evaluate = clients.program.process, clients.program.evaluate
            weights = program.train(process, clients, rounds=ROUNDS).weights
            score = evaluate(weights, clients.part("test").datasets())["eval"]
        sent = {name: _sent(folder / f"{name}-state") for name in NAMES}
    return {"digest": study.digest, "rounds": ROUNDS, "test": score, "sent": sent}


def show(result: dict[str, Any]) -> None:
    page, test = Terminal(), result["test"]
    page.say("Training at four sites", "bold")
    page.say(
        "Four processes each hold a file of handwritten digits (UCI; Alpaydin and Kaynak, 1998). "
        f"They approved the study {result['digest'][:12]}, and dialled the coordinator over TLS."
    )
    page.say()
    row = result["rounds"], int(test["num_examples"]), Share(test["accuracy"])
    page.table(("rounds", "held-out digits", "accuracy"), [row])
    page.heading("What each site sent, by its own audit log")
    header = ("site", "masked uploads", "bytes", "in the clear", "the last upload begins")
    page.table(header, ([name, *sent.values()] for name, sent in result["sent"].items()))
    page.say()
    page.say("Each upload looks random. The masks cancel only in the total of all four.")
    page.say("For a study of your own, see docs/sites.md, or begin with `covey study new --help`.")


def _study(folder: Path) -> "sites.Study":
    with resources.as_file(resources.files(__package__)) as own:
        rows = np.loadtxt(own / "digits.csv.gz", np.int32, delimiter=",")
        for name, part in zip(NAMES, np.split(rows, [300, 700, 1200]), strict=True):
            np.savetxt(folder / f"{name}.csv", part, "%d", ",")
        (key, _), *others = (sites.keygen(folder / name) for name in ("hub", *NAMES))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"https://127.0.0.1:{probe.getsockname()[1]}"
        public, main = [pair[1] for pair in others], own / "digits_study.py"
        return sites.new_study(folder / "study", key=key, url=url, sites=public, program=main)


def _site(folder: Path, name: str, digest: str) -> subprocess.Popen[bytes]:
    flags = ["--key", f"{name}.key", "--data", f"{name}.csv", "--approve", digest]
    command = [sys.executable, "-m", "covey", "site", "study", *flags]
    direct = os.environ | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    return subprocess.Popen(command, cwd=folder, env=direct, stderr=subprocess.DEVNULL)


def _sent(state: Path) -> dict[str, Any]:
    entries = map(json.loads, (state / "audit.jsonl").read_text().splitlines())
    uploads = [entry for entry in entries if entry["event"] == "upload"]
    masked = [entry["size"] for entry in uploads if entry["kind"].startswith("masked")]
    last = (state / "outbox" / f"{uploads[-1]['request']}.sums").read_bytes()
    counts = {"masked": len(masked), "bytes": sum(masked), "clear": len(uploads) - len(masked)}
    return counts | {"begins": last[:16].hex()}
