"""Gathers a study's results, and writes its report and its tables."""

import os
from pathlib import Path
from typing import Any

from covey import program, tabular
from covey.core.errors import InputError, InputTypeError, option
from covey.formats import PathLike, records
from covey.plans.results import contents_of, read_results
from covey.program.comparison import runs_in
from covey.program.report import model_sections
from covey.program.report.page import StoredRuns
from covey.program.store.folder import Folder
from covey.report import Reportable, write
from covey.stats.base import KINDS, Stored, stored
from covey.tabular.inputs.preprocessing import MODEL
from covey.tabular.reporting import Prediction

__all__ = ["report"]


def report(
    *results: PathLike | tabular.Model | Reportable,
    out: PathLike | None = None,
    title: str = "",
    csv: PathLike | None = None,
    figures: PathLike | None = None,
    word: PathLike | None = None,
    latex: PathLike | None = None,
) -> Path:
    """Writes a study as one HTML file that needs no scripts and no network, and returns its path.

    `results` are any results and trained models, or the folders of analyses, runs and sweeps. `out`
    is report.html in the first folder unless given. A plan's folder gives its title, its order and
    the analyses that have no result.
    The other keywords are as for `covey.report.write`.
    """
    folders = [Path(each) for each in results if isinstance(each, str | os.PathLike)]
    if not results or (out is None and not folders):
        raise InputError(f"Give some results, and the file to write as {option('out')}.")
    path = folders[0] / "report.html" if out is None else Path(out)
    contents = [part for each in results for part in _contents(each)]
    planned = [each for each in map(contents_of, folders) if each]
    if planned:
        title = max(planned, key=lambda each: each.is_made_up).heading(title)
    else:
        contents.sort(key=_place)
    return write(*contents, out=path, title=title, csv=csv, figures=figures, word=word, latex=latex)


def _place(result: Reportable) -> int:
    return list(KINDS).index(result.kind) if isinstance(result, Stored) else len(KINDS)


def _contents(given: Any) -> list[Reportable]:
    if isinstance(given, Reportable):
        return [given]
    if isinstance(given, tabular.Model) and given.results is not None:
        return [Prediction(records.plain(dict(given.results)))]
    if not isinstance(given, str | os.PathLike):
        raise InputTypeError(
            "A report takes the results of covey.stats or of tabular.train, or their folders, "
            f"not this {type(given).__name__}."
        )
    folder = Path(given)
    planned = contents_of(folder)
    contents: list[Reportable] = read_results(folder, planned) if planned else [*stored(folder)]
    is_run = (folder / "run.json").exists()
    is_model = is_run and MODEL.claims(Folder(folder).settings().get("custom"))
    is_sweep = not contents and runs_in(folder)
    if is_sweep or (is_run and not is_model):
        contents.append(StoredRuns(folder))
    elif is_model:
        if not (model := model_sections.results_of(program.open_run(folder))):
            raise InputError(
                f"The run in {folder} has no test results of its last weights. Repeat its "
                "`covey train`, or report on it alone."
            )
        contents.append(Prediction(model))
    if not contents:
        raise InputError(
            f"{folder} is not the folder of a run, and holds no analysis. To store one, give its "
            f"folder as {option('out')}."
        )
    return contents
