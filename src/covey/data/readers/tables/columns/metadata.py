"""Joins what several files say of one column."""

import graphlib
import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from covey.core.errors import InputError, option, warn
from covey.data.readers.tables.names import key, listed
from covey.data.variables import Variable


def merged(column: str, by_file: Mapping[str, Variable]) -> Variable:
    """One variable for a column, from that of each file. It is a category if one file has it so."""
    variables = list(by_file.values())
    categories = [variable for variable in variables if variable.type == "category"]
    orders = [variable.levels for variable in categories]
    levels = common_order(orders)
    if levels is None:
        levels = tuple(dict.fromkeys(itertools.chain(*orders)))
        warn(
            f"The files give the levels of {column!r} in different orders. The first file's "
            f"counts: {listed(levels, 10)}. To choose another, list the `levels` in a schema."
        )
    labels: dict[Any, str] = {}
    for variable in reversed(variables):
        labels |= variable.labels
    return replace(
        (categories or variables)[0],
        levels=levels,
        labels=labels,
        description=next((v.description for v in variables if v.description), ""),
        unit=next((v.unit for v in variables if v.unit), ""),
    )


def common_order(orders: Sequence[Sequence[str]]) -> tuple[str, ...] | None:
    """All levels in an order that agrees with each of these, or None if they contradict each
    other. Where they leave a choice, it is alphabetical.

    >>> common_order([["never", "current"], ["never", "former", "current"]])
    ('never', 'former', 'current')
    """
    sorter = graphlib.TopologicalSorter[str]()
    for order in dict.fromkeys(map(tuple, orders)):
        for at, level in enumerate(order):
            sorter.add(level, *order[max(at - 1, 0) : at])
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    levels: list[str] = []
    ready: list[str] = []
    while sorter.is_active():
        for level in sorter.get_ready():
            heapq.heappush(ready, level)
        levels.append(heapq.heappop(ready))
        sorter.done(levels[-1])
    return tuple(levels)


def require_one_scale(column: str, by_file: Mapping[str, Variable]) -> None:
    """Refuses a column of numbers that mean different things in different files."""
    file_by_unit = {variable.unit: file for file, variable in by_file.items()}
    if len(file_by_unit) > 1:
        unit = max(file_by_unit)
        other = file_by_unit[min(file_by_unit)]
        raise InputError(
            f"The column {column!r} holds durations in {file_by_unit[unit]}, which are read as "
            f"{unit}, but plain numbers in {other}. Give it those numbers' `unit` in a schema, "
            'such as "days".'
        )
    first_use: dict[str, tuple[str, set[Any]]] = {}
    for file, variable in by_file.items():
        codes_by_label: dict[str, set[Any]] = {}
        for code, label in variable.labels.items():
            codes_by_label.setdefault(key(label), set()).add(code)
        for code, label in variable.labels.items():
            other, codes = first_use.setdefault(key(label), (file, codes_by_label[key(label)]))
            if codes.isdisjoint(codes_by_label[key(label)]):
                raise InputError(
                    f"In the column {column!r}, {label!r} has the code {min(codes):g} in {other}, "
                    f"but {code:g} in {file}. Name the column in {option('text')} to read its "
                    f"labels, or name codes that stand for no value in {option('missing')}."
                )
