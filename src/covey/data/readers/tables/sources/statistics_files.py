"""The files of SPSS, Stata and SAS, whose values may have labels or be declared missing."""

import codecs
import contextlib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from covey.core.checks import require
from covey.core.errors import EncodingError, InputError, option, warn
from covey.data.readers.tables.columns import arrays, cells
from covey.data.readers.tables.names import key
from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.base import Chunk, Source, check_width
from covey.data.readers.tables.sources.display_formats import as_times, time_format
from covey.data.variables import SECONDS, Variable

READERS = {
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}

# In these iconv holds a letter back, in case an accent follows. ReadStat then gives it to the next
# cell. So it is told that the file is Latin-1, which keeps every byte, and Python decodes those.
_HELD_BACK = ("cp1255", "cp1258")

Labels = Mapping[Any, str]


class StatisticsFile(Source):
    """A column whose values all have labels is text, unless `numbers` asks for its codes."""

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path)
        self.options, self.suffix = options, path.suffix.lower()
        self._recoded_from: str | None = None

    def chunks(self) -> Iterator[Chunk]:
        readstat = require("pyreadstat", extra="readstat")
        reader = getattr(readstat, READERS[self.suffix])
        # Without this option SPSS's missing values are None, and their codes are not told.
        with_codes = {"user_missing": True} if READERS[self.suffix] == "read_sav" else {}
        meta = self._read(reader, self.path, metadataonly=True, **with_codes)[1]
        if self._needs_recoding(meta.file_encoding):
            meta = self._read(reader, self.path, metadataonly=True, **with_codes)[1]
        check_width(len(meta.column_names), self)
        names = {stored: self._text(stored) for stored in meta.column_names}
        unread = self.options.unread(list(names.values()))
        needed = [stored for stored, name in names.items() if name not in unread]
        table, length = {}, meta.number_rows
        if needed or not length:  # some formats do not say how many rows they have
            options = {"usecols": needed or list(names)[:1], "disable_datetime_conversion": True}
            table = self._read(reader, self.path, **options)[0]
            length = max(map(len, table.values()), default=0)
        label_sets, columns, variables = self._label_sets(readstat, meta), [], {}
        for stored, name in names.items():
            if name in unread:
                columns.append(pa.nulls(length))
                continue
            array = self._array(table[stored], meta.readstat_variable_types[stored])
            missing = self.options.missing.of(name, names.values())
            labels = self._labels(label_sets, meta, stored)
            form = time_format(meta.original_variable_types[stored] or "", self.suffix)
            if form and array.type != pa.large_string():
                array = as_times(cells.without(array, missing), form)
                is_duration = form.kind == "duration"
                variable = Variable("number", unit=SECONDS) if is_duration else Variable("date")
            else:
                array, variable = self._with_labels(name, array, labels, missing)
            description = self._text(meta.column_names_to_labels[stored] or "")
            columns.append(array)
            variables[name] = replace(variable, description=description)
        yield Chunk(list(names.values()), columns, [False] * len(columns), length, variables)

    def _read(self, reader: Callable[..., Any], path: Path, **options: Any) -> tuple[Any, Any]:
        """The columns, with None where the file declares a value missing, and the metadata."""
        readstat = require("pyreadstat", extra="readstat")
        if self._recoded_from:
            options["encoding"] = "ISO-8859-1"
        elif self._named_encoding:
            options["encoding"] = self._named_encoding
        try:
            return reader(str(path), output_format="dict", **options)
        except (readstat.ReadstatError, readstat.PyreadstatError, OverflowError) as error:
            problem = f"{self.name} cannot be read as a {self.suffix} file: {error}."
            raise InputError(problem) from None
        except UnicodeError:
            raise self._wrong_encoding() from None

    @property
    def _named_encoding(self) -> str | None:
        """None if the file is to say which it has."""
        is_named = self.options.encoding != "utf-8" and self.suffix != ".por"
        return self.options.encoding if is_named else None

    def _needs_recoding(self, declared: str | None) -> bool:
        with contextlib.suppress(LookupError):
            encoding = codecs.lookup(self._named_encoding or declared or "utf-8").name
            self._recoded_from = self._recoded_from or (
                encoding if encoding in _HELD_BACK else None
            )
        return self._recoded_from is not None

    def _text(self, text: Any) -> Any:
        if not self._recoded_from or not isinstance(text, str):
            return text
        try:
            return unicodedata.normalize("NFC", text.encode("latin-1").decode(self._recoded_from))
        except UnicodeError:
            raise self._wrong_encoding() from None

    def _wrong_encoding(self) -> InputError:
        return EncodingError(
            f"{self.name} does not say which encoding its text has. Name it, such as cp1252, "
            f"with {option('encoding')}."
        )

    def _array(self, values: Sequence[Any], stored_as: str) -> pa.Array:
        if stored_as == "string":
            return pa.array(map(self._text, values), pa.large_string(), from_pandas=True)
        dtype = pa.float32() if stored_as == "float" else pa.float64()
        numbers = arrays.whole_as_integers(pa.array(values, dtype, from_pandas=True))
        return arrays.as_decimals(numbers)

    def _label_sets(self, readstat: Any, meta: Any) -> Mapping[str, Labels]:
        """SAS keeps them in a catalog beside the file."""
        catalogs = [self.path.with_suffix(".sas7bcat"), self.path.with_name("formats.sas7bcat")]
        catalog = next(filter(Path.exists, catalogs), None)
        if self.suffix == ".sas7bdat" and catalog:
            return self._read(readstat.read_sas7bcat, catalog)[1].value_labels
        return meta.value_labels

    def _labels(self, label_sets: Mapping[str, Labels], meta: Any, column: str) -> Labels:
        """A column's labels in the order of their codes, without those of missing values."""
        labels = label_sets.get(meta.variable_to_label.get(column), {})
        is_text = meta.readstat_variable_types[column] == "string"
        codes = [code for code in labels if isinstance(code, str) == is_text and code == code]
        for gap in meta.missing_ranges.get(column, ()):
            codes = [code for code in codes if not gap["lo"] <= code <= gap["hi"]]
        return {
            self._text(code): self._text(labels[code]) for code in sorted(codes) if labels[code]
        }

    def _with_labels(
        self, name: str, array: pa.Array, labels: Labels, missing: list[str]
    ) -> tuple[pa.Array, Variable]:
        """The column as labels or as codes. `missing` are the user's codes for a missing value."""
        is_text = array.type == pa.large_string()
        if not labels:
            return array, Variable("text" if is_text else "number")
        codes = _without(pa.array(labels, array.type if is_text else pa.float64()), missing)
        labels = {code: labels[code] for code in codes.drop_null().to_pylist()}
        as_codes = array, Variable("text" if is_text else "number", labels=labels)
        if key(name) in map(key, self.options.numbers):
            return as_codes
        known = _without(array, missing)
        present = pc.unique(known.drop_null())
        values = present.to_pylist()
        labelled = [value for value in values if value in labels]
        as_text = is_text or key(name) in map(key, [self.options.client or "", *self.options.text])
        if labelled and len(labelled) < len(values) and not as_text:
            code = max(labelled, key=abs)
            warn(
                f"In {self.name}, only some values of {name!r} have labels, so it is read as "
                f"numbers. That suits a scale. But if {code} ({labels[code]!r}) stands for no "
                f"answer, add {option('missing', [f'{name}={code}'])}."
            )
            return as_codes
        if not labelled:
            return as_codes
        codes = pa.array(sorted({*labels, *values}), array.type if is_text else pa.float64())
        levels, uses = arrays.as_text(codes).to_pylist(), Counter(labels.values())
        for at, code in enumerate(codes.to_pylist()):
            if label := labels.get(code):  # two codes with one label stay two
                levels[at] = label if uses[label] == 1 else f"{label} ({levels[at]})"
        texts = pa.array(levels, pa.large_string()).take(pc.index_in(known.cast(codes.type), codes))
        return texts, Variable("category", tuple(dict.fromkeys(levels)), labels)


def _without(values: pa.Array, missing: list[str]) -> pa.Array:
    if values.type != pa.large_string():
        return cells.without(values, missing)
    return pc.if_else(cells.is_missing(values.fill_null(""), ["", *missing]), None, values)
