"""How to ask clients for a total, and the policy that decides what may be shown.

A `Query` says what each client adds to a total. An analysis is an `async` function that awaits
totals, and never knows whether its clients are simulated, connected, or will answer next week.
`run` drives it; nothing here uses `asyncio`.

>>> from dataclasses import dataclass
>>> from covey.data import read_table
>>> @dataclass(frozen=True)
... class Sum(Query):
...     column: str
...     def measure(self, rows):
...         return rows.total(rows.columns[self.column])
>>> clients = read_table({"site": ["a", "a", "b"], "age": [61, 45, 50]}, client="site")
>>> float(run(Sum("age").ask(clients)).value)
156.0
"""

from covey.data.requests import Request, Routine, View, ViewSpec
from covey.queries import keyed
from covey.queries.counts import Count, Spread, Total
from covey.queries.driver import explain, recorded, run, together
from covey.queries.journal import Journal
from covey.queries.keyed import aggregate_by_key
from covey.queries.policy import OPEN, Policy, policy_of, with_policy
from covey.queries.query import Query, Question
from covey.queries.rounds import MOST_NUMBERS, check_size
from covey.queries.rows import ID_PREFIX, PERSON_PREFIX, Rows, sum_by

__all__ = [
    "ID_PREFIX",
    "MOST_NUMBERS",
    "OPEN",
    "PERSON_PREFIX",
    "Count",
    "Journal",
    "Policy",
    "Query",
    "Question",
    "Request",
    "Routine",
    "Rows",
    "Spread",
    "Total",
    "View",
    "ViewSpec",
    "aggregate_by_key",
    "check_size",
    "explain",
    "keyed",
    "policy_of",
    "recorded",
    "run",
    "sum_by",
    "together",
    "with_policy",
]
