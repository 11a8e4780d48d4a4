"""Real sites: organisations that keep their data, and a coordinator that gets masked sums.

Running either needs the extra `sites`. The names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from covey.core.checks import require

if TYPE_CHECKING:
    from covey.core.errors import Refusal, SiteError
    from covey.sites.audit.summary import read_audit
    from covey.sites.coordinator import Sites, connect
    from covey.sites.keys import keygen
    from covey.sites.ledger import read_ledger
    from covey.sites.rehearsal import rehearse
    from covey.sites.site import run_site
    from covey.sites.study import Study, change_study, new_study, read_study

__all__ = [
    "Refusal",
    "SiteError",
    "Sites",
    "Study",
    "change_study",
    "connect",
    "keygen",
    "new_study",
    "read_audit",
    "read_ledger",
    "read_study",
    "rehearse",
    "run_site",
]
_MODULES = {
    **dict.fromkeys(["Refusal", "SiteError"], "core.errors"),
    **dict.fromkeys(["Sites", "connect"], "sites.coordinator"),
    **dict.fromkeys(["Study", "change_study", "new_study", "read_study"], "sites.study"),
    "keygen": "sites.keys",
    "read_audit": "sites.audit.summary",
    "read_ledger": "sites.ledger",
    "rehearse": "sites.rehearsal",
    "run_site": "sites.site",
}
_PACKAGES = {
    **dict.fromkeys(["Sites", "connect"], ("starlette", "uvicorn")),
    "rehearse": ("httpx", "starlette", "truststore", "uvicorn"),
    "run_site": ("httpx", "truststore"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for package in _PACKAGES.get(name, ()):
        require(package, extra="sites")
    return getattr(importlib.import_module(f"covey.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
