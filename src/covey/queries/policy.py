"""The one owner of what may be shown. No analysis has a rule of its own.

`make rules` switches off each method here in turn, and checks that some test then fails.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.core.checks import check_integer
from covey.core.errors import Refusal, option
from covey.data import ClientData
from covey.queries.counts import Count, Spread, Total

FEWEST_SITES = 3  # of two, each could subtract its own part from the total


@dataclass(frozen=True)
class Policy:
    """Nothing is shown that rests on fewer than `min_rows` people, or, unless results `by_site`
    are allowed, on fewer than three sites. `clear` names the kinds of upload that need no masks."""

    min_rows: int = 5
    by_site: bool = False
    clear: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        """Whether anything may be shown, as in a simulation without `min_rows`."""
        return self.min_rows == 0

    @property
    def least(self) -> int:
        """The fewest people in a cell that is not empty."""
        return max(self.min_rows, 1)

    @property
    def min_sites(self) -> int:
        return 1 if self.by_site else FEWEST_SITES

    @property
    def limits(self) -> str:
        """What is too little, in words."""
        people = f"fewer than {self.min_rows} people"
        sites = f"fewer than {FEWEST_SITES} sites"
        if self.by_site:
            return people
        return f"{people} or {sites}" if self.min_rows > 1 else sites

    def at_least(self, other: "Policy") -> "Policy":
        """The policy that allows only what both do."""
        if self.is_open or other.is_open:
            return other if self.is_open else self
        clear = tuple(kind for kind in self.clear if kind in other.clear)
        return Policy(max(self.min_rows, other.min_rows), self.by_site and other.by_site, clear)

    def few_people(self, people: Any) -> np.ndarray:
        """Where a number of people is above 0 and too small to show."""
        return np.logical_and(people > 0, people < self.min_rows)

    def few_sites(self, sites: Any) -> np.ndarray:
        return np.logical_and(sites > 0, sites < self.min_sites)

    def withholds(self, count: Count) -> np.ndarray:
        """Where a number rests on too little, or its count is withheld already. That a cell is
        empty may be shown."""
        return self.few_people(count.people) | self.few_sites(count.sites) | np.isnan(count.people)

    def withholds_cells(self, table: Count, also: Any = False) -> np.ndarray:
        """Like `withholds`, for a list or table whose sums along each axis are known. Wherever
        subtraction would give away such a cell, or one that is `also` withheld, the next smallest
        is withheld too."""
        hidden = np.atleast_2d(self.withholds(table) | also)
        people = np.atleast_2d(table.people)
        lines = list(zip(people, hidden, strict=True))
        if table.people.ndim > 1:
            lines += zip(people.T, hidden.T, strict=True)
        changed = True
        while changed:
            changed = False
            for counts, marks in lines:
                exposed = marks.sum() == 1 or self.few_people(counts[marks].sum())
                others = np.flatnonzero(~marks & (counts > 0))
                if exposed and len(others):
                    marks[others[counts[others].argmin()]] = True
                    changed = True
        return hidden.reshape(table.people.shape)

    def sets_apart(self, spread: Spread) -> np.ndarray:
        """For each side of a mean, whether a few people lie there and all others have one value.
        The mean then shows those few, as that of a column of 0 and 1 shows a count."""
        return self.few_people(spread.count.people) & spread.others_are_equal

    def outweigh(self, spread: Spread) -> np.ndarray:
        """For each side of a mean, whether a few people far out outweigh the rest."""
        people = spread.count.people.sum(axis=-1, keepdims=True)
        return (spread.distance > 0) & self._are_few_among(spread.effective_people, people)

    def dominate(self, spread: Spread) -> np.ndarray:
        """Whether a variance would give the values of a few outliers, such as a -999 among blood
        pressures: they hold 85% of it, and lie six of the others' standard deviations out. In a
        sample too small for that, one person holds nearly as much as anyone can."""
        people, (few, share) = spread.count.people.sum(axis=-1), spread.farthest
        squares, fourths, sixths = spread.even_powers
        with np.errstate(all="ignore"):
            are_far = share / few > 36 * (1 - share) / (people - few)
            highest = ((people - 1) ** 2 + 1 / (people - 1)) / people**2
            is_alone = fourths / squares**2 > 0.97 * highest
        are_few = self._are_few_among(few, people)
        cannot_tell = ~np.isfinite(sixths) | (sixths < 1e-280)  # a scale that floats do not hold
        return ((are_few & are_far & (share > 0.85)) | is_alone | cannot_tell) & (self.min_rows > 1)

    def _are_few_among(self, effective: np.ndarray, people: np.ndarray) -> np.ndarray:
        """A small sample has few people on each side anyway, so its limit is lower."""
        return effective < np.minimum(self.min_rows - 0.5, people / 6)

    def stands_for_sites(self, spread: Spread) -> np.ndarray:
        """For each side of a mean, whether enough people lie there but at only one or two sites,
        and all others have one value. The variable's quantiles are then those sites' too."""
        of_few_sites = self.few_sites(spread.count.sites) & ~self.few_people(spread.count.people)
        return of_few_sites & spread.others_are_equal

    def withholds_spread(self, spread: Spread) -> np.ndarray:
        """Where a variable rests on too few people or sites in effect, however many rows it has."""
        too_little = self.sets_apart(spread) | self.outweigh(spread) | self.stands_for_sites(spread)
        return spread.varies & (too_little.any(axis=-1) | self.dominate(spread))

    def is_local(self, outcomes: Count, elsewhere: np.ndarray) -> np.ndarray:
        """For each of two `outcomes` along the last axis, whether only one or two sites have it,
        and not by chance: that all its people miss the rows `elsewhere` has a chance below 0.5%. A
        0 by chance is a part of the total like any other, which no other site can know."""
        share_elsewhere = elsewhere / np.maximum(outcomes.rows.sum(axis=-1, keepdims=True), 1)
        return self.few_sites(outcomes.sites) & ((1 - share_elsewhere) ** outcomes.people < 0.005)

    def withholds_direction(self, people: Any, share: Any) -> np.ndarray:
        """Where a combination of a model's columns picks out a few `people`, who hold this `share`
        of its sum of squares."""
        return self.few_people(people) & (share > 0.98)

    def withholds_weights(self, total: Any, squares: Any, people: Any) -> np.ndarray:
        """Where a few people hold most of the weight, by Kish's effective sample size. `total` and
        `squares` add up each person's weight, and its square."""
        limit = np.minimum(self.min_rows - 0.5, np.divide(people, 2))
        return np.square(total) < limit * squares

    def withholds_sum(self, sizes: Spread) -> np.ndarray:
        """Given how `sizes` such as times at risk lie around 0, where a few outliers make up most
        of their sum."""
        sums = (field.sum(axis=-1) for field in (sizes.distance, sizes.squares, sizes.count.people))
        return self.withholds_weights(*sums) & self.dominate(sizes)

    def withholds_rank(self, at_most: Any, at_least: Any) -> np.ndarray:
        """Where a quantile or an extreme is too near the end, given how many people have a value of
        `at_most` that, and of `at_least` that."""
        return np.minimum(at_most, at_least) < self.min_rows

    def withholds_model(self, terms: int, people: Any) -> bool:
        """Whether so many estimates would say too much of so few people."""
        return self.min_rows > 1 and bool(terms * self.min_rows > people)

    def least_rows(self, count: Count) -> int:
        """The fewest rows in a cell whose people are not counted, given the `count` of all."""
        return self.least * math.ceil(max(int(count.rows), 1) / max(int(count.people), 1))

    def few_rows(self, rows: Any, count: Count) -> np.ndarray:
        """Like `few_people`, for a cell whose people are not counted."""
        return np.logical_and(rows > 0, rows < self.least_rows(count)) & (self.min_rows > 1)

    def covering(self, shown: Mapping[str, Any], total: Any) -> list[str]:
        """Of sites whose counts would be `shown` beside their `total`, the smallest ones that must
        be withheld, or subtraction would give a small count of the sites that are not shown."""
        rest, hidden = np.asarray(total) - sum(map(np.asarray, shown.values())), []
        for name in sorted(shown, key=lambda name: np.sum(shown[name])):
            if not self.few_people(rest).any():
                break
            rest = rest + shown[name]
            hidden.append(name)
        return hidden

    def withholds_share(self, part: Any, rest: Any) -> np.ndarray:
        """Where a share, such as an accuracy, would show a few people: in its `part`, or in the
        `rest`."""
        return self.few_people(part) | self.few_people(rest)

    def withholds_moments(self, values: Count) -> np.ndarray:
        """Given the count of each value along the first axis, where a few people have one of at
        most three. The size, the mean and the variance are three equations for their counts."""
        is_solvable = np.count_nonzero(values.rows, axis=0) <= 3
        return is_solvable & self.few_people(values.people).any(axis=0)

    def require_unnoticed(self, people: Any, what: str, cure: str) -> None:
        """Refuses what changes the rows of a few `people`."""
        if self.few_people(people).any():
            raise Refusal(
                f"{what} sets fewer than {self.min_rows} people apart, whose values a comparison "
                f"with all rows would show. {cure}"
            )

    def require_for_clear(self, people: int) -> None:
        """At a site: refuses an upload without masks that rests on a few people."""
        if self.few_people(people):
            raise Refusal("An update in the clear must rest on as many people as any other result.")

    def hides_ids(self) -> bool:
        """Whether columns of ids are kept from every query."""
        return not self.is_open

    def released(self, total: Total) -> Total:
        """The total, with NaN for what is withheld. A total by groups is taken to have a known sum
        over all groups."""
        count = total.count
        hidden = self.withholds_cells(count) if count.rows.ndim else self.withholds(count)
        further_axes = tuple(range(hidden.ndim, total.value.ndim))
        value = np.where(np.expand_dims(hidden, further_axes), np.nan, total.value)
        shown = Count(*(np.where(hidden, np.nan, field) for field in vars(count).values()))
        return Total(value, np.where(hidden, np.nan, total.rows), shown)

    def require(self, count: Count, what: str, cure: str) -> None:
        """Refuses what rests on too little, without saying on how little."""
        if np.isnan(count.people).any():
            raise Refusal(f"{what} rests on {self.limits}. {cure}")
        if self.few_people(count.people).any():
            raise Refusal(f"{what} rests on fewer than {self.min_rows} people. {cure}")
        if self.few_sites(count.sites).any():
            raise Refusal(
                f"{what} rests on fewer than {FEWEST_SITES} sites, and so gives results by site. "
                f"{cure} Or make the study with --by-site."
            )

    def require_by_site(self, what: str) -> None:
        if not self.by_site:
            raise Refusal(f"{what} gives results by site. Make the study with --by-site.")

    def allows_clear(self, kind: str) -> bool:
        """Whether uploads of this kind may go without masks."""
        return self.is_open or kind in self.clear


OPEN = Policy(min_rows=0, by_site=True)


def policy_of(clients: ClientData) -> Policy:
    """The policy that these clients hold: at real sites, with the strictest site's limit."""
    return clients._policy or OPEN


def with_policy(clients: ClientData, policy: Policy) -> ClientData:
    """The same clients, answering as sites with this policy would. A policy that they hold already
    can only be made stricter."""
    check_integer(option("min_rows"), policy.min_rows)
    restricted = copy.copy(clients)
    restricted._policy = policy.at_least(policy_of(clients))
    return restricted
