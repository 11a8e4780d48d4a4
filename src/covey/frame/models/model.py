"""The coordinator's side of a model frame."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey import Dataset
from covey.core.errors import warn
from covey.frame import cells
from covey.frame.cohort import Cohort, Flow
from covey.frame.design import Cases, Column, Frame, Learned
from covey.frame.formulas.expressions import Expression
from covey.frame.tables.reading import column_types
from covey.frame.terms import Category, NaturalSpline
from covey.queries import Query, Question, Rows

Levels = dict[str, list[str]]  # by the label of a term, or of a grouping variable


class ModelFrame:
    """A `frame` of a `cohort`, with the `levels` of its categories and the `knots` of its splines.

    Once `analyse` has counted it, it has the `census` and the `flow`, the `sums` of `ColumnSums`,
    and the `means` and the `scale` of its columns. `notes` are remarks for the result.
    """

    census: dict[str, Any]
    flow: Flow
    sums: dict[str, Any]
    means: np.ndarray
    scale: np.ndarray

    def __init__(
        self,
        cohort: Cohort,
        frame: Frame,
        levels: Levels,
        knots: Mapping[str, Sequence[float]],
        groups: Sequence[tuple[str, ...]],
    ) -> None:
        self.cohort, self.frame, self.levels, self.knots = cohort, frame, levels, knots
        self.clients, self.policy = cohort.clients, cohort.policy
        terms: dict[str, Any] = {
            label: np.array(levels[label], object) for label in frame.categories
        }
        terms |= {label: np.array(each, np.float64) for label, each in knots.items()}
        by_variable = tuple(np.array(names, object) for names in zip(*groups, strict=True))
        self.learned: Learned = {"terms": terms, "groups": by_variable}
        self.design = frame.design(column_types(self.clients), self.learned)
        self.notes: list[str] = []
        self.draft = self  # the frame before the census, which may have more levels and groups

    def ask(self, query: Query, **broadcast: Any) -> Question:
        """Asks a query whose `measure` takes what has been `learned`."""
        return query.ask(self.clients, learned=self.learned, **broadcast)

    def warn(self, message: str) -> None:
        self.notes.append(message)
        warn(message)

    @property
    def no_cases(self) -> Cases:
        """The cases of a client without rows."""
        empty = Dataset.from_elements([], self.clients.element_type)
        return self.design.cases(Rows(empty, self.policy))

    @property
    def has_repeats(self) -> bool:
        """Whether some person has several of the rows."""
        return bool(self.census["people"] < self.census["cases"].rows)

    @property
    def groups(self) -> list[str]:
        """The name of each group."""
        return [", ".join(levels) or "all" for levels in self.design.groups]

    @property
    def cells(self) -> int:
        """How many cells a summary has: all rows, and then each group."""
        return 1 + (len(self.design.groups) if self.design.grouping else 0)

    def kept_cells(self, count: int) -> np.ndarray:
        """The positions of its cells among `count`, which are its own or those of its draft."""
        if count == self.cells:
            return np.arange(count)
        positions = {group: position for position, group in enumerate(self.draft.design.groups)}
        return np.array([0, *(1 + positions[group] for group in self.design.groups)])

    @property
    def kept_columns(self) -> np.ndarray:
        """The positions of its columns among those of its draft."""
        identities = map(self.draft._identity, self.draft.design.columns)
        positions = {identity: position for position, identity in enumerate(identities)}
        return np.array([positions[self._identity(column)] for column in self.design.columns], int)

    @property
    def products(self) -> dict[str, list[int]]:
        """For each product of the formula but the intercept, the positions of its columns."""
        products: dict[str, list[int]] = {}
        for position, column in enumerate(self.design.columns):
            if column.factors:
                products.setdefault(":".join(label for label, _ in column.factors), []).append(
                    position
                )
        return products

    def name_of(self, column: Column) -> str:
        """As statsmodels names it."""
        parts = []
        for (label, choice), full in zip(column.factors, column.full, strict=True):
            term = self.design.terms[label]
            if isinstance(term, Category):
                level = self._written(self.design.factors[label], term.levels[choice])
                parts.append(f"{label}[{'' if full else 'T.'}{level}]")
            else:
                parts.append(f"{label}[{choice}]" if isinstance(term, NaturalSpline) else label)
        return ":".join(parts) or "Intercept"

    def title_of(self, column: Column) -> str:
        """As a reader would name it."""
        parts = []
        for (label, choice), full in zip(column.factors, column.full, strict=True):
            term, title = self.design.terms[label], self.label(self.design.factors[label])
            if isinstance(term, Category):
                versus = "" if full else f" vs {term.levels[term.reference]}"
                title += f": {term.levels[choice]}{versus}"
            elif isinstance(term, NaturalSpline):
                title += f", spline {choice + 1}"
            parts.append(title)
        return " \N{MULTIPLICATION SIGN} ".join(parts) or "Intercept"

    def label(self, expression: Expression) -> str:
        """What to call a variable: by its description and its unit, if it has them."""
        variables = self.cohort.variables
        name = expression.name and cells.find_column(variables, expression.name)
        if name:
            return self.cohort.labels.get(name, name)
        reads = [] if self.design.is_site(expression) else expression.reads(variables)
        is_days = expression.node.kind == "sum" and any(variables[n].type == "date" for n in reads)
        return expression.label + (" (days)" if is_days else "")

    def _identity(self, column: Column) -> tuple[tuple[str, object], ...]:
        return tuple(
            (label, self.levels[label][choice] if label in self.frame.categories else choice)
            for label, choice in column.factors
        )

    def _written(self, expression: Expression, level: str) -> str:
        if self.design.is_site(expression):
            return level
        if expression.kind(self.cohort.variables) == "boolean":
            return level.title()
        types = column_types(self.clients)
        name = expression.name and cells.spelled(types, expression.name)
        return level if name and types[name].dtype.kind != "f" else str(float(level))
