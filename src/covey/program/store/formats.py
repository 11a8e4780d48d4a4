"""The formats of a run's files. docs/training.md describes them."""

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
