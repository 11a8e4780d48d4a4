"""`run_site`: takes part in a study, over HTTPS or through a mailbox."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from covey import formats
from covey.core.checks import check_integer
from covey.core.errors import InputError, option, spelling_options
from covey.formats import PathLike
from covey.frame.options import FileOptions, with_keywords
from covey.sites import messages
from covey.sites.catalog import Catalog
from covey.sites.failures import LOG
from covey.sites.keys import Key
from covey.sites.ledger import copies_for
from covey.sites.state import State
from covey.sites.studies.program import Program
from covey.sites.studies.study import Study, read_study
from covey.sites.transport import require_https
from covey.sites.transport.mailbox.folder import Mailbox
from covey.sites.transport.mailbox.visits import Visit, Visitor
from covey.sites.work import SiteData, Work

_LIMIT = formats.Format(
    "covey site limit", 1, dict[str, int], cure="Delete it, and give --min-rows again."
)


@with_keywords
def run_site(
    study: PathLike,
    *,
    key: PathLike,
    data: SiteData,
    approve: str,
    mailbox: PathLike | None = None,
    once: bool = False,
    hold: bool = False,
    release: bool = False,
    decline: bool = False,
    state: PathLike | None = None,
    min_rows: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    unprotected: Sequence[str] = (),
    stop: threading.Event | None = None,
    form: FileOptions,
) -> Visit | None:
    """Answers the coordinator of the study whose digest is `approve`, until Ctrl-C or `stop`.

    `data` goes to the program's `load` as text, or as a list if it is several. Or else it is a
    table, or the tables of a plan's SQL, in files or a database, which the other keywords describe
    as for `read_table`. `state` is the folder for the audit log and the clients' state, by default
    NAME-state. `min_rows` may be stricter than the study's, and is remembered for that study.

    With a `mailbox` it dials nobody, and with `once` it makes one visit and says what it did. With
    `hold` it writes a page of what would leave, and sends nothing until it is run with `release`,
    or with `decline`.

    `epsilon` and `delta` (1e-5) are the privacy budget of each row, over all runs. They are
    remembered for the key, whatever the state folder. With a budget, the site refuses whatever uses
    its rows without noise, unless its name matches a pattern in `unprotected`.
    """
    approved = read_study(study).approved(approve)
    site_key, stop = approved.key_of(key, coordinator=False), stop or threading.Event()
    approved.require_running()
    choices = {"hold": hold, "release": release, "decline": decline}
    chosen = [name for name, is_chosen in choices.items() if is_chosen]
    if mailbox is None and (once or chosen):
        raise InputError(
            f"{option(chosen[0] if chosen else 'once')} is for a visit to a {option('mailbox')}."
        )
    if release and decline:
        raise InputError(f"Give either {option('release')} or {option('decline')}.")
    folder = state or f"{site_key.party.name}-state"
    with working(approved, site_key, data, folder, min_rows, form) as work:
        work.state.ledger.set_budget(epsilon, delta, unprotected)
        with _on_record(work, site_key):
            if mailbox is None:
                require_https()
                from covey.sites.transport.https.site import Site

                Site(work, site_key, stop).run()
                return None
            visitor = Visitor(work, site_key, Mailbox(mailbox))
            return (
                visitor.visit(**choices)
                if once or release or decline
                else visitor.watch(stop, hold)
            )


@contextlib.contextmanager
def _on_record(work: Work, key: Key) -> Iterator[None]:
    budget = work.state.ledger.balance()
    facts = {"study": work.catalog.study.digest, "software": messages.software(), **budget}
    work.state.audit("start", site=key.party.name, **facts)
    if budget:
        LOG.info("Epsilon spent: %(epsilon).4g of %(budget)g, at delta %(delta)g.", budget)
    try:
        yield
    finally:
        work.state.audit("stop")


@contextlib.contextmanager
def working(
    study: Study,
    key: Key,
    data: SiteData,
    state: PathLike,
    min_rows: int | None,
    form: FileOptions,
    *,
    rehearsing: bool = False,
) -> Iterator[Work]:
    if min_rows is not None:
        min_rows = check_integer(option("min_rows"), min_rows, study.rules.min_rows)
    copies = [] if rehearsing else copies_for(key)
    analysts_names = spelling_options(text="categorical", numbers="numeric")  # in its messages
    with analysts_names, State(state, key.party.name, copies) as folder, Program(study) as program:
        least = _remembered(folder, study, min_rows)
        if study.plan is None:
            yield Work(Catalog(study, program, least), key, folder, data, vars(form))
        else:
            from covey.sites.planned.catalog import PlanCatalog  # they load the statistics
            from covey.sites.planned.work import PlannedWork

            yield PlannedWork(PlanCatalog(study, program, least), key, folder, data, vars(form))


def _remembered(state: State, study: Study, min_rows: int | None) -> int:
    """The site's limit on small counts. One visit without the flag must not lift it."""
    path = state.folder_of(study.origin) / "limit.json"
    if min_rows is not None:
        _LIMIT.write(path, {"min_rows": min_rows})
    return _LIMIT.read(path)["min_rows"] if path.exists() else study.rules.min_rows
