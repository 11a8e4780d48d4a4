"""A model's predictions for a table, made a batch at a time so that any table fits in memory."""

import csv
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from covey import frame, queries, report
from covey.core.checks import require
from covey.core.errors import InputError, Refusal, option, warn
from covey.formats import records
from covey.frame import Cohort, FileOptions, cells
from covey.report import Block, Paragraph, Reportable, Table, sheets
from covey.tabular.inputs import features
from covey.tabular.inputs.label import Amount
from covey.tabular.inputs.preprocessing import Preprocessing
from covey.tabular.results import gap_notices
from covey.tabular.training import networks

_CELLS = 2**22  # inputs that are held at a time
_NUMBER = re.compile(r"-\d+(\.\d+)?")


class Predictions(Reportable):
    """A row under `header` for each row of a table, in its order."""

    def __init__(
        self,
        steps: Preprocessing,
        weights: Any,
        ranges: Mapping[str, Sequence[float]],
        classes: np.ndarray | None,
        data: frame.Data,
        form: FileOptions,
        keep: list[str],
    ) -> None:
        if frame.is_remote(data):
            raise Refusal(
                "A prediction is about one row, so none leaves a site. Give each site the run's "
                "folder, and have it predict there."
            )
        self._steps, self._weights, self._classes = steps, weights, classes
        self._files = steps.read_features(data, form, keep)
        self._keep = [cells.spelled(frame.column_types(self._files), name) for name in keep]
        self._path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
        self._several = self._path.is_dir() if self._path else len(self._files) > 1
        self._gaps, self._ranges = features.Gaps(), ranges
        self.header = ["file" if self._path else "client"] * self._several
        self.header += ["row", *self._keep, "prediction"]
        self.header += [f"probability of {name}" for name in steps.label.classes]
        twice = [name for name, count in Counter(self.header).items() if count > 1]
        if twice:
            raise InputError(
                f"The result would have two columns {twice[0]!r}. Change {option('keep')}."
            )

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        """The rows as the command writes them: classes by name, and numbers rounded."""
        label = self._steps.label
        for leading, best, chances in self._batches():
            if isinstance(label, Amount):
                predicted = _rounded(best, label.deviation)
            else:
                predicted = [label.classes[at] for at in best]
            yield from zip(*leading, predicted, *_rounded(chances.T, 1), strict=True)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictions in the label's own values, and the probabilities, not rounded."""
        parts = zip(*(batch[1:] for batch in self._batches()), strict=True)
        best, chances = map(np.concatenate, parts)
        for _, note in self.notices():
            warn(note)
        return best if self._classes is None else self._classes[best], chances

    def lines(self, as_json: bool = False) -> Iterator[str]:
        """The table as CSV, or as a JSON list of objects."""
        if as_json:
            for index, row in enumerate(self):
                text = records.to_json(dict(zip(self.header, row, strict=True)))
                yield (",\n" if index else "[") + text
            yield "]\n"
            return
        line = io.StringIO()
        writer = csv.writer(line)  # its CRLF makes it quote both characters
        for values in itertools.chain([self.header], self):
            writer.writerow(map(_cell, values))
            yield line.getvalue()[:-2] + "\n"
            line.truncate(line.seek(0))

    def write(self, out: str | os.PathLike[str], as_json: bool = False) -> None:
        """Saves `lines` in a file."""
        out, table = Path(out), [self._path, *self._path.glob("*")] if self._path else []
        if out.exists() and any(each.exists() and out.samefile(each) for each in table):
            raise InputError(f"Writing {out} would overwrite the table. Choose another file.")
        with out.open("w", encoding="utf-8", newline="") as file:
            file.writelines(self.lines(as_json))

    def notices(self) -> list[tuple[str, str]]:
        """What was filled in, once all rows have been read."""
        return gap_notices(features.filled_in(self._gaps))

    def blocks(self) -> list[Block | None]:
        first = list(itertools.islice(self, 11))
        more = Paragraph("These are the first rows; to_pandas() has them all.")
        return [Table(self.header, first[:10]), more if len(first) > 10 else None]

    def __repr__(self) -> str:
        blocks = self.blocks()
        return report.text([*blocks, *(Paragraph(": ".join(each)) for each in self.notices())])

    def to_pandas(self) -> Any:
        return require("pandas", extra="pandas").DataFrame(list(self._records()))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        self.write(path)

    def _records(self) -> Iterator[dict[str, Any]]:
        classes = () if self._classes is None else self._classes
        values = dict(zip(self._steps.label.classes, classes, strict=True))
        for row in self:
            record = dict(zip(self.header, row, strict=True))
            yield record | {"prediction": values.get(record["prediction"], record["prediction"])}
        for _, note in self.notices():
            warn(note)

    def _batches(self) -> Iterator[tuple[list[Any], np.ndarray, np.ndarray]]:
        """The columns before the prediction, the number or the class's position, the chances."""
        gaps, label, far = features.Gaps(), self._steps.label, dict[str, tuple[int, float]]()
        size = max(_CELLS // max(sum(f.width for f in self._steps.features), label.width, 128), 1)
        for name, dataset in zip(self._files.client_ids, self._files.datasets(), strict=True):
            for start in range(0, len(dataset), size):
                rows = dataset.skip(start).take(size)
                columns = rows.columns()
                leading: list[Any] = [[name] * len(rows)] * self._several
                leading += [range(start + 1, start + len(rows) + 1)]
                leading += [map(records.plain, columns[kept].tolist()) for kept in self._keep]
                inputs = features.encode(self._steps.features, columns, self._steps.binned)
                gaps.add(self._steps.features, features.tally(self._steps.features, columns))
                for column, (low, high) in self._ranges.items():
                    numbers = cells.numbers(columns[column])
                    odd = numbers[abs(numbers - (low + high) / 2) > high - low]
                    if len(odd):
                        far[column] = far.get(column, [0])[0] + len(odd), odd[0]
                output = networks.output(self._weights, inputs, label)
                chances = np.exp(output - np.logaddexp.reduce(output, 1, keepdims=True))
                if isinstance(label, Amount):
                    amounts = output[:, 0].astype(np.float64) * label.deviation + label.mean
                    yield leading, amounts, output[:, :0]
                else:
                    yield leading, output.argmax(-1), chances
        self._gaps = gaps
        features.warn_of_far(far, self._ranges)
        queries.run(features.warn_of_unseen(self._steps.features, gaps, Cohort(self._files)))


def _cell(value: object) -> object:
    return value if isinstance(value, str) and _NUMBER.fullmatch(value) else sheets.cell(value)


def _rounded(numbers: np.ndarray, scale: float) -> list[Any]:
    """To a millionth of the scale, which is all that float32 knows."""
    return numbers.astype(np.float64).round(6 - int(np.floor(np.log10(scale)))).tolist()
