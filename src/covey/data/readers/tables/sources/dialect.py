"""How a delimited file is cut into cells, and how to tell that from its first rows.

DuckDB can guess too, but it takes a title for the header and drops rows that do not fit.
"""

import contextlib
import csv
import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from covey.data.readers.tables.options import Options
from covey.data.readers.tables.sources.header import NUMBER, Row, has, usual_width

_SEPARATORS = "\t;,|"  # the earlier wins a tie: a row such as 1,5;2,5 has as many of two kinds
_UNUSUAL = re.compile(r"[\t;,|:~^#@!*]{2,}|<>|[~^\x01\x1f]")
_UNIT = "\x1f"  # ASCII's own separator


@dataclass(frozen=True)
class Dialect:
    """A space as `separator` is any run of spaces and tabs. `quote` is "" if there is none."""

    separator: str
    quote: str

    @property
    def delimiter(self) -> str:
        """What separates the cells in `plain` lines."""
        return self.separator if self.separator in tuple(_SEPARATORS) else _UNIT

    def plain(self, lines: Iterable[str]) -> Iterable[str]:
        """The lines with one character between cells, which is all that CSV parsers take."""
        return lines if self.delimiter == self.separator else self._recut(lines)

    def records(self, lines: Iterable[str]) -> Iterator[Row]:
        """The rows of `plain` lines, up to the first that Python refuses for its length."""
        reader = csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=True,
        )
        with contextlib.suppress(csv.Error):
            for row in reader:
                yield [cell.strip() for cell in row]

    def _recut(self, lines: Iterable[str]) -> Iterator[str]:
        spaces, mark = self.separator == " ", re.escape(self.quote)
        gap = re.compile(r"[ \t]+" if spaces else re.escape(self.separator))
        quoted = f" *{mark}(?:[^{mark}]|{mark}{mark})*+({mark})?" if mark else ""
        start = re.compile(f"({gap.pattern}|^)({quoted})?")
        inside = False  # whether a quoted cell goes on in the next line

        def replaced(found: re.Match[str]) -> str:
            nonlocal inside
            inside = bool(found[2] and not found[3])
            margin = spaces and (not found.start() or found.end(1) >= len(line.rstrip("\n")))
            return (_UNIT if found[1] and not margin else "") + (found[2] or "")

        for line in lines:
            if inside:
                line = self.quote + line
                yield start.sub(replaced, line)[1:]
            elif self.quote and self.quote in line:
                yield start.sub(replaced, line)
            else:
                yield gap.sub(_UNIT, line.strip(" \t\n") + "\n" if spaces else line)


def find_dialect(head: list[str], options: Options) -> tuple[Dialect, list[Row]]:
    """The dialect of the first lines of a file, and their rows."""
    dialect = Dialect(options.separator or "", '"' if options.quote is None else options.quote)

    @functools.cache
    def cut(separator: str) -> list[Row]:
        each = replace(dialect, separator=separator)
        return list(each.records(each.plain(head)))

    def expected(separator: str) -> bool:
        if options.columns:
            return len(options.columns) == usual_width(cut(separator))[0]
        return any(has(row, options.named) for row in cut(separator))

    def fitness(separator: str) -> tuple[bool, int, bool]:
        """Ranks a separator by the names it reveals, then by the rows it cuts to one width."""
        width, count = usual_width(cut(separator))
        # One column is best read with commas, which are what its writer would have quoted.
        return expected(separator), count if width > 1 else 0, width == 1 and separator == ","

    def rarer(usual: str) -> str | None:
        """Spaces or unusual marks. Both occur in text too, so they need more evidence."""
        fits, count, _ = fitness(usual)
        if fits and not count:
            return None
        for run, _ in Counter(_UNUSUAL.findall("".join(head))).most_common(1):
            if not count:
                if _is_grid(cut(run)):
                    return run
            elif _surrounds(run, usual) or (usual in run and not fits and expected(run)):
                rows = [row for row in _body(cut(run)) if len(row) > 1]
                if len(rows) >= count and usual not in "".join(map("".join, rows)):
                    return run
        if fits or usual_width(rows := cut(" "))[0] == 1:
            return None
        if not expected(" "):
            return " " if not count and _is_grid(rows) and _has_numbers(_body(rows)) else None
        if not count or (usual == "\t" and options.columns):
            return " "
        marked = (cell for row in _body(rows) for cell in row if usual in cell and " " not in cell)
        return " " if usual == "," and all(map(NUMBER.fullmatch, marked)) else None

    separator = options.separator or rarer(usual := max(_SEPARATORS, key=fitness)) or usual
    return replace(dialect, separator=separator), cut(separator)


def _surrounds(run: str, separator: str) -> bool:
    """Whether a run is like ~|~, and not like ,# where cells merely start with a mark."""
    return separator in run.strip(run[0])


def _body(rows: list[Row]) -> list[Row]:
    width = usual_width(rows)[0]
    return [row for row in rows if len(row) == width]


def _is_grid(rows: list[Row]) -> bool:
    """Whether most rows have the same several cells, and no one name stands over them."""
    width, count = usual_width(rows)
    filled = [at for at, row in enumerate(rows) if any(row) and not row[0].startswith("#")]
    if width == 1 or not filled:
        return False
    if len(rows[filled[0]]) == 1 and filled[0] + 1 in filled:
        return False
    return count > 0.6 * (len(filled) - (len(rows[filled[0]]) != width))


def _has_numbers(rows: Sequence[Row]) -> bool:
    counts = (
        sum(bool(NUMBER.fullmatch(cell)) for cell in each) for each in zip(*rows, strict=True)
    )
    return any(count >= len(rows) / 2 for count in counts)
