"""Counts the rows, the classes and the gaps of a model's table, in all and for each client."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.errors import warn
from covey.data import ClientData
from covey.frame import Cohort
from covey.frame.cells import listed
from covey.queries import Count, Policy, Query, Rows, policy_of
from covey.tabular.inputs import features, profile
from covey.tabular.inputs.features import Gaps
from covey.tabular.inputs.label import UNKNOWN, Amount, Classes, Label
from covey.tabular.inputs.preprocessing import Json, OfLabel, OfModel, Preprocessing, tagged


@dataclass(frozen=True)
class Counts:
    """The rows that are `labelled`, and what had to be filled in for them. `by_class` begins with
    those of a class that the label lacks. `total` adds up the labels, if they are numbers.

    The numbers are exact. The `policy` decides which are shown.
    """

    label: Label
    policy: Policy
    labelled: Count
    unlabelled: int
    by_class: Count
    gaps: Gaps
    total: float

    @property
    def rows(self) -> int:
        return int(self.labelled.rows)

    @property
    def classes(self) -> dict[str, int]:
        return dict(zip(self.label.classes, self.by_class.rows[1:].tolist(), strict=True))

    @property
    def shown_classes(self) -> dict[str, int | None]:
        hidden = self.policy.withholds_cells(self.by_class)[1:]
        pairs = zip(self.classes.items(), hidden, strict=True)
        return {name: None if is_hidden else rows for (name, rows), is_hidden in pairs}

    @property
    def unknown_class(self) -> str:
        """How many rows have a class that the label lacks, in words, or "" for none."""
        unknown = self.by_class[0]
        if self.policy.withholds(unknown):
            return "some"
        return f"{int(unknown.rows):,}" if unknown.rows else ""

    def filled_in(self, *more: "Counts") -> Json:
        """The missing and the unseen cells of these and `more` rows. None is withheld."""
        cells: dict[str, dict[str, Any]] = features.filled_in(*(c.gaps for c in (self, *more)))
        for name, unseen in cells["unseen_cells"].items():
            if self.policy.few_rows(unseen, self.labelled):
                cells["unseen_cells"][name] = None
        return cells

    def with_baseline(self, steps: Preprocessing) -> Preprocessing:
        """A private model holds no baseline, and so takes that of these rows."""
        label = steps.label
        if isinstance(label, Classes) and label.commonest is None:
            label = dataclasses.replace(label, commonest=int(self.by_class.rows[1:].argmax()))
        elif isinstance(label, Amount) and steps.private:
            label = dataclasses.replace(label, offset=self.total / self.rows)
        return dataclasses.replace(steps, label=label)


@dataclass(frozen=True, kw_only=True)
class LabelCounts(OfModel, Query):
    name, learned = "tabular.counts", ("label", "inputs")
    sends = "Counts of the rows, of each class, and of the cells that the model fills in"
    most_asks = 2

    def is_additive(self, clients: ClientData) -> bool:
        return True

    def measure(self, rows: Rows) -> dict[str, Any]:
        labelled, classes = self.labelled(rows), self.target.classes
        y = self.target.encode(labelled.columns[self.outcome])
        by_class = y - UNKNOWN if classes else np.full(len(y), -1)
        return {
            "labelled": labelled.count(),
            "unlabelled": len(rows) - len(y),
            "by_class": labelled.count(by_class, 1 + len(classes)),
            "gaps": features.tally(self.features, labelled.columns),
            "total": 0.0 if classes else y.sum(dtype=float),
        }


@dataclass(frozen=True)
class Holders(Query):
    sends = "The number of rows, and whether they are of several people"

    def measure(self, rows: Rows) -> dict[str, Any]:
        people = len(rows) if rows.person is None else rows.person.max(initial=-1) + 1
        return {"rows": len(rows), "with_several_people": people > 1}


@dataclass(frozen=True, kw_only=True)
class ClientSizes(OfLabel, Query):
    """A client's number of `rows`, of `examples`, and its `labels` or their `mean`, as far as it
    has any and may tell. The `outcome` may be ""."""

    learned, release = ("label",), "by_site"
    sends = "The site's own number of rows, and its counts or its mean of the label"

    def measure(self, rows: Rows) -> Json:
        policy = rows.policy
        if not policy.is_open and policy.withholds(rows.count()):
            return {}
        sizes: Json = {"rows": len(rows)}
        labelled = self.labelled(rows) if self.label else rows.take(slice(0))
        if not len(labelled) or (not policy.is_open and policy.withholds(labelled.count())):
            return sizes
        y, sizes["examples"] = labelled.columns[self.outcome], len(labelled)
        if isinstance(self.target, Amount):
            mean = float(np.mean(y))
            is_hidden = not policy.is_open and policy.withholds_spread(labelled.spread(y - mean))
            return sizes if is_hidden else sizes | {"mean": mean}
        classes = self.target.encode(y)
        by_class = labelled.count(classes - UNKNOWN, 1 + self.target.width)
        if policy.withholds(by_class).any():  # with the others, the size would give it away
            return sizes
        return sizes | {"labels": self.target.count(classes)}


async def count(clients: ClientData, settings: Json) -> Counts:
    """`settings` are the fields of `OfModel`."""
    query, gaps = LabelCounts(**settings), Gaps()
    answer = await query.ask(clients)
    gaps.add(query.features, answer["gaps"])
    sizes = answer["labelled"], int(answer["unlabelled"]), answer["by_class"]
    return Counts(query.target, policy_of(clients), *sizes, gaps, float(answer["total"]))


async def by_client(clients: ClientData, rows: int, counts: Counts | None) -> dict[str, Json]:
    """Each client's `ClientSizes`, as far as they can be shown beside all the `rows` and
    `counts`."""
    policy = policy_of(clients)
    if not policy.by_site:
        return {name: {} for name in clients.client_ids}
    query = ClientSizes(outcome="")
    if counts is not None:
        query = ClientSizes(outcome=counts.label.name, label=tagged(counts.label))
    each = await query.ask(clients)
    if policy.is_open:
        return each
    sizes = {name: each[name]["rows"] for name in each if "rows" in each[name]}
    each |= {name: {} for name in policy.covering(sizes, rows)}
    classes = counts.classes if counts else {}
    labels = {
        name: [each[name]["labels"].get(value, 0) for value in classes]
        for name in each
        if "labels" in each[name]
    }
    for name in policy.covering(labels, list(classes.values())):
        del each[name]["labels"]
    return each


def warn_of_unlabelled(steps: Preprocessing, rows: int) -> None:
    if rows:
        warn(f"Rows with no value for {steps.label.name!r}, left out: {rows:,}.")


async def warn_of_unknown(steps: Preprocessing, test: Counts, rows: Cohort) -> None:
    label = steps.label
    if test.unknown_class and isinstance(label, Classes):
        names = (await profile.of_label(rows, label.name)).categories.keys() - label.classes
        is_rare = steps.private or not rows.policy.is_open
        which = "too few training rows have" if is_rare else "no training row has"
        warn(
            f"Test rows of a class that {which}, counted as wrong: {test.unknown_class}. They have "
            f"{listed(sorted(names), 5) or 'rare values'}, and the model knows "
            f"{listed(label.classes, 10)}."
        )
