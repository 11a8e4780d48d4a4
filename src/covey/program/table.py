"""A table of means and spreads, as text, CSV, LaTeX or a DataFrame."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from covey import report
from covey.formats import PathLike, files
from covey.report import sheets

_PM, _NONE = "\N{PLUS-MINUS SIGN}", "\N{EN DASH}"
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {_PM: r"$\pm$", _NONE: "--", "[": "{[}", "*": "{*}"}
_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_LATEX |= {c: f"\\text{name}{{}}" for c, name in (_NAMED | {"|": "bar"}).items()}


class Spread(NamedTuple):
    """The mean and the sample standard deviation. One NaN makes both NaN."""

    mean: float
    std: float

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, values: Sequence[float]) -> "Spread":
        std = np.std(values, ddof=1) if len(values) > 1 else math.nan
        return cls(float(np.mean(values)), float(std))

    def __str__(self) -> str:
        if math.isnan(self.mean):
            return _NONE
        size = max(abs(self.mean), np.nan_to_num(self.std))
        form = (
            f".{max(2 - max(math.floor(math.log10(size)), -1), 0)}f" if 0.01 < size < 1e6 else ".3g"
        )
        return f" {_PM} ".join(format(x, form) for x in self if not math.isnan(x))


class Table:
    """`rows` has a dict for each row, in which a metric's column has its mean, and "METRIC std" its
    standard deviation. `note` says what the seeds vary."""

    def __init__(self, rows: Sequence[dict[str, Any]], note: str) -> None:
        self._rows, self.note = rows, note

    @property
    def rows(self) -> list[dict[str, Any]]:
        def cells(name: str, x: Any) -> dict[str, Any]:
            return {name: x.mean, f"{name} std": x.std} if isinstance(x, Spread) else {name: x}

        return [
            {k: v for n, x in row.items() for k, v in cells(n, x).items()} for row in self._rows
        ]

    def to_pandas(self) -> Any:
        """`rows` as a DataFrame. This needs pandas."""
        import pandas

        return pandas.DataFrame(self.rows)

    def to_csv(self, path: PathLike | None = None) -> str:
        """Returns the text, and writes it to `path` if one is given."""
        return _written(sheets.lines(_lines(self.rows), "\n"), path)

    def to_latex(self, path: PathLike | None = None) -> str:
        """Like `to_csv`, for a `tabular` with the rules of the package booktabs."""
        escaped, texts = str.maketrans(_LATEX), self._texts()
        head, *body = (" & ".join(c.translate(escaped) for c in line) + r" \\" for line in texts)
        begin = f"\\begin{{tabular}}{{{'l' * len(texts[0])}}}"
        lines = [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""]
        return _written("\n".join(lines), path)

    def _block(self) -> report.Table:
        header, *rows = self._texts()
        return report.Table(header, rows, records=self.rows)

    def _texts(self) -> list[list[str]]:
        def text(cell: Any) -> str:
            return "".join(
                c if c.isprintable() else " " for c in ("" if cell is None else str(cell))
            )

        return [list(map(text, line)) for line in _lines(self._rows)]

    def __repr__(self) -> str:
        texts = self._texts()
        widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
        lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in texts)
        return "\n".join([*lines, self.note]).rstrip()


def _lines(rows: Sequence[dict[str, Any]]) -> list[list[Any]]:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [names, *([row.get(name) for name in names] for row in rows)]


def _written(text: str, path: PathLike | None) -> str:
    if path is not None:
        files.write(Path(path), text.encode(errors="backslashreplace"))
    return text
