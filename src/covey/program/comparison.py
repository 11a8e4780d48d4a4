"""Several runs side by side: their curves, the best settings, and means over seeds."""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from covey.core.checks import check_choice, check_integer, check_number
from covey.core.errors import InputError, RunError, warn
from covey.data import records
from covey.program.run import open_run
from covey.program.store.logs import PathLike
from covey.program.table import Spread, Table

LABELS = "sweep"  # the entry of a run's custom settings that has its point of the grid
Mode = Literal["min", "max"] | None
USUAL_METRICS = ("eval/accuracy", "eval/loss", "train/loss")
_COSTS = {"rounds": "round", "seconds": "clock/seconds", "bytes": "clock/bytes"}
_SEEDED = {
    "the data": ("data", "content"),
    "the first weights": ("process", "initial weights"),
    "the cohorts": ("sampling", "seed"),
    "the shuffling": ("process", "seed"),
}


class Member(NamedTuple):
    """One run. `history` has its numbers by names such as "eval/loss", and `kept` is the round of
    its weights."""

    labels: dict[str, Any]
    directory: Path
    history: list[dict[str, float]]
    kept: float
    settings: dict[str, Any]

    def measured(self, metric: str) -> list[dict[str, float]]:
        if not (found := [record for record in self.history if metric in record]):
            names = ", ".join(dict.fromkeys(name for record in self.history for name in record))
            raise InputError(f"The run {self.directory.name} has no {metric!r}, but only {names}.")
        return found

    def final(self, metric: str, last: int) -> float:
        values = [
            record[metric] for record in self.measured(metric) if record["round"] <= self.kept
        ]
        return sum(values[-last:]) / len(values[-last:]) if values else math.nan


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Runs, in groups that differ only by seed. It comes from `sweep` or `compare`.

    A `metric` is a name such as "eval/accuracy", which is the default, or else the loss. A run's
    result is the mean of its `last` measurements, up to the round whose weights it kept. `mode`
    says whether low or high is better, which a loss or an accuracy need not.
    """

    _groups: Sequence[Sequence[Member]]

    @property
    def directories(self) -> list[Path]:
        """Each run's folder, for `open_run`."""
        return [member.directory for group in self._groups for member in group]

    def best(
        self, *names: str, metric: str | None = None, last: int = 1, mode: Mode = None
    ) -> Self:
        """For each choice of the other settings, the runs with the best values of these. It warns
        where that is the least or the greatest number tried."""
        metric, last = self._metric(metric), check_integer("last", last, least=1)
        sign, rivals = _sign(metric, mode), dict[str, list[Sequence[Member]]]()
        for name in names:
            check_choice("A setting", name, self._names)
        for group in self._groups:
            rest = {k: v for k, v in group[0].labels.items() if k not in names}
            rivals.setdefault(label_of(rest), []).append(group)

        def score(group: Sequence[Member]) -> float:
            mean = sign * Spread.of([member.final(metric, last) for member in group]).mean
            return mean if math.isfinite(mean) else -math.inf

        winners = {title: max(groups, key=score) for title, groups in rivals.items()}
        for title, (winner, *_) in winners.items():
            for name in set(names) & winner.labels.keys():
                tried = {group[0].labels.get(name) for group in rivals[title]}
                numeric = len(tried) > 1 and all(type(value) in (int, float) for value in tried)
                if numeric and (value := winner.labels[name]) in (min(tried), max(tried)):  # type: ignore[type-var]
                    where = f" for {title}" * bool(title)
                    warn(f"The best {name}{where} is {value}, at the edge of its grid. Widen it.")
        return dataclasses.replace(self, _groups=list(winners.values()))

    def table(
        self, *metrics: str, last: int = 1, target: float | None = None, mode: Mode = None
    ) -> Table:
        """A row for each group, with the mean and the standard deviation of each metric over seeds.

        With a `target` for the first metric, it has how many seeds `reached` it. If all did, it
        has the rounds that took, and with simulated devices the seconds and bytes.
        """
        metrics, last = metrics or (self._metric(None),), check_integer("last", last, least=1)
        rows = []
        for group in self._groups:
            row: dict[str, Any] = {"seeds": len(group)}
            row |= {m: Spread.of([member.final(m, last) for member in group]) for m in metrics}
            if target is not None:
                target = check_number("target", target, "(-inf, inf)")
                row |= _to_target(group, metrics[0], target, _sign(metrics[0], mode))
            own = {name: group[0].labels.get(name) for name in self._names}
            rows.append({name + " (setting)" * (name in row): x for name, x in own.items()} | row)
        return Table(rows, self._variation())

    def curves(
        self, metric: str | None = None, against: str = "round"
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By each group's label, the values of `against` and of the metric, with a row for each
        seed, in the rounds that all its seeds have. Try "clock/seconds" and "clock/bytes"."""
        metric, found = self._metric(metric), {}
        for group in self._groups:
            own = [{r["round"]: r for r in m.measured(metric) if against in r} for m in group]
            group[0].measured(against)
            rounds = [number for number in own[0] if all(number in each for each in own)]
            x, y = ([[each[n][name] for n in rounds] for each in own] for name in (against, metric))
            found[label_of(group[0].labels)] = np.array(x, float), np.array(y, float)
        return found

    def report(self, output: PathLike, *, title: str = "") -> Path:
        """Writes the table and the comparison charts as one HTML file, and returns its path."""
        from covey.program.report.comparison_page import write

        return write(self, Path(output), title)

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for group in self._groups for name in group[0].labels))

    def _shared(self) -> list[str]:
        """The metrics that all runs have."""
        own = [{n: None for r in m.history for n in r} for group in self._groups for m in group]
        return [name for name in own[0] if all(name in each for each in own)]

    def _metric(self, metric: str | None) -> str:
        if not (found := metric or next(filter(self._shared().__contains__, USUAL_METRICS), None)):
            raise InputError(f"Name the metric to compare: one of {', '.join(self._shared())}.")
        return found

    def _variation(self) -> str:
        """What the spread is over, so that a seed that was not passed on shows."""

        def varies(part: str, name: str) -> bool:
            own = ({m.settings.get(part, {}).get(name) for m in g} for g in self._groups)
            return any(len(values) > 1 for values in own)

        if all(len(group) == 1 for group in self._groups):
            return ""
        varied = {what: varies(*where) for what, where in _SEEDED.items()}
        text = "Mean \N{PLUS-MINUS SIGN} standard deviation over seeds."
        for title, wanted in (("They vary", True), ("They do not vary", False)):
            if these := [what for what in varied if varied[what] is wanted]:
                text += f" {title} {', '.join(these)}."
        return text

    def __repr__(self) -> str:
        return f"Comparison({len(self._groups)} settings, {len(self.directories)} runs)"


def compare(directories: PathLike | Iterable[PathLike]) -> Comparison:
    """Reads the folders of runs, or of sweeps. A run outside a sweep goes by its folder's name."""
    given: Any = directories if isinstance(directories, Iterable) else [directories]
    paths: list[Path] = []
    for path in map(Path, [given] if isinstance(given, str) else given):
        paths += runs_in(path) or [path]
    paths = list({path.resolve(): path for path in paths}.values())
    unique = len({path.resolve().name for path in paths}) == len(paths)
    groups: dict[str, list[Member]] = {}
    for path in paths:
        run = open_run(path)
        if run.stopped is None:
            warn(f"The run in {path} is not finished: it has {len(run.history)} rounds so far.")
        custom = run.settings.get("custom")
        labels = custom.get(LABELS) if isinstance(custom, dict) else None
        if not isinstance(labels, dict):
            labels = {"run": path.resolve().name if unique else str(path)}
        elif len({each.resolve().parent for each in paths}) > 1:
            labels = {"sweep": str(path.parent)} | labels
        kept = run.weights_round if "early_stopping" in run.settings else math.inf
        member = Member(labels, path, list(map(records.numbers, run.history)), kept, run.settings)
        groups.setdefault(json.dumps(labels, sort_keys=True), []).append(member)
    if not groups:
        raise RunError("There is no run to compare. Give the folders of runs or of a sweep.")
    for group in groups.values():
        ends = {
            len(m.history) for m in group if not {"early_stopping", "privacy"} & m.settings.keys()
        }
        if len(ends) > 1:
            warn(f"The seeds of {label_of(group[0].labels)} have unequal rounds: {sorted(ends)}.")
    return Comparison(list(groups.values()))


def runs_in(folder: Path) -> list[Path]:
    """The runs in a sweep's folder. A run's own has none."""
    inner = sorted(each.parent for each in folder.glob("*/run.json"))
    return [] if (folder / "run.json").exists() else inner


def label_of(labels: dict[str, Any]) -> str:
    return ", ".join(x if isinstance(x, str) else f"{name} {x}" for name, x in labels.items())


def _sign(metric: str, mode: Mode) -> int:
    mode = mode or ("min" if metric.endswith("loss") else "max" if "accuracy" in metric else None)
    if mode not in ("min", "max"):
        raise InputError(
            f'Say whether {metric} is better when low, mode="min", or high, mode="max".'
        )
    return 1 if mode == "max" else -1


def _to_target(group: Sequence[Member], metric: str, target: float, sign: int) -> dict[str, Any]:
    hits = ((r for r in m.measured(metric) if sign * (r[metric] - target) >= 0) for m in group)
    firsts = [next(each, {}) for each in hits]
    return {"reached": sum(map(bool, firsts))} | {
        f"{unit} to {target:g}": Spread.of([first.get(name, math.nan) for first in firsts])
        for unit, name in _COSTS.items()
        if name in group[0].measured(metric)[0]
    }
