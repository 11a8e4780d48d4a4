"""The sums that an analysis asks the clients for."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import covey
from covey import CLIENTS, Dataset, FederatedType, SequenceType, Type
from covey.analytics.query import apply
from covey.core.values import type_of
from covey.data import ClientData
from covey.data.built_ins import Measure, question
from covey.data.remote import RemoteClients
from covey.stats.design import Design

Build = Callable[..., Measure]


class Total(NamedTuple):
    """`ask(clients, design's JSON, **keywords)` gives the sums, which `what` describes."""

    what: str
    ask: Callable[..., Any]


def total(name: str, what: str, additive: bool = True) -> Callable[[Build], Total]:
    """Like `built_ins.summed`, for `build(design, **keywords)`.

    Where the site is a variable, the totals are results by site. The computation then releases a
    constant for each, so that a site refuses it unless the study allows such results.
    """

    def register(build: Build) -> Total:
        def computation(element: Type, design: dict[str, Any], keywords: dict[str, Any]) -> Any:
            made = Design(element, **design)
            measure = np.errstate(all="ignore")(build(made, **keywords))
            gives = type_of(measure(Dataset.from_elements([], element)))
            apart = made.by_site or not additive or keywords.get("apart")

            def whole(data: Any) -> Any:
                found = apply(name, measure, gives, data, additive=not apart)
                released = apply("took_part", lambda _: True, "bool", found) if made.by_site else ()
                return covey.federated_sum(found), released

            whole.__name__ = name
            return covey.federated_computation(whole, FederatedType(SequenceType(element), CLIENTS))

        @question(f"stats.{name}")
        def at_sites(*, element: str, design: dict[str, Any], **keywords: Any) -> Any:
            return computation(covey.to_type(element), design, keywords)

        @functools.wraps(build)
        def ask(clients: ClientData, design: dict[str, Any], **keywords: Any) -> Any:
            if isinstance(clients, RemoteClients):
                plain = json.loads(json.dumps(keywords, default=lambda array: array.tolist()))
                asked = at_sites(element=str(clients.element_type), design=design, **plain)
            else:
                asked = computation(clients.element_type, design, keywords)
            return asked(clients.datasets())[0]

        return Total(what, ask)

    return register


def maskable(*sums: Any) -> tuple[np.ndarray, ...]:
    """Only finite numbers can be masked. The first entry counts the clients that had others."""
    arrays = [np.asarray(each, np.float64) for each in sums]
    finite = all(np.abs(each).max(initial=0) < 1e300 for each in arrays)
    return np.asarray(not finite, np.int64), *(a if finite else np.zeros_like(a) for a in arrays)
