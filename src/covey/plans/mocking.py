"""Makes up files from a plan alone, on which its analyses run.

The formulas say what a variable must be like: an event is 0 or 1, a threshold has rows on both
sides, and an entry is before its time. Outcomes differ between sites and between people, so that
mixed models have variances to find. They mean nothing.
"""

import datetime
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from covey.core.checks import check_integer
from covey.core.errors import ExistingFileError, InputError, option
from covey.data.readers.tables.codebook import SECONDS_IN, Definition
from covey.formats import PathLike
from covey.frame import Expression, Frame, Node, cells
from covey.plans.plan import Plan
from covey.plans.reading import PlanLike, read_plan
from covey.plans.running import MOCK

_DRAWN = 12  # rows for each that is kept
_VISITS = 4  # of a person, where the analyses expect several
_FIRST_DAY, _DAYS = 14_610, 3650  # from 2010
_OUTCOMES = {"binary", "count", "measured"}  # the roles of an outcome


def mock(
    plan: PlanLike, out: PathLike, *, sites: int = 6, rows: int = 400, seed: int = 0
) -> list[Path]:
    """Writes a CSV file of so many made-up `rows` for each of some `sites`, and returns their
    paths.

    For a plan with SQL, the files have the cohort that it would make.
    """
    plan, folder = read_plan(plan), Path(out)
    check_integer(option("sites"), sites, 3, 1000)
    check_integer(option("rows"), rows, 1, 10**6)
    if folder.exists() and any(folder.iterdir()) and not (folder / MOCK).exists():
        raise ExistingFileError(f"{folder} has other files. Use another folder.")
    hints, rng = _Hints(plan), np.random.default_rng(check_integer(option("seed"), seed))
    tables = [
        _Site(plan, hints, rng, rows, position / (sites - 1)).table() for position in range(sites)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob("mock-*.csv"):
        earlier.unlink()
    (folder / MOCK).write_text("These rows are made up.\n")
    paths = [folder / f"mock-{number}.csv" for number in range(1, sites + 1)]
    for path, table in zip(paths, tables, strict=True):
        pyarrow.csv.write_csv(table, path)
    return paths


class _Hints:
    """What the analyses show of each variable: its `roles`, the `codes` that it is tested for, and
    the `thresholds` that it is compared with. `frames` are theirs, and `conditions` choose their
    rows."""

    def __init__(self, plan: Plan) -> None:
        self.roles: dict[str, set[str]] = defaultdict(set)
        self.codes: dict[str, set[float]] = defaultdict(set)
        self.thresholds: dict[str, set[float]] = defaultdict(set)
        self.frames: dict[Frame, None] = {}
        self.conditions = [*plan.where]
        self._derived = {view.column: view.expression for view in plan.derived}
        self._names = [*plan.codebook.variables, *self._derived]
        for name, planned in plan.analyses.items():
            self.conditions += planned.where
            self._mark(planned.person, "person")
            self._mark(planned.settings.get("label"), "binary")
            for frame in plan.frames(name):
                self.frames[frame] = None
                self._of_frame(frame, planned.method, planned.settings.get("family", "gaussian"))
        texts = [text for frame in self.frames for text in frame.texts]
        for text in (*texts, *self.conditions, *self._derived.values()):
            for node in Expression.of(text, self._names).node.walk():
                self._of_comparison(node)

    @property
    def has_visits(self) -> bool:
        return any("person" in roles for roles in self.roles.values())

    def _of_frame(self, frame: Frame, method: str, family: str) -> None:
        design = frame.design(self._names)
        outcome = {"gaussian": "measured", "binomial": "binary"}.get(family, "count")
        self._mark(frame.outcome, outcome if method == "glm" else "binary")
        self._mark(frame.cluster, "person")
        self._mark(frame.freq_weights, "level")
        for role in ("time", "entry", "weights"):
            for column in design.roles[role].node.columns() if role in design.roles else ():
                self._mark(column, role)
        for expression in [
            *(design.factors[label] for label in frame.categories),
            *design.grouping,
        ]:
            self._mark(expression.name, "level")
        if frame.competing is not None:
            self._mark(next(design.roles["competing"].node.columns()), "cause")

    def _mark(self, text: str | None, role: str) -> None:
        name = text and cells.find_column(self._names, Expression.of(text, self._names).name or "")
        if name in self._derived and role in ("time", "entry"):
            for column in Expression.of(self._derived[name]).node.columns():
                self._mark(column, role)
        elif name:
            self.roles[name].add(role)

    def _of_comparison(self, node: Node) -> None:
        if node.calls("ns") or node.kind in ("==", "!=", "in", "<", "<=", ">", ">="):
            names = [cells.find_column(self._names, name) for name in node.columns()]
            numbers = set(_numbers_in(node.parts[1:] if node.calls("ns") else node.parts))
            if len(names) == 1 and names[0] and not (node.calls("ns") and len(numbers) < 2):
                hints = self.codes if node.kind in ("==", "!=", "in") else self.thresholds
                hints[names[0]] |= numbers


def _numbers_in(parts: tuple[Node, ...]) -> Iterator[float]:
    """The numbers that are written out, alone or in a list."""
    for part in (each.bare for each in parts):
        if part.kind in ("list", "="):
            yield from _numbers_in(part.parts)
        elif part.kind in ("number", "sum") and not any(part.columns()):
            yield float(Expression(part).numbers({}))


class _Site:
    """It draws many rows, and keeps those that the analyses can use. Its `place` among the sites is
    from 0 to 1."""

    def __init__(
        self, plan: Plan, hints: _Hints, rng: np.random.Generator, rows: int, place: float
    ) -> None:
        self._plan, self._hints, self._rng, self._rows = plan, hints, rng, rows
        self._size = rows * _DRAWN
        self._person = np.arange(self._size) // (_VISITS if hints.has_visits else 1)
        self._columns: dict[str, Any] = {}
        self._days: dict[str, np.ndarray] = {}
        self._risk = 1.6 * (place - 0.5) + self._by_person(0.7)
        variables = plan.codebook.variables
        for name in sorted(variables, key=lambda name: self._turn(name, variables[name])):
            self._columns[name] = self._drawn(name, variables[name])

    def table(self) -> pa.Table:
        columns = dict(self._columns)
        for view in self._plan.derived:
            columns[view.column] = Expression.of(view.expression, columns).numbers(columns)
        kept = self._chosen(columns)
        written = {
            definition.column: _written(self._columns[name], definition).take(kept)
            for name, definition in self._plan.codebook.variables.items()
            if not definition.between
        }
        return pa.table(written)

    def _turn(self, name: str, definition: Definition) -> int:
        """When a variable is drawn: outcomes after the others, and times between dates last."""
        if definition.between:
            return 2
        return 1 if self._hints.roles[name] & _OUTCOMES else 0

    def _by_person(self, spread: float) -> np.ndarray:
        return self._rng.normal(0, spread, self._size)[self._person] * self._hints.has_visits

    def _drawn(self, name: str, definition: Definition) -> Any:
        if definition.type == "number":
            return (
                self._between(definition) if definition.between else self._numbers(name, definition)
            )
        if definition.type == "category":
            return cells.as_text(
                np.array(definition.levels)[self._levels(name, len(definition.levels))]
            )
        if definition.type == "date":
            return self._dates(name)
        if definition.type == "id":
            return cells.as_text([f"P{number}" for number in self._person])
        return cells.as_text(self._rng.choice(["made up", "not real", "an example"], self._size))

    def _levels(self, name: str, count: int) -> np.ndarray:
        roles = self._hints.roles[name]
        if "person" in roles:
            return self._person % count
        if roles & _OUTCOMES and count == 2:
            return (self._risk + self._rng.logistic(size=self._size) > 0).astype(np.intp)
        levels = self._rng.integers(count, size=self._size)
        self._add_slope(name, levels / max(count - 1, 1))
        return levels

    def _add_slope(self, name: str, shares: np.ndarray) -> None:
        """For a variable that some model has a random slope of."""
        if any(
            name in Expression.of(f.random).node.columns() for f in self._hints.frames if f.random
        ):
            self._risk += (self._rng.normal(0, 2) + self._by_person(2)) * (shares - 0.5)

    def _numbers(self, name: str, definition: Definition) -> np.ndarray:
        roles, codes, rng = self._hints.roles[name], self._hints.codes[name], self._rng
        low, high = definition.range or (-math.inf, math.inf)
        if "person" in roles:
            return self._person + 1.0
        if (
            codes
            and not self._hints.thresholds[name]
            and not roles & {"time", "entry", "measured", "count"}
        ):
            others = [
                code
                for code in (1.0, 0.0, 2.0, 3.0, low, high)
                if code not in codes and low <= code <= high
            ]
            values = sorted({*codes, *others[:1]})
            return np.array(values)[self._levels(name, len(values))]
        if "binary" in roles and low <= 0 and high >= 1:
            return self._levels(name, 2).astype(np.float64)
        if "count" in roles:
            return (
                rng.poisson(rng.gamma(2, np.exp(self._risk / 2))).clip(low, high).astype(np.float64)
            )
        is_few = (
            high - low <= 9
            and low == round(low)
            and high == round(high)
            and not roles & {"time", "entry"}
        )
        if "level" in roles or is_few:
            first = math.ceil(low) if definition.range else 1
            return first + self._levels(name, int(high - first + 1) if is_few else 3).astype(
                np.float64
            )
        low, high = definition.range or self._usual_range(name)
        shares = rng.random(self._size)
        if "measured" in roles:
            shares = (0.5 + (self._risk + rng.normal(size=self._size)) / 12).clip(0, 1)
        self._add_slope(name, shares)
        shares = shares / 3 if "entry" in roles and "time" not in roles else shares
        digits = max(0, 3 - math.floor(math.log10(high - low)))
        return np.round(low + (high - low) * (0.01 + 0.98 * shares), digits)

    def _usual_range(self, name: str) -> tuple[float, float]:
        thresholds, roles = self._hints.thresholds[name], self._hints.roles[name]
        if roles & {"time", "entry"}:
            return 0, max([3650, *(2 * threshold for threshold in thresholds)])
        if not thresholds:
            return (0.5, 2) if "weights" in roles else (10, 100)
        low, high = min(thresholds), max(thresholds)
        reach = max(high - low, abs(high), abs(low)) or 10
        return (low / 2 if low > 0 else low - (0.1 if low == 0 else 0.5) * reach), high + reach

    def _dates(self, name: str) -> Any:
        """Each is after the one that a time `between` two starts from, and by default after those
        above it."""
        days = self._rng.integers(_FIRST_DAY, _FIRST_DAY + _DAYS, self._size) + _DAYS // 2 * len(
            self._days
        )
        for definition in self._plan.codebook.variables.values():
            if (
                name in definition.between
                and (other := set(definition.between) - {name}) <= self._days.keys()
            ):
                unit = SECONDS_IN[definition.unit or "days"] / SECONDS_IN["days"]
                low, high = np.multiply(definition.range, unit) if definition.range else (0, _DAYS)
                gap = np.ceil(self._rng.uniform(max(low, 0), high, self._size)).astype(np.int64)
                days = self._days[other.pop()] + (gap if definition.between[1] == name else -gap)
        self._days[name] = days
        return cells.as_text(days.astype("datetime64[D]").astype(str))

    def _between(self, definition: Definition) -> np.ndarray:
        first, last = (self._days[end] for end in definition.between)
        return (last - first) * SECONDS_IN["days"] / SECONDS_IN[definition.unit or "days"]

    def _chosen(self, columns: dict[str, Any]) -> np.ndarray:
        """Rows that every analysis can use. Most meet all conditions."""
        valid = np.ones(self._size, bool)
        for name, definition in self._plan.codebook.variables.items():
            if definition.range:
                valid &= (columns[name] >= definition.range[0]) & (
                    columns[name] <= definition.range[1]
                )
        for frame in self._hints.frames:
            valid &= _is_usable(frame, columns)
        if not valid.any():
            raise InputError(
                "No made-up rows suit all the analyses. Give the variables a `range` that does."
            )
        chances = np.ones(self._size)
        for text in dict.fromkeys(self._hints.conditions):
            meets = Expression.of(text, columns).numbers(columns) == 1
            share = meets[valid].mean()
            chances *= (
                np.where(meets, 0.8 / max(share, 1e-9), 0.2 / max(1 - share, 1e-9))
                if share < 0.8
                else 1
            )
        luck = self._rng.exponential(size=self._size)[self._person] / chances
        return np.sort(np.flatnonzero(valid)[np.argsort(luck[valid], kind="stable")[: self._rows]])


def _is_usable(frame: Frame, columns: dict[str, Any]) -> np.ndarray:
    design = frame.design(columns)
    computed = [
        x for x in design.expressions if x.name is None and set(x.node.columns()) <= columns.keys()
    ]
    usable = [np.isfinite(expression.numbers(columns)) for expression in computed]
    roles = {
        role: expression.numbers(columns)
        for role, expression in design.roles.items()
        if role in ("time", "entry", "weights") and set(expression.node.columns()) <= columns.keys()
    }
    usable += [
        values > (roles.get("entry", 0) if role == "time" else -1e-12)
        for role, values in roles.items()
    ]
    return np.all([np.ones(len(next(iter(columns.values()))), bool), *usable], axis=0)


def _written(column: Any, definition: Definition) -> pa.Array:
    """As the schema says that it is written, unless a site has its own way."""
    if definition.type == "number":
        return pa.array((column - definition.offset) / definition.scale)
    if definition.format:
        days = map(datetime.date.fromisoformat, column.to_pylist())
        return pa.array([day.strftime(definition.format) for day in days])
    codes = {level: code for code, level in reversed(list(definition.codes.items()))}
    return pa.array([codes.get(level, level) for level in column.to_pylist()])
