"""The answers for clients that hold a policy, such as real sites: by masked sums of a fixed shape.

Views turn the clients' data into plain tables, which `covey.frame.summaries` can describe.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey import Dataset, frame
from covey.analytics.columns import Column, Groups, distinct, key_of, split_integers
from covey.analytics.tokenizer import tokenize
from covey.core.errors import Refusal
from covey.data import ClientData, subset
from covey.frame import Frame, cells, summaries
from covey.frame.summaries import NumberSummary, Summary, TextSummary
from covey.queries import (
    ID_PREFIX,
    PERSON_PREFIX,
    Policy,
    Rows,
    View,
    policy_of,
    together,
    with_policy,
)

GROUP, VALUE = "group", "0"  # the columns of `Values` are named by their positions
_LARGEST_EXACT = 2**53


def restricted(clients: Any, min_rows: int | None = None) -> ClientData | None:
    """The clients with their ids put away, if they hold a policy or `min_rows` gives them one."""
    source = clients if isinstance(clients, ClientData) else getattr(clients, "source", None)
    if not isinstance(source, ClientData):
        if min_rows is not None:
            raise Refusal("min_rows= needs a ClientData. In a computation, nothing is withheld.")
        return None
    if min_rows is not None:
        held = policy_of(source)
        by_site = held.by_site and not held.is_open
        source = with_policy(source, Policy(frame.Rules(min_rows).min_rows or 1, by_site))
    if policy_of(source).is_open:
        return None
    if not isinstance(clients, ClientData):
        source = subset(source, clients.client_ids)
    return frame.put_ids_away(frame.harmonised(source))


@dataclass(frozen=True)
class Values(View):
    """A table with a row for each value of these `columns`, and with its `GROUP` if there is `by`.

    Either each column has one value a row, or there is only one. Numbers are taken relative to an
    `origin`, and clipped to any `bounds`. Text and groups are `escaped`.
    """

    columns: tuple[str, ...]
    by: str | None = None
    bounds: tuple[float, float] | None = None
    origin: int = 0

    def derive(self, clients: ClientData) -> ClientData:
        element = clients.element_type
        columns = [Column.find(element, name) for name in self.columns]
        by = Groups(element, self.by).column

        def of_client(dataset: Dataset) -> Dataset:
            by_row = {PERSON_PREFIX + "row": _people(dataset)}
            if by is not None:
                values, codes = distinct(by.read(dataset))
                keys = [summaries.escaped(key_of(value)) for value in values]
                by_row[GROUP] = np.array(keys, object)[codes]
            if columns:
                by_row = {name: columns[0].repeat(dataset, by_row[name]) for name in by_row}
            table = {str(n): self._values(column, dataset) for n, column in enumerate(columns)}
            table |= {n: cells.as_text(x) if n == GROUP else x for n, x in by_row.items()}
            return Dataset.from_tensor_slices(table)

        return clients.preprocess(of_client)

    def _values(self, column: Column, dataset: Dataset) -> Any:
        values = column.read(dataset)
        if column.kind == "text":
            names, codes = distinct(values)
            return cells.as_text([summaries.escaped(name) for name in names]).take(codes)
        if self.origin and values.dtype.kind in "iu":
            rounded, low_bits = split_integers(values)
            numbers = rounded - self.origin + low_bits
        else:
            numbers = values.astype(np.float64) - self.origin
        return numbers if self.bounds is None else np.clip(numbers, *self.bounds)


@dataclass(frozen=True)
class Words(View):
    """A table with a row for each word in a `column`, `escaped`."""

    column: str

    def derive(self, clients: ClientData) -> ClientData:
        column = Column.find(clients.element_type, self.column, "text")

        def of_client(dataset: Dataset) -> Dataset:
            texts = [tokenize(text) for text in column.read(dataset).to_pylist()]
            people = np.repeat(column.repeat(dataset, _people(dataset)), list(map(len, texts)))
            words = cells.as_text([summaries.escaped(word) for text in texts for word in text])
            return Dataset.from_tensor_slices({VALUE: words, PERSON_PREFIX + "row": people})

        return clients.preprocess(of_client)


def _people(dataset: Dataset) -> np.ndarray:
    person = Rows(dataset, Policy()).person
    return np.arange(dataset.num_examples) if person is None else person.astype(np.int64)


def frame_for(columns: int, is_grouped: bool) -> Frame:
    return summaries.frame_of(list(map(str, range(columns))), GROUP if is_grouped else None)


@dataclass(frozen=True)
class Grouping:
    """The groups of some `clients` that the policy shows, and how the caller writes each."""

    clients: ClientData
    by: str | None
    shown: summaries.Groups
    labels: dict[Any, Any]

    @classmethod
    async def of(
        cls, clients: ClientData, by: str | None, listed: Iterable[Any] | None = None
    ) -> "Grouping":
        groups = Groups(clients.element_type, by, listed)
        rows = Values((), by).of(clients)
        names = None
        if by is not None and groups.listed is not None:
            names = list(map(summaries.escaped, groups.listed))
        shown = await summaries.find_groups(rows, frame_for(0, by is not None), names)
        if by is None:
            return cls(clients, by, shown, {None: None})
        keys = groups.in_order(map(summaries.unescaped, shown.sizes))
        labels = {summaries.escaped(key): groups.label(json.loads(key)) for key in keys}
        return cls(clients, by, shown, labels)

    def over(self, view: Values) -> summaries.Groups:
        """The same groups, in a view of some columns."""
        described = frame_for(len(view.columns), self.by is not None)
        return replace(self.shown, clients=view.of(self.clients), frame=described)

    def answer(self, by_group: Iterable[Any], withheld: Any) -> Any:
        """What the caller gets, given the answer for each group that is shown."""
        by_name = dict(zip(self.shown.sizes, by_group, strict=True))
        answers = {label: by_name.get(name, withheld) for name, label in self.labels.items()}
        return answers[None] if self.by is None else answers


async def summarize(clients: ClientData, by: str | None, exact: bool) -> Any:
    every = [each.checked() for each in Column.all_of(clients.element_type)]
    columns = [c for c in every if c.name != by and not c.name.startswith(ID_PREFIX)]
    grouping = await Grouping.of(clients, by)
    if grouping.shown.withheld:
        raise Refusal(f"The table rests on {policy_of(clients).limits}.")
    plain = [column for column in columns if column.type.shape == ()]
    tables = [plain, *([column] for column in columns if column not in plain)]
    described = await together(*(describe(grouping, table, exact) for table in tables))
    by_column = {name: each for table in described for name, each in table.items()}
    shown = (
        Summary(int(size.sites), int(size.rows), {c.name: by_column[c.name][n] for c in columns})
        for n, size in enumerate(grouping.shown.sizes.values())
    )
    return grouping.answer(shown, None)


async def describe(
    grouping: Grouping,
    columns: Sequence[Column],
    exact: bool = False,
    bounds: tuple[float, float] | None = None,
) -> dict[str, list[Any]]:
    """For each of the columns of one `Values`, its summary in each group that is shown."""
    if not grouping.shown.sizes or not columns:
        return {column.name: [] for column in columns}
    groups = grouping.over(Values(tuple(column.name for column in columns), grouping.by, bounds))
    by_position = {str(position): column for position, column in enumerate(columns)}
    text = [name for name, column in by_position.items() if column.kind == "text"]

    async def of_numbers() -> dict[str, list[NumberSummary]]:
        names = [name for name in by_position if name not in text]
        first = await summaries.first_passes(groups, names)
        withheld = {name: [summaries.withheld_numbers()] * len(groups.sizes) for name in names}
        return withheld | await summaries.of_numbers(groups, first, interpolated=exact)

    numbers, texts = await together(of_numbers(), summaries.of_text(groups, text))
    for name, each in numbers.items():
        if bounds is None and by_position[name].type.dtype.kind in "iu":
            numbers[name] = await _with_exact_variance(grouping, by_position[name], each)
    texts = {name: list(map(_as_written, each)) for name, each in texts.items()}
    return {by_position[name].name: each for name, each in (numbers | texts).items()}


async def count_words(
    clients: ClientData, column: str | None, vocabulary: Iterable[str] | None
) -> TextSummary:
    """How often each word occurs, of all or of the `vocabulary`."""
    text = Column.find(clients.element_type, column, "text")
    groups = await summaries.find_groups(Words(text.name).of(clients), frame_for(1, False))
    if not groups.sizes:
        return TextSummary(0, 0, {})
    known = {} if vocabulary is None else {VALUE: list(map(summaries.escaped, vocabulary))}
    return _as_written((await summaries.of_text(groups, [VALUE], known))[VALUE][0])


async def _with_exact_variance(
    grouping: Grouping, column: Column, rounded: list[NumberSummary]
) -> list[NumberSummary]:
    """Integers that float64 cannot hold, such as times in nanoseconds, are moved near 0."""
    means = [summary.mean for summary in rounded if abs(summary.mean) > _LARGEST_EXACT]
    if not means:
        return rounded
    groups = grouping.over(Values((column.name,), grouping.by, origin=int(means[0])))
    first = await summaries.first_pass(groups.model, [VALUE])
    moved = (await summaries.of_numbers(groups, first, ranked=False))[VALUE]
    return [replace(a, variance=b.variance) for a, b in zip(rounded, moved, strict=True)]


def _as_written(summary: TextSummary) -> TextSummary:
    counts: Mapping[str, int] = {summaries.unescaped(n): c for n, c in summary.counts.items()}
    ordered = dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
    return replace(
        summary, counts=ordered, uncounted=list(map(summaries.unescaped, summary.uncounted))
    )
