"""Validation by leaving out one client at a time, which shows how a model does at a new site.

Totals with and without a site show that site's own, so a study must allow updates in the clear.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey import Dataset
from covey.core.errors import InputError, option
from covey.data import ClientData, subset, with_rows_by_client
from covey.frame import cells
from covey.queries import Rows, View, ViewSpec, policy_of
from covey.tabular.options import Protection, Recipe

MODEL = "(model)"  # the column that `Assigned` adds
MOST_CLIENTS = 100


@dataclass(frozen=True)
class Unmasked(View):
    """The same rows, for uploads without masks. A site with too few people who have the `label`
    refuses."""

    clear = "updates"
    label: str

    def recipe(self, earlier: list[ViewSpec]) -> list[ViewSpec]:
        return earlier

    def derive(self, clients: ClientData) -> ClientData:
        policy = policy_of(clients)
        for dataset in clients.datasets():
            rows = Rows(dataset, policy)
            labelled = rows.count_where(cells.is_known(rows.columns[self.label]))
            policy.require_for_clear(int(labelled.people))
        return clients


@dataclass(frozen=True)
class Emptied(View):
    """Without the rows of one `site`, which stays in the cohort for the quorum."""

    clear, learned = "updates", ("site",)
    site: str = ""

    def derive(self, clients: ClientData) -> ClientData:
        return with_rows_by_client(
            clients, lambda name, rows: np.full(len(rows), name != self.site)
        )


@dataclass(frozen=True)
class Assigned(View):
    """With a column `MODEL`, which has each client's position among the `sites`."""

    clear, learned = "updates", ("sites",)
    sites: tuple[str, ...] = ()

    def derive(self, clients: ClientData) -> ClientData:
        positions = {name: position for position, name in enumerate(self.sites)}

        def with_position(name: str) -> Dataset:
            rows = clients.dataset(name)
            position = np.full(len(rows), positions.get(name, 0), np.int64)
            return Dataset.from_tensor_slices(rows.columns() | {MODEL: position})

        return ClientData.from_function(clients.client_ids, with_position)


def checked(recipe: Recipe, budget: Protection) -> Recipe:
    """The recipe, holding no rows out. What cannot be done is refused before any file is read."""
    flag = option("leave_one_out").rstrip("=")
    if budget.epsilon is not None:
        raise InputError(f"{flag} trains many models, which {option('epsilon')} would not cover.")
    if recipe.test_fraction not in (0, Recipe.test_fraction):
        raise InputError(f"{flag} tests on all rows. Leave out {option('test_fraction')}.")
    return dataclasses.replace(recipe, test_fraction=0.0)


def without_each(examples: ClientData, train: Callable[[ClientData], Any]) -> list[Any]:
    """For each client, the weights that `train` makes of the others."""
    ids = examples.client_ids
    if not 2 <= len(ids) <= MOST_CLIENTS:
        raise InputError(
            f"Leaving one out trains a model for each client, and needs from 2 to {MOST_CLIENTS} "
            f"with labelled rows, not {len(ids):,}. Hold out rows with {option('test_fraction')}."
        )
    if policy_of(examples).is_open:
        return [train(subset(examples, (other for other in ids if other != name))) for name in ids]
    return [train(Emptied(name).of(examples)) for name in ids]
