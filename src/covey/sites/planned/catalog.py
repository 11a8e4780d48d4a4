"""What may run in a study with a plan. Each party works that out from its own copy of the plan.

The coordinator names a request by a hash of its settings, so no formula, condition or grid comes
from it. It adds only what it has learned from totals.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypedDict

from covey.core.errors import Refusal
from covey.data.digest import fingerprint
from covey.plans.methods import lines_for
from covey.plans.plan import AllowedRequest, Plan
from covey.queries import Request, View
from covey.sites.catalog import Catalog, Kind, Reference
from covey.sites.messages import parse, quoted

_NOT_PLANNED = ("client", "out", "csv", "min_rows")


def identity(request: Request) -> str:
    settings = {
        name: value for name, value in request.settings().items() if name not in request.learned
    }
    return fingerprint([request.name, settings])


class _Settings(TypedDict):
    """Of a request: the fingerprint of those that the plan gives, and the others."""

    planned: str
    learned: dict[str, Any]


class PlanCatalog(Catalog):
    @property
    def plan(self) -> Plan:
        assert self.study.plan
        return self.study.plan

    def uses(self, request: Request, views: Sequence[View]) -> list[tuple[str, AllowedRequest]]:
        """The analyses that may put this request to the rows after these views, each as often as it
        lists the request."""
        steps, uses = list(map(identity, views)), []
        for name, asked in self._asked.get(identity(request), ()):
            required, optional = (
                list(map(identity, each)) for each in (asked.views, asked.optional)
            )
            more = steps[len(required) :]
            if steps[: len(required)] == required and len(set(more) & set(optional)) == len(more):
                uses.append((name, asked))
        return uses

    def analyses_of(self, request: Request) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._asked.get(identity(request), ())))

    def reference(self, request: Request) -> Reference:
        if identity(request) not in self._requests:
            raise Refusal(
                f"The sites answer only the study's plan, which has no such {request.name}. Add "
                "the analysis to the plan, and amend the study with `covey study change --plan`."
            )
        learned = {
            name: value for name, value in request.settings().items() if name in request.learned
        }
        return Reference(
            request.name, json.dumps({"planned": identity(request), "learned": learned})
        )

    def require_open_questions(self, method: str, keywords: Mapping[str, Any]) -> None:
        refuse_unplanned(method, keywords)

    def _request(self, reference: Reference, kind: type[Kind]) -> Kind:
        named = parse(reference.settings, _Settings)
        request = self._requests.get(named["planned"])
        if not isinstance(request, kind) or not named["learned"].keys() <= set(request.learned):
            raise Refusal(
                f"The plan that this site approved has no such {quoted(reference.name)}. If the "
                "coordinator runs that plan, install the same version of covey everywhere."
            )
        return request.from_settings(request.settings() | named["learned"])

    @functools.cached_property
    def _asked(self) -> dict[str, list[tuple[str, AllowedRequest]]]:
        by_identity = defaultdict(list)
        for name in self.plan.analyses:
            for asked in self.plan.asked(name, self.policy.by_site):
                by_identity[identity(asked.request)].append((name, asked))
        return dict(by_identity)

    @functools.cached_property
    def _requests(self) -> dict[str, Request]:
        every = (asked for uses in self._asked.values() for _, asked in uses)
        requests = (
            each for asked in every for each in (asked.request, *asked.views, *asked.optional)
        )
        return {identity(request): request for request in requests}


def refuse_unplanned(method: str, keywords: Mapping[str, Any]) -> NoReturn:
    given = {name: value for name, value in keywords.items() if name not in _NOT_PLANNED}
    raise Refusal(
        "The sites answer only the study's plan, which `covey run` runs. To ask this too, add "
        "these lines to the plan, and amend the study with `covey study change "
        f"--plan`:\n\n{lines_for(method, given)}"
    )
