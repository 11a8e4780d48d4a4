"""Puts the report's sections together."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from covey.core.errors import InputError
from covey.formats import PathLike, files, records
from covey.program.comparison import Comparison, compare, runs_in
from covey.program.report import client_sections, comparison_page, model_sections, round_sections
from covey.program.report.markup import Markup, counted, join, note, number, section, tag, tiles
from covey.program.run import Run, open_run
from covey.program.store.folder import Folder
from covey.program.store.settings import readable

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
    """style-src 'unsafe-inline'">"""
)
_ENDINGS = {
    "rounds": "Finished after {}.",
    "early stopping": "Stopped early after {}, as it no longer improved.",
    "privacy budget": "Stopped after {}, as one more would pass the privacy budget.",
}
_MOST_TILES, _MOST_SETTINGS, _SHORT, _LONGEST = 6, 100, 120, 5000


def report(
    directory: PathLike | Iterable[PathLike] | Comparison,
    output: PathLike | None = None,
    *,
    title: str = "",
) -> Path:
    """Writes a run as one HTML file that needs no scripts and no network, and returns its path.

    `output` is report.html in the run's folder unless given. For the sections about clients, see
    `Run.attach_evaluation` and `Run.attach_data_summary`. Several runs, a sweep or its folder
    give a comparison, by default in that folder or else in comparison.html.
    """
    if isinstance(directory, Comparison):
        content = comparison_page.sections(directory)
        return save(Path(output or "comparison.html"), title or "Comparison of runs", content)
    if not isinstance(directory, str | os.PathLike):
        if len(several := list(directory)) != 1:
            return report(compare(several), output, title=title)
        (directory,) = several
    if runs_in(Path(directory)):
        return report(compare(directory), output or Path(directory, "report.html"), title=title)
    run, folder = open_run(directory), Folder(directory)
    path = folder.path / "report.html" if output is None else Path(output)
    evaluation, data = folder.read_note("evaluation"), folder.read_note("data")
    if evaluation.get("round") != run.weights_round:
        evaluation = {}
    series = round_sections.series_of(run.history)
    budget = folder.read_note("status").get("budget")
    results = model_sections.results_of(folder, run)
    whole = results.get("privacy") or {}
    if run.privacy and (more := whole.get("preprocessing")):  # it spent more than its rounds did
        stated = {name: whole[name] for name in ("epsilon", "delta", "unprotected")}
        run = dataclasses.replace(run, privacy=dataclasses.replace(run.privacy, **stated))
        budget = budget and float(budget) + more["epsilon"]
    withheld = folder.read_note("sites").get("withheld")
    return save(
        path,
        title or f"Run {folder.path.resolve().name}",
        _summary(run, records.lenient(evaluation.get("overall", {}))),
        note(f"Withheld: {withheld}") if withheld else None,
        section("Prediction", model_sections.prediction(results)),
        round_sections.learning(series, run.weights_round if _kept_best(run) else None),
        round_sections.costs(series),
        round_sections.attack(run.settings.get("attack"), series),
        client_sections.results(evaluation.get("clients", {})),
        client_sections.data(data.get("sizes", {}), data.get("label_counts", {})),
        round_sections.participation(series, len(run.history)),
        round_sections.privacy(
            run.privacy, budget, series, bool(data or evaluation.get("clients"))
        ),
        _settings(readable(run.settings)),
    )


def save(path: Path, title: str, *content: Any) -> Path:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The name of a report ends in .html, but got {path}.")
    body = tag("main", tag("h1", title), *content)
    style = Markup(resources.files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    page = "<!DOCTYPE html>" + tag("html", head, tag("body", body), lang="en")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, page.encode(errors="backslashreplace"))
    return path


def _kept_best(run: Run) -> bool:
    return "early_stopping" in run.settings and 0 < run.weights_round < len(run.history)


def _summary(run: Run, attached: Mapping[str, Any]) -> Markup:
    rounds = counted(len(run.history), "round")
    ending = _ENDINGS.get(run.stopped or "", "Not finished: {} so far.").format(rounds)
    if _kept_best(run):
        ending += f" The weights are those of round {run.weights_round:,}, the best."
    metrics, source = _headline(run, attached)
    facts = [(name, number(value)) for name, value in list(metrics.items())[:_MOST_TILES]]
    if run.privacy:
        facts.append((f"epsilon, at delta {run.privacy.delta:g}", number(run.privacy.epsilon)))
    return join(tag("p", ending), [tiles(facts), note(source)] if facts else None)


def _headline(run: Run, attached: Mapping[str, Any]) -> tuple[dict[str, float], str]:
    """The best evidence on the weights that were kept, and where it comes from."""
    if metrics := records.numbers(attached):
        return metrics, "From an evaluation of these weights."
    sources = {
        "eval": "From the evaluation after round {:,}.",
        "train": "From the training in round {:,}, on the clients' training data.",
    }
    for kind, source in sources.items():
        for record in reversed(run.history[: run.weights_round or None]):
            if isinstance(record.get(kind), dict):
                return records.numbers(record[kind]), source.format(record["round"])
    return {}, ""


def _settings(settings: Mapping[str, Any]) -> Markup | None:
    parts = []
    for group, values in settings.items():
        named = list(records.flat(values if isinstance(values, dict) else {"": values}))
        rows = [[tag("dt", name), tag("dd", _value(v))] for name, v in named[:_MOST_SETTINGS]]
        if (more := len(named) - _MOST_SETTINGS) > 0:
            rows.append([tag("dt", f"{more:,} more"), tag("dd", "see run.json")])
        if rows:
            parts += [tag("h3", group.replace("_", " ")), tag("dl", rows, class_="settings")]
    return section("Settings", parts)


def _value(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= _SHORT:
        return text
    whole = text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... (see run.json)"
    return tag("details", tag("summary", text[: _SHORT // 2], "..."), whole)
