"""Scales with round ticks, and the frame that every chart is drawn in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.program.report.markup import Markup, tag

WIDTH, HEIGHT = 480, 230
LEFT, RIGHT, TOP, BOTTOM = 52.0, 462.0, 10.0, 190.0


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    def x(self, value: Any) -> Any:
        return LEFT + (RIGHT - LEFT) * self._share(value)

    def y(self, value: Any) -> Any:
        return BOTTOM + (TOP - BOTTOM) * self._share(value)

    def label(self, tick: float) -> str:
        """Short, but with the digits that tell it from its neighbours."""
        reach = abs(tick) if self.logarithmic else max(abs(self.low), abs(self.high))
        if tick and not 1e-3 <= reach < 1e12:
            return f"{tick:.6g}"
        for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if tick and reach >= unit * (1 if self.logarithmic else 10):
                return f"{tick / unit:.8g}{suffix}"
        return f"{tick:,.8g}"

    def _share(self, value: Any) -> Any:
        warp: Any = np.log if self.logarithmic else np.asarray
        return (warp(value) - warp(self.low)) / (warp(self.high) - warp(self.low))


def linear(low: float, high: float, *, whole: bool = False, exact: bool = False) -> Scale:
    """It ends on ticks unless `exact`. With `whole`, the ticks are whole numbers."""
    if high - low <= 1e-7 * max(abs(low), abs(high), 1e-200):
        margin = max(abs(low) / 10, 1.0 if whole else 1e-3)
        low, high = low - margin * (low != 0), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * m for m in (1, 2, 5, 10) if power * m >= (high - low) / 6)
    step = max(step, 1.0) if whole else step
    first, last = math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6)
    ticks = [place * step for place in range(first, last + 1)]
    if exact:
        return Scale(low, high, [tick for tick in ticks if low <= tick <= high])
    return Scale(ticks[0], ticks[-1], ticks)


def fitting(low: float, high: float, *, whole: bool = False) -> Scale:
    """Logarithmic where positive values span more than two orders of magnitude."""
    if not 0 < 100 * low < high:
        return linear(low, high, whole=whole)
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 6))
    return Scale(10.0**first, 10.0**last, [10.0**power for power in powers], logarithmic=True)


def figure(
    title: str, x: Scale, y: Scale, x_name: str, marks: Any, *, key: Any = None, remark: str = ""
) -> Markup:
    frame = []
    for tick in y.ticks:
        at = float(y.y(tick))
        frame.append(tag("line", x1=LEFT, x2=RIGHT, y1=at, y2=at, class_="rule"))
        frame.append(tag("text", y.label(tick), x=LEFT - 7, y=at + 4, text_anchor="end"))
    for tick in x.ticks:
        at = float(x.x(tick))
        frame.append(tag("line", x1=at, x2=at, y1=BOTTOM, y2=BOTTOM + 4, class_="rule"))
        frame.append(tag("text", x.label(tick), x=at, y=BOTTOM + 17, text_anchor="middle"))
    x_name += " (log scale)" * x.logarithmic
    frame.append(tag("text", x_name, x=(LEFT + RIGHT) / 2, y=HEIGHT - 5, text_anchor="middle"))
    box = f"0 0 {WIDTH} {HEIGHT}"
    return tag(
        "figure",
        tag("figcaption", tag("b", title), " (log scale)" * y.logarithmic, key),
        tag("svg", frame, marks, viewBox=box, role="img", aria_label=title),
        tag("p", remark, class_="note") if remark else None,
    )
