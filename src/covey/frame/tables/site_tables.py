"""Has the sites read their tables alike, as `read_table` reads a folder of their files.

Each site reads those of the wanted columns that it has, and tells only their names. A masked sum
then shows which types occur. So all are given the names, the order and the types that hold
everyone's columns.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey import queries
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table
from covey.core.errors import InputError, Refusal, SiteError, add_context, option, warn
from covey.core.types import STRING, StructType, TensorType, to_type
from covey.data import ClientData, Codebook, as_decimals, read_table, read_with
from covey.data.in_memory import InMemory
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import NoColumnError, Spellings, key, listed
from covey.data.remote import OwnData, RemoteClients, common_type
from covey.data.variables import columns_of, may_be_id
from covey.queries import Query, Rows, View, ViewSpec, check_size

_DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "str"),
]
# What is counted of a column besides its dtype: cells, and then sites.
_NUMBERS, _WORDS, _ONLY_NUMBERS, _BEYOND_0_AND_1 = range(len(_DTYPES), len(_DTYPES) + 4)


@dataclass(frozen=True)
class OwnColumns(View):
    """One site's table, read with these options of `read_table` as far as it has their columns."""

    name = "data.own_columns"
    reads_files = True
    select: list[str] | None
    text: list[str]
    numbers: list[str]
    missing: tuple[list[str], dict[str, list[str]]]
    ids: bool = False

    def derive(self, clients: ClientData) -> "OwnTable":
        try:
            table = self._read(clients, None)
        except NoColumnError as error:
            table = self._read(clients, set(map(key, error.header)))
        return OwnTable(table, self, clients)

    def _read(self, clients: ClientData, header: set[str] | None) -> ClientData:
        def held(names: list[str]) -> list[str]:
            return [name for name in names if header is None or key(name) in header]

        options: dict[str, Any] = {"text": held(self.text), "numbers": held(self.numbers)}
        options |= {"missing": Codes(*self.missing), "ids": self.ids}
        options["select"] = self.select and held(self.select)
        if options["select"] == []:
            raise Refusal(f"The table has no column {listed(self.select or ())}.")
        if isinstance(clients, OwnData) and clients.read:
            return clients.read(**options)
        if not columns_of(clients.element_type):
            raise Refusal("The site's data is no table of named columns.")
        return read_table({clients.client_ids[0]: clients.pooled().columns()}, **options)


class OwnTable(InMemory):
    """What `OwnColumns` gives. It can be read again with other options."""

    def __init__(self, table: ClientData, view: OwnColumns, source: ClientData) -> None:
        rows = table.pooled()
        super().__init__(source.client_ids, rows._table, [len(rows)])
        self._inherit(table)
        self.view, self._source = view, source

    def again(self, **options: Any) -> "OwnTable":
        return replace(self.view, **options).derive(self._source)


@dataclass(frozen=True)
class Tallied(View):
    """The base of views of an `OwnTable` that have one row, with an array of `counts`."""

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def counts(self, table: OwnTable) -> np.ndarray:
        raise NotImplementedError

    def derive(self, clients: ClientData) -> ClientData:
        check_size(*self.shape)
        counts = np.zeros((0, *self.shape), np.int64)
        if isinstance(clients, OwnTable):
            counts = self.counts(clients).astype(np.int64)[None]
        table = Dataset.from_tensor_slices({"counts": counts})._table
        return InMemory(clients.client_ids, table, [len(counts)])

    def total(self, sites: ClientData) -> np.ndarray:
        return queries.run(TableCounts().ask(self.of(sites)))


@dataclass(frozen=True)
class TableCounts(Query):
    name = "data.TableCounts"
    sends = (
        "Which types its columns have, and how many people each code for a missing value matches"
    )

    def measure(self, rows: Rows) -> np.ndarray:
        return rows.columns["counts"].sum(axis=0)


@dataclass(frozen=True)
class ColumnKinds(Tallied):
    """For each of the `columns`, a 1 at its dtype, and how far it looks like numbers."""

    name = "data.ColumnKinds"
    columns: list[str]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.columns), _BEYOND_0_AND_1 + 1

    def counts(self, table: OwnTable) -> np.ndarray:
        from covey.data.readers.tables.columns.cells import Kind, classify

        types = renamed(columns_of(table.element_type), self.columns)
        columns, counts = renamed(table.pooled().columns(), self.columns), np.zeros(self.shape)
        for name, tally in zip(self.columns, counts, strict=True):
            if name not in types or types[name].shape != ():
                continue
            column, dtype = columns[name], types[name].dtype
            tally[_DTYPES.index("str" if dtype == STRING else dtype.name)] = 1
            if isinstance(column, np.ndarray):
                known = column[~np.isnan(column)]
                tally[_WORDS if dtype.kind == "b" else _NUMBERS] = len(known)
                tally[_BEYOND_0_AND_1] = not np.isin(known, (0, 1)).all()
            elif column.type == "large_string":
                kinds = np.bincount(classify(column, ()), minlength=len(Kind))
                tally[_WORDS] = kinds[Kind.WORD] + kinds[Kind.BOOLEAN]
                tally[_NUMBERS] = len(column) - tally[_WORDS] - kinds[Kind.MISSING]
            tally[_ONLY_NUMBERS] = tally[_NUMBERS] >= 10 and not tally[_WORDS]
        return counts


@dataclass(frozen=True)
class AgreedColumns(View):
    """An `OwnTable` with the columns of the type `row`, and further `ids` of such a type. Some site
    has the `truths` as bool."""

    name = "data.agreed_columns"
    row: str
    truths: list[str]
    ids: str = "<>"

    def without_rows(self, clients: ClientData) -> ClientData:
        types, schema = self._types(), read_with(clients).get("schema")
        empty = InMemory([""], Table.empty(StructType(types)), [0])
        defined = Codebook.of(schema).variables if schema else {}
        empty._variables = renamed({name: defined[name].variable for name in defined}, types)
        return empty

    def recipe(self, earlier: list[ViewSpec]) -> list[ViewSpec]:
        """One step with the reading before it. Ids that only tell people apart are no part of
        it."""
        options = {name: value for _, step in earlier[-1:] for name, value in step.items()}
        options.pop("ids", None)
        return [*earlier[:-1], (self.name, options | {"row": self.row, "truths": self.truths})]

    def derive(self, clients: ClientData) -> ClientData:
        if not isinstance(clients, OwnTable):
            raise Refusal(f"{self.name} must follow {OwnColumns.name}.")
        wanted = self._types()
        table = _with_text(clients, [name for name in wanted if wanted[name].dtype == STRING])
        rows = table.pooled()
        present, columns = renamed(rows.columns(), wanted), []
        for name, leaf in wanted.items():
            if name not in present and leaf.shape != ():
                raise Refusal(f"The table has no column {name!r}, and a list cannot be missing.")
            gap = np.array("", object) if leaf.dtype == STRING else np.float16(np.nan)
            column = present[name] if name in present else np.full(len(rows), gap)
            if leaf.dtype != STRING and leaf.has_known_shape:
                column = _widened(np.asarray(column), leaf.dtype)
            columns.append(column)
        agreed = InMemory(clients.client_ids, Table(columns, StructType(wanted)), [len(rows)])
        agreed._variables = renamed(table.variables, wanted)
        return agreed

    def _types(self) -> dict[str, TensorType]:
        return columns_of(to_type(self.row)) | columns_of(to_type(self.ids))


def harmonised(clients: ClientData) -> ClientData:
    """Real sites that are there, with tables of one type. Other clients are returned as they
    are."""
    if not isinstance(clients, RemoteClients):
        return clients
    sites = clients._present()
    is_table = any(map(columns_of, sites._as_read._types().values()))
    is_read = any(step.reads_files for step in sites._steps)
    return read(sites) if is_table and not is_read else sites


def read(
    sites: RemoteClients,
    select: Sequence[str] = (),
    ignore: Sequence[str] = (),
    text: Sequence[str] = (),
    numbers: Sequence[str] = (),
    codes: Codes | None = None,
    ids: bool = False,
) -> RemoteClients:
    """The sites that are there, with these options of `read_table`. They are read before the views
    that they have, such as a split."""
    both = [name for name in text if key(name) in map(key, numbers)]
    if both:
        options = f"{option('text')} and {option('numbers')}"
        raise InputError(f"The column {listed(both)} is named in both {options}.")
    codes = codes or Codes()
    # What is left out is read as text, which never fails, to show whether any site has it.
    named = [*text, *numbers, *codes.own] if select else []
    others = [*ignore, *(name for name in named if key(name) not in map(key, select))]
    left_out = set(map(key, others))
    view = OwnColumns(
        select=list(dict.fromkeys([*select, *others])) if select else None,
        text=[*text, *others],
        numbers=[name for name in numbers if key(name) not in left_out],
        missing=(list(codes.written), {name: list(codes.own[name]) for name in codes.own}),
        ids=ids,
    )
    tables = sites._changed(_steps=(view,))
    try:
        headers = tables._types()
    except SiteError as error:
        cures = f"{option('text')}, {option('missing')} or {option('ignore')}"
        add_context(
            error, f"If a site's data failed for a word among a column's numbers, see {cures}."
        )
        raise
    header = columns_of(common_type(headers))
    for name in [*select, *text, *numbers, *(() if select else ignore)]:
        if key(name) not in map(key, header):
            known = "" if select else f" Their columns are {listed(header)}."
            raise InputError(f"No site has a column {name!r}.{known}")
    codes.check(header)
    names = [n for n in Spellings.of(header).resolve(select) or header if key(n) not in left_out]
    if not names:
        raise InputError(f"There is no column to read besides those in {option('ignore')}.")
    variables = tables.variables if ids else {}
    further = [name for name in variables if name not in names and may_be_id(name, variables[name])]
    for site in sorted(headers):
        _warn_of_absent(site, renamed(columns_of(headers[site]), header), names)
    tables = tables._present()
    kinds = dict(zip(header, ColumnKinds(list(header)).total(tables), strict=True))
    types = {name: _type_for(name, kinds[name], header[name], len(tables)) for name in names}
    agreed = AgreedColumns(
        row=str(StructType(types)),
        truths=[name for name in names if kinds[name][_DTYPES.index("bool")]],
        ids=str(StructType({n: _joined(kinds[n], header[n], len(tables)) for n in further})),
    )
    return tables._changed(_steps=(view, agreed, *sites._steps))


def renamed(columns: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The columns, spelled as in `names`."""
    return dict(zip(Spellings.of(names).resolve(list(columns)), columns.values(), strict=True))


def _warn_of_absent(site: str, header: Mapping[str, Any], names: Sequence[str]) -> None:
    absent = [name for name in names if name not in header]
    if absent:
        warn(
            f"The site {site!r} has no column {listed(absent, 10)}, so those cells are "
            f"missing. To leave it out, name it in {option('ignore')}."
        )


def _type_for(name: str, kinds: np.ndarray, described: TensorType, sites: int) -> TensorType:
    """It refuses to take one site's numbers for categories, or for true and false."""
    leaf = _joined(kinds, described, sites)
    numeric = kinds[: _DTYPES.index("str")].sum()
    looks_numeric = kinds[_NUMBERS] >= max(kinds[_WORDS], 1) or kinds[_ONLY_NUMBERS]
    if leaf.dtype == STRING and numeric and looks_numeric:
        raise InputError(
            f"The column {name!r} holds numbers at {numeric} of {sites} sites, and text elsewhere. "
            f"If it is text, name it in {option('text')}. Else have it corrected, or name the "
            f"words that stand for no value in {option('missing')}."
        )
    if leaf.dtype != STRING and kinds[_DTYPES.index("bool")] and kinds[_BEYOND_0_AND_1]:
        raise InputError(
            f"The column {name!r} holds numbers at some sites, but true and false elsewhere. Have "
            "all write it alike, or give a schema."
        )
    return leaf


def _joined(kinds: np.ndarray, described: TensorType, sites: int) -> TensorType:
    """The type that holds each site's column, and a missing value if a site lacks it."""
    counts = kinds[: len(_DTYPES)]
    dtypes = [TensorType(name).dtype for name, count in zip(_DTYPES, counts, strict=True) if count]
    if not dtypes or STRING in dtypes:
        return described
    dtype = np.result_type(*dtypes)
    return TensorType(np.float64 if counts.sum() < sites and dtype.kind in "biu" else dtype)


def _with_text(table: OwnTable, names: Sequence[str]) -> OwnTable:
    """By itself, a column that has only the word "none" passes for numbers that are missing."""
    types = renamed(columns_of(table.element_type), names)
    misread = [name for name in names if name in types and types[name].dtype != STRING]
    if not misread:
        return table
    everywhere, by_column = table.view.missing
    by_column = by_column | {name: [*everywhere, *by_column.get(name, ())] for name in misread}
    return table.again(text=table.view.text + misread, missing=(everywhere, by_column))


def _widened(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if column.dtype == np.float32 and dtype == np.float64:
        return as_decimals(column)
    wide = column.astype(dtype, casting="safe")
    if column.dtype.kind in "iu" and (wide.astype(column.dtype) != column).any():
        raise InputError(f"A column has integers with more digits than {dtype} holds.")
    return wide
