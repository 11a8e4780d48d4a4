"""What a number rests on. Each field is a sum over clients, so it can be masked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Count:
    """The `rows`, `people` and `sites` behind a number, or arrays of them for a table of numbers.
    Where no id is known, each row is a person."""

    rows: np.ndarray
    people: np.ndarray
    sites: np.ndarray

    def __getitem__(self, index: Any) -> "Count":
        return Count(self.rows[index], self.people[index], self.sites[index])

    @property
    def of_people(self) -> "Count":
        """For counts that say nothing of any site, such as those of bins of a score: only the
        number of people matters."""
        return Count(self.rows, self.people, np.zeros_like(self.sites))

    @classmethod
    def joined(cls, counts: Sequence["Count"], join: Callable[..., Any] = np.stack) -> "Count":
        """One table of them all, as `join` makes one array of several."""
        fields = ((count.rows, count.people, count.sites) for count in counts)
        return cls(*map(join, zip(*fields, strict=True)))

    def reshape(self, *shape: int) -> "Count":
        return Count(*(field.reshape(shape) for field in (self.rows, self.people, self.sites)))


@dataclass(frozen=True)
class Total:
    """A sum, its number of rows, and the `count` behind it. All reach an analysis as NaN where the
    policy withholds them."""

    value: np.ndarray
    rows: np.ndarray
    count: Count


@dataclass(frozen=True)
class Spread:
    """How a variable lies around its mean. The last axis has the values below it, and the others.

    `distance` and `squares` add up the rows' distances from the mean, and their squares. `roots`
    adds up the square root of each person's distance. `fourths` and `sixths` add up the second and
    the third power of each person's squares.
    """

    count: Count
    distance: np.ndarray
    squares: np.ndarray
    roots: np.ndarray
    fourths: np.ndarray
    sixths: np.ndarray

    def __getitem__(self, index: Any) -> "Spread":
        return Spread(**{name: field[index] for name, field in vars(self).items()})

    @property
    def effective_people(self) -> np.ndarray:
        """For each side, how many people carry its distance. It is k if k people lie equally far
        out, and less if some of them outweigh the rest."""
        return np.divide(
            self.roots**2, self.distance, out=np.zeros(self.roots.shape), where=self.distance > 0
        )

    @property
    def even_powers(self) -> list[np.ndarray]:
        """The `squares`, `fourths` and `sixths` of both sides together."""
        return [sums.sum(axis=-1) for sums in (self.squares, self.fourths, self.sixths)]

    @property
    def farthest(self) -> tuple[np.ndarray, np.ndarray]:
        """Of both sides together: how many people lie farthest out, and their share of the squares.
        This is exact if they lie equally far out, and far beyond the others."""
        squares, fourths, sixths = self.even_powers
        with np.errstate(all="ignore"):
            of_each = sixths / fourths
            people = fourths / of_each**2
            return people, people * of_each / squares

    @property
    def is_constant(self) -> np.ndarray:
        """For each side, whether all its values are equal."""
        return self.distance**2 >= self.count.rows * self.squares * (1 - 1e-9)

    @property
    def varies(self) -> np.ndarray:
        """Whether there are rows on both sides."""
        return np.asarray((self.count.rows > 0).all(axis=-1))

    @property
    def has_two_values(self) -> np.ndarray:
        """Whether each side has at most one value."""
        return np.asarray(self.is_constant.all(axis=-1))

    @property
    def others_are_equal(self) -> np.ndarray:
        """For each side, whether the other has several rows, and all of one value."""
        return (self.is_constant & (self.count.rows > 1))[..., ::-1]
