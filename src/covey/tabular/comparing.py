"""Finds where clients write a column differently. Each client judges its own rows against totals,
so that without results by site only the number of sites that disagree is learned."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from covey import Dataset, Type
from covey.core.errors import InputError, option
from covey.data import ClientData
from covey.data.built_ins import Measure, by_client, check_size, summed
from covey.data.readers.tables.names import listed
from covey.data.remote import MIN_ROWS
from covey.tabular import reading, values
from covey.tabular.label import Classes
from covey.tabular.profile import Profile, of_label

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
    "levels": "has {levels} only at {who}.",
}
_KINDS = len(_SAID) - 1  # those before the levels
_NO_VALUE = (-9, -99, -999, -9999, 999, 9999, 99999)


def disagreements(clients: ClientData, profiles: Sequence[Profile]) -> list[Json]:
    """Each has the `column`, the `kind`, the `count` of clients, their names if those may be
    shown, any `levels`, and a `text`. Of many clients most are too small to judge, so none is."""
    levels = {
        p.name: _CODES if p.numbers else list(p.categories) * (p.distinct <= _MOST_LEVELS)
        for p in profiles
        if p.count
    }
    if len(clients) > _MOST_CLIENTS or not levels:
        return []
    used, sums, sizes = _survey(clients, levels=levels)
    usual = {
        name: _usual(names, used[at], sums[at], sizes[at], len(clients))
        for at, (name, names) in enumerate(levels.items())
    }
    each: dict[str, list[list[int]]] = {}
    if reading.by_client_allowed(clients):
        counts = np.sum(list((each := _own_flags(clients, usual=usual)).values()), 0)
    else:
        counts = _flags(clients, usual=usual)
    found: dict[tuple[str, str, int, Any], list[str]] = {}
    for column, at in np.argwhere(counts).tolist():
        name, who = list(usual)[column], tuple(c for c, own in each.items() if own[column][at])
        place = name, list(_SAID)[min(at, _KINDS)], int(counts[column, at]), who
        found.setdefault(place, []).extend([levels[name][at - _KINDS]] if at >= _KINDS else [])
    return [_entry(*place, named, len(clients)) for place, named in found.items()]


def _entry(name: str, kind: str, count: int, who: Any, levels: list[str], total: int) -> Json:
    words = {"who": listed(who, 5) or f"{count} of {total} sites", "levels": listed(levels, 8)}
    text = _SAID[kind].format(
        **words, missing=option("missing"), cure=option("missing", [f"{name}=0"])
    )
    found = {"column": name, "kind": kind, "count": count, "clients": list(who), "levels": levels}
    return found | {"text": f"The column {name!r} {text}"}


def _usual(
    names: list[str], levels: np.ndarray, sums: np.ndarray, sizes: np.ndarray, clients: int
) -> Json:
    """What a client compares one column with."""
    (users, elsewhere), (count, total, squares, spread) = levels.T, sums.tolist()
    coded = names != _CODES or not users[len(names)]
    few = (users <= clients / 2) & coded
    mean = total / max(count, 1)
    deviation = math.sqrt(max(squares / max(count, 1) - mean**2, 0))
    middle = np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)
    return {
        "levels": dict(zip(names, (elsewhere * few).tolist(), strict=False)),
        "zeros": not coded and 0 < 2.5 * deviation < mean,
        "size": None if coded else float(middle - _SIZES // 2) * _STEP,
        "slack": max(math.log(1.75), 2 * math.sqrt(spread / max(count, 1))),
    }


def _read(rows: Dataset, levels: Json) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
    """For each column: the counts of its levels and then of all others, its numbers but 0 and
    likely codes for no value, the logarithms of their magnitudes, and the count of the codes."""
    columns = rows.columns()
    for name, names in levels.items():
        numbers, places = np.zeros(0), {level: at for at, level in enumerate(names)}
        if isinstance(column := columns[name], np.ndarray):
            numbers = column[np.isfinite(column)].astype(np.float64).clip(-1e100, 1e100)
            coded = (numbers % 1 == 0) & (numbers >= -9) & (numbers <= 10)
            codes, numbers = np.where(coded, numbers + 9, len(places)), numbers[numbers != 0]
        else:
            own, codes = values.categories(column)
            codes = np.array([places.get(n, len(places)) if n else -1 for n in own])[codes]
        counts = np.bincount(codes[codes >= 0].astype(int), minlength=_MOST_LEVELS + 1)
        rest = numbers[~(odd := np.isin(numbers, _NO_VALUE))]
        if len(rest):
            odd &= np.where(numbers < 0, rest.min() > 0, numbers > 2 * rest.max())
        yield counts, numbers[~odd], np.log(abs(numbers[~odd])), int(odd.sum())


@summed("tabular.survey")
def _survey(element: Type, *, levels: Json) -> Measure:
    check_size(len(levels), _SIZES)

    def measure(rows: Dataset) -> tuple[Any, ...]:
        used, sums, sizes = [], [], np.zeros((len(levels), _SIZES), np.int64)
        for at, (counts, numbers, logs, _) in enumerate(_read(rows, levels)):
            used.append(np.column_stack([counts > 0, counts.sum() * (counts == 0)]))
            spread = logs.var() * len(logs) if len(logs) else 0
            sums.append([len(numbers), numbers.sum(), numbers @ numbers, spread])
            if len(logs) >= max(MIN_ROWS.get(), _FEWEST):
                sizes[at, np.clip(round(logs.mean() / _STEP) + _SIZES // 2, 0, _SIZES - 1)] = 1
        # Large tensors of floats share one scale at sites, so each column gets its own.
        return np.array(used, np.int64), tuple(np.array(sums, np.float64)), sizes

    return measure


def _judge(element: Type, *, usual: Json) -> Measure:
    """For each column, a 1 for each of the first kinds in `_SAID`, and then for each odd level."""
    check_size(len(usual), _MOST_LEVELS)

    def measure(rows: Dataset) -> np.ndarray:
        flags, least = np.zeros((len(usual), _KINDS + _MOST_LEVELS), np.int64), MIN_ROWS.get()
        found = _read(rows, {name: own["levels"] for name, own in usual.items()})
        for row, own, (counts, numbers, logs, odd) in zip(
            flags, usual.values(), found, strict=True
        ):
            row[0], enough = not counts.any() and len(rows) >= least, max(least, _FEWEST)
            zeros = counts.sum() - len(numbers) - odd
            row[1] = own["zeros"] and zeros >= max(enough, counts.sum() / 50)
            row[4] = own["size"] is not None and odd >= max(least, 1) and len(logs) >= enough
            if own["size"] is not None and len(logs) >= enough:
                row[2:4] = np.array([1, -1]) * (logs.mean() - own["size"]) > own["slack"]
            for at, elsewhere in enumerate(own["levels"].values()):  # not what chance explains
                row[_KINDS + at] = (
                    counts[at] >= enough and counts[at] * elsewhere >= 8 * counts.sum()
                )
        return flags

    return measure


_flags = summed("tabular.disagreeing")(_judge)


@by_client("tabular.disagreements")
def _own_flags(element: Type, *, usual: Json) -> Measure:
    measure = _judge(element, usual=usual)
    return lambda rows: measure(rows).tolist()


def check_one_vs_rest(clients: ClientData, classes: Classes) -> None:
    """Stops if some client never has the first class, and seems to write it another way."""
    if classes.name in reading.levels(clients):  # the schema allows no other way
        return
    label, value = of_label(clients, classes.name), classes.classes[0]
    if label.distinct > 10 and label.kind != "text":
        return
    names = list(label.categories)[:_MOST_LEVELS]
    about: Json = {"label": label.name, "value": value, "names": names}
    beside = _spellings(clients, usual=None, **about)[1:]
    about["usual"] = usual = [name for name, users in zip(names, beside, strict=True) if users]
    about["few"] = len(clients) <= _MOST_CLIENTS
    count, *odd = _spellings(clients, **about).tolist()
    if count:
        others = [name for name, users in zip(names, odd, strict=True) if users]
        raise InputError(
            f"At {count:,} of {len(clients):,} clients the label {label.name!r} is never "
            f"{value!r}, and seems to be written another way: {listed(others, 8) or 'rare values'}"
            f", where the others have {listed(usual, 8)}. All their rows would count as "
            f"'not {value}'. Write it alike, or give its levels and codes in a {option('schema')}."
        )


@summed("tabular.spellings")
def _spellings(
    element: Type, *, label: str, value: str, names: list[str], usual: Any, few: bool = False
) -> Measure:
    """How many clients have the `value`, or given what is `usual` at those, write it otherwise;
    and then how many of them have each of the `names`."""
    plain = value.casefold().rstrip(".")
    alike = {plain}.union(*(group for group in _ALIKE if plain in group))

    def measure(rows: Dataset) -> np.ndarray:
        own = set(values.categories(rows.columns()[label])[0]) - {""}
        counted = usual is None and value in own
        if usual is not None and value not in own:
            new = own - set(usual)
            foreign = few and len(own) > 1 and (new == own or (len(own) == len(usual) == 2 and new))
            counted = bool(foreign or alike & {name.casefold().rstrip(".") for name in new})
        return counted * np.array([True, *(name in own for name in names)], np.int64)

    return measure
