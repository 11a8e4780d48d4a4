"""Where each round's metrics go: JSON Lines, CSV, TensorBoard and the progress bar.

A file is first written anew from the history, so it has every round once even after a crash.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from covey.core.checks import require
from covey.core.errors import ExistingFileError, InputError
from covey.formats import PathLike, files, records
from covey.formats.records import Record
from covey.report import sheets

Log = Callable[[Record], None]
_SHOWN = ("train/loss", "eval/loss", "eval/accuracy", "epsilon")


class JsonLines:
    START = b'{"round": '

    def __init__(self, path: Path, history: Iterable[Record]) -> None:
        self._path = path
        files.write(path, b"".join(map(self._line, history)))

    def __call__(self, record: Record) -> None:
        files.append(self._path, self._line(record))

    @staticmethod
    def _line(record: Record) -> bytes:
        return records.to_json(record).encode() + b"\n"


class Csv:
    """A metric that first appears in a later round gets its column by a rewrite of the file."""

    START = b"round,cohort_size"

    def __init__(self, path: Path, history: Iterable[Record]) -> None:
        self._path = path
        self._history = list(history)
        self._rewrite()

    def __call__(self, record: Record) -> None:
        self._history.append(record)
        row = dict(records.flat(record))
        if row.keys() <= self._columns.keys():
            files.append(self._path, self._lines([row]))
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        rows = [dict(records.flat(record)) for record in self._history]
        self._columns = {name: name for row in rows for name in row}
        files.write(self._path, self._lines([self._columns, *rows] if rows else []))

    def _lines(self, rows: list[dict[str, Any]]) -> bytes:
        text = sheets.lines([row.get(name) for name in self._columns] for row in rows)
        return text.encode(errors="backslashreplace")


_FORMATS: dict[str, type[JsonLines | Csv]] = {".jsonl": JsonLines, ".csv": Csv}
_EVENTS = ".covey"


def checked(log: PathLike | Sequence[PathLike]) -> list[Path]:
    """The files to log to. None of them holds anything but an earlier log."""
    paths = [Path(log)] if isinstance(log, str | os.PathLike) else list(map(Path, log))
    for path in paths:
        if (format_ := _FORMATS.get(path.suffix.lower())) is None:
            raise InputError(f"The name of a log ends in .jsonl or .csv, but got {path}.")
        if path.exists():
            with path.open("rb") as file:
                if not format_.START.startswith(file.read(len(format_.START))):
                    raise ExistingFileError(f"{path} is not a log of metrics. Choose another name.")
    return list(dict.fromkeys(path.resolve() for path in paths))


@contextlib.contextmanager
def opened(
    paths: Iterable[Path], tensorboard: PathLike | None, history: Sequence[Record]
) -> Iterator[list[Log]]:
    logs: list[Log] = []
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        logs.append(_FORMATS[path.suffix.lower()](path, history))
    if tensorboard is None:
        yield logs
        return
    library = require("tensorboardX", extra="tensorboard")
    for events in Path(tensorboard).glob(f"events.out.tfevents.*{_EVENTS}"):
        events.unlink()
    with library.SummaryWriter(str(tensorboard), flush_secs=5, filename_suffix=_EVENTS) as writer:

        def add_scalars(record: Record) -> None:
            for name, value in records.numbers(record).items():
                if name != "round" and math.isfinite(value):
                    writer.add_scalar(name, float(value), record["round"])

        for record in history:
            add_scalars(record)
        yield [*logs, add_scalars]


@contextlib.contextmanager
def progress_bar(done: int, rounds: int, unit: str = "round") -> Iterator[Log]:
    """A log that draws a bar on standard error, if that is a terminal."""
    from rich import console, progress, table

    screen = console.Console(stderr=True)
    columns = (
        progress.TextColumn(unit),
        progress.MofNCompleteColumn(table_column=table.Column(min_width=2 * len(str(rounds)) + 1)),
        progress.BarColumn(bar_width=10),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.description}"),
    )
    visible = screen.is_terminal or screen.is_jupyter
    latest: dict[str, float] = {}
    with progress.Progress(
        *columns, console=screen, disable=not visible, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=rounds, completed=done)

        def advance(record: Record) -> None:
            latest.update(records.numbers(record))
            text = "  ".join(f"{name} {latest[name]:.4g}" for name in _SHOWN if name in latest)
            bar.update(task, completed=record["round"], description=text)

        yield advance
