"""How orders reach the sites, and their uploads the coordinator: over HTTPS, or through a
mailbox."""

import typing
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from covey.core.checks import require
from covey.core.representation.values import RuntimeValue
from covey.sites.fixed_point import Layout
from covey.sites.messages import Natural
from covey.sites.protocol import SiteStage

Reasons = dict[str, str | None]  # why each site has not answered; None if it was restarted


class Description(TypedDict):
    """What a site tells of its data."""

    type: str
    mark: str
    min_rows: Natural


class Interrupted(Exception):
    """Too few sites answered, or one left a cohort that was fixed."""

    def __init__(self, reasons: Reasons, cohort: Sequence[str]) -> None:
        self.reasons, self.cohort = reasons, cohort


class Gathering(typing.Protocol):
    """One order to some sites. Once they have answered, `cohort` has those that did, and `absent`
    why the others did not."""

    cohort: list[str]
    absent: Reasons

    def describe(self, least: int) -> dict[str, dict[str, Any]]:
        """Each site's `Description`."""

    def begin(self, least: int, own: Mapping[str, Any], broadcast: list[memoryview]) -> None:
        """Has the sites compute a stage."""

    def sums(self, layout: Layout) -> list[np.ndarray]: ...

    def clear(self, site: str, site_stage: SiteStage) -> RuntimeValue: ...


def require_https() -> None:
    for package in ("httpx", "starlette", "truststore", "uvicorn"):
        require(package, extra="sites")
