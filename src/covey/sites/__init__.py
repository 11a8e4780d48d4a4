"""Real sites: organisations that keep their data, and a coordinator that gets masked sums.

They meet in a mailbox, or over HTTPS with the extra `sites`. The names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covey.core.errors import Refusal, SiteError
    from covey.sites.audit.summary import read_audit
    from covey.sites.coordinator import Sites, connect
    from covey.sites.keys import keygen
    from covey.sites.ledger import read_ledger
    from covey.sites.planned.running import run_study
    from covey.sites.review.protocol import protocol_of
    from covey.sites.review.rehearsal import rehearse
    from covey.sites.site import run_site
    from covey.sites.studies.making import change_study, new_study
    from covey.sites.studies.study import Study, read_study

__all__ = [
    "Refusal",
    "SiteError",
    "Sites",
    "Study",
    "change_study",
    "connect",
    "keygen",
    "new_study",
    "protocol_of",
    "read_audit",
    "read_ledger",
    "read_study",
    "rehearse",
    "run_site",
    "run_study",
]
_MODULES = {
    **dict.fromkeys(["Refusal", "SiteError"], "core.errors"),
    **dict.fromkeys(["Sites", "connect"], "sites.coordinator"),
    **dict.fromkeys(["Study", "read_study"], "sites.studies.study"),
    **dict.fromkeys(["change_study", "new_study"], "sites.studies.making"),
    "run_study": "sites.planned.running",
    "keygen": "sites.keys",
    "read_audit": "sites.audit.summary",
    "read_ledger": "sites.ledger",
    "protocol_of": "sites.review.protocol",
    "rehearse": "sites.review.rehearsal",
    "run_site": "sites.site",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"covey.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
