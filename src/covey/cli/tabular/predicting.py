"""`covey predict`: a row of results for each row of a table, in its order."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from covey.cli import reading, terminal
from covey.cli.options import Format
from covey.cli.tabular import features, networks, scoring
from covey.cli.tabular.label import Classes
from covey.cli.tabular.table_model import open_trained
from covey.core.errors import InputError
from covey.program.store import records
from covey.program.store.logs import csv_cell

_CELLS = 2**22  # inputs that are held at a time
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def predict(
    directory: Path, path: Path, form: Format, keep: list[str], out: Path | None, as_json: bool
) -> dict[str, Any]:
    """Writes the predictions, and returns the counts of what was filled in."""
    if out is not None and out.exists() and any(map(out.samefile, [path, *path.glob("*")])):
        raise InputError(f"--out {out} would overwrite the table. Choose another file.")
    predictions, write = _Predictions(directory, path, form, keep), _json if as_json else _csv
    if out is None:
        terminal.write_lines(write(predictions))
    else:
        with out.open("w", encoding="utf-8", newline="") as file:
            file.writelines(write(predictions))
    return scoring.gap_counts(predictions.gaps)


class _Predictions:
    """The rows under `header`. Once they have been read, `gaps` counts what was filled in."""

    def __init__(self, directory: Path, path: Path, form: Format, keep: list[str]) -> None:
        _, self._model, self._layers = open_trained(directory)
        self._files = self._model.read(path, None, form, label=False, text=keep)
        self._keep = reading.spelled(self._files, keep)
        self._several = path.is_dir()
        self.gaps = features.Gaps()
        self.header = [*["file"] * self._several, "row", *self._keep, "prediction"]
        if isinstance(label := self._model.label, Classes):
            self.header += [f"probability of {name}" for name in label.classes]
        if twice := [name for name, count in Counter(self.header).items() if count > 1]:
            raise InputError(f"The result would have two columns {twice[0]!r}. Change --keep.")

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        size = max(_CELLS // max(len(self._layers[0]["w"]), self._model.label.width, 128), 1)
        for name, dataset in zip(self._files.client_ids, self._files.datasets(), strict=True):
            for start in range(0, len(dataset), size):
                rows = dataset.skip(start).take(size)
                columns = rows.columns()
                yield from zip(
                    *[[name] * len(rows)] * self._several,
                    range(start + 1, start + len(rows) + 1),
                    *(map(records.plain, columns[kept].tolist()) for kept in self._keep),
                    *self._predict(features.encode(self._model.features, columns, self.gaps)),
                    strict=True,
                )
        features.warn_of_unseen(self._model.features, self.gaps)

    def _predict(self, inputs: np.ndarray) -> list[list[Any]]:
        output, label = networks.forward(self._layers, inputs), self._model.label
        if not isinstance(label, Classes):
            amounts = np.asarray(output[:, 0], np.float64) * label.deviation + label.mean
            return [_rounded(amounts, label.deviation)]
        chances = np.asarray(jax.nn.softmax(output), np.float64).T
        best = np.array(label.classes, object)[np.argmax(np.asarray(output), -1)]
        return [best.tolist(), *(_rounded(column, 1) for column in chances)]


def _csv(predictions: _Predictions) -> Iterator[str]:
    writer = csv.writer(line := io.StringIO())  # its CRLF makes it quote both characters
    for row in itertools.chain([predictions.header], predictions):
        writer.writerow(map(_cell, row))
        yield line.getvalue()[:-2] + "\n"
        line.truncate(line.seek(0))


def _json(predictions: _Predictions) -> Iterator[str]:
    for index, row in enumerate(predictions):
        found = records.to_json(dict(zip(predictions.header, row, strict=True)))
        yield (",\n" if index else "[") + found
    yield "]\n"


def _cell(value: Any) -> Any:
    return value if isinstance(value, str) and _NUMBER.fullmatch(value) else csv_cell(value)


def _rounded(numbers: np.ndarray, scale: float) -> list[float]:
    """To a millionth of the scale, which is all that float32 knows."""
    return numbers.round(6 - int(np.floor(np.log10(scale)))).tolist()
