"""For a site's rehearsal: the sums that an analysis would ask for, about its first columns."""

from collections.abc import Callable, Iterator

import numpy as np

from covey.data import ClientData
from covey.data.remote import columns_of
from covey.stats import grid, linear, regression
from covey.stats.cohort import Cohort, census

_ROWS = 10**6  # stands for the rows of all sites, which a rehearsal cannot know


def trials(site: ClientData) -> Iterator[tuple[str, Callable[[], object]]]:
    types = columns_of(site.element_type).items()
    names = [n for n, t in types if t.shape == () and t.dtype.kind in "iuf" and "`" not in n]
    if not names:
        return
    first, last = f"`{names[0]}`", f"`{names[-1]}`"

    def step() -> None:
        cohort = Cohort(site, None, first, {"outcome": last})
        cohort.change(rows=_ROWS)
        for question in (census, regression.cells, regression.sums):
            cohort.ask(question)
        start = {"beta": np.zeros(2), "centre": np.zeros(2), "scale": np.ones(2)}
        cohort.ask(regression.terms, kind=linear.FAMILIES[0], robust=False, apart=False, **start)

    def curve() -> None:
        cohort = Cohort(site, None, "1", {"time": first, "outcome": f"{last} > 0"})
        cohort.change(rows=_ROWS)
        cohort.ask(grid.counts, times=[1, 10, 100, 1000])

    yield f"one step of covey glm or cox, as for {last} ~ {first}", step
    yield f"the counts of covey kaplan-meier, as if {first} were a time", curve
