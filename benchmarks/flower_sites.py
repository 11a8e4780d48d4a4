"""Times the round of at_sites.py on Flower's deployment runtime: flower_sites.py PEERS [CASE ...].

PEERS/flower is Flower's environment. It runs without TLS and without masks, in a network that has
only loopback, and its server asks for replies as often as it can.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from at_sites import CASES
from loopback import LOOPBACK_ONLY, is_loopback_only

PROJECT = """
[project]
name = "rounds"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "covey"
[tool.flwr.app.components]
serverapp = "rounds:server"
clientapp = "rounds:client"
"""
APP = """
import statistics, time
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

count, size, rounds = CASE
server = ServerApp()
client = ClientApp()

def packed(weights):
    return RecordDict({"weights": ArrayRecord([weights])})

def unpacked(message):
    return message.content["weights"].to_numpy_ndarrays()[0]

@client.train()
def train(message, context):
    return Message(packed(unpacked(message) + 1), reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < count:
        time.sleep(0.1)
    weights, times = np.zeros(size, np.float32), []
    for _ in range(min(rounds, 4)):
        began, total, sent = time.perf_counter(), 0, packed(weights)
        waiting = set(grid.push_messages([Message(sent, node, "train") for node in nodes]))
        while waiting:
            for reply in grid.pull_messages(waiting):
                waiting.remove(reply.metadata.reply_to_message_id)
                total = total + unpacked(reply)
            time.sleep(0.05)
        weights = total / count
        times.append(time.perf_counter() - began)
    assert (weights == len(times)).all()
    print("SECONDS", statistics.median(times[1:]))
"""


def measure(programs, case):
    with tempfile.TemporaryDirectory() as home, contextlib.ExitStack() as stack:
        (app := Path(home, "app")).mkdir()
        (app / "pyproject.toml").write_text(PROJECT)
        (app / "rounds.py").write_text(APP.replace("CASE", str(case)))
        link = '[superlink.here]\naddress = "127.0.0.1:8000"\ninsecure = true\n'
        Path(home, "config.toml").write_text(link)
        environment = {"PATH": f"{programs}:{os.defpath}", "HOME": home, "FLWR_HOME": home}
        environment |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

        def start(*words):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(words, env=environment, start_new_session=True, **quiet)
            stack.callback(os.killpg, stack.enter_context(process).pid, signal.SIGKILL)

        start("flower-superlink", "--insecure", "--disable-runtime-dependency-installation")
        for _ in range(600):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", 8000)):
                    break
            time.sleep(0.1)
        for node in range(case[0]):
            start(
                "flower-supernode",
                "--insecure",
                "--superlink=127.0.0.1:8000",
                f"--port={9100 + node}",
            )
        command = ["flwr", "run", app, "here", "--stream"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        if not (found := re.search(r"SECONDS (\S+)", done.stdout)):
            raise SystemExit(done.stdout[-2000:] + done.stderr[-2000:])
        return float(found[1])


if __name__ == "__main__":
    if not is_loopback_only():
        os.execvp(LOOPBACK_ONLY[0], [*LOOPBACK_ONLY, sys.executable, *sys.argv])
    for name in sys.argv[2:] or ["small", "10MB", "100MB"]:
        seconds = measure(Path(sys.argv[1], "flower/bin").resolve(), CASES[name])
        print(f"{name}: {seconds:.2f} s a round", flush=True)
