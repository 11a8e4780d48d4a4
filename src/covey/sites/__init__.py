"""Real sites: organisations that keep their data, and a coordinator that gets masked sums.

They meet in a mailbox, or over HTTPS with the extra `sites`. The names load on first use.
"""

from typing import TYPE_CHECKING

from covey.core.checks import lazy_names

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
_NAMES = {
    "covey.core.errors": ["Refusal", "SiteError"],
    ".audit.summary": ["read_audit"],
    ".coordinator": ["Sites", "connect"],
    ".keys": ["keygen"],
    ".ledger": ["read_ledger"],
    ".planned.running": ["run_study"],
    ".review.protocol": ["protocol_of"],
    ".review.rehearsal": ["rehearse"],
    ".site": ["run_site"],
    ".studies.making": ["change_study", "new_study"],
    ".studies.study": ["Study", "read_study"],
}
__getattr__, __dir__ = lazy_names(__name__, __all__, _NAMES)
