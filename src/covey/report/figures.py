"""Figures as data. Values that are not finite are left out when they are drawn."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from covey.report import scales
from covey.report.blocks import Block, Table

_BINS = 30


@dataclass(frozen=True)
class Figure(Block):
    """`note` goes below it, and `name` ends the name of its file."""

    _: KW_ONLY
    note: str = ""
    name: str = ""


@dataclass(frozen=True)
class Axis:
    """It ends at `low` and `high`, or else on the ticks around the values. An "auto" `scale` is
    logarithmic where positive values span more than two orders of magnitude. With `whole`, the
    ticks are whole numbers."""

    label: str = ""
    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    scale: Literal["linear", "log", "auto"] = "linear"
    whole: bool = False


@dataclass(frozen=True)
class Line:
    """With `steps`, each value holds until the next x. Layers of one `name` share a colour and an
    entry of the legend. `colour` is the number of one, from 0 to 9."""

    x: ArrayLike
    y: ArrayLike
    name: str = ""
    _: KW_ONLY
    steps: bool = False
    colour: int | None = None


@dataclass(frozen=True)
class Band:
    """The shaded area between `low` and `high`."""

    x: ArrayLike
    low: ArrayLike
    high: ArrayLike
    name: str = ""
    _: KW_ONLY
    steps: bool = False
    colour: int | None = None


@dataclass(frozen=True)
class Points:
    """Dots, perhaps each with an interval from `low` to `high`."""

    x: ArrayLike
    y: ArrayLike
    name: str = ""
    _: KW_ONLY
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    colour: int | None = None


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A dashed line at this `x` or `y`. The `diagonal` gives both axes the same range."""

    x: float | None = None
    y: float | None = None
    diagonal: bool = False


Layer = Line | Band | Points | Reference


@dataclass(frozen=True)
class Chart(Figure):
    """Layers on two axes, drawn in order. It is left out if it has no finite value."""

    title: str
    layers: Sequence[Layer]
    x: Axis = Axis()
    y: Axis = Axis()


@dataclass(frozen=True)
class Histogram(Figure):
    """`counts` of a `unit` between `edges`, of which there is one more. `of` counts values."""

    title: str
    edges: Sequence[float]
    counts: Sequence[float]
    x: Axis = Axis()
    unit: str = "row"

    @classmethod
    def of(cls, title: str, values: ArrayLike, label: str = "", **more: Any) -> Self:
        """In 30 bins, on a logarithmic axis if the values call for one."""
        numbers = np.asarray(values, float)
        numbers = numbers[scales.drawable(numbers)]
        if not numbers.size:
            return cls(title, [], [], Axis(label), **more)
        whole = bool((numbers % 1 == 0).all())
        scale = scales.fitting(numbers.min(), numbers.max(), whole=whole)
        if scale.logarithmic:
            edges = np.geomspace(scale.low, scale.high, _BINS + 1)
        elif whole and max(scale.high, -scale.low) < 2**50:
            # Each bin has equally many whole numbers, or some would stand out.
            width = math.ceil((scale.high - scale.low + 1) / _BINS)
            edges = np.arange(scale.low, scale.high + width + 1, width) - 0.5
        else:
            edges = np.linspace(scale.low, scale.high, _BINS + 1)
        counts = np.histogram(numbers.clip(edges[0], edges[-1]), edges)[0]
        axis = Axis(label, scale="log" if scale.logarithmic else "linear", whole=whole)
        return cls(title, edges.tolist(), counts.tolist(), axis, **more)


@dataclass(frozen=True)
class ForestRow:
    """An estimate with its interval, and the texts to its right. A `summary` is a diamond."""

    label: str
    estimate: float
    low: float
    high: float
    cells: Sequence[str] = ()
    summary: bool = False


@dataclass(frozen=True)
class Forest(Figure):
    """A forest plot. `header` names the labels and then the rows' `cells`. `null` is the value that
    stands for no effect. Ratios want a `log` axis."""

    header: Sequence[str]
    rows: Sequence[ForestRow]
    _: KW_ONLY
    null: float = 0.0
    log: bool = False
    title: str = ""

    def table(self) -> Table:
        """Its texts, for Word and LaTeX."""
        rows = [[row.label, *row.cells] for row in self.rows]
        return Table(self.header, rows, caption=self.title)


@dataclass(frozen=True)
class Curve:
    """A step function with its confidence band, which goes on to the `end` of follow-up.

    `at_risk` has a count for each of the figure's `marks`, NaN if that is withheld. Of a curve that
    is `withheld`, only those are shown.
    """

    name: str
    time: Sequence[float]
    estimate: Sequence[float]
    _: KW_ONLY
    end: float
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    at_risk: Sequence[float] = ()
    withheld: bool = False


@dataclass(frozen=True)
class Survival(Figure):
    """Curves that fall from 1, or with `incidence` rise from 0, above their numbers at risk at the
    times in `marks`. The first ten are drawn, and up to three have their bands."""

    title: str
    curves: Sequence[Curve]
    _: KW_ONLY
    time_label: str = "time"
    marks: Sequence[float] = ()
    incidence: bool = False


@dataclass(frozen=True)
class FlowStep:
    """Who remains, and who was `left_out` on the way here: pairs of a reason and a count. A count
    of NaN is withheld."""

    label: str
    count: float
    left_out: Sequence[tuple[str, float]] = ()


@dataclass(frozen=True)
class Flow(Figure):
    """A flow diagram: a box for each step, and beside the arrow to it, who was left out."""

    steps: Sequence[FlowStep]
    title: str = ""
