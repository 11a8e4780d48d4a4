"""Studies on loopback, whose sites are threads or processes."""

import contextlib
import json
import socket
import tempfile
import threading
from pathlib import Path

import covey


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def make_study(folder, names, program=None, url=None, **rules):
    """Keys and a study in `folder`. `program` is the text of its one file."""
    for name in ("hub", *names):
        covey.sites.keygen(folder / name)
    if program is not None:
        (folder / "analysis.py").write_text(program)
        rules["program"] = folder / "analysis.py"
    url = url or f"https://127.0.0.1:{free_port()}"
    keys = [folder / f"{name}.pub" for name in names]
    return covey.sites.new_study(
        folder / "study", key=folder / "hub.key", url=url, sites=keys, **rules
    )


@contextlib.contextmanager
def threads(study, paths, **options):
    """Runs a site for each path. Leave it after the coordinator has stopped."""
    folder, stop = study.path.parent, threading.Event()

    def site(name):
        own = {"key": folder / f"{name}.key", "state": folder / f"{name}-state"}
        covey.sites.run_site(
            study.path, data=paths[name], approve=study.digest, stop=stop, **own, **options
        )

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
