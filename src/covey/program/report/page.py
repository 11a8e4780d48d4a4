"""Puts the report's sections together."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.formats import PathLike, records
from covey.program.comparison import Comparison, compare, runs_in
from covey.program.report import client_sections, comparison_page, model_sections, round_sections
from covey.program.run import Run, open_run
from covey.program.store.folder import Folder
from covey.program.store.settings import readable
from covey.report import Block, Facts, Note, Paragraph, Reportable, Section, save
from covey.report.wording import counted, number

_ENDINGS = {
    "rounds": "Finished after {}.",
    "early stopping": "Stopped early after {}, as it no longer improved.",
    "privacy budget": "Stopped after {}, as one more would pass the privacy budget.",
}
_MOST_TILES, _MOST_SETTINGS, _LONGEST = 6, 100, 5000


def report(
    directory: PathLike | Iterable[PathLike] | Comparison,
    output: PathLike | None = None,
    *,
    title: str = "",
    csv: PathLike | None = None,
    figures: PathLike | None = None,
    word: PathLike | None = None,
    latex: PathLike | None = None,
) -> Path:
    """Writes a run as one HTML file that needs no scripts and no network, and returns its path.

    `output` is report.html in the run's folder unless given. For the sections about clients, see
    `Run.attach_evaluation` and `Run.attach_data_summary`. Several runs, a sweep or its folder
    give a comparison, by default in that folder or else in comparison.html. The other keywords are
    those of `covey.report.write`.
    """
    also = {"csv": csv, "figures": figures, "word": word, "latex": latex}
    if not isinstance(directory, Comparison | str | os.PathLike):
        several = list(directory)
        directory = several[0] if len(several) == 1 else compare(several)
    if isinstance(directory, Comparison):
        blocks, title = comparison_page.blocks(directory), title or "Comparison of runs"
        return save(blocks, output or "comparison.html", title=title, **also)
    output = output or Path(directory, "report.html")
    if runs_in(Path(directory)):
        return report(compare(directory), output, title=title, **also)
    run = StoredRuns(Path(directory))
    return save(run.blocks(), output, title=title or run.title, **also)


@dataclasses.dataclass(repr=False)
class StoredRuns(Reportable):
    """A run or a sweep in its folder, as a part of any report."""

    folder: Path

    @property
    def title(self) -> str:
        return f"{'Sweep' if runs_in(self.folder) else 'Run'} {self.folder.resolve().name}"

    def blocks(self) -> Sequence[Block | None]:
        if runs_in(self.folder):
            return comparison_page.blocks(compare(self.folder))
        return _blocks(self.folder)


def _blocks(directory: PathLike) -> list[Block | None]:
    run, folder = open_run(directory), Folder(directory)
    evaluation, data = run._read_note("evaluation"), run._read_note("data")
    if evaluation.get("round") != run.weights_round:
        evaluation = {}
    series = round_sections.series_of(run.history)
    budget = folder.read_note("status").get("budget")
    results = model_sections.results_of(run)
    whole = results.get("privacy") or {}
    if run.privacy and (more := whole.get("preprocessing")):  # it spent more than its rounds did
        stated = {name: whole[name] for name in ("epsilon", "delta", "unprotected")}
        run = dataclasses.replace(run, privacy=dataclasses.replace(run.privacy, **stated))
        budget = budget and float(budget) + more["epsilon"]
    withheld = folder.read_note("sites").get("withheld")
    by_client = evaluation.get("clients", {})
    sizes, labels = data.get("sizes", {}), data.get("label_counts", {})
    return [
        *_summary(run, records.lenient(evaluation.get("overall", {}))),
        Note(f"Withheld: {withheld}") if withheld else None,
        Section("Prediction", model_sections.prediction(results)),
        round_sections.learning(series, run.weights_round if _kept_best(run) else None),
        round_sections.costs(series),
        round_sections.attack(run.settings.get("attack"), series),
        client_sections.results(by_client),
        client_sections.data(sizes, labels),
        round_sections.participation(series, len(run.history)),
        round_sections.privacy(run.privacy, budget, series, bool(data or by_client)),
        _settings(readable(run.settings)),
    ]


def _kept_best(run: Run) -> bool:
    return "early_stopping" in run.settings and 0 < run.weights_round < len(run.history)


def _summary(run: Run, attached: Mapping[str, Any]) -> list[Block]:
    rounds = counted(len(run.history), "round")
    ending = _ENDINGS.get(run.stopped or "", "Not finished: {} so far.").format(rounds)
    if _kept_best(run):
        ending += f" The weights are those of round {run.weights_round:,}, the best."
    metrics, source = _headline(run, attached)
    facts = [
        (name, number(value, padded=True)) for name, value in list(metrics.items())[:_MOST_TILES]
    ]
    if run.privacy:
        facts.append((f"epsilon, at delta {run.privacy.delta:g}", number(run.privacy.epsilon)))
    return [Paragraph(ending), Facts(facts), Note(source)]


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


def _settings(settings: Mapping[str, Any]) -> Section:
    groups = []
    for group, values in settings.items():
        named = list(records.flat(values if isinstance(values, dict) else {"": values}))
        pairs = [(name, _value(value)) for name, value in named[:_MOST_SETTINGS]]
        if len(named) > _MOST_SETTINGS:
            pairs.append((f"{len(named) - _MOST_SETTINGS:,} more", "see run.json"))
        groups.append(Section(group.replace("_", " "), [Facts(pairs, tiles=False)]))
    return Section("Settings", groups)


def _value(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... (see run.json)"
