"""What generalised linear models and Cox's share: the limits, the fit, and each site's own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from covey import Dataset, Type
from covey.core.errors import InputError, Refusal, option
from covey.data.built_ins import Measure, by_client, check_size
from covey.data.remote import MIN_ROWS
from covey.stats import meta, newton
from covey.stats.cohort import Cohort, in_order
from covey.stats.design import Cases, Design
from covey.stats.newton import NoEstimate, Point
from covey.stats.questions import maskable, total

CHUNK = 8192  # rows of the model's matrix at a time, which stay in the processor's cache

# `(design, cases, centre, scale, beta, robust)` gives one client's part of the fields of `Point`,
# and last the sum of the products of its rows' scores if `robust`.
Likelihood = Callable[..., tuple[Any, ...]]
LIKELIHOODS: dict[str, Likelihood] = {}


class Regression:
    """A model of a settled cohort. It is fitted to centred and scaled columns, so that the size of
    their values costs no digits. `robust` is False, True or "client"."""

    def __init__(self, cohort: Cohort, kind: str, robust: bool | str, binary: bool) -> None:
        self.cohort, self.kind, self.robust, self.binary = cohort, kind, robust, binary
        design = self.design = cohort.design
        if not design.columns:
            raise InputError("The model has no terms. Name some columns in its formula.")
        cohort.check_rows(len(design.columns), "terms")
        if cohort.least > 1:
            for name, count in zip(_cell_names(design), cohort.ask(cells), strict=True):
                if 0 < count < cohort.least and (binary or name != "the outcome"):
                    raise Refusal(
                        f"A value or a cell of {name} rests on fewer than {cohort.least} rows, so "
                        "its estimate is withheld. Merge levels, or leave the term out."
                    )
        odd, totals, sizes, rest = cohort.ask(sums)
        if odd:
            raise InputError("The model's columns hold numbers too large to add up. Rescale them.")
        self.count, self.weight, self.outcome, self.offset, self.events = rest.tolist()
        self.scale = np.where(sizes > 0, sizes / design.rows, 1)
        self.centre = totals / design.rows * (design.intercept or design.baseline)
        self.centre[: design.intercept] = 0
        self.scaling = {"centre": self.centre, "scale": self.scale}

    def evaluate(self, beta: np.ndarray, robust: bool | str) -> tuple[Any, ...]:
        apart = robust == "client" or self.design.baseline
        about = {"kind": self.kind, "beta": beta, "robust": robust, "apart": apart}
        return self.cohort.ask(terms, **about, **self.scaling)

    def fit(self, start: float, by_site: bool, evaluate: Any = None) -> dict[str, Any]:
        """`start` is the first intercept. `evaluate` stands in for the method of that name."""
        design, beta = self.design, np.zeros(len(self.design.columns))
        beta[: design.intercept] = start
        evaluate = evaluate or self.evaluate
        first = _point(evaluate(beta, False))
        for at, others in newton.dependent(first).items() if first else ():
            raise NoEstimate(_collinear(design, at, others))
        sizes = {"count": self.count, "weight": self.weight, "clients": self.cohort.contributing}
        beta, covariance, found = _solve(
            evaluate, beta, first, design.names, self.kind, self.robust, **sizes
        )
        back = np.diag(1 / self.scale)
        back[: design.intercept] -= self.centre / self.scale
        covariance = back @ covariance @ back.T
        errors = np.sqrt(np.maximum(np.diag(covariance), 0))
        found["terms"] = {}
        for column, estimate, error in zip(design.columns, back @ beta, errors, strict=True):
            z = estimate / error if error else math.nan
            term = {"title": column.title, "interaction": len(column.factors) > 1}
            term |= {"estimate": estimate, "se": error, "z": z, "p": 2 * special.ndtr(-abs(z))}
            found["terms"][column.name] = term
        found |= {"covariance": covariance.tolist(), "robust": self.robust}
        found["nobs"] = design.rows
        if "freq_weights" in design.roles:
            found["frequency"] = self.count
        if self.binary:
            found["events"] = round(self.events)
        if by_site:
            found |= self._by_site(beta)
        return found

    def _by_site(self, beta: np.ndarray) -> dict[str, Any]:
        self.cohort.sent["Each site's own estimates and standard errors, and its size"] = False
        about = {"kind": self.kind, "robust": self.robust is True}
        arrays = {name: own.tolist() for name, own in (self.scaling | {"beta": beta}).items()}
        sites = _own_fit(self.cohort.clients, design=self.cohort.spec, **about, **arrays)
        sites = {name: sites[name] for name in in_order(set(sites))}
        summaries = {
            name: meta.random_effects(*zip(*own, strict=True))
            for name in self.design.names
            if len(own := [s["terms"][name] for s in sites.values() if name in s["terms"]]) > 1
        }
        return {"sites": sites, "random_effects": summaries}


def check_options(cohort: Cohort, robust: object, by_site: bool) -> None:
    if not isinstance(robust, bool) and robust != "client":
        raise InputError(f"{option('robust')} is True, False or 'client', not {robust!r}.")
    if by_site:
        cohort.allow_by_site(option("by_site"))


def _point(found: tuple[Any, ...]) -> Point | None:
    return None if found[0] else Point(float(found[1]), *found[2:5])


def _solve(
    evaluate: Callable[[np.ndarray, bool | str], tuple[Any, ...]],
    beta: np.ndarray,
    first: Point | None,
    names: list[str],
    kind: str,
    robust: bool | str,
    *,
    count: float,
    weight: float,
    clients: int,
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    if first is None:
        raise NoEstimate("The likelihood overflows. Is the offset on the scale of the logarithm?")
    normal, spare = kind == "gaussian", count - len(beta)
    if normal and spare <= 0:
        raise NoEstimate(f"{len(beta)} terms need more than {count:g} rows. Leave some out.")
    if robust == "client" and clients < 2:
        raise InputError("Errors that are clustered by client need several clients with rows.")
    beta, point, steps = newton.maximise(
        lambda at: _point(evaluate(at, False)),
        beta,
        first,
        names,
        weight=weight / count,
        quadratic=normal,
    )
    covariance, dispersion = newton.inverse(point.information), 1.0
    if normal:
        dispersion = -2 * point.value / spare
    if robust:
        odd, *_, meat = evaluate(beta, robust)
        if odd:
            raise NoEstimate("The robust errors overflow. Rescale the outcome or the weights.")
        covariance = covariance @ meat @ covariance
        if robust == "client" and kind not in ("efron", "breslow"):  # as statsmodels corrects
            covariance *= clients / (clients - 1) * (count - 1) / max(spare, 1)
    else:
        covariance *= dispersion
    return beta, covariance, {"deviance": -2 * point.value, "scale": dispersion, "steps": steps}


def _collinear(design: Design, at: int, others: list[int]) -> str:
    name, named = design.names[at], [design.names[i] for i in others if design.columns[i].factors]
    if named:
        return (
            f"Collinearity: {name} is a combination of {', '.join(named[:10])}, or too nearly so. "
            "Leave one out, or centre a variable before taking its powers."
        )
    where = "within any stratum (by default, a client)" if design.baseline else "in complete rows"
    return f"Collinearity: {name} does not vary {where}. Leave it out, or merge levels."


def _crosses(design: Design) -> list[list[str]]:
    each = ([f.label for f in term if f.label in design.categories] for term in design.terms)
    return [labels for labels in each if len(labels) > 1]


def _cell_names(design: Design) -> list[str]:
    """What each count of `_cell_sizes` is of."""
    names = [*design.names, "the outcome"] * 2
    for labels in _crosses(design):
        check_size(*(shape := [len(design.levels[label]) for label in labels]))
        names += [":".join(labels)] * math.prod(shape)
    return names


def _cell_sizes(design: Design, cases: Cases) -> np.ndarray:
    """How many rows are not 0 in each column, how many are not 1, and the sizes of the cells."""
    x = np.vstack([design.matrix(cases), cases.values["`outcome"]])
    found = [np.count_nonzero(x, axis=1), np.count_nonzero(x != 1, axis=1)]
    for labels in _crosses(design):
        shape = [len(design.levels[label]) for label in labels]
        places = np.ravel_multi_index([cases.values[label] for label in labels], shape)
        found.append(np.bincount(places, minlength=math.prod(shape)))
    return np.concatenate(found).astype(np.int64)


def chunks(cases: Cases) -> list[Cases]:
    return [cases.part(slice(at, at + CHUNK)) for at in range(0, max(cases.size, 1), CHUNK)]


@total("cells", "Counts of the rows behind each term")
def cells(design: Design) -> Measure:
    _cell_names(design)
    return lambda rows: np.sum([_cell_sizes(design, c) for c in chunks(design.cases(rows))], axis=0)


@total("sums", "The sum of each of the model's columns")
def sums(design: Design) -> Measure:
    design.check_rows(len(design.columns), "terms")

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        cases, found = design.cases(dataset), np.zeros((2, len(design.columns)))
        for x in map(design.matrix, chunks(cases)):
            found += x.sum(axis=1), np.abs(x, out=x).sum(axis=1)
        weights, y = design.weights(cases), cases.values["`outcome"]
        count = np.sum(cases.values.get("`freq_weights", cases.size))
        offset = np.sum(weights * cases.values.get("`offset", 0))
        return maskable(*found, [count, weights.sum(), weights @ y, offset, y.sum()])

    return measure


@total("likelihood", "The likelihood and its first two derivatives, at each step of the fit")
def terms(
    design: Design, *, kind: str, robust: bool | str, apart: bool, **numbers: list[float]
) -> Measure:
    design.check_rows(len(design.columns), "terms")
    arrays = {name: np.asarray(own, np.float64) for name, own in numbers.items()}

    def measure(dataset: Dataset) -> tuple[np.ndarray, ...]:
        return maskable(*LIKELIHOODS[kind](design, design.cases(dataset), robust=robust, **arrays))

    return measure


@by_client("stats.own_fit")
def _own_fit(
    element: Type, *, design: dict[str, Any], kind: str, robust: bool, **numbers: Any
) -> Measure:
    """The same model on one client's rows. It leaves in the clear, so the limits are on those."""
    made = Design(element, **design)
    beta, centre, scale = (np.array(numbers[n], np.float64) for n in ("beta", "centre", "scale"))
    checked = np.array([kind != "gaussian" or n != "the outcome" for n in _cell_names(made)])

    @np.errstate(all="ignore")
    def measure(dataset: Dataset) -> dict[str, Any]:
        cases, least = made.cases(dataset), MIN_ROWS.get()
        found: dict[str, Any] = {"terms": {}}
        if cases.size >= least:
            found["rows"] = int(cases.size)
        if cases.size < max(least, 1) * len(beta):
            return found | {"reason": "too few rows for the terms"}
        if least > 1 and (checked & ((n := _cell_sizes(made, cases)) > 0) & (n < least)).any():
            return found | {"reason": "too few rows in a cell, or with either outcome"}
        free = np.arange(len(beta))

        def evaluate(some: np.ndarray, robust: bool | str) -> tuple[Any, ...]:
            whole, both = beta.copy(), np.ix_(free, free)
            whole[free] = some
            value, score, information, spread, meat = LIKELIHOODS[kind](
                made, cases, centre=centre, scale=scale, beta=whole, robust=robust
            )
            meat = meat[both] if robust else meat
            return maskable(value, score[free], information[both], spread[free], meat)

        # Without a level, and above all the reference level, the others' terms mean something else.
        lost = newton.dependent(first) if (first := _point(evaluate(beta, False))) else {}
        unknown = {*lost, *(at for others in lost.values() for at in others)}
        free = np.setdiff1d(free, list(lost))
        if not len(free):
            return found | {"reason": "no term varies"}
        sizes = {"count": np.sum(cases.values.get("`freq_weights", cases.size)), "clients": 1}
        names, first = [made.names[at] for at in free], _point(evaluate(beta[free], False))
        try:
            weight = made.weights(cases).sum()
            own, covariance, _ = _solve(
                evaluate, beta[free], first, names, kind, robust, weight=weight, **sizes
            )
        except NoEstimate:
            return found | {"reason": "no finite estimate"}
        for at, estimate, variance in zip(free, own, np.diag(covariance), strict=True):
            if at not in unknown and made.columns[at].factors and variance > 0:
                found["terms"][made.names[at]] = [estimate / scale[at], variance**0.5 / scale[at]]
        return found

    return measure
