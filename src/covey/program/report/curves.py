"""Charts of metrics over rounds, whose size does not grow with the rounds or the runs."""

from collections.abc import Mapping, Sequence

import numpy as np

from covey.report import Axis, Band, Chart, Line, Points, Reference
from covey.report.figures import Layer
from covey.report.scales import drawable
from covey.report.wording import counted

Series = Sequence[tuple[int, float]]  # rounds and values
COSTS = ("clock/seconds", "clock/bytes")

_MOST_POINTS, _MOST_DOTS = 200, 30


def by_round(title: str, series: Mapping[str, Series], kept: int | None = None) -> Chart | None:
    """With a line at the round whose weights were `kept`. None if no value is finite."""
    points = {name: np.array(values, float).reshape(-1, 2) for name, values in series.items()}
    rounds, values = np.concatenate(list(points.values())).T
    finite = drawable(values)
    if not finite.any():
        return None
    layers = [layer for name in series for layer in _curve(name, points[name])]
    notes = []
    if kept:
        layers.append(Reference(x=kept))
        notes.append(f"Dashed: round {kept:,}, whose weights were kept.")
    if max(map(len, points.values())) > _MOST_POINTS:
        notes.append("Line: the mean of nearby rounds. Band: their range.")
    if not finite.all():
        notes.append(f"Left out as not finite: {counted(int((~finite).sum()), 'value')}.")
    x = Axis("round", low=0, high=rounds.max(), whole=True)
    y = Axis(scale="auto", whole=bool((values[finite] % 1 == 0).all()))
    return Chart(title, layers, x, y, note=" ".join(notes))


def _curve(name: str, points: np.ndarray) -> list[Layer]:
    points = points[drawable(points[:, 1])]
    if not len(points):
        return []
    colour = 1 if name == "eval" else 0
    groups = np.array_split(points, min(len(points), _MOST_POINTS))
    rounds, means = np.array([group.mean(axis=0) for group in groups]).T
    layers: list[Layer] = [Line(rounds, means, name, colour=colour)]
    if len(groups) < len(points):
        low = [group[:, 1].min() for group in groups]
        high = [group[:, 1].max() for group in groups]
        layers.insert(0, Band(rounds, low, high, name, colour=colour))
    if len(points) <= _MOST_DOTS:
        layers.append(Points(rounds, means, name, colour=colour))
    return layers


def over_runs(
    title: str, x_label: str, series: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> Chart | None:
    """For each name, the mean and the range of several runs, whose x and y are a row each."""
    layers: list[Layer] = []
    ends = []
    for name, (across, values) in series.items():
        places = np.flatnonzero(drawable(values).all(axis=0))
        stride = max(len(places) // _MOST_POINTS, 1)
        places = places[::-stride][::-1]  # the last is always among them
        x, y = across[:, places].mean(axis=0), values[:, places]
        layers += [Band(x, y.min(axis=0), y.max(axis=0), name), Line(x, y.mean(axis=0), name)]
        ends += x[-1:].tolist()
    if not ends:
        return None
    x_axis = Axis(x_label, low=0, high=max(ends), whole=x_label == "round")
    return Chart(title, layers, x_axis, Axis(scale="auto"))
