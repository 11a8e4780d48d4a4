"""Infers a column's type from all its values, in all files."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, SupportsInt

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covey.core.errors import option, warn
from covey.core.types import STRING, TensorType
from covey.data.conversions import ISO_DATE
from covey.data.readers.tables.columns import arrays, cells, metadata
from covey.data.readers.tables.columns.cells import Kind
from covey.data.readers.tables.sources.base import Cell, Source
from covey.data.variables import Variable, VariableType, holds_codes

CellAt = Callable[[SupportsInt], Cell]

_MARKED = (Kind.POINT, Kind.COMMA, Kind.POINT_3, Kind.COMMA_3)
_SHOWS = {Kind.POINT: ".", Kind.COMMA: ","}
_NUMBERS = (Kind.INTEGER, Kind.PLAIN, *_MARKED)
_CATEGORIES = ("none", "None", "NONE", "Na")  # missing among numbers, but not by themselves


class Column:
    """First `observe` every chunk, then `settle`, and then `convert` every chunk."""

    def __init__(
        self, name: str, forced: Literal["text", "numbers"] | None, missing: Sequence[str]
    ) -> None:
        self.name, self.forced, self.missing = name, forced, missing
        self.type, self.variable = TensorType(STRING), Variable("text")
        self.marks: defaultdict[Source, dict[Kind, Cell]] = defaultdict(dict)
        self._counts: defaultdict[Source, Counter[Kind]] = defaultdict(Counter)
        self._first: dict[Kind | str, Cell] = {}
        self._dtypes: set[np.dtype] = set()
        self._shape: arrays.Shape | None = None
        self._inferred = self._raw = self._padded = self._stored_numbers = False
        self._declared: dict[Source, Variable] = {}
        self._only_dates = True  # whether every word so far is a date
        self._has_category = False

    def observe(
        self,
        array: pa.Array,
        untyped: bool,
        source: Source,
        start: int,
        variable: Variable | None = None,
    ) -> None:
        """Takes note of the values in the rows from `start` on, and of what their source says."""
        if variable is not None:
            self._declare(variable, source)
        values, shape, rows = arrays.unnest(
            array, lambda at: Cell(source, start + at, self.name, None)
        )

        def cell(at: SupportsInt) -> Cell:
            return Cell(source, start + rows(int(at)), self.name, values[at].as_py())

        if pa.types.is_null(array.type):
            self._first.setdefault(Kind.MISSING, cell(0))
            self._first.setdefault("no list", cell(0))
            return
        self._observe_shape(shape, Cell(source, start, self.name, array[0].as_py()))
        if self.forced == "text" or values.type == pa.large_binary():
            self._raw |= values.type == pa.large_binary()
        elif values.type == pa.large_string():
            self._inferred |= untyped
            self._padded |= source.keeps_zeros and cells.has_padding(values)
            self._observe_text(values.fill_null(""), source, cell)
        elif not pa.types.is_null(values.type):
            self._observe_numbers(cells.without(values, self.missing), source, cell)
            stored = getattr(array.type, "value_type", array.type)
            if stored == pa.float32() and not shape and source.shows_decimals:
                self._dtypes.add(np.dtype(np.float64))
        elif len(values):
            self._first.setdefault(Kind.MISSING, cell(0))

    def observe_gap(self, source: Source, start: int) -> None:
        """Takes note that rows from `start` on lack this column."""
        self.observe(pa.nulls(1), False, source, start)

    @property
    def is_blank(self) -> bool:
        return set(self._first) <= {Kind.MISSING, "shape"}

    @property
    def is_partly_labelled(self) -> bool:
        """Whether its value labels cover all values in one file, and not in another."""
        labelled = {source: v.type for source, v in self._declared.items() if v.labels}
        as_codes = [source for source in labelled if labelled[source] == "number"]
        return "category" in labelled.values() and any(map(self._has_values, as_codes))

    def settle(self, has_nulls: bool = False) -> None:
        if self._shape and (gap := self._first.get("no list")):
            raise arrays.no_list(gap)
        if self._raw and self._dtypes:
            raise self._first[Kind.PLAIN].error("is a number, but elsewhere the column has bytes.")
        is_category = has_nulls and self.is_blank and self._has_category and not self.forced
        is_numeric = not is_category and self._holds_numbers()
        dtype = self._number_dtype(has_nulls) if is_numeric else STRING
        self.type = TensorType(dtype, self._shape or ())
        self.variable = self._variable()

    def convert(self, array: pa.Array, decimal: str) -> pa.Array:
        """The values in the form that `arrays.to_column` takes."""
        values = arrays.unnest(array, None)[0]
        if self.type.dtype != STRING:
            if values.type == pa.large_string():
                values = cells.to_numbers(
                    values.fill_null(""), self.type.dtype, decimal, self.missing
                )
            else:
                values = cells.without(values, self.missing)
            if self.type.dtype == np.float64:
                values = arrays.as_decimals(values)
            values = values.cast(pa.from_numpy_dtype(self.type.dtype), safe=False)
        elif self._raw:
            values = values.cast(pa.large_binary()).fill_null(b"")
        else:
            values = arrays.as_text(values)
            if self.missing:
                values = pc.if_else(cells.is_missing(values, self.missing, decimal), "", values)
        return arrays.nest(values, array, self.type)

    def _declare(self, variable: Variable, source: Source) -> None:
        earlier = self._declared.setdefault(source, variable)
        if earlier.levels != variable.levels:  # each part of a Parquet file has its own
            levels = tuple(dict.fromkeys(earlier.levels + variable.levels))
            self._declared[source] = replace(earlier, levels=levels)

    def _has_values(self, source: Source) -> bool:
        return bool(self._counts[source].keys() - {Kind.MISSING})

    def _variable(self) -> Variable:
        """What the column means: what its sources say, or else what its values show."""
        is_text, kinds = self.type.dtype == STRING, set(self._first) & set(Kind)
        shown: VariableType = "text" if is_text else "number"
        if kinds - {Kind.MISSING} == {Kind.BOOLEAN} and not is_text:
            shown = "boolean"
        elif kinds - {Kind.MISSING} == {Kind.WORD} and self._only_dates:
            shown = "date"
        elif not is_text and self.forced != "numbers" and holds_codes(self.name):
            shown = "category"
        filled = {
            source.name: self._declared.get(source, Variable(shown))
            for source in list(self._counts)
            if self._has_values(source)
        }
        if not is_text:
            metadata.require_one_scale(self.name, filled)
        declared = {source.name: variable for source, variable in self._declared.items()}
        if not declared:
            return Variable(shown)
        variable = metadata.merged(self.name, declared)
        if variable.from_schema:
            return variable
        if variable.type == "category" and shown != "boolean":
            levels = pa.array(variable.levels, pa.large_string())
            kept = levels.filter(~cells.is_missing(levels, ["", *self.missing], "."))
            return replace(variable, levels=tuple(kept.to_pylist()))
        if is_text and not self.forced and any(v.type == "date" for v in declared.values()):
            shown = "date"
        return replace(variable, type=shown, levels=(), unit="" if is_text else variable.unit)

    def _observe_shape(self, shape: arrays.Shape, first: Cell) -> None:
        known = shape if self._shape is None else self._shape
        if len(known) != len(shape) or known[1:] != shape[1:]:
            raise first.error(f"has another shape than the value in {self._first['shape']}.")
        self._first.setdefault("shape", first)
        self._shape = known if known == shape else (None, *shape[1:])

    def _observe_text(self, values: pa.Array, source: Source, cell: CellAt) -> None:
        kinds = cells.classify(values, self.missing)
        counts = np.bincount(kinds)
        for kind in map(Kind, np.flatnonzero(counts).tolist()):
            self._counts[source][kind] += counts[kind]
            first = cell(np.argmax(kinds == kind))
            self._first.setdefault(kind, first)
            if kind in _MARKED:
                self.marks[source].setdefault(kind, first)
        if self.is_blank:
            self._has_category |= pc.is_in(values, pa.array(_CATEGORIES)).true_count > 0
        if self._only_dates:
            words = values.filter(kinds == Kind.WORD)
            parts = (words[:100], words[100:])  # other text fails at once
            self._only_dates = all(
                not pc.match_substring_regex(part, ISO_DATE).false_count for part in parts
            )
        long = np.flatnonzero((kinds == Kind.INTEGER) & (pc.utf8_length(values).to_numpy() > 15))
        for at, text in zip(long, values.take(long).to_pylist(), strict=True):
            digits = text.lstrip("+-\N{MINUS SIGN}").lstrip("0")[:20] or "0"
            sign = -1 if text[0] in "-\N{MINUS SIGN}" else 1
            self._observe_integer(sign * int(digits), cell, at)

    def _observe_numbers(self, values: pa.Array, source: Source, cell: CellAt) -> None:
        if values.null_count:
            self._first.setdefault(Kind.MISSING, cell(np.argmax(cells.mask(values.is_null()))))
        self._dtypes.add(arrays.dtype_of(values.type))
        if not values.is_null(nan_is_null=True).false_count:
            return
        self._stored_numbers = True
        kind = Kind.BOOLEAN if pa.types.is_boolean(values.type) else Kind.PLAIN
        self._counts[source][kind] += len(values) - values.null_count
        self._first.setdefault(kind, cell(np.argmax(cells.mask(values.is_valid()))))
        if values.type in (pa.int64(), pa.uint64()):
            for extreme in pc.min_max(values).values():
                self._observe_integer(extreme.as_py(), cell, pc.index(values, extreme).as_py())

    def _observe_integer(self, value: int, cell: CellAt, at: SupportsInt) -> None:
        if "no float" not in self._first and abs(value) > 2**53:
            self._first["no float"] = cell(at)
        if "no int" not in self._first and not -(2**63) <= value < 2**63:
            self._first["no int"] = cell(at)

    def _holds_numbers(self) -> bool:
        """Whether the column is numeric. It is an error if it is meant to be, and is not."""
        if self.forced == "text" or self._raw:
            return False
        total = sum(self._counts.values(), Counter[Kind]())
        mostly_numbers = _count_numbers(total) >= max(total[Kind.WORD] + total[Kind.BOOLEAN], 1)
        stored_as_text = self._padded or not (self._inferred or self._stored_numbers)
        if stored_as_text and not self.forced and total:
            if mostly_numbers and not any(v.levels for v in self._declared.values()):
                warn(
                    f"The column {self.name!r} looks like numbers but is stored as text, and so "
                    f"is read as text. Name it in {option('numbers')} or in {option('text')} to "
                    "say which is meant."
                )
            return False
        odd = [Kind.WORD, Kind.DRESSED]
        odd += [Kind.BOOLEAN] if any(total[kind] for kind in _NUMBERS) else []
        offenders = [cell for kind, cell in self._first.items() if kind in odd]
        if not offenders:
            return True
        # One hospital's numbers must not pass for categories because a larger one wrote words.
        with_numbers = [
            source.name
            for source, counts in self._counts.items()
            if _count_numbers(counts) >= 10 and not counts[Kind.WORD]
        ]
        if not (self.forced or self._stored_numbers or mostly_numbers or with_numbers):
            return False
        cure = f"If the column is text, {_as_text()}. Else correct it"
        cure = "Correct it" if self.forced else cure
        if with_numbers and not (self.forced or mostly_numbers):
            raise offenders[0].error(
                f"is not a plain number, but {with_numbers[0]} has numbers there. If they are "
                f"codes, {_as_text()}, and agree on them in a schema. Else correct the cells."
            )
        raise offenders[0].error(
            f"is not a plain number, in a column of numbers. {cure}, or write ? if it is missing."
        )

    def _number_dtype(self, has_nulls: bool) -> np.dtype:
        dtypes = set(self._dtypes)
        written = {kind for kind, cell in self._first.items() if isinstance(cell.value, str)}
        for kind in filter(written.__contains__, (*_NUMBERS, Kind.BOOLEAN)):
            dtypes.add(np.dtype({Kind.INTEGER: "int64", Kind.BOOLEAN: "bool"}.get(kind, "float64")))
        dtype = np.result_type(*dtypes) if dtypes else np.dtype(np.float64)
        if dtype.kind != "f" and Kind.MISSING in self._first and not has_nulls:
            dtype = np.dtype(np.float64)
        fault = self._first.get({"f": "no float", "i": "no int"}.get(dtype.kind, ""))
        if fault is not None:
            raise fault.error(f"has more digits than {dtype} holds. To keep them, {_as_text()}.")
        return dtype


def decimal_marks(columns: Sequence[Column], source: Source, given: str | None) -> list[str]:
    """Each column's mark in a file: that which its numbers show, or else the file's one mark."""
    marks = [c.marks.get(source, {}) if c.type.dtype != STRING else {} for c in columns]
    shown = {_SHOWS[kind]: seen[kind] for seen in marks[::-1] for kind in _SHOWS if kind in seen}
    if given is not None and len(shown) == 1 and given not in shown:
        raise shown.popitem()[1].error(f"is not a number with the decimal mark {given!r}.")
    common = given or (next(iter(shown)) if len(shown) == 1 else None)
    # Where cells are not separated by semicolons, nobody means 1234 by 1.234.
    doubtful = (Kind.COMMA_3, Kind.POINT_3) if shown or source.separator == ";" else (Kind.COMMA_3,)
    return [_decimal_mark(seen, common, doubtful) for seen in marks]


def _decimal_mark(seen: dict[Kind, Cell], common: str | None, doubtful: Sequence[Kind]) -> str:
    point, comma = seen.get(Kind.POINT), seen.get(Kind.COMMA)
    if point and comma:
        earlier, later = sorted((point, comma), key=lambda cell: cell.record)
        raise later.error(
            f"has another decimal mark than {earlier.value!r} in {earlier}. Use one mark in a "
            f"column, or if this one is text, {_as_text()}."
        )
    if point or comma:
        return "," if comma else "."
    if common is None and (either := next(filter(None, map(seen.get, doubtful)), None)):
        raise either.error(
            "may have a decimal mark or a mark between thousands. Say which the decimal mark is "
            f"with {option('decimal', '.')} or {option('decimal', ',')}."
        )
    return common or "."


def _count_numbers(counts: Counter[Kind]) -> int:
    return sum(counts[kind] for kind in (*_NUMBERS, Kind.DRESSED))


def _as_text() -> str:
    return f"name the column in {option('text')}"
