"""The files of SPSS, Stata and SAS, whose values may have labels or be declared missing."""

import datetime
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from covey.core.checks import require
from covey.core.errors import InputError, option, warn
from covey.data.readers.tables.columns import arrays, cells
from covey.data.readers.tables.names import key
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Chunk, Source, check_width

READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}


class StatisticsFile(Source):
    """A column whose values all have labels is text, unless `numbers` asks for its codes."""

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path)
        self.options = options

    def chunks(self) -> Iterator[Chunk]:
        table, meta, labels = self._read()
        check_width(len(table), self)
        columns = []
        for name, values in table.items():
            array = _array(values, meta.readstat_variable_types[name])
            if name in labels and key(name) not in map(key, self.options.numbers):
                missing = self.options.missing.of(name, table)
                array = self._with_labels(name, array, labels[name], missing)
            columns.append(array)
        if columns:
            yield Chunk(list(table), columns, [False] * len(columns), len(columns[0]))

    def _read(self) -> tuple[dict[str, Any], Any, dict[str, Mapping[Any, str]]]:
        """The columns, with None where the file declares a value missing, and their labels."""
        readstat, suffix = require("pyreadstat", extra="readstat"), self.path.suffix.lower()
        named = self.options.encoding != "utf-8" and suffix != ".por"  # else the file says which
        encoding = {"encoding": self.options.encoding} if named else {}
        catalogs = [self.path.with_suffix(".sas7bcat"), self.path.with_name("formats.sas7bcat")]
        try:
            reader = getattr(readstat, READERS[suffix])
            table, meta = reader(str(self.path), output_format="dict", **encoding)
            sets = meta.value_labels
            if suffix == ".sas7bdat" and (catalog := next(filter(Path.exists, catalogs), None)):
                sets = readstat.read_sas7bcat(str(catalog), output_format="dict")[1].value_labels
        except (readstat.ReadstatError, readstat.PyreadstatError, OverflowError) as error:
            raise InputError(f"{self.name} cannot be read as a {suffix} file: {error}.") from None
        except UnicodeError:
            raise InputError(
                f"{self.name} does not say which encoding its text has. Name it, such as cp1252, "
                f"with {option('encoding')}."
            ) from None
        labels = {name: sets[each] for name, each in meta.variable_to_label.items() if each in sets}
        return table, meta, labels

    def _with_labels(
        self, name: str, array: pa.Array, labels: Mapping[Any, str], missing: list[str]
    ) -> pa.Array:
        is_text = array.type == pa.large_string()
        if is_text:
            known = pc.if_else(cells.is_missing(array.fill_null(""), ["", *missing]), None, array)
        else:
            known = cells.without(array, missing)
        present = pc.unique(known.drop_null())
        values, uses = present.to_pylist(), Counter(labels.values())
        if not (labelled := [value for value in values if value in labels]):
            return array
        texts = set(map(key, [self.options.client or "", *self.options.text]))
        if len(labelled) < len(values) and not is_text and key(name) not in texts:
            if self._is_read(name):
                code = min(labelled, key=lambda value: -abs(value))
                warn(
                    f"In {self.name}, only some values of {name!r} have labels, so it is read as "
                    f"numbers. That suits a scale. But if {code} ({labels[code]!r}) stands for no "
                    f"answer, add {option('missing', [f'{name}={code}'])}."
                )
            return array
        names = arrays.as_text(present).to_pylist()
        for at, value in enumerate(values):
            if label := labels.get(value):  # two codes with one label stay two
                names[at] = label if uses[label] == 1 else f"{label} ({names[at]})"
        return pa.array(names, pa.large_string()).take(pc.index_in(known, present))

    def _is_read(self, name: str) -> bool:
        selected = self.options.select is None or key(name) in map(key, self.options.select)
        return selected and key(name) not in map(key, self.options.ignore)


def _array(values: Any, stored: str) -> pa.Array:
    values = [None if value != value else value for value in values]
    first = next((value for value in values if value is not None), None)
    if stored == "string" or isinstance(first, datetime.date | datetime.time):
        return pa.array([None if v is None else str(v) for v in values], pa.large_string())
    numbers = pa.array(values, pa.float32() if stored == "float" else pa.float64())
    return arrays.whole_as_integers(numbers)
