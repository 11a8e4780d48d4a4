"""A progress bar on standard error, where that is a terminal."""

import contextlib
from collections.abc import Iterator

from covey.program.store import records
from covey.program.store.logs import Log

_SHOWN = ("train/loss", "eval/loss", "eval/accuracy", "epsilon")


@contextlib.contextmanager
def shown(done: int, rounds: int) -> Iterator[Log]:
    from rich import console, progress, table

    screen = console.Console(stderr=True)
    columns = (
        progress.TextColumn("round"),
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

        def advance(record: records.Record) -> None:
            latest.update(records.numbers(record))
            text = "  ".join(f"{name} {latest[name]:.4g}" for name in _SHOWN if name in latest)
            bar.update(task, completed=record["round"], description=text)

        yield advance
