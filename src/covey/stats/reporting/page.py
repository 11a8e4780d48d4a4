"""Gathers a study's results, and writes its report and its tables."""

import os
from pathlib import Path
from typing import Any

from covey import program, tabular
from covey.core.errors import InputError, InputTypeError, option
from covey.formats import PathLike, records
from covey.program.report import model_sections
from covey.program.store.folder import Folder
from covey.report import write
from covey.stats.reporting import sections
from covey.stats.reporting.sections import Model
from covey.stats.results import KINDS, Analysis, stored


def report(
    *results: PathLike | Analysis | tabular.Model,
    out: PathLike | None = None,
    title: str = "",
    csv: PathLike | None = None,
) -> Path:
    """Writes a study as one HTML file that needs no scripts and no network, and returns its path.

    `results` are analyses and trained models, or the folders that their `out` named. `out` is
    report.html in the first folder unless given. `csv` is a folder in which to write every table.
    """
    folders = [Path(each) for each in results if isinstance(each, str | os.PathLike)]
    if not results or (out is None and not folders):
        raise InputError(f"Give some results, and the file to write as {option('out')}.")
    path = folders[0] / "report.html" if out is None else Path(out)
    found = [part for each in results for part in _contents(each)]
    analyses = [each for each in found if isinstance(each, Analysis)]
    analyses.sort(key=lambda each: list(KINDS).index(each["kind"]))
    models = [each for each in found if not isinstance(each, Analysis)]
    reported = [*map(sections.OfAnalysis, analyses), *map(sections.OfModel, models)]
    return write(*reported, out=path, title=title, csv=csv)


def _contents(given: Any) -> list[Analysis | Model]:
    if isinstance(given, Analysis):
        return [given]
    if isinstance(given, tabular.Model) and given.results is not None:
        return [records.plain(dict(given.results))]
    if not isinstance(given, str | os.PathLike):
        raise InputTypeError(
            "A report takes the results of covey.stats or of tabular.train, or their folders, "
            f"not this {type(given).__name__}."
        )
    found: list[Analysis | Model] = [*stored(folder := Path(given))]
    if (folder / "run.json").exists():
        if not (model := model_sections.results_of(Folder(folder), program.open_run(folder))):
            raise InputError(
                f"The run in {folder} has no test results of its last weights. Repeat its "
                "`covey train`, or report on it alone."
            )
        found.append(model)
    if not found:
        raise InputError(
            f"{folder} is not the folder of a run, and holds no analysis. To store one, give its "
            f"folder as {option('out')}."
        )
    return found
