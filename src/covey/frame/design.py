"""A model's variables as text, and how each client makes its complete cases and columns of them."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from covey.core.errors import InputError, option
from covey.data import ClientData, Variable
from covey.frame import cells, events
from covey.frame.formulas import coding, syntax
from covey.frame.formulas.expressions import Expression
from covey.frame.formulas.syntax import Node
from covey.frame.terms import Category, NaturalSpline, Number, Term, reference_of
from covey.queries import ID_PREFIX, Rows

# What the coordinator has learned from totals, as it is broadcast. "terms" has the levels of each
# category and the knots of each spline, by label. "groups" has, for each grouping variable, its
# level in each group.
Learned = Mapping[str, Any]

NOTHING_LEARNED: Learned = {"terms": {}, "groups": ()}
ROLES = ("outcome", "competing", "time", "entry", "offset", "weights", "freq_weights")
SITE = ("site", "client")  # these names stand for the client, unless a column has one
_DIGITS_OF_A_TIME = 10  # times that differ only beyond these are tied, much as in R
_CHUNK = 4096  # rows of a matrix that stay in the processor's cache


@dataclass(frozen=True)
class Frame:
    """R's model frame, as text that a site can read: the right side of a `formula`, and a column or
    an expression for each role. A row that lacks any of them is left out.

    `groups` is one variable, or several as in `sex + stage`, whose combinations are the groups.
    With `missing_group`, rows that lack it are a group too. With a `baseline`, a hazard takes the
    place of the intercept. The terms of `random` vary between the values of `cluster`. `described`
    are variables to summarise, which may have gaps.

    `resolved` fills in the rest: which terms are `categories`, and the `client` column, whose name
    stands for the site.
    """

    formula: str = "1"
    _: KW_ONLY
    outcome: str | None = None
    competing: str | None = None
    time: str | None = None
    entry: str | None = None
    offset: str | None = None
    weights: str | None = None
    freq_weights: str | None = None
    groups: str | None = None
    missing_group: bool = False
    baseline: bool = False
    random: str | None = None
    cluster: str | None = None
    described: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    client: str | None = None

    @classmethod
    def of(cls, formula: str, **roles: Any) -> "Frame":
        """From a formula like `outcome ~ age + sex`."""
        syntax.parse(formula)
        outcome, right = syntax.sides(formula)
        if outcome is None:
            raise InputError(f"A formula is like 'outcome ~ age + sex', but {formula!r} has no ~.")
        return cls(right, outcome=outcome, **roles)

    @property
    def texts(self) -> list[str]:
        """Its formula and all its roles."""
        roles = (getattr(self, role) for role in ROLES)
        given = (self.formula, self.groups, self.random, self.cluster, *roles, *self.described)
        return [text for text in given if text is not None]

    def resolved(self, variables: Mapping[str, Variable], client: str | None = None) -> "Frame":
        """For a table with these variables. It refuses what makes no sense for them."""
        frame = replace(self, client=client, categories=())
        design = frame.design(name for name in variables if variables[name].type != "id")
        categories = []
        for label, call in design.calls.items():
            expression = design.factors[label]
            kind = "text" if design.is_site(expression) else expression.kind(variables)
            if kind == "date":
                raise _date_is_no_variable(expression)
            if call.calls("ns") and kind != "number":
                raise InputError(f"{label} needs numbers.")
            if kind != "number" or call.calls("C"):
                categories.append(label)
        for role, expression in design.roles.items():
            kind = "text" if design.is_site(expression) else expression.kind(variables)
            if kind == "date":
                raise _date_is_no_variable(expression)
            if kind == "text" and (role != "outcome" or design.is_site(expression)):
                raise InputError(f"{option(role)} needs numbers, but {expression.label!r} is text.")
        for expression in design.grouping:
            if not design.is_site(expression) and expression.kind(variables) == "date":
                raise _date_is_no_variable(expression)
        return replace(frame, categories=tuple(categories))

    def uses_site(self, clients: ClientData) -> bool:
        """Whether the client is one of its variables."""
        design = self.design(clients.variables)
        return any(map(design.is_site, [*design.factors.values(), *design.grouping]))

    def can_pool(self, clients: ClientData) -> bool:
        """Whether several clients' rows can be taken as one's: it needs no site, and no id."""
        has_ids = any(name.startswith(ID_PREFIX) for name in clients.variables)
        return not (has_ids or self.uses_site(clients))

    def design(self, columns: Any, learned: Learned = NOTHING_LEARNED) -> "Design":
        """For a table with these columns."""
        terms = tuple((label, tuple(state.tolist())) for label, state in _items(learned["terms"]))
        groups = tuple(tuple(levels.tolist()) for levels in learned["groups"])
        return _design(self, tuple(columns), terms, groups)

    def cases(self, rows: Rows, learned: Learned = NOTHING_LEARNED) -> "Cases":
        """At a client: its complete cases."""
        return self.design(rows.columns, learned).cases(rows)


class Column(NamedTuple):
    """A column of the model: the product of one choice of each of some terms, by their labels."""

    factors: tuple[tuple[str, int], ...]
    full: tuple[bool, ...]  # whether each term has a column for its reference level too


@dataclass(frozen=True)
class Cases:
    """A client's complete cases. A role that the frame lacks is None.

    `factors` has the numbers of each term by its label, or the positions of its levels. `group` is
    the position of each row's group. A level or a group that is not listed is -1.
    """

    design: "Design"
    rows: Rows
    factors: dict[str, np.ndarray]
    group: np.ndarray
    outcome: Any = None
    competing: Any = None
    time: Any = None
    entry: Any = None
    offset: Any = None
    weights: Any = None
    freq_weights: Any = None

    def __len__(self) -> int:
        return len(self.group)

    @property
    def weight(self) -> np.ndarray:
        """Each row's weight times its frequency, or 1."""
        given = [weights for weights in (self.weights, self.freq_weights) if weights is not None]
        return functools.reduce(np.multiply, given) if given else np.ones(len(self))

    @property
    def duration(self) -> np.ndarray:
        """Each row's time at risk, or 1 if the frame has no time."""
        if self.time is None:
            return np.ones(len(self))
        return self.time if self.entry is None else self.time - self.entry

    def values(self, columns: Sequence[Column]) -> Iterator[np.ndarray]:
        """Each of these columns of the model, as numbers or as booleans."""
        terms = self.design.terms
        prepared = {label: terms[label].prepared(values) for label, values in self.factors.items()}
        for column in columns:
            parts = [
                terms[label].column(prepared[label], choice) for label, choice in column.factors
            ]
            yield functools.reduce(np.multiply, parts) if parts else np.ones(len(self))

    def matrix(self, centre: Any = 0.0, scale: Any = 1.0, random: bool = False) -> np.ndarray:
        """The model's matrix, or that of its `random` terms, with each column less its `centre`
        and over its `scale`."""
        columns = self.design.random_columns if random else self.design.columns
        transposed = np.empty((len(columns), len(self)))
        for out, values in zip(transposed, self.values(columns), strict=True):
            out[:] = values
        if np.any(centre):
            transposed -= np.reshape(centre, (-1, 1))
        if np.any(scale != 1):
            transposed *= np.reshape(1 / scale, (-1, 1))
        return transposed.T

    def described(self, text: str) -> np.ndarray:
        """The numbers of a variable that the frame describes."""
        return cells.numbers(self.design.described[text].numbers(self.rows.columns))

    def partitions(self) -> list[tuple[np.ndarray, int]]:
        """The cells of a summary, as each row's cell and their number: all rows, and the groups."""
        everyone = np.where(self.group >= 0, 0, -1), 1
        return (
            [everyone, (self.group, len(self.design.groups))]
            if self.design.grouping
            else [everyone]
        )

    def in_cell(self, cell: int) -> np.ndarray:
        """Which rows are in a cell of a summary: 0 is all of them, and then come the groups."""
        return self.group == cell - 1 if cell else self.group >= 0

    def take(self, chosen: Any) -> "Cases":
        """The cases that a mask, a slice or an array of positions chooses."""
        roles = {role: getattr(self, role) for role in (*ROLES, "group")}
        taken = {role: values[chosen] for role, values in roles.items() if values is not None}
        factors = {label: values[chosen] for label, values in self.factors.items()}
        return replace(self, rows=self.rows.take(chosen), factors=factors, **taken)

    def chunks(self) -> Iterator["Cases"]:
        """At least one part, each small enough that its matrix is quick to work with."""
        for start in range(0, max(len(self), 1), _CHUNK):
            yield self.take(slice(start, start + _CHUNK))


class Exclusions(NamedTuple):
    """Which of a client's rows are left out, and why. Each row is in one at most. `invalid` has,
    for each variable, the positions where it is not finite, or is a weight or a time below 0."""

    incomplete: np.ndarray
    invalid: list[np.ndarray]
    weightless: np.ndarray


class Design:
    """A frame that is parsed for some table's columns, with what has been learned so far.

    `calls`, `factors` and `terms` are by label: a term as written, its variable, and its coding.
    `roles` is by name, and `grouping` is in order. `groups` has each group's levels.
    """

    def __init__(
        self,
        frame: Frame,
        table: tuple[str, ...],
        states: Mapping[str, tuple[Any, ...]],
        groups: tuple[tuple[str, ...], ...],
    ) -> None:
        self.frame, self._table = frame, table
        self.products = coding.expand(syntax.parse(frame.formula))
        if frame.baseline and () not in self.products:
            self.products.insert(0, ())
        self.random = coding.expand(syntax.parse(frame.random)) if frame.random else []
        products = [*self.products, *self.random]
        self.calls = {node.label: node for product in products for node in product}
        self.factors = {label: _variable_of(node) for label, node in self.calls.items()}
        self.terms = {
            label: _term(node, label in frame.categories, states.get(label, ()))
            for label, node in self.calls.items()
        }
        self.described = {text: Expression.of(text, table) for text in frame.described}
        texts = {role: getattr(frame, role) for role in ROLES}
        self.roles = {
            role: Expression.of(text, table) for role, text in texts.items() if text is not None
        }
        self.grouping = [] if frame.groups is None else _grouping(frame.groups, table)
        self.groups = list(zip(*groups, strict=True)) if self.grouping else [()]
        self.has_intercept = () in self.products and not frame.baseline

    @property
    def expressions(self) -> list[Expression]:
        """All its variables but the site."""
        every = [*self.factors.values(), *self.roles.values(), *self.grouping]
        return [expression for expression in every if not self.is_site(expression)]

    @functools.cached_property
    def reads(self) -> list[str]:
        """The table's columns that it reads."""
        names = (name for expression in self.expressions for name in expression.reads(self._table))
        return list(dict.fromkeys([*names, *filter(None, [self.cluster_column])]))

    @functools.cached_property
    def columns(self) -> list[Column]:
        if self.width > coding.MOST_COLUMNS:
            widest = max(self._blocks, key=self._width_of)
            raise InputError(
                f"A model has at most {coding.MOST_COLUMNS} columns. Merge some levels of "
                f"{':'.join(node.label for node in widest)}, or leave it out."
            )
        return self._columns_of(self._blocks)

    @functools.cached_property
    def random_columns(self) -> list[Column]:
        return self._columns_of(coding.blocks(self.random, self._is_category))

    @property
    def numbers(self) -> list[str]:
        """The labels of the terms that are neither categories nor splines."""
        return [label for label, term in self.terms.items() if isinstance(term, Number)]

    @property
    def crossings(self) -> list[tuple[str, ...]]:
        """The labels of the categories in each product that has any."""
        crossed = (tuple(n.label for n in p if self._is_category(n)) for p in self.products)
        return list(dict.fromkeys(filter(None, crossed)))

    @property
    def width(self) -> int:
        """The number of `columns`, however large."""
        return sum(map(self._width_of, self._blocks))

    @property
    def cluster_column(self) -> str | None:
        """The column that has the clusters, unless they are the site or an id that is put away."""
        return self.frame.cluster and cells.find_column(self._table, self.frame.cluster)

    def checked_labels(self) -> list[str]:
        """The labels of the variables in `Exclusions.invalid`."""
        checked = (*self.factors.values(), *self.roles.values(), *self.grouping)
        return [expression.label for expression in checked]

    def is_site(self, expression: Expression) -> bool:
        name, names = expression.name, [*SITE, self.frame.client or SITE[0]]
        if name is None or cells.find_column(self._table, name) is not None:
            return False
        return cells.find_column(names, name) is not None

    def categories(self, expression: Expression, rows: Rows) -> tuple[list[str], np.ndarray]:
        """As `Expression.categories`, and for the site too."""
        if self.is_site(expression):
            return [rows.site], np.zeros(len(rows), np.intp)
        return expression.categories(rows.columns)

    def cases(self, rows: Rows) -> Cases:
        return self.split(rows)[0]

    def split(self, rows: Rows) -> tuple[Cases, Exclusions]:
        """A client's complete cases, and the rows that are left out."""
        factors, values = {}, []  # each variable's values, with NaN where a row lacks it
        for label, expression in self.factors.items():
            term = self.terms[label]
            if isinstance(term, Category):
                names, codes = self.categories(expression, rows)
                factors[label] = cells.positions(names, codes, term.levels)
                values.append((expression, _gaps(names, codes)))
            else:
                factors[label] = expression.numbers(rows.columns)
                values.append((expression, factors[label]))
        roles = {role: self.role(role, rows) for role in self.roles}
        for role, numbers in roles.items():
            is_signed = role in ("outcome", "offset")
            is_wrong = False if is_signed else numbers < 0
            if role == "entry":
                has_event_at_entry = (numbers == roles["time"]) & (roles["outcome"] > 0)
                is_wrong |= (numbers > roles["time"]) | has_event_at_entry
            values.append((self.roles[role], np.where(is_wrong, np.inf, numbers)))
        group, grouping = self._group(rows)
        cases = Cases(self, rows, factors, group, **roles)
        incomplete = np.zeros(len(rows), bool)
        if self.cluster_column is not None:
            incomplete |= ~cells.is_known(rows.columns[self.cluster_column])
        for expression, (names, codes) in grouping.items():
            gaps = np.zeros(0) if self.frame.missing_group else _gaps(names, codes)
            values.append((expression, gaps))
        exclusions = self._exclusions(rows, values, incomplete, cases.weight == 0)
        left_out = exclusions.incomplete | exclusions.weightless
        for invalid in exclusions.invalid:
            left_out[invalid] = True
        return cases.take(~left_out) if left_out.any() else cases, exclusions

    def _exclusions(
        self,
        rows: Rows,
        values: list[tuple[Expression, np.ndarray]],
        incomplete: np.ndarray,
        weightless: np.ndarray,
    ) -> Exclusions:
        not_finite = []
        for expression, numbers in values:
            if np.isfinite(numbers.sum()):  # as nearly always, and this is quick
                not_finite.append(np.zeros(0, np.intp))
                continue
            positions = np.flatnonzero(~np.isfinite(numbers))
            not_finite.append(positions)
            for column in () if self.is_site(expression) else expression.reads(self._table):
                incomplete[positions] |= ~cells.is_known(rows.columns[column])[positions]
        invalid = [positions[~incomplete[positions]] for positions in not_finite]
        return Exclusions(incomplete, invalid, weightless & ~incomplete)

    def role(self, role: str, rows: Rows) -> np.ndarray:
        """Its numbers in all rows, complete or not."""
        expression = self.roles[role]
        if role == "outcome" and expression.name is not None:
            column = rows.columns[cells.spelled(self._table, expression.name)]
            if cells.is_text(column):
                return events.from_words(column)
        numbers = expression.numbers(rows.columns)
        if role in ("time", "entry"):
            return cells.without_rounding_errors(numbers, _DIGITS_OF_A_TIME)
        return numbers

    def _group(self, rows: Rows) -> tuple[np.ndarray, dict[Expression, tuple[list[str], Any]]]:
        named = {expression: self.categories(expression, rows) for expression in self.grouping}
        group = np.zeros(len(rows), np.intp)
        prefixes: dict[tuple[str, ...], int] = {(): 0}  # of the groups, by their first variables
        for position, (names, codes) in enumerate(named.values()):
            levels = list(dict.fromkeys(each[position] for each in self.groups))
            longer = dict.fromkeys(each[: position + 1] for each in self.groups)
            table = np.full((len(prefixes) + 1, len(levels) + 1), -1, np.intp)
            numbers = {level: number for number, level in enumerate(levels)}
            for number, prefix in enumerate(longer):
                table[prefixes[prefix[:-1]], numbers[prefix[-1]]] = number
            group = table[group, cells.positions(names, codes, levels)]
            prefixes = {prefix: number for number, prefix in enumerate(longer)}
        return group, named

    @functools.cached_property
    def _blocks(self) -> list[coding.Block]:
        blocks = coding.blocks(self.products, self._is_category)
        return [block for block in blocks if block or not self.frame.baseline]

    def _is_category(self, factor: Node) -> bool:
        return factor.label in self.frame.categories

    def _columns_of(self, blocks: Iterable[coding.Block]) -> list[Column]:
        columns = []
        for block in blocks:
            choices = [
                [(node.label, choice) for choice in self.terms[node.label].choices(full)]
                for node, full in block.items()
            ]
            for backwards in itertools.product(*reversed(choices)):  # the first varies fastest
                columns.append(Column(backwards[::-1], tuple(block.values())))
        return columns

    def _width_of(self, block: coding.Block) -> int:
        return math.prod(len(self.terms[node.label].choices(full)) for node, full in block.items())


@functools.lru_cache(64)
def _design(frame: Frame, table: tuple[str, ...], states: Any, groups: Any) -> Design:
    return Design(frame, table, dict(states), groups)


def _items(mapping: Any) -> Any:
    """An empty dict is broadcast as an empty tuple."""
    return mapping.items() if mapping else ()


def _variable_of(factor: Node) -> Expression:
    return Expression((factor.parts[0] if factor.calls("C", "ns") else factor).bare)


def _term(factor: Node, is_category: bool, state: tuple[Any, ...]) -> Term:
    if is_category:
        return Category(state, reference_of(factor) if factor.calls("C") else None)
    return NaturalSpline(state) if factor.calls("ns") and state else Number()


def _date_is_no_variable(expression: Expression) -> InputError:
    return InputError(
        f"{expression.label!r} is a date. Subtract another date from it to get days, as in "
        "I(left - came), or give the time `between` two dates in a schema."
    )


def _grouping(text: str, table: tuple[str, ...]) -> list[Expression]:
    """Variables that are joined by +, : or * are crossed, and never added up or multiplied."""
    if Expression.of(text, table).name is not None:
        return [Expression.of(text, table)]

    def crossed(node: Node) -> Iterator[Node]:
        adds = node.kind == "sum" and set(node.value) == {"+"}
        joins = adds or node.kind in (":", "*", "list", "()")
        if joins and all(any(part.columns()) for part in node.parts):
            for part in node.parts:
                yield from crossed(part)
        else:
            yield node

    return list(dict.fromkeys(map(_variable_of, crossed(syntax.parse(text)))))


def _gaps(names: list[str], codes: np.ndarray) -> np.ndarray:
    """NaN for each row whose name is that of a missing value, and 0 for the others."""
    if all(names):
        return np.zeros(0)
    return np.array([0 if name else np.nan for name in names])[codes]
