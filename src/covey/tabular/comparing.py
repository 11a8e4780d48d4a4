"""Finds where clients write a column differently. Each client judges its own rows against totals,
so that without results by site only the number of sites that disagree is learned."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from covey.core.errors import InputError, Refusal, option
from covey.frame import Cohort, cells
from covey.frame.cells import listed
from covey.queries import Query, Request, Rows, check_size
from covey.tabular.inputs import profile
from covey.tabular.inputs.label import Classes
from covey.tabular.inputs.profile import Profile

Json = dict[str, Any]

_MOST_CLIENTS, _MOST_LEVELS, _FEWEST = 100, 30, 5
_CODES = [str(code) for code in range(-9, 11)]  # numbers that may stand for categories
_STEP, _SIZES = 0.25, 200  # the grid of the logarithm of a client's usual magnitude
_ALIKE = [{"yes", "y", "true", "t", "1"}, {"no", "n", "false", "f", "0"}]
_ALIKE += [{"positive", "pos", "+"}, {"negative", "neg"}, {"male", "m"}, {"female", "f"}]
_SAID = {
    "absent": "has no values at {who}.",
    "zeros": "has a heap of zeros at {who}, far from its other values. If they stand for no "
    "value, pass {cure}.",
    "larger": "is several times as large at {who} as elsewhere. It may be in another unit.",
    "smaller": "is several times as small at {who} as elsewhere. It may be in another unit.",
    "codes": "has a number such as -9 or 999 at {who}, far from its other values. If it stands for "
    "no value, say so with {missing}.",
    "unnamed": "has values at {who} that too few sites share. It may be written another way.",
    "levels": "has {levels} only at {who}.",
}
_KINDS = len(_SAID) - 1  # those before the levels
_NO_VALUE = (-9, -99, -999, -9999, 999, 9999, 99999)


@dataclass(frozen=True)
class Usual:
    """What a client compares one column with. `levels` has for each the rows of the clients that
    lack it, or 0 if most have it. `size` is the logarithm of the usual magnitude, give or take the
    `slack`. `zeros` says that 0 lies far from the others, and `unnamed` that some values are
    withheld."""

    levels: dict[str, int]
    zeros: bool
    size: float | None
    slack: float
    unnamed: bool


class _Column(NamedTuple):
    """`counts` are of its levels and then of all others. `numbers` lacks 0 and the likely `codes`
    for no value, and `logs` has the logarithms of their magnitudes."""

    counts: np.ndarray
    numbers: np.ndarray
    logs: np.ndarray
    codes: int


@dataclass(frozen=True)
class _Comparison(Query):
    """It is about some of the `columns`."""

    columns: tuple[str, ...]

    def check(self, levels: Mapping[str, Collection[str]]) -> None:
        check_size(len(levels), _SIZES)
        is_long = any(len(names) > _MOST_LEVELS for names in levels.values())
        if is_long or not levels.keys() <= set(self.columns):
            raise Refusal(f"{self.name} is about other columns or more levels than its settings.")


@dataclass(frozen=True)
class Survey(_Comparison):
    sends = "Which common levels it has, sums of its numbers, and their order of magnitude"
    learned = ("levels",)
    levels: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.check(self.levels)

    def measure(self, rows: Rows) -> tuple[Any, ...]:
        used, sums, sizes = [], [], np.zeros((len(self.levels), _SIZES), np.int64)
        enough = max(rows.policy.least_rows(rows.count()), _FEWEST)
        for position, (counts, numbers, logs, _) in enumerate(_read(rows, self.levels)):
            used.append(np.column_stack([counts > 0, counts.sum() * (counts == 0)]))
            spread = logs.var() * len(logs) if len(logs) else 0
            sums.append([len(numbers), numbers.sum(), numbers @ numbers, spread])
            if len(logs) >= enough:
                size = round(logs.mean() / _STEP) + _SIZES // 2
                sizes[position, np.clip(size, 0, _SIZES - 1)] = 1
        # Large tensors of floats share one scale at sites, so each column gets its own.
        return np.array(used, np.int64), tuple(np.array(sums, np.float64)), sizes


@dataclass(frozen=True)
class Disagreeing(_Comparison):
    """For each column, a 1 for each of the first kinds in `_SAID`, and then for each odd level."""

    sends = "In which ways its columns differ from the other sites'"
    learned = ("usual",)
    usual: dict[str, Usual] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.check(self._levels)

    @property
    def _levels(self) -> dict[str, list[str]]:
        return {name: list(usual.levels) for name, usual in self.usual.items()}

    def measure(self, rows: Rows) -> np.ndarray:
        flags = np.zeros((len(self.usual), _KINDS + _MOST_LEVELS), np.int64)
        least = rows.policy.least_rows(rows.count())
        enough, columns = max(least, _FEWEST), _read(rows, self._levels)
        for row, (name, usual), column in zip(flags, self.usual.items(), columns, strict=True):
            counts, numbers, logs, codes = column
            row[0] = not counts.any() and len(rows) >= (0 if rows.policy.is_open else least)
            zeros = counts.sum() - len(numbers) - codes
            row[1] = usual.zeros and zeros >= max(enough, counts.sum() / 50)
            if usual.size is not None and len(logs) >= enough:
                row[2:4] = np.array([1, -1]) * (logs.mean() - usual.size) > usual.slack
                row[4] = codes >= least
            if usual.unnamed and counts[len(usual.levels)] >= max(enough, counts.sum() / 2):
                row[5] = len(cells.categories(rows.columns[name])[0]) * enough <= counts.sum()
            for position, elsewhere in enumerate(usual.levels.values()):  # not what chance explains
                count = counts[position]
                row[_KINDS + position] = count >= enough and count * elsewhere >= 8 * counts.sum()
        return flags


@dataclass(frozen=True)
class OwnDisagreements(Disagreeing):
    release = "by_site"


def requests(cohort: Cohort, columns: Sequence[str]) -> list[Request]:
    """All that `disagreements` may ask of a site."""
    judging = OwnDisagreements if cohort.policy.by_site else Disagreeing
    return [Survey(tuple(columns)), judging(tuple(columns))]


async def disagreements(
    cohort: Cohort, columns: Sequence[str], profiles: Sequence[Profile]
) -> list[Json]:
    """Among the `profiles` of some of the `columns`. Each has the `column`, the `kind`, the `count`
    of clients, their names if those may be shown, any `levels`, and a `text`. Of many clients most
    are too small to judge, so none is."""
    clients, known = cohort.clients, {p.name: p for p in profiles if p.count or p.is_hidden}
    levels = {name: _levels_to_compare(column) for name, column in known.items()}
    if len(clients) > _MOST_CLIENTS or not levels:
        return []
    used, sums, sizes = await Survey(tuple(columns), levels).ask(clients)
    usual = {
        name: _usual(known[name], names, used[n], sums[n], sizes[n], len(clients))
        for n, (name, names) in enumerate(levels.items())
    }
    each: dict[str, list[list[int]]] = {}
    if cohort.policy.by_site:
        each = await OwnDisagreements(tuple(columns), usual).ask(clients)
        counts = np.sum(list(each.values()), 0)
    else:
        counts = await Disagreeing(tuple(columns), usual).ask(clients)
    entries: dict[tuple[str, str, int, Any], list[str]] = {}
    for column, flag in np.argwhere(counts).tolist():
        name, who = list(usual)[column], tuple(c for c in each if each[c][column][flag])
        kind, named = list(_SAID)[min(flag, _KINDS)], []
        if flag >= _KINDS and cohort.policy.few_sites(used[column][flag - _KINDS, 0]):
            kind = "unnamed"
        elif flag >= _KINDS:
            named = [levels[name][flag - _KINDS]]
        entries.setdefault((name, kind, int(counts[column, flag]), who), []).extend(named)
    return [_entry(*place, named, len(clients)) for place, named in entries.items()]


def _levels_to_compare(column: Profile) -> list[str]:
    if column.kind == "numbers":
        return _CODES
    return list(column.categories) if column.distinct <= _MOST_LEVELS else []


def _entry(name: str, kind: str, count: int, who: Any, levels: list[str], total: int) -> Json:
    words = {"who": listed(who, 5) or f"{count} of {total} sites", "levels": listed(levels, 8)}
    text = _SAID[kind].format(
        **words, missing=option("missing"), cure=option("missing", [f"{name}=0"])
    )
    entry = {"column": name, "kind": kind, "count": count, "clients": list(who), "levels": levels}
    return entry | {"text": f"The column {name!r} {text}"}


def _usual(
    column: Profile,
    names: list[str],
    levels: np.ndarray,
    sums: np.ndarray,
    sizes: np.ndarray,
    clients: int,
) -> Usual:
    (users, elsewhere), (count, total, squares, spread) = levels.T, sums.tolist()
    coded = names != _CODES or not users[len(names)]
    few = (users <= clients / 2) & coded
    mean = total / max(count, 1)
    deviation = math.sqrt(max(squares / max(count, 1) - mean**2, 0))
    middle = np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)
    return Usual(
        levels=dict(zip(names, (elsewhere * few).tolist(), strict=False)),
        zeros=bool(not coded and 0 < 2.5 * deviation < mean),
        size=None if coded else float(middle - _SIZES // 2) * _STEP,
        slack=max(math.log(1.75), 2 * math.sqrt(spread / max(count, 1))),
        unnamed=bool(column.withheld) and column.distinct <= _MOST_LEVELS,
    )


def _read(rows: Rows, levels: Mapping[str, Sequence[str]]) -> Iterator[_Column]:
    for name, names in levels.items():
        numbers, places = np.zeros(0), {level: at for at, level in enumerate(names)}
        column = rows.columns[name]
        if isinstance(column, np.ndarray):
            numbers = column[np.isfinite(column)].astype(np.float64).clip(-1e100, 1e100)
            coded = (numbers % 1 == 0) & (numbers >= -9) & (numbers <= 10)
            codes, numbers = np.where(coded, numbers + 9, len(places)), numbers[numbers != 0]
        else:
            present, codes = cells.categories(column)
            codes = np.array([places.get(n, len(places)) if n else -1 for n in present])[codes]
        counts = np.bincount(codes[codes >= 0].astype(int), minlength=_MOST_LEVELS + 1)
        odd = np.isin(numbers, _NO_VALUE)
        rest = numbers[~odd]
        if len(rest):
            odd &= np.where(numbers < 0, rest.min() > 0, numbers > 2 * rest.max())
        yield _Column(counts, numbers[~odd], np.log(abs(numbers[~odd])), int(odd.sum()))


@dataclass(frozen=True)
class LabelSpellings(Query):
    """How many clients have the `value`, and then how many of those have each of the `names`. Given
    the names that are `usual` at those, it counts the clients that write it otherwise."""

    sends = "Whether its label has one value, or seems to write it another way"
    most_asks = 2
    label: str
    value: str

    def measure(self, rows: Rows, names: Any, usual: Any, is_few: Any) -> np.ndarray:
        present = set(cells.categories(rows.columns[self.label])[0]) - {""}
        is_counted = self.value in present
        if len(usual):
            is_counted = not is_counted and self._differs(present, set(names[usual[0]]), is_few)
        return is_counted * np.array([True, *(name in present for name in names)], np.int64)

    def _differs(self, present: set[str], usual: set[str], is_few: bool) -> bool:
        plain, new = self.value.casefold().rstrip("."), present - usual
        alike = {plain}.union(*(group for group in _ALIKE if plain in group))
        is_foreign = new == present or (len(present) == len(usual) == 2 and bool(new))
        looks_alike = bool(alike & {name.casefold().rstrip(".") for name in new})
        return bool(is_few and len(present) > 1 and is_foreign) or looks_alike


def spellings_query(label: str, value: str) -> LabelSpellings:
    return LabelSpellings(label, cells.level_name(value))


async def check_one_vs_rest(cohort: Cohort, classes: Classes) -> None:
    """Stops if some client never has the first class, and seems to write it another way."""
    variable, clients, value = cohort.variables[classes.name], cohort.clients, classes.classes[0]
    if variable.from_schema and variable.levels:  # the schema allows no other way
        return
    label = await profile.of_label(cohort, classes.name)
    if label.distinct > 10 and label.kind != "text":
        return
    names = np.array(list(label.categories)[:_MOST_LEVELS], object)
    query = spellings_query(label.name, value)
    about = {"names": names, "is_few": len(clients) <= _MOST_CLIENTS}
    is_usual = (await query.ask(clients, usual=np.zeros((0, len(names)), bool), **about))[1:] > 0
    answer = await query.ask(clients, usual=is_usual[None], **about)
    if answer[0]:
        others = listed(names[answer[1:] > 0], 8) or "rare values"
        raise InputError(
            f"At {answer[0]:,} of {len(clients):,} clients the label {label.name!r} is never "
            f"{value!r}, and seems to be written another way: {others}, where the others have "
            f"{listed(names[is_usual], 8)}. All their rows would count as 'not {value}'. Write it "
            f"alike, or give its levels and codes in a {option('schema')}."
        )
