"""Has the sites read their tables alike, as `read_table` reads a folder of their files.

First each reads those of the wanted columns that it has, and tells their types. Then all are given
the names, the order and the types that hold everyone's columns.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table
from covey.core.errors import InputError, Refusal, SiteError, add_context, option, warn
from covey.core.types import STRING, StructType, TensorType, Type, to_type
from covey.data.built_ins import Measure, summed, view
from covey.data.client_data import ClientData
from covey.data.conversions import as_decimals
from covey.data.in_memory import InMemory
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import NoColumnError, Spellings, key, listed
from covey.data.readers.tables.read import read_table
from covey.data.remote import RemoteClients, common_type
from covey.data.variables import columns_of, is_id


def alike(sites: RemoteClients) -> RemoteClients:
    """The sites that are there, each with data that it can cast to their `element_type`."""
    sites = sites._present()
    same = set(sites._types().values()) == {sites.element_type}
    return sites if same or not columns_of(sites.element_type) else read(sites)


def read(
    sites: RemoteClients,
    select: Sequence[str] = (),
    ignore: Sequence[str] = (),
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    codes: Codes | None = None,
    ids: bool = False,
) -> RemoteClients:
    """The sites that are there, with these options of `read_table`."""
    if both := [name for name in text if key(name) in map(key, numbers)]:
        kinds = f"{option('text')} and {option('numbers')}"
        raise InputError(f"The column {listed(both)} is named in both {kinds}.")
    codes = codes or Codes()
    # What is left out is read as text, which never fails, to show whether any site has it.
    named = [*text, *numbers, *codes.own] if select else []
    others = [*ignore, *(name for name in named if key(name) not in map(key, select))]
    left_out = set(map(key, others))
    options = {
        "select": list(dict.fromkeys([*select, *others])) if select else None,
        "text": [*text, *others],
        "numbers": [name for name in numbers if key(name) not in left_out],
        "missing": [list(codes.written), dict(codes.own)],
        **({"ids": True} if ids else {}),
    }

    try:
        types = _first(sites, _own_columns, **options)._types()
    except SiteError as error:
        cures = f"{option('text')}, {option('missing')} or {option('ignore')}"
        if "code or its data failed" in str(error):
            add_context(error, f"If a site has a word among a column's numbers, see {cures}.")
        raise
    found = columns_of(common_type(types))
    for name in [*select, *text, *numbers, *(() if select else ignore)]:
        if key(name) not in map(key, found):
            known = "" if select else f" Their columns are {listed(found)}."
            raise InputError(f"No site has a column {name!r}.{known}")
    codes.check(found)
    names = [n for n in Spellings.of(found).resolve(select) or found if key(n) not in left_out]
    if ids:
        variables = _first(sites, _own_columns, **options).variables
        names += [name for name in found if name not in names and is_id(name, variables[name])]
    if not names:
        raise InputError(f"There is no column to read besides those in {option('ignore')}.")
    each = {site: _renamed(columns_of(own), found) for site, own in sorted(types.items())}
    truths = [n for n in names if TensorType(bool) in (own.get(n) for own in each.values())]
    row = str(StructType({name: found[name] for name in names}))
    agreed = _first(sites._only(types), _agreed, row=row, truths=truths, **options)._present()
    _compare(agreed, each)
    return agreed


def _first(sites: RemoteClients, reading: Callable[..., Any], **keywords: Any) -> RemoteClients:
    """The sites with this view before those that they have, such as a split."""
    steps = reading(sites._changed(_steps=()), **keywords)._steps
    return sites._changed(_steps=(*steps, *sites._steps))


def _renamed(columns: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The columns, spelled as in `names`."""
    return dict(zip(Spellings.of(names).resolve(list(columns)), columns.values(), strict=True))


def _compare(sites: RemoteClients, types: dict[str, dict[str, TensorType]]) -> None:
    """Warns of absent columns, and refuses to take one site's numbers for categories."""
    row = columns_of(sites.element_type)
    for site, own in types.items():
        if absent := [name for name in row if name not in own]:
            warn(
                f"The site {site!r} has no column {listed(absent, 10)}, so those cells are "
                f"missing. To leave it out, name it in {option('ignore')}."
            )
    for name, leaf in row.items():
        numeric = [site for site, own in types.items() if own.get(name, leaf).dtype != STRING]
        if leaf.dtype == STRING and numeric and _looks_numeric(sites, name):
            raise InputError(
                f"The column {name!r} holds numbers at {listed(numeric, 5)}, and text elsewhere. "
                f"If it is text, name it in {option('text')}. Else have it corrected, or name the "
                f"words that stand for no value in {option('missing')}."
            )


def _looks_numeric(sites: RemoteClients, name: str) -> bool:
    numbers, words, purely_numeric = _cell_kinds(sites, column=name)
    return bool(numbers >= max(words, 1) or purely_numeric)


@summed("data.cell_kinds")
def _cell_kinds(element: Type, *, column: str) -> Measure:
    from covey.data.readers.tables.columns.cells import Kind, classify

    def measure(rows: Dataset) -> np.ndarray:
        kinds = np.bincount(classify(rows.columns()[column], ()), minlength=len(Kind))
        words = kinds[Kind.WORD] + kinds[Kind.BOOLEAN]
        numbers = len(rows) - words - kinds[Kind.MISSING]
        return np.array([numbers, words, numbers >= 10 and not words], np.int64)

    return measure


@view("data.own_columns")
def _own_columns(
    own: ClientData,
    *,
    select: list[str] | None,
    text: list[str],
    numbers: list[str],
    missing: tuple[list[str], dict[str, list[str]]],
    ids: bool = False,
) -> ClientData:
    """One site's table, read with these options as far as it has their columns."""

    def read_only(header: set[str] | None) -> ClientData:
        def held(names: list[str]) -> list[str]:
            return [name for name in names if header is None or key(name) in header]

        options: dict[str, Any] = {"text": held(text), "numbers": held(numbers)}
        options |= {"select": select and held(select), "missing": Codes(*missing), "ids": ids}
        if options["select"] == []:
            raise Refusal(f"The table has no column {listed(select or ())}.")
        if from_file := getattr(own, "read", None):
            return from_file(**options)
        if not columns_of(own.element_type):
            raise Refusal("The site's data is no table of named columns.")
        return read_table({own.client_ids[0]: own.pooled().columns()}, **options)

    try:
        return read_only(None)
    except NoColumnError as error:
        return read_only(set(map(key, error.header)))


@view("data.agreed_columns")
def _agreed(own: ClientData, *, row: str, truths: list[str], **options: Any) -> ClientData:
    """One site's table with the columns of the type `row`. Some site has `truths` as bool."""
    wanted, table = columns_of(to_type(row)), _own_columns(own, **options)
    found = _renamed(columns_of(table.element_type), wanted)
    if text := [n for n, t in wanted.items() if t.dtype == STRING != found.get(n, t).dtype]:
        # By itself, a column that has only the word "none" passes for numbers that are missing.
        everywhere, by_column = options["missing"]
        by_column |= {name: [*everywhere, *by_column.get(name, ())] for name in text}
        table = _own_columns(own, **options | {"text": options["text"] + text})
    rows = table.pooled()
    cells, columns = _renamed(rows.columns(), wanted), []
    for name, leaf in wanted.items():
        if name not in cells and leaf.shape != ():
            raise Refusal(f"The table has no column {name!r}, and a list cannot be missing.")
        gap = np.array("", object) if leaf.dtype == STRING else np.float16(np.nan)
        column = cells[name] if name in cells else np.full(len(rows), gap)
        if leaf.dtype != STRING and leaf.has_known_shape:
            column = _widened(np.asarray(column), leaf.dtype)
            if name in truths and not np.isin(column[~np.isnan(column)], (0, 1)).all():
                raise Refusal(f"The column {name!r} holds numbers, but true and false elsewhere.")
        columns.append(column)
    agreed = InMemory(own.client_ids, Table(columns, StructType(wanted)), [len(rows)])
    agreed._variables = _renamed(table.variables, wanted)
    return agreed


def _widened(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if column.dtype == np.float32 and dtype == np.float64:
        return as_decimals(column)
    wide = column.astype(dtype, casting="safe")
    if column.dtype.kind in "iu" and (wide.astype(column.dtype) != column).any():
        raise InputError(f"A column has integers with more digits than {dtype} holds.")
    return wide
