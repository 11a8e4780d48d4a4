"""Validation by leaving out one client at a time, which shows how a model does at a new site."""

import dataclasses
from collections.abc import Callable
from typing import Any

from covey.core.errors import InputError, Refusal, option
from covey.data import ClientData
from covey.data.built_ins import view
from covey.data.remote import RemoteClients
from covey.data.split import _Subset
from covey.tabular.options import Protection, Recipe

_MOST = 100


def checked(recipe: Recipe, budget: Protection, data: object) -> Recipe:
    """The recipe, holding no rows out. What cannot be done is refused before any file is read."""
    flag = option("leave_one_out").rstrip("=")
    if budget.epsilon is not None:
        raise InputError(f"{flag} trains many models, which {option('epsilon')} would not cover.")
    if recipe.test_fraction not in (0, Recipe.test_fraction):
        raise InputError(f"{flag} tests on all rows. Leave out {option('test_fraction')}.")
    if isinstance(data, RemoteClients) and "updates" not in data._link.rules.clear:
        raise Refusal(
            f"{flag} needs the study's leave for 'updates': totals with and without a site show "
            "that site's own. A study gives it with --clear updates."
        )
    return dataclasses.replace(recipe, test_fraction=0.0)


def without_each(examples: ClientData, train: Callable[[ClientData], Any]) -> list[Any]:
    """For each client, the weights that `train` makes of the others."""
    if not 2 <= len(ids := examples.client_ids) <= _MOST:
        raise InputError(
            f"Leaving one out trains a model for each client, and needs from 2 to {_MOST} with "
            f"labelled rows, not {len(ids):,}. Hold out rows with {option('test_fraction')}."
        )
    if isinstance(examples, RemoteClients):  # the site stays in the cohort, for the quorum
        return [train(_emptied(examples, site=name)) for name in ids]
    return [train(_Subset(examples, (other for other in ids if other != name))) for name in ids]


@view("tabular.emptied", clear="updates")
def _emptied(own: ClientData, *, site: str) -> ClientData:
    return own.preprocess(lambda rows: rows.take(0)) if own.client_ids == [site] else own
