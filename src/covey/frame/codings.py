"""Notices clients that seem to code a column differently, which would mix up their groups."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.core.errors import InputError, warn
from covey.data import Variable
from covey.frame import cells
from covey.queries import Policy

_ENOUGH = 10  # rows, for it to be no chance that a client has none like them
_FIRST = 100  # rows that show most columns to be measurements


def zeros_and_twos(columns: Mapping[str, Any], names: Sequence[str]) -> np.ndarray:
    """For each of these columns at a client: its 0s if it has only 0 and 1, its 2s if it has only
    1 and 2, and whether it has a value that fits neither coding."""
    counts = np.zeros((len(names), 3), np.int64)
    for count, name in zip(counts, names, strict=True):
        column = columns[name]
        if cells.is_text(column) or not (_are_codes(column[:_FIRST]) and _are_codes(column)):
            count[2] = 1
            continue
        zeros, ones, twos = (np.count_nonzero(column == code) for code in (0, 1, 2))
        count[:] = zeros if ones else 0, twos if ones else 0, bool(zeros and twos)
    return counts


def _are_codes(values: np.ndarray) -> bool:
    return bool(np.all((values == 0) | (values == 1) | (values == 2) | np.isnan(values)))


def refuse_shifted(
    names: Sequence[str], totals: np.ndarray, variables: Mapping[str, Variable], policy: Policy
) -> None:
    """`totals` adds up all clients' `zeros_and_twos`."""
    for name, (zeros, twos, others) in zip(names, totals, strict=True):
        is_agreed = name in variables and variables[name].from_schema
        if min(zeros, twos) >= max(_ENOUGH, policy.least) and not others and not is_agreed:
            raise InputError(
                f"Some clients write {name!r} as 0 and 1, and others as 1 and 2, so 1 may not mean "
                "the same at all. Give a schema: with each one's `codes` if they differ, and with "
                "the `levels` 0, 1 and 2 if they do not."
            )


def sides(meets: np.ndarray) -> np.ndarray:
    """Of a test for some codes at a client: the rows that fail and pass it, if there are both.
    Otherwise the rows and the one client for which it is always the same."""
    fail, passed = np.count_nonzero(meets == 0), np.count_nonzero(meets == 1)
    if fail and passed:
        return np.array([fail, passed, 0, 0])
    return np.array([0, 0, fail + passed, bool(fail + passed)])


def warn_of_one_sided(condition: str, total: np.ndarray, policy: Policy) -> None:
    """`total` adds up all clients' `sides`."""
    fail, passed, one_sided, clients = total.tolist()
    expected = min(fail, passed) / max(fail + passed, 1) * one_sided / max(clients, 1)
    if expected >= max(_ENOUGH, policy.least):
        warn(
            f"At some clients {condition!r} holds for all rows or for none, unlike at the others. "
            "If they code it differently, give a schema with each one's `codes`."
        )
