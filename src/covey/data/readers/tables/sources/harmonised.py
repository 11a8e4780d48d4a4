"""A source as its schema has it: the agreed variables, with their names, levels and units."""

import datetime
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from covey.core.errors import InputError, SchemaError, option, warn
from covey.data.readers.tables.codebook import SECONDS_IN, Codebook, Definition
from covey.data.readers.tables.columns import arrays, cells
from covey.data.readers.tables.columns.inference import Column, decimal_marks
from covey.data.readers.tables.missing import Codes
from covey.data.readers.tables.names import category, is_record_number, key, listed
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Cell, Chunk, Source
from covey.data.variables import SECONDS, Variable

_EPOCH = datetime.datetime(1970, 1, 1)
Fault = Callable[[int, str], InputError]  # from a position among some cells, and what is wrong


def as_written(options: Options, book: Codebook) -> Options:
    """The options for the files themselves, whose names are not yet the agreed ones."""
    if others := [name for name in options.ignore if key(name) not in map(key, book.variables)]:
        raise InputError(
            f"{option('ignore')} names {listed(others)}, but the schema has only "
            f"{listed(book.variables)}. Other columns are never read."
        )
    wanted = _wanted(book, options)
    wanted += [end for name in wanted for end in book.variables[name].between]
    ways = [site[name] for site in (book.variables, *book.sites.values()) for name in wanted]
    numbers = [way.column for way in ways if way.type == "number" and not way.between]
    # As text, each value has its label if there is one, whichever others the file holds.
    text = [way.column for way in ways if way.type == "category"]
    columns = [*(way.column for way in ways), *filter(None, (options.client, book.client))]
    return replace(
        options,
        select=None,
        ignore=(),
        text=text,
        numbers=numbers,
        missing=Codes(),
        needed=columns,
    )


def _wanted(book: Codebook, options: Options) -> list[str]:
    """The variables that the options ask for."""
    keys = set(map(key, options.only or book.variables))
    keys -= set(map(key, options.ignore))
    for name, variable in book.variables.items():
        if options.ids and (variable.type == "id" or is_record_number(name)):
            keys.add(key(name))
    keys.discard(key(options.client or ""))
    return [name for name in book.variables if key(name) in keys]


class Harmonised(Source):
    """`site` is the source's client, unless a column names one for each row."""

    is_harmonised = True

    def __init__(self, source: Source, site: str, book: Codebook, options: Options) -> None:
        super().__init__(source.name)
        self.row_number = source.row_number  # type: ignore[method-assign]
        self._source, self._site = source, book.site or site
        self._book, self._options = book, options
        self._wanted = _wanted(book, options)
        self._variables = {name: book.variables[name].variable for name in self._wanted}
        self._ends = [end for name in self._wanted for end in book.variables[name].between]
        self.sites: set[str] = set()  # those that were met

    def chunks(self) -> Iterator[Chunk]:
        for chunk, start, columns in self._read():
            found, groups = {}, self._groups(chunk, columns)
            for name in dict.fromkeys([*self._ends, *self._wanted]):
                if self._book.variables[name].between:
                    continue
                if (column := self._column(name, chunk, columns, groups, start)) is not None:
                    found[name] = column
            for name in self._wanted:
                variable = self._book.variables[name]
                if variable.between and found.keys() >= set(variable.between):
                    first, last = (found[end] for end in variable.between)
                    span = (last - first) / SECONDS_IN[variable.unit or "days"]
                    fault = self._fault(name, span, start + np.arange(len(span)))
                    found[name] = _within(span, variable, fault)
            kept = {
                n: _array(found[n], self._book.variables[n]) for n in self._wanted if n in found
            }
            if (client := self._options.client) and key(client) in columns:
                kept = {client: columns[key(client)][1]} | kept
            yield Chunk(
                list(kept), list(kept.values()), [False] * len(kept), chunk.length, self._variables
            )

    def _read(self) -> Iterator[tuple[Chunk, int, dict[str, tuple[str, pa.Array]]]]:
        start, used = 0, {key(v.column) for v in self._ways(self._book.variables)}
        for chunk in filter(lambda chunk: chunk.length, self._source.chunks()):
            columns: dict[str, tuple[str, pa.Array]] = {}
            for name, array in zip(chunk.names, chunk.arrays, strict=True):
                if key(name) in columns.keys() & used:
                    raise InputError(f"{self.name} has two columns like {name!r}. Rename one.")
                columns[key(name)] = name, array
            if not used & columns.keys():
                raise SchemaError(
                    f"{self.name} has none of the schema's variables. Its columns are "
                    f"{listed(chunk.names)}. Name them with `column` in the schema."
                )
            yield chunk, start, columns
            start += chunk.length

    def _ways(self, names: "list[str] | dict[str, Definition]") -> list[Definition]:
        """All the ways in which this source may write these variables."""
        book, by_row = self._book, self._options.client or self._book.client
        sites = [own for site, own in book.sites.items() if by_row or site == self._site]
        everyone = [] if sites and not by_row else [book.variables]
        return [own[name] for own in (*everyone, *sites) for name in names]

    @functools.cached_property
    def _numbers(self) -> dict[str, tuple[Column, str]]:
        """How to read each column of numbers, which takes all its cells to tell."""
        found: dict[str, Column] = {}
        for way in (v for v in self._ways(self._wanted) if v.type == "number" and not v.between):
            column = found.setdefault(key(way.column), Column(way.column, "numbers", []))
            column.missing = [*column.missing, *(c for c in way.missing if not cells.codes((c,)))]
        for _, start, columns in self._read():
            for name in found.keys() & columns.keys():
                found[name].observe(columns[name][1], True, self._source, start)
        try:
            for column in found.values():
                column.settle()
        except InputError as error:
            raise SchemaError(*error.args) from None
        marks = decimal_marks(list(found.values()), self._source, self._options.decimal)
        return dict(zip(found, zip(found.values(), marks, strict=True), strict=True))

    def _groups(
        self, chunk: Chunk, columns: dict[str, tuple[str, pa.Array]]
    ) -> list[tuple[dict[str, Definition], np.ndarray]]:
        """Each way to write the variables, with the rows that are written so."""
        book, sites, codes = self._book, [self._site], np.zeros(chunk.length, int)
        if book.sites and (by := key(self._options.client or book.client or "")) in columns:
            sites, codes = _distinct(arrays.unnest(columns[by][1], None)[0])
        self.sites.update(sites)
        own = [(book.sites[s], codes == at) for at, s in enumerate(sites) if s in book.sites]
        rest = np.array([site not in book.sites for site in sites])[codes]
        return [(way, np.flatnonzero(at)) for way, at in (*own, (book.variables, rest)) if at.any()]

    def _column(
        self,
        name: str,
        chunk: Chunk,
        columns: dict[str, tuple[str, pa.Array]],
        groups: list[tuple[dict[str, Definition], np.ndarray]],
        start: int,
    ) -> np.ndarray | None:
        """Numbers, seconds or text; or None if the source lacks the variable."""
        agreed, found = self._book.variables[name], None
        for way, rows in ((own[name], rows) for own, rows in groups):
            if key(way.column) not in columns:
                if way.column != agreed.column:
                    have = listed(written for written, _ in columns.values())
                    raise SchemaError(
                        f"{self.name} has no column {way.column!r}, in which the schema has "
                        f"{name!r}. Its columns are {have}."
                    )
                continue
            written, array = columns[key(way.column)]
            cell = functools.partial(self._cell, written, start)
            values, shape, _ = arrays.unnest(array, cell)
            if shape:
                raise SchemaError(f"{self.name}: the column {written!r} holds lists.")
            fault = self._fault(written, values.take(rows), start + rows)
            stored = chunk.variables.get(written, Variable("text"))
            if way.type == "number":
                column, mark = self._numbers[key(way.column)]
                own = arrays.as_decimals(column.convert(array.take(rows), mark))
                own = cells.without(own.cast(pa.float64(), safe=False), way.missing)
                own = own.to_numpy(zero_copy_only=False)
                if stored.unit == SECONDS and way.scale == 1:
                    own = own / self._seconds_in_unit(name)
                own = _within(own * way.scale + way.offset, way, fault)
            else:
                own = _translated(values.take(rows), way, stored.labels, fault)
            if found is None:
                found = np.full(len(array), "" if own.dtype == object else np.nan, own.dtype)
            found[rows] = own
        return found

    def _seconds_in_unit(self, name: str) -> float:
        """For a variable that the source holds as durations. Without a unit, it gets seconds."""
        unit = self._book.variables[name].unit or SECONDS
        if unit not in SECONDS_IN:
            raise SchemaError(
                f"{self.name} holds {name!r} as durations. In the schema, give it one of the "
                f"units {listed(SECONDS_IN)}, or a `scale` that turns seconds into {unit}."
            )
        self._variables[name] = replace(self._variables[name], unit=unit)
        return SECONDS_IN[unit]

    def _cell(self, column: str, start: int, at: int) -> Cell:
        return Cell(self, start + at, column, None)

    def _fault(self, column: str, values: "pa.Array | np.ndarray", rows: np.ndarray) -> Fault:
        def fault(at: int, problem: str) -> InputError:
            cell = Cell(self, int(rows[at]), column, values[at : at + 1].tolist()[0])
            return SchemaError(*cell.error(problem).args)

        return fault


def warn_of_strangers(book: Codebook, met: set[str]) -> None:
    """A site's name that is misspelt would leave its units and codes as they are."""
    if (unused := book.sites.keys() - met) and (plain := met - book.sites.keys()):
        warn(
            f"The schema has entries for {listed(sorted(unused), 5)}, but no client has that name. "
            f"{listed(sorted(plain), 5)} must be written as the schema's variables say."
        )


def _distinct(values: pa.Array) -> tuple[list[str], np.ndarray]:
    encoded = arrays.as_text(values).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _within(numbers: np.ndarray, variable: Definition, fault: Fault) -> np.ndarray:
    low, high = variable.range or (-np.inf, np.inf)
    slack = 1e-9 * (high - low) if variable.range else 0  # for the rounding in a change of unit
    outside = (numbers < low - slack) | (numbers > high + slack)
    if outside.any() and variable.outside == "stop":
        at, span = int(outside.argmax()), f"{low:g} to {high:g} {variable.unit}".strip()
        raise fault(
            at,
            f"counts as {numbers[at]:g}, and the schema's range is {span}. Correct it, or in the "
            'schema change `range`, `missing` or `scale`, or set outside = "missing".',
        )
    return np.where(outside, np.nan, numbers.clip(low, high))


def _translated(
    values: pa.Array, way: Definition, labels: Mapping[Any, str], fault: Fault
) -> np.ndarray:
    """Levels or other text, or the seconds of dates. A value label that the schema does not know
    counts as its code."""
    texts, codes = _distinct(values)
    levels = {category(level): level for level in way.levels}
    known = levels | {category(code): levels[category(to)] for code, to in way.codes.items()}
    absent = {"", *(category(code).casefold() for code in way.missing)}
    literal = {code: levels[category(to)] for code, to in way.codes.items()}  # such as NA
    known.pop("", None)
    unknown = {
        label: category(str(code))
        for code, label in labels.items()
        if way.levels
        and label not in literal
        and category(label) not in known
        and category(label).casefold() not in absent
    }

    def translate(at: int, text: str) -> str | float:
        text = unknown.get(text, text)
        if text.strip() in literal:
            return literal[text.strip()]
        if category(text).casefold() in absent:
            return np.nan if way.type == "date" else ""
        try:
            if way.type == "date":
                return _seconds(text.strip(), way.format)
            return known[category(text)] if way.levels else text
        except KeyError:
            problem = f"is none of the schema's levels, {listed(way.levels, 10)}. Correct it, or "
            problem += "in the schema add it to `levels`, `codes` or `missing`."
        except (ValueError, OverflowError):
            problem = f"is no date like {way.format or '2024-12-31'}. Correct it, or say in the "
            other = "%m/%d/%Y" if way.format == "%d/%m/%Y" else "%d/%m/%Y"
            problem += f'schema how it is written, such as format = "{other}".'
        raise fault(int(np.argmax(codes == at)), problem)

    found = [translate(at, text) for at, text in enumerate(texts)]
    return np.array(found, float if way.type == "date" else object)[codes]


def _seconds(text: str, format: str) -> float:
    """Where a file stores dates as such, they arrive in ISO's form, whatever the `format`."""
    if format and not (text[4:5] == text[7:8] == "-" and "%Y-" not in format):
        date = datetime.datetime.strptime(text, format)
    else:
        date = datetime.datetime.fromisoformat(text)
    return date.timestamp() if date.tzinfo else (date - _EPOCH).total_seconds()


def _array(column: np.ndarray, variable: Definition) -> pa.Array:
    if variable.type == "number":
        return arrays.whole_as_integers(pa.array(column, from_pandas=True))
    if variable.type == "date":
        gaps = np.isnan(column)
        dates = np.where(gaps, 0, column).astype("datetime64[s]")
        column = np.where(gaps, "", np.datetime_as_string(dates, "auto"))
    return pa.array(column, pa.large_string())
