"""The statistics of columns, by a federated computation: no row leaves its client.

Clients that hold a policy are described by `frame.summaries`, from masked sums. For the others,
`analytics.summarize` gives the same summaries from sparse uploads, and far sooner if they are many.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from covey import Dataset, analytics, frame
from covey.core.errors import InputError, Refusal, option, warn
from covey.data import ClientData, Codebook, Definition, read_with, with_columns
from covey.frame import Cohort, Frame, cells, roles, summaries
from covey.frame.summaries import NumberSummary, TextSummary
from covey.queries import Request, View, policy_of, together

MOST_CLASSES = 1000
_BYTES = "\uffff"  # stands for any bytes, whose type is that of text. Unicode keeps it out of text


@dataclass(frozen=True)
class Profile:
    """One column's statistics, over the `count` cells that have a value.

    `categories` counts each value, commonest first: for text, and for a label of up to
    `MOST_CLASSES` different numbers. `written` has each category's commonest spelling.
    `has_fractions` says that some of a label's numbers are not whole.

    A policy leaves out rare values, of which there are `withheld` cells. To cover for them it may
    take in some categories that are `uncounted`, which then have equal shares of those cells. A
    column that `is_hidden` rests on too little, and has no counts at all.
    """

    name: str
    kind: Literal["numbers", "text", "id", "other"]
    count: int = 0
    missing: int = 0
    numbers: NumberSummary | None = None
    categories: dict[str, int] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)
    withheld: int = 0
    uncounted: Sequence[str] = ()
    has_fractions: bool = False
    is_hidden: bool = False

    @property
    def distinct(self) -> int:
        return len(self.categories)

    @property
    def unnamed(self) -> int:
        """The cells that none of the `categories` stands for."""
        return 0 if self.uncounted else self.withheld

    @property
    def constant(self) -> bool:
        """Whether all values are one. A policy withholds an extreme only where they are not."""
        if self.numbers is not None:
            return self.numbers.min == self.numbers.max
        return self.distinct == 1 and not self.unnamed

    def warn_of_lookalikes(self) -> None:
        """Warns of categories like `Yes` and `yes.`: probably a slip, but never merged."""
        seen: dict[str, str] = {}
        for value in self.categories:
            first = seen.setdefault(value.casefold().rstrip("."), value)
            if first != value:
                warn(
                    f"In the column {self.name!r}, {first!r} and {value!r} count as different "
                    "values. If they are one, spell them the same."
                )
                return

    @property
    def scale(self) -> tuple[float, float] | None:
        """The mean and the standard deviation, or 1 in its place if all values are equal. None
        if they are beyond float64, or withheld."""
        assert self.numbers is not None
        mean = self.numbers.mean
        deviation = 1.0 if self.constant else math.sqrt(self.numbers.variance)
        return (mean, deviation) if math.isfinite(mean) and 0 < deviation < math.inf else None


class Group(NamedTuple):
    clients: int
    rows: int
    profiles: list[Profile]


@dataclass(frozen=True)
class AsWritten(View):
    """The same table, in which each spelling in a `column` of text is a level of its own."""

    column: str

    def derive(self, clients: ClientData) -> ClientData:
        def change(columns: dict[str, Any]) -> dict[str, Any]:
            encoded = columns[self.column].dictionary_encode()
            levels = cells.as_text(list(map(summaries.escaped, encoded.dictionary.to_pylist())))
            return columns | {self.column: levels.take(encoded.indices)}

        return with_columns(clients, change)


def columns_in(cohort: Cohort, but: str | None = None, also: str | None = None) -> list[str]:
    """The columns that the user has chosen, with the ids among them that have been put away."""
    variables, options = cohort.variables, cohort.columns
    ignored = {cells.find_column(variables, name) for name in options.ignore or ()} | {but}
    chosen = {cells.find_column(variables, name) for name in options.select or variables} | {also}
    return [name for name in variables if name in chosen and name not in ignored]


def column_named(cohort: Cohort, name: str) -> str:
    """As the table spells it."""
    if cells.find_column(cohort.columns.ignore or (), name):
        raise InputError(f"The column {name!r} is needed. Take it out of {option('ignore')}.")
    if cohort.client is not None and cells.find_column([cohort.client], name):
        raise InputError(f"The column {name!r} holds the clients' ids, and cannot be used twice.")
    name = cells.spelled(cohort.variables, name)
    if name not in frame.column_types(cohort.clients):
        raise Refusal(f"{name!r} holds record numbers, which serve only to count people.")
    return name


def is_text(clients: ClientData, name: str) -> bool:
    return frame.column_types(clients)[name].dtype.kind == "U"


def definitions(clients: ClientData) -> dict[str, Definition]:
    """What the schema says of each column, if there is one."""
    schema = read_with(clients).get("schema")
    agreed = Codebook.of(schema).variables if schema else {}
    names = {name: cells.find_column(agreed, name) for name in frame.column_types(clients)}
    return {name: agreed[known] for name, known in names.items() if known is not None}


def requests(cohort: Cohort, names: Sequence[str], by: str | None = None) -> list[Request]:
    """All that `of_groups` may ask of a site."""
    return summaries.requests(frame_of(cohort, names, by))


def label_requests(name: str) -> list[Request]:
    """All that `of_label` and `spellings` may ask of a site."""
    return [AsWritten(name), *summaries.requests(summaries.frame_of([name]))]


async def of_columns(cohort: Cohort, names: Sequence[str]) -> list[Profile]:
    """Under a policy, without quartiles and extremes."""
    return (await of_groups(cohort, names, None, exact=False))[None].profiles


async def of_groups(
    cohort: Cohort, names: Sequence[str], by: str | None, exact: bool
) -> dict[str | None, Group]:
    """For each value of the column `by`. `exact` is for the quartiles, and takes more passes."""
    types = frame.column_types(cohort.clients)
    if by is not None and types[by].shape != ():
        raise _makes_no_groups(by)
    if cohort.policy.is_open:
        return _without_policy(cohort.clients, names, by, exact)
    if by is not None and roles.holds_ids(cohort, by):
        raise Refusal(f"{by!r} holds ids by its name, and they make no groups.")
    described = frame_of(cohort, names, by)
    groups = await _groups(cohort.clients, described)
    if not groups.sizes:
        return {}
    text = [name for name in described.described if is_text(cohort.clients, name)]

    async def of_numbers() -> dict[str, list[NumberSummary]]:
        plain = [name for name in described.described if name not in text]
        first = await summaries.first_passes(groups, plain)
        hidden = [summaries.withheld_numbers()] * len(groups.sizes)
        withheld = {name: hidden for name in plain if name not in first}
        first = {n: x for n, x in first.items() if is_declared(cohort, n) or not x.looks_like_ids}
        return withheld | await summaries.of_numbers(groups, first, ranked=exact)

    numbers, texts = await together(of_numbers(), summaries.of_text(groups, text, _levels(cohort)))
    by_name = numbers | texts

    def profile(name: str, position: int) -> Profile:
        if name in by_name:
            return _profile(name, by_name[name][position])
        return Profile(name, "other" if name in types and types[name].shape != () else "id")

    return {
        group: Group(int(size.sites), int(size.rows), [profile(name, position) for name in names])
        for position, (group, size) in enumerate(groups.sizes.items())
    }


async def of_label(cohort: Cohort, name: str) -> Profile:
    """Numbers are also counted as categories."""
    leaf = frame.column_types(cohort.clients)[name]
    if leaf.shape != ():
        return Profile(name, "other")
    if cohort.policy.is_open:
        return _label_without_policy(cohort.clients, name)
    groups = await _groups(cohort.clients, summaries.frame_of([name]))
    if is_text(cohort.clients, name):
        return _profile(name, (await summaries.of_text(groups, [name], _levels(cohort)))[name][0])
    first = await summaries.first_passes(groups, [name])
    if not first:
        return Profile(name, "numbers", is_hidden=True)
    known = {name: summaries.DIGITS} if first[name].are_digits and leaf.dtype != bool else {}
    numbers, texts = await together(
        summaries.of_numbers(groups, first, ranked=False), summaries.of_text(groups, [name], known)
    )
    return replace(
        _profile(name, texts[name][0]),
        kind="numbers",
        numbers=numbers[name][0],
        has_fractions=first[name].has_fractions,
    )


async def spellings(cohort: Cohort, column: Profile) -> dict[str, str]:
    """How each category of a column is mostly written."""
    if cohort.policy.is_open or column.kind != "text":
        return column.written
    variable = cohort.variables[column.name]
    if variable.from_schema:
        return {cells.level_name(level): level for level in variable.levels}
    clients = AsWritten(column.name).of(cohort.clients)
    groups = await _groups(clients, summaries.frame_of([column.name]))
    (summary,) = (await summaries.of_text(groups, [column.name]))[column.name]
    rarest_first = map(summaries.unescaped, reversed([*summary.counts, *summary.uncounted]))
    return {cells.level_name(text): text for text in rarest_first}


def is_declared(cohort: Cohort, name: str) -> bool:
    """Whether the user or the schema has said that a column is a variable."""
    return cohort.names(name) or cohort.variables[name].from_schema


def frame_of(cohort: Cohort, names: Sequence[str], by: str | None = None) -> Frame:
    """The frame that describes these columns, without lists and ids."""
    types = frame.column_types(cohort.clients)
    plain = (name for name in names if name in types and types[name].shape == ())
    described = [n for n in plain if not roles.holds_ids(cohort, n)]
    return summaries.frame_of(described, by)


async def _groups(clients: ClientData, described: Frame) -> summaries.Groups:
    groups = await summaries.find_groups(clients, described)
    if groups.withheld:
        raise Refusal(f"The rows rest on {policy_of(clients).limits}, so nothing can be shown.")
    return groups


def _levels(cohort: Cohort) -> dict[str, list[str]]:
    return {
        name: list(map(cells.level_name, variable.levels))
        for name, variable in cohort.variables.items()
        if variable.from_schema and variable.levels
    }


def _without_policy(
    clients: ClientData, names: Sequence[str], by: str | None, exact: bool
) -> dict[str | None, Group]:
    """The columns that hold one value a row are named by their positions."""
    types = frame.column_types(clients)
    plain = [name for name in names if name in types and types[name].shape == ()]
    keys = {name: f"c{position}" for position, name in enumerate(plain)}

    def tidy(dataset: Dataset) -> Dataset:
        columns = dataset.columns()
        table = {keys[name]: _tidy(columns[name]) for name in plain}
        if by is not None or not table:
            table["by"] = _as_names(np.zeros(len(dataset)) if by is None else columns[by])
        return Dataset.from_tensor_slices(table)

    def profile(name: str, columns: dict[str, Any]) -> Profile:
        if name in keys:
            return _profile(name, columns[keys[name]])
        return Profile(name, "other" if name in types else "id")

    summary = analytics.summarize(clients.preprocess(tidy), by=by and "by", exact=exact)
    groups = {None: summary} if by is None else summary
    if _BYTES in groups:
        raise _makes_no_groups(by)
    return {
        group: Group(each.clients, each.rows, [profile(name, each.columns) for name in names])
        for group, each in groups.items()
    }


def _label_without_policy(clients: ClientData, name: str) -> Profile:
    if is_text(clients, name):
        return _without_policy(clients, [name], None, False)[None].profiles[0]

    def both_ways(dataset: Dataset) -> Dataset:
        column = dataset.columns()[name]
        listed = np.unique(column[np.isfinite(column)])[: MOST_CLASSES + 1]
        few = column if column.dtype == bool else np.where(np.isin(column, listed), column, np.nan)
        return Dataset.from_tensor_slices({"numbers": column, "text": _as_names(few)})

    both = _without_policy(clients.preprocess(both_ways), ["numbers", "text"], None, False)
    numbers, text = both[None].profiles
    values = (value for value in text.categories if value not in frame.BOOLEAN_LEVELS)
    has_fractions = not all(float(value).is_integer() for value in values)
    return replace(numbers, name=name, categories=text.categories, has_fractions=has_fractions)


def _tidy(column: cells.Column) -> cells.Column:
    if isinstance(column, np.ndarray):
        return cells.numbers(column)
    return column if column.type == pa.large_string() else cells.as_text([_BYTES] * len(column))


def _as_names(column: cells.Column) -> cells.Column:
    names, codes = cells.categories(_tidy(column) if cells.is_text(column) else column)
    return cells.as_text(names).take(codes)


def _makes_no_groups(by: str | None) -> InputError:
    return InputError(f"The column {by!r} holds lists or bytes, which make no groups.")


def _profile(name: str, summary: NumberSummary | TextSummary) -> Profile:
    if isinstance(summary, NumberSummary):
        count, missing = summary.count or 0, summary.missing or 0
        return Profile(name, "numbers", count, missing, summary, is_hidden=summary.count is None)
    if summary.count is None:
        return Profile(name, "text", is_hidden=True)
    if _BYTES in summary.counts:
        return Profile(name, "other")
    counts: Counter[str] = Counter()
    for value, count in summary.counts.items():
        counts[cells.level_name(value)] += count
    rarest_first = sorted(summary.counts, key=summary.counts.__getitem__)
    empty = counts.pop("", 0)
    for level in summary.uncounted:
        counts[level] = summary.withheld // len(summary.uncounted)
    return Profile(
        name,
        "text",
        summary.count - empty,
        summary.missing + empty,
        categories=dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))),
        written={cells.level_name(value): value for value in rarest_first},
        withheld=summary.withheld,
        uncounted=summary.uncounted,
    )
