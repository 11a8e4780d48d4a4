"""Random intercepts and slopes for one grouping: the site, or groups that lie within sites.

The groups' likelihoods add up, and each site integrates over its own groups' effects. A linear
model is fitted by REML, as in Bates et al. (2015). The others use adaptive Gauss-Hermite
quadrature, and Louis's (1982) formula for the information. The effects are `L u`, where `u` is
standard normal and `theta` has the entries of the lower triangular `L`.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex

from covey.core.errors import InputError
from covey.frame import Cases, Frame, Learned, cells
from covey.queries import Query, Rows, check_size, sum_by
from covey.stats.regression import newton
from covey.stats.regression.families import FAMILIES, Family
from covey.stats.regression.likelihood import NO_MEAT
from covey.stats.regression.newton import Point

NODES = {1: 15, 2: 7, 3: 5}  # of the quadrature in each direction, by the number of random terms
_SIGNS = 512  # of the sketch by which sites compare their groups' names
_PART = r"""(?:[^()|`'"]|`[^`]*`|'[^']*'|"[^"]*"|(?&brackets))+"""
_RANDOM = regex.compile(
    r"(?(DEFINE)(?P<brackets>\((?:[^()]|(?&brackets))*\)))"
    rf"(?:^|\+)\s*\((?P<terms>{_PART})(?P<bar>\|\|?)(?P<group>{_PART})\)\s*(?=[-+]|$)"
)


@dataclass(frozen=True)
class RandomTerms:
    """`(terms | group)` in a formula. With `||` they are not `correlated`. With `site:ward`, the
    group is said to be `nested`."""

    terms: str
    group: str
    correlated: bool
    nested: bool


def split(right_side: str) -> tuple[str, RandomTerms | None]:
    """The fixed part of a formula's right side, and the random one."""
    matches = list(_RANDOM.finditer(right_side))
    if not matches:
        return right_side, None
    group = matches[0]["group"].strip()
    if len(matches) > 1 or "/" in group.split("`")[0]:
        raise InputError(
            "A model has random terms for one grouping, as in (1 + x | site) or (1 | id). For the "
            "other, use C(site), or errors that are clustered by client."
        )
    within = regex.fullmatch(r"(?:site|client)\s*:\s*(.+)|(.+?)\s*:\s*(?:site|client)", group)
    name = (within[1] or within[2] if within else group).strip("`")
    fixed = _RANDOM.sub("", right_side).strip().removeprefix("+") or "1"
    return fixed, RandomTerms(
        matches[0]["terms"].strip(), name, matches[0]["bar"] == "|", bool(within)
    )


@dataclass(frozen=True)
class _OfGroups(Query):
    """Its broadcast has the `centre` and `scale` of the fixed columns and of the random ones."""

    frame: Frame
    family: str
    correlated: bool
    by_site: bool  # whether the group is the site

    def groups(self, cases: Cases) -> tuple[np.ndarray, int]:
        """Each row's group, and their number."""
        if self.by_site:
            return np.zeros(len(cases), np.intp), min(len(cases), 1)
        name = cases.design.cluster_column or str(self.frame.cluster)
        group = cases.rows.numbered(name)
        return group, int(group.max(initial=-1)) + 1


@dataclass(frozen=True)
class GroupCounts(_OfGroups):
    sends = "The number of groups, and how much the model's columns vary within them"

    def measure(self, rows: Rows, learned: Learned, centre: Any, scale: Any) -> dict[str, Any]:
        cases = self.frame.cases(rows, learned)
        group, count = self.groups(cases)
        x, z = cases.matrix(centre, scale), cases.matrix(random=True)
        means = (
            sum_by(group, x, count) / np.maximum(np.bincount(group, minlength=count), 1)[:, None]
        )
        signs = np.zeros(_SIGNS, np.int64)
        if cases.design.cluster_column is not None:
            names = set(cells.categories(cases.rows.columns[cases.design.cluster_column])[0])
            signs = _signs(names)
        return {
            "groups": count,
            "within": np.square(x - means[group]).sum(axis=0),
            "random": np.array([z.sum(axis=0), np.square(z).sum(axis=0)]),
            "signs": signs,
        }


def _signs(names: set[str]) -> np.ndarray:
    """A sketch whose squared length, once all sites' are added, is about the sum of the squares of
    the number of sites that have each name (Charikar et al., 2002)."""
    hashes = np.array([cells.hashed(name) for name in names], np.int64)
    return sum_by(hashes % _SIGNS, 1 - 2 * (hashes // _SIGNS % 2), _SIGNS).astype(np.int64)


def entries(width: int, correlated: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the columns of `L` that `theta` has."""
    return np.tril_indices(width) if correlated else np.diag_indices(width)  # type: ignore[return-value]


def factor(theta: np.ndarray, width: int, correlated: bool) -> np.ndarray:
    lower = np.zeros((width, width))
    lower[entries(width, correlated)] = theta
    return lower


@dataclass(frozen=True)
class LinearSums(_OfGroups):
    """For each row of `thetas`: the products of the columns and the outcome, given the covariance
    of the rows, and the logarithm of its determinant. The outcome is taken less the fit `beta`."""

    sends = "Sums of products of the model's columns, given the variances, at each step of the fit"
    most_asks = newton.MOST_STEPS + 1

    def measure(
        self, rows: Rows, learned: Learned, fixed: Any, random: Any, beta: Any, thetas: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        cases = self.frame.cases(rows, learned)
        check_size(len(thetas), len(beta) + 1, len(beta) + 1)
        group, count = self.groups(cases)
        x, z = cases.matrix(*fixed), cases.matrix(random[0], random[1], random=True)
        residual = cases.outcome - x @ beta - (0 if cases.offset is None else cases.offset)
        columns, width = np.column_stack([x, residual]), z.shape[1]
        zz = sum_by(group, z[:, :, None] * z[:, None, :], count)
        zx = np.stack([sum_by(group, columns * z[:, [at]], count) for at in range(width)], axis=1)
        whole, products, determinants = columns.T @ columns, [], []
        for theta in thetas:
            lower = factor(theta, width, self.correlated)
            root = np.linalg.cholesky(lower.T @ zz @ lower + np.eye(width))
            explained = (np.linalg.inv(root) @ lower.T @ zx).reshape(-1, columns.shape[1])
            products.append(whole - explained.T @ explained)
            determinants.append(2 * np.log(np.diagonal(root, axis1=1, axis2=2)).sum())
        return np.array(products), np.array(determinants)


@dataclass(frozen=True)
class Quadrature(_OfGroups):
    """For each row of `thetas`, the likelihood at `beta` and that. If there is only one, it has its
    derivatives by both."""

    sends = "The likelihood and its first two derivatives, at each step of the fit"
    most_asks = newton.MOST_STEPS + 1

    def measure(
        self, rows: Rows, learned: Learned, fixed: Any, random: Any, beta: Any, thetas: Any
    ) -> tuple[Point, ...]:
        cases = self.frame.cases(rows, learned)
        group, count = self.groups(cases)
        order = np.argsort(group, kind="stable")
        cases, group = cases.take(order), group[order]
        x, z = cases.matrix(*fixed), cases.matrix(random[0], random[1], random=True)
        eta = x @ beta + (0 if cases.offset is None else cases.offset)
        groups = _Groups(FAMILIES[self.family], cases.outcome, cases.weight, eta, group, count)
        where = entries(z.shape[1], self.correlated)
        points = []
        for theta in thetas:
            loadings = z @ factor(theta, z.shape[1], self.correlated)
            value, nodes, shares = groups.integrated(loadings)
            size = len(beta) + len(theta) if len(thetas) == 1 else 0
            score, information = np.zeros(size), np.zeros((size, size))
            if size and count:
                score, information = groups.derivatives(
                    x, z[:, where[0]], where[1], loadings, nodes, shares
                )
            points.append(Point(value, score, information, np.diag(information), 0.0, NO_MEAT, {}))
        return tuple(points)


class _Groups:
    """One client's rows in the order of their groups. `eta` is the fixed part of the predictor, and
    `loadings` turn a group's standard normal effects into the rest of it."""

    def __init__(
        self, family: Family, y: Any, weight: Any, eta: Any, group: np.ndarray, count: int
    ) -> None:
        self._family, self._y, self._weight, self._eta = family, y, weight, eta
        self._group, self._starts = group, np.searchsorted(group, np.arange(count))

    def integrated(self, loadings: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The log-likelihood. For each node, the groups' effects there, and their posterior
        shares."""
        width = loadings.shape[1]
        modes, curvature = self._modes(loadings)
        root = np.linalg.cholesky(curvature)
        points, weights = np.polynomial.hermite_e.hermegauss(NODES[width])
        grid = np.array(list(itertools.product(points, repeat=width)))
        masses = np.log(weights / math.sqrt(2 * math.pi))
        masses = np.sum(list(itertools.product(masses, repeat=width)), axis=1)
        nodes = modes + np.einsum("gji,kj->kgi", np.linalg.inv(root), grid)
        logs = np.array([-self._sums(self._weight * self._terms(loadings, u).loss) for u in nodes])
        logs += (masses + np.square(grid).sum(axis=1) / 2)[:, None]
        logs -= np.square(nodes).sum(axis=2) / 2
        logs -= np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
        totals = np.logaddexp.reduce(logs, axis=0)
        return float(totals.sum()), nodes, np.exp(logs - totals)

    def derivatives(
        self, x: Any, z: Any, effects: np.ndarray, loadings: Any, nodes: Any, shares: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predictor's derivative by an entry of theta is its column of `z` times one of the
        `effects`. So it is linear in all parameters at each node."""
        columns, fixed = np.vstack([x.T, z.T]), x.shape[1]
        means, squares = np.zeros((len(self._starts), len(columns))), np.zeros((len(columns),) * 2)
        curvature, crossed = np.zeros(len(x)), np.zeros(z.shape)
        for u, share in zip(nodes, shares, strict=True):
            terms = self._terms(loadings, u)
            scores = self._sums(columns * (self._weight * terms.residual)).T
            scores[:, fixed:] *= u[:, effects]
            means += share[:, None] * scores
            squares += (scores.T * share) @ scores
            weight = share[self._group] * self._weight * terms.curvature
            by_theta = z * u[:, effects][self._group]
            curvature += weight
            crossed += weight[:, None] * by_theta
            squares[fixed:, fixed:] -= (by_theta.T * weight) @ by_theta
        squares[:fixed, :fixed] -= (x.T * curvature) @ x
        squares[:fixed, fixed:] -= x.T @ crossed
        squares[fixed:, :fixed] = squares[:fixed, fixed:].T
        return means.sum(axis=0), means.T @ means - squares

    def _modes(self, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each group's likeliest effects, and the curvature there."""
        width = loadings.shape[1]
        modes, reach = np.zeros((len(self._starts), width)), np.abs(loadings).max(initial=1e-9)
        products = loadings.T[:, None] * loadings.T
        for _ in range(100):
            terms = self._terms(loadings, modes)
            slope = self._sums(loadings.T * (self._weight * terms.residual)).T - modes
            curvature = self._sums(products * (self._weight * terms.curvature)).T + np.eye(width)
            if not np.isfinite(curvature).all():
                return modes * np.nan, np.broadcast_to(np.eye(width), curvature.shape)
            step = np.linalg.solve(curvature, slope[..., None])[..., 0]
            if (step * slope).sum(axis=1).max(initial=0) < 1e-8:
                return modes + step, curvature
            modes += step / np.maximum(np.abs(step).max(axis=1, keepdims=True) * reach / 2, 1)
        return modes, curvature

    def _terms(self, loadings: np.ndarray, effects: np.ndarray) -> Any:
        eta = self._eta + np.einsum("ij,ij->i", loadings, effects[self._group])
        return self._family.terms(self._y, eta)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        """By group, along the last axis."""
        return np.add.reduceat(values, self._starts, axis=-1) if len(self._starts) else values
