"""Studies on loopback, whose sites are threads or processes."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import covey


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def make_study(folder, names, program=None, url=None, also=(), **rules):
    """Keys and a study in `folder`. `program` is the text of its main file."""
    for name in ("hub", *names):
        covey.sites.keygen(folder / name)
    if program is not None:
        (folder / "analysis.py").write_text(program)
        rules["program"] = [folder / "analysis.py", *also]
    if program is None and "plan" not in rules:
        rules.setdefault("questions", True)
    url = url or f"https://127.0.0.1:{free_port()}"
    keys = [folder / f"{name}.pub" for name in names]
    return covey.sites.new_study(
        folder / "study", key=folder / "hub.key", url=url, sites=keys, **rules
    )


@contextlib.contextmanager
def threads(study, paths, **options):
    """Runs a site for each path. Leave it after the coordinator has stopped."""
    folder, stop = study.path.parent, threading.Event()
    run_site = covey.sites.run_site  # it loads on first use, and threads would race to import it

    def site(name):
        own = {"key": folder / f"{name}.key", "state": folder / f"{name}-state"}
        run_site(study.path, data=paths[name], approve=study.digest, stop=stop, **own, **options)

    running = [threading.Thread(target=site, args=[name], daemon=True) for name in paths]
    for thread in running:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in running:
            thread.join(30)


def connect(study, **options):
    return covey.sites.connect(study.path, key=study.path.parent / "hub.key", **options)


@contextlib.contextmanager
def in_process(paths, program=None, **rules):
    """The `Sites` of a new study, with a site for each name and path."""
    with tempfile.TemporaryDirectory() as folder:
        study = make_study(Path(folder), list(paths), program, **rules)
        with threads(study, paths), connect(study, deadline=300) as sites:
            yield sites


def audit(study, name, event=None):
    lines = (study.path.parent / f"{name}-state" / "audit.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if event in (None, entry["event"])]


class Processes(contextlib.AbstractContextManager):
    """Sites as processes of the command. Each reads NAME.csv, and writes to NAME.log."""

    def __init__(self, study):
        self.study, self.folder, self.running, self.given = study, study.path.parent, {}, {}

    def start(self, name, data=None, **environment):
        data, environment = self.given.setdefault(name, (data or f"{name}.csv", environment))
        flags = f"--key {name}.key --approve {self.study.digest} --data".split()
        outer = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        with (self.folder / f"{name}.log").open("ab") as log:
            self.running[name] = subprocess.Popen(
                [sys.executable, "-m", "covey", "site", "study", *flags, data],
                cwd=self.folder,
                env=outer | environment,
                stderr=log,
            )

    def kill(self, name):
        process = self.running.pop(name)
        process.kill()
        process.wait()

    def restart(self, name):
        self.kill(name)
        self.start(name)

    def __exit__(self, *_):
        for name in list(self.running):
            self.kill(name)


def until(condition):
    for _ in range(2400):
        if found := condition():
            return found
        time.sleep(0.05)
    raise TimeoutError
