"""The families of generalised linear models, with their links."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special


class Link(NamedTuple):
    """From the mean `mu` to the linear predictor `eta`, and back."""

    of_mean: Callable[[Any], Any]
    inverse: Callable[[Any], Any]


IDENTITY = Link(lambda mu: mu, lambda eta: eta)
LOGIT = Link(special.logit, special.expit)
LOG = Link(np.log, np.exp)


class Terms(NamedTuple):
    """Each row's part of a log-likelihood: its derivative by `eta`, the expected curvature there,
    and half its deviance."""

    residual: np.ndarray
    curvature: Any
    loss: np.ndarray


class Family(abc.ABC):
    """Its `outcomes` lie from `lowest` to `highest`. If it `has_scale`, the dispersion is
    estimated."""

    title: str
    link: Link
    outcomes = "numbers"
    lowest, highest = -np.inf, np.inf
    has_scale = False

    @abc.abstractmethod
    def terms(self, y: np.ndarray, eta: np.ndarray) -> Terms: ...


class Gaussian(Family):
    title, link, has_scale = "linear", IDENTITY, True

    def terms(self, y: np.ndarray, eta: np.ndarray) -> Terms:
        return Terms(y - eta, np.ones(len(y)), (y - eta) ** 2 / 2)


class Binomial(Family):
    title, link = "logistic", LOGIT
    outcomes, lowest, highest = "shares from 0 to 1", 0, 1

    def terms(self, y: np.ndarray, eta: np.ndarray) -> Terms:
        odds = np.exp(-np.abs(eta))
        rarer = odds / (1 + odds)  # the chance of the less likely outcome keeps its digits
        is_likely = eta > 0
        loss = np.log1p(odds) + (is_likely - y) * eta
        shares = np.flatnonzero(y * (1 - y))
        loss[shares] -= special.entr(y[shares]) + special.entr(1 - y[shares])
        residual = y - is_likely + np.where(is_likely, rarer, -rarer)
        return Terms(residual, rarer * (1 - rarer), loss)


class Poisson(Family):
    title, link = "Poisson", LOG
    outcomes, lowest = "counts, which are not below 0", 0

    def terms(self, y: np.ndarray, eta: np.ndarray) -> Terms:
        mu = np.exp(eta)
        return Terms(y - mu, mu, special.xlogy(y, y) - y * eta - y + mu)


class Quasipoisson(Poisson):
    title, has_scale = "quasi-Poisson", True


class NegativeBinomial(Poisson):
    """Its variance is mu + mu² / `theta`."""

    title = "negative binomial"

    def __init__(self, theta: float = 1.0) -> None:
        self.theta = theta

    def terms(self, y: np.ndarray, eta: np.ndarray) -> Terms:
        mu, theta = np.exp(eta), self.theta
        loss = special.xlogy(y, y) - y * eta - (y + theta) * np.log1p((y - mu) / (mu + theta))
        return Terms((y - mu) * theta / (mu + theta), mu * theta / (mu + theta), loss)

    def of_theta(self, y: np.ndarray, eta: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each row's log-likelihood, with its slope and its curvature in the logarithm of theta."""
        mu, theta = np.exp(eta), self.theta
        counts, at = np.unique(y, return_inverse=True)  # the gamma functions are slow
        value = special.gammaln(y + theta) - special.gammaln(theta) - special.gammaln(y + 1)
        value += y * (eta - np.log(mu + theta)) - theta * np.log1p(mu / theta)
        slope = special.digamma(counts + theta)[at] - special.digamma(theta)
        slope += (mu - y) / (mu + theta) - np.log1p(mu / theta)
        bend = special.polygamma(1, counts + theta)[at] - special.polygamma(1, theta)
        bend += mu / (theta * (mu + theta)) - (mu - y) / (mu + theta) ** 2
        return value, theta * slope, -(theta**2) * bend - theta * slope


FAMILIES: dict[str, Family] = {
    "gaussian": Gaussian(),
    "binomial": Binomial(),
    "poisson": Poisson(),
    "quasipoisson": Quasipoisson(),
    "negative_binomial": NegativeBinomial(),
}
