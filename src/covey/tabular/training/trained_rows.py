"""The note `trained_rows`, by which `evaluate` recognises the rows that a model was trained on."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from covey.data import ClientData, hashes_of
from covey.frame.cells import listed
from covey.report.wording import counted
from covey.tabular.inputs.preprocessing import Json, Preprocessing
from covey.tabular.training.splitting import Holdout


def note(by_client: dict[str, str], hides_clients: bool) -> Json:
    """Of each client's hash. A run that hides clients stores no id, nor a hash of one alone, which
    trying all record numbers would undo."""
    if hides_clients:
        return {"anonymous": sorted(_anonymous(*client) for client in by_client.items())}
    return {"clients": by_client}


def hashes(steps: Preprocessing, clients: ClientData) -> dict[str, str]:
    """Each client's hash of the examples that it would train on."""
    holdout = Holdout.of(steps.flags)
    if holdout.fraction:
        clients = holdout.view(test=False).of(clients)
    return hashes_of(steps.examples(clients))


def recognise(
    stored: Mapping[str, Any], steps: Preprocessing, clients: ClientData
) -> tuple[frozenset[str], str | None]:
    """The clients that bring the very rows they trained on, and why others may have trained too."""
    if "anonymous" in stored:
        return _without_ids(set(stored["anonymous"]), steps, clients)
    if "clients" in stored:
        return _by_id(stored["clients"], steps, clients)
    return frozenset(), "The model has no record of its rows"


def _by_id(
    trained: Mapping[str, str], steps: Preprocessing, clients: ClientData
) -> tuple[frozenset[str], str | None]:
    known = [name for name in clients.client_ids if name in trained]
    now = hashes(steps, clients) if known else {}
    changed = [name for name in known if now.get(name) != trained[name]]
    doubt = f"The rows of {listed(changed, 5)} differ from the table of training"
    return frozenset(known).difference(changed), doubt if changed else None


def _without_ids(
    trained: set[str], steps: Preprocessing, clients: ClientData
) -> tuple[frozenset[str], str | None]:
    now = hashes(steps, clients)
    unchanged = frozenset(name for name in now if _anonymous(name, now[name]) in trained)
    others = len(clients) - len(unchanged)
    if not others or len(unchanged) == len(trained):  # then any others must be new
        return unchanged, None
    return unchanged, (
        "A private model keeps no ids, and cannot tell whether the rows of "
        f"{counted(others, 'client')} are new or were changed"
    )


def _anonymous(client_id: str, rows_hash: str) -> str:
    return hashlib.sha256(json.dumps([client_id, rows_hash]).encode()).hexdigest()[:16]
