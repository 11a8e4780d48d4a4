"""The formats of a run's files. docs/training.md describes them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from covey.core.errors import RunError
from covey.formats import Format, Json


class Settings(TypedDict):
    settings: dict[str, Any]


class Weights(TypedDict):
    round: int
    tree: Any
    frozen: NotRequired[str]  # the hash of the weights that are in a file of their own


class Checkpoint(TypedDict):
    round: int
    sampler_key: str
    cohorts: str | None
    best: dict[str, Any]
    clock: NotRequired[Any]
    frozen: NotRequired[str]  # the hash of the values that are left out, as the model has them


def _name_the_accountant(run: Json) -> Json:
    """A private run that names no accountant was accounted by RDP."""
    settings = run["settings"]
    if "privacy" not in settings:
        return run
    return {"settings": settings | {"privacy": {"accountant": "rdp"} | settings["privacy"]}}


def numbered(*by_client: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Tables by client id, with numbers in place of the ids. They go by the order of the values,
    which tells nothing of who the clients are."""
    ids = {client_id for table in by_client for client_id in table}
    order = sorted(ids, key=lambda each: repr([table.get(each) for table in by_client]))
    return [
        {f"#{number}": table[each] for number, each in enumerate(order, 1) if each in table}
        for table in by_client
    ]


def _number_the_clients(keys: list[str], note: Json) -> Json:
    """Earlier releases stored the ids under these keys even for a run that hides clients."""
    tables = numbered(*(note.get(key, {}) for key in keys))
    return note | dict(zip(keys, tables, strict=True))


RUN = Format("covey run", 1, Settings, complete=_name_the_accountant, error=RunError)
CHECKPOINT = Format("covey checkpoint", 1, Checkpoint, error=RunError, named=False)
WEIGHTS = Format(
    "covey weights",
    1,
    Weights,
    cure="Resume the run to write it again.",
    error=RunError,
    named=False,
)
NOTE = Format(
    "covey note", 1, dict, cure="Delete it to go on without.", error=RunError, named=False
)
# For a run that hides clients, the formats of the notes that have tables by client.
NOTES_WITHOUT_IDS = {
    name: dataclasses.replace(NOTE, complete=functools.partial(_number_the_clients, keys))
    for name, keys in {
        "evaluation": ["clients"],
        "data": ["sizes", "label_counts"],
        "results": ["clients", "client_intervals"],
    }.items()
}
