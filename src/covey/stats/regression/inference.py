"""Intervals and tests from estimates and their covariance. Infinite degrees of freedom stand for
the normal distribution."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from covey.report.wording import p_value


@dataclass(frozen=True)
class Test:
    """A chi-squared test, or an F test if it has `df_residual`."""

    statistic: float
    df: int
    p: float
    df_residual: float | None = None

    @classmethod
    def chi_squared(cls, statistic: float, df: int) -> "Test":
        return cls(float(statistic), int(df), float(special.chdtrc(df, statistic)))

    def __str__(self) -> str:
        p = p_value(self.p)
        p = f"p < {p[1:]}" if p.startswith("<") else f"p = {p}"
        if self.df_residual is None:
            return f"chi-squared {self.statistic:.2f} on {self.df} df, {p}"
        return f"F {self.statistic:.2f} on {self.df} and {self.df_residual:.4g} df, {p}"


def critical(df: float | None = None, alpha: float = 0.05) -> float:
    """How many errors an interval reaches each way."""
    return -float(special.stdtrit(df, alpha / 2) if is_finite(df) else special.ndtri(alpha / 2))


def two_sided(z: float, df: float | None = None) -> float:
    return 2 * float(special.stdtr(df, -abs(z)) if is_finite(df) else special.ndtr(-abs(z)))


def is_finite(df: float | None) -> bool:
    return df is not None and math.isfinite(df)


def quadratic_form(values: np.ndarray, covariance: np.ndarray) -> tuple[float, int]:
    """The values' squared length in errors, and the rank of their covariance."""
    unit = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 1))
    sizes, axes = np.linalg.eigh(covariance / np.outer(unit, unit))
    kept = sizes > 1e-10
    return float(np.sum((values / unit @ axes[:, kept]) ** 2 / sizes[kept])), int(kept.sum())


def wald(values: np.ndarray, covariance: np.ndarray, df: float | None) -> Test:
    """That all the values are 0. There is no test where the covariance cannot tell."""
    count = len(values)
    if not np.isfinite(covariance).all():
        return Test(math.nan, count, math.nan)
    statistic, rank = quadratic_form(values, covariance)
    if rank < count:
        return Test(math.nan, count, math.nan)
    if not is_finite(df):
        return Test.chi_squared(statistic, count)
    return Test(statistic / count, count, float(special.fdtrc(count, df, statistic / count)), df)
