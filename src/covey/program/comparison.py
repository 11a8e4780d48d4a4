"""Several runs side by side: their curves, the best settings, and means over seeds."""

import dataclasses
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from covey.core.checks import check_choice, check_integer, check_number
from covey.core.errors import InputError, RunError, warn
from covey.formats import PathLike, records
from covey.program.run import open_run
from covey.program.store.settings import differences
from covey.program.table import Spread, Table

LABELS = "sweep"  # the entry of a run's custom settings that has its point of the grid
Mode = Literal["min", "max"] | None
USUAL_METRICS = ("eval/accuracy", "eval/loss", "train/loss")
_COSTS = {"rounds": "round", "seconds": "clock/seconds", "bytes": "clock/bytes"}
_SEEDED = ("data", "eval_data", "initial weights", "loss on a fixed batch", "clients")  # settings


class Member(NamedTuple):
    """One run. `history` has its numbers by names such as "eval/loss", and `kept` is the round of
    its weights."""

    labels: dict[str, Any]
    directory: Path
    history: list[dict[str, float]]
    kept: float
    stopped: str | None
    settings: dict[str, Any]

    def measured(self, metric: str) -> list[dict[str, float]]:
        return [record for record in self.history if metric in record]

    def final(self, metric: str, last: int) -> float:
        values = [
            record[metric] for record in self.measured(metric) if record["round"] <= self.kept
        ]
        return sum(values[-last:]) / len(values[-last:]) if values else math.nan

    @property
    def planned(self) -> int | None:
        """Its rounds, unless it may have stopped by itself."""
        return None if self.stopped in ("early stopping", "privacy budget") else len(self.history)

    def drawn(self) -> dict[str, Any]:
        """For each thing that a seed can change in this run, what it is here."""
        process, sampling = self.settings.get("process", {}), self.settings["sampling"]
        random = sampling["kind"] in ("fixed size", "Poisson") or sampling["dropout"]
        cohorts = self.directory if sampling["seed"] is None else sampling["seed"]
        found = {
            "the data": self.settings["data"]["content"],
            "the first weights": process.get("initial weights"),
            "the cohorts": cohorts if random else None,
            "the shuffling": process.get("seed") if process.get("shuffle") else None,
        }
        more = {
            f"the {name}": sampling["seed"]
            for name in ("devices", "attack")
            if name in self.settings
        }
        return found | more


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Runs, in groups that differ only by seed. It comes from `sweep` or `compare`.

    A `metric` is a name such as "eval/accuracy", which is the default, or else the loss. A run's
    result is the mean of at most its `last` measurements, up to the round whose weights it kept,
    or NaN if it has none. `mode` says whether low or high is better, which a loss or an accuracy
    need not.
    """

    _groups: Sequence[Sequence[Member]]

    @property
    def directories(self) -> list[Path]:
        """Each run's folder, for `open_run`."""
        return [member.directory for group in self._groups for member in group]

    def best(
        self, *names: str, metric: str | None = None, last: int = 1, mode: Mode = None
    ) -> Self:
        """For each choice of the other settings, the runs with the best values of these, or of
        all if none is named. It warns where that is the least or the greatest number tried."""
        metric, last = self._metric(metric), check_integer("last", last, least=1)
        sign, rivals = _sign(metric, mode), dict[str, list[Sequence[Member]]]()
        for name in (names := names or tuple(self._names)):
            check_choice("A setting", name, self._names)
        for group in self._groups:
            rest = {k: v for k, v in group[0].labels.items() if k not in names}
            rivals.setdefault(label_of(rest), []).append(group)

        def score(group: Sequence[Member]) -> float:
            mean = sign * Spread.of([member.final(metric, last) for member in group]).mean
            return mean if math.isfinite(mean) else -math.inf

        winners = {title: max(groups, key=score) for title, groups in rivals.items()}
        for title, (winner, *_) in winners.items():
            if len(ends := {m.planned for group in rivals[title] for m in group} - {None}) > 1:
                warn(f"The best is chosen among runs of unequal rounds: {_listed(ends)}.")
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
        metrics, last = tuple(map(self._metric, metrics or [None])), check_integer("last", last, 1)
        rows, ends = [], {len(member.history) for group in self._groups for member in group}
        for group in self._groups:
            row: dict[str, Any] = {"seeds": len(group)}
            if len(ends) > 1:
                row["rounds"] = Spread.of([len(member.history) for member in group])
            row |= {m: Spread.of([member.final(m, last) for member in group]) for m in metrics}
            if target is not None:
                target = check_number("target", target, "(-inf, inf)")
                row |= _to_target(group, metrics[0], target, _sign(metrics[0], mode))
            own = {name: group[0].labels.get(name) for name in self._names}
            rows.append({name + " (setting)" * (name in row): x for name, x in own.items()} | row)
        return Table(rows, " ".join([*self._variation(), *self._cautions()]))

    def curves(
        self, metric: str | None = None, against: str = "round"
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By each group's label, the values of `against` and of the metric, with a row for each
        seed, in the rounds that all its seeds have. Try "clock/seconds" and "clock/bytes"."""
        metric, against, found = self._metric(metric), self._metric(against), {}
        for group in self._groups:
            own = [{r["round"]: r for r in m.measured(metric) if against in r} for m in group]
            rounds = [number for number in own[0] if all(number in each for each in own)]
            x, y = ([[each[n][name] for n in rounds] for each in own] for name in (against, metric))
            found[label_of(group[0].labels)] = np.array(x, float), np.array(y, float)
        return found

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for group in self._groups for name in group[0].labels))

    @functools.cached_property
    def _metrics(self) -> list[str]:
        """Those that any run has."""
        return list(
            {n: None for group in self._groups for m in group for r in m.history for n in r}
        )

    def _metric(self, metric: str | None) -> str:
        found = metric or next(filter(self._metrics.__contains__, USUAL_METRICS), None)
        if found is None or found not in self._metrics:
            raise InputError(
                f"No run has {found or 'an accuracy or a loss'}. Train with evaluate=, or name one "
                f"of {', '.join(self._metrics)}."
            )
        return found

    def _variation(self) -> Iterator[str]:
        """What the spread is over, so that a seed that was not passed on shows."""
        varied: dict[str, bool] = {}
        for first, *others in ([member.drawn() for member in group] for group in self._groups):
            for what, other in itertools.product(first, others):
                varied[what] = varied.get(what) or other.get(what) != first[what]
        if varied:
            yield "Mean \N{PLUS-MINUS SIGN} standard deviation over seeds."
        for title, wanted in (("They vary", True), ("They do not vary", False)):
            if these := [what for what in varied if varied[what] is wanted]:
                yield f"{title} {', '.join(these)}."

    def _cautions(self) -> Iterator[str]:
        """Why a row may not be what it seems."""
        for group in self._groups:
            title, (first, *others) = (
                label_of(group[0].labels),
                (_unseeded(m.settings) for m in group),
            )
            if any(member.stopped is None for member in group):
                yield f"A run of {title} is not finished."
            elif len(ends := {member.planned for member in group} - {None}) > 1:
                yield f"The seeds of {title} have unequal rounds: {_listed(ends)}."
            if found := [each for other in others for each in differences(first, other)]:
                yield f"The runs of {title} differ in more than their seed: {found[0]}."

    def __repr__(self) -> str:
        return f"Comparison({len(self._groups)} settings, {len(self.directories)} runs)"


def compare(directories: PathLike | Iterable[PathLike]) -> Comparison:
    """Reads the folders of runs, or of sweeps. A run outside a sweep goes by its folder's name."""
    given: Any = directories if isinstance(directories, Iterable) else [directories]
    paths: list[Path] = []
    for path in map(Path, [given] if isinstance(given, str) else given):
        paths += runs_in(path) or [path]
    resolved = {path.resolve(): path for path in paths}
    unique = len({real.name for real in resolved}) == len(resolved)
    several_sweeps = len({real.parent for real in resolved}) > 1
    groups: dict[str, list[Member]] = {}
    for real, path in resolved.items():
        run = open_run(path)
        custom = run.settings.get("custom")
        labels = custom.get(LABELS) if isinstance(custom, dict) else None
        if not isinstance(labels, dict):
            labels = {"run": real.name if unique else str(path)}
        elif several_sweeps:
            labels = {"sweep": str(path.parent)} | labels
        kept = run.weights_round if "early_stopping" in run.settings else math.inf
        history = list(map(records.numbers, run.history))
        member = Member(labels, path, history, kept, run.stopped, run.settings)
        groups.setdefault(json.dumps(labels, sort_keys=True), []).append(member)
    if not groups:
        raise RunError("There is no run to compare. Give the folders of runs or of a sweep.")
    found = Comparison(list(groups.values()))
    for caution in found._cautions():
        warn(caution)
    return found


def runs_in(folder: Path) -> list[Path]:
    """The runs in a sweep's folder. A run's own has none."""
    inner = sorted(each.parent for each in folder.glob("*/run.json"))
    return [] if (folder / "run.json").exists() else inner


def label_of(labels: dict[str, Any]) -> str:
    return ", ".join(x if isinstance(x, str) else f"{name} {x}" for name, x in labels.items())


def _unseeded(settings: Any) -> Any:
    if isinstance(settings, dict):
        return {
            k: _unseeded(x) for k, x in settings.items() if "seed" not in k and k not in _SEEDED
        }
    return re.sub(r"seed=\d+", "", settings) if isinstance(settings, str) else settings


def _listed(numbers: set[Any]) -> str:
    return ", ".join(map(str, sorted(numbers)))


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
        if group[0].measured(name)
    }
