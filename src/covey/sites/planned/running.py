"""`run_study`: runs a study's plan at its sites, as far as their answers allow."""

import contextlib
import time
from pathlib import Path
from typing import Any

from covey.core.errors import InputError, option
from covey.data import digest
from covey.formats import PathLike
from covey.plans.results import read_finished, write_finished
from covey.plans.running import PlanRun, Progress
from covey.queries import Journal
from covey.sites.coordinator import Sites, connect, state_folder
from covey.sites.keys import Key
from covey.sites.planned.catalog import PlanCatalog
from covey.sites.runtime import TooFewSites
from covey.sites.studies.program import Program
from covey.sites.studies.study import Study, read_study
from covey.sites.transport.mailbox.folder import Mailbox
from covey.sites.transport.mailbox.rounds import PAUSE, Rounds
from covey.sites.transport.mailbox.runtime import MailboxRuntime, Waiting

_LONGEST_WAIT = 60.0  # seconds. A damaged file may be replaced by one of the same size.


def run_study(
    study: PathLike,
    *,
    key: PathLike,
    mailbox: PathLike | None = None,
    out: PathLike | None = None,
    wait: bool = False,
    state: PathLike | None = None,
    deadline: float = 60,
    listen: str | None = None,
    certificate: PathLike | None = None,
) -> Progress:
    """Runs the plan of a study, and writes each result and report.html in the folder `out`.

    With a `mailbox` it reads the sites' replies, posts the next round and returns, unless it is to
    `wait` until all is done. Without one it listens at the study's address, and the last three
    keywords are those of `connect`. Run it again to go on. `state` is the private folder of its
    journal, by default NAME-state beside the `key`.
    """
    approved = read_study(study)
    if approved.plan is None:
        raise InputError(
            f"The study has no plan. `covey study new {option('plan')}` makes a study with one."
        )
    hub = approved.key_of(key, coordinator=True)
    with state_folder(approved, hub, state) as folder:
        while True:
            box = None if mailbox is None else Mailbox(mailbox)
            sizes = box.sizes() if box and wait else {}
            finished = _Finished(approved, folder)
            plan_run = PlanRun(approved.plan, out, finished.results(), approved.settings["removed"])
            if box is None:
                connection = {
                    "key": key,
                    "deadline": deadline,
                    "listen": listen,
                    "certificate": certificate,
                }
                progress = _over_https(approved, plan_run, folder, connection)
            else:
                progress = _by_mailbox(approved, hub, plan_run, folder, box)
            finished.keep(progress.analyses)
            if progress.done or not wait:
                return progress
            time.sleep(PAUSE)
            if box and progress.waiting_for:
                box.wait_for_change(sizes, PAUSE, _LONGEST_WAIT)


def _by_mailbox(
    study: Study, key: Key, plan_run: PlanRun, folder: Path, mailbox: Mailbox
) -> Progress:
    """Each analysis is replayed from the journal until it needs an answer that is not there. What
    they all need is the next round."""
    rounds = Rounds(study, key, mailbox, folder)
    if plan_run.unfinished:
        rounds.collect()
    if rounds.descriptions:
        with Program(study) as program:
            catalog = PlanCatalog(study, program)
            for name in plan_run.unfinished:
                runtime = MailboxRuntime(catalog, rounds, plan_run.plan.digest_of(name))
                with contextlib.suppress(Waiting), runtime.replaying():
                    plan_run.run(Sites(runtime, study.sites), [name])  # type: ignore[arg-type]
        rounds.post()
    waiting = rounds.waiting_for if plan_run.unfinished else []
    declined = {site: why for site, why in rounds.declined.items() if site in waiting}
    notes = [
        *rounds.notes,
        *(rounds.missing() if waiting else []),
        *_how_to_go_on(study, declined, rounds.is_overdue),
    ]
    return plan_run.progress(
        rounds=rounds.finished, waiting_for=waiting, declined=declined, notes=notes
    )


def _over_https(
    study: Study, plan_run: PlanRun, folder: Path, connection: dict[str, Any]
) -> Progress:
    if not plan_run.unfinished:
        return plan_run.progress()
    with connect(study.path, **connection) as sites:
        try:
            snapshots = digest.of_json(sorted(sites._marks().items()))[:16]
            plan_run.run(
                sites._present(), plan_run.unfinished, Journal(folder / f"questions-{snapshots}")
            )
        except TooFewSites as error:
            reasons = {site: str(why) for site, why in error.reasons.items()}
            return plan_run.progress(
                rounds=sites._link.requests,
                waiting_for=list(reasons),
                notes=_how_to_go_on(study, reasons, True),
            )
        return plan_run.progress(rounds=sites._link.requests)


def _how_to_go_on(study: Study, reasons: dict[str, str], some_are_late: bool) -> list[str]:
    if not reasons and not some_are_late:
        return []
    name = next(iter(reasons), "NAME")
    return [
        *(f"{site}: {why}" for site, why in reasons.items()),
        "The study goes on once each has answered. To go on without one, amend it: covey study "
        f"change {study.path} --key KEY --remove {name}. The others must approve that, and at "
        "least three remain.",
    ]


class _Finished:
    """The results that need no more answers, under the digests of their analyses."""

    def __init__(self, study: Study, folder: Path) -> None:
        assert study.plan
        self._paths = {
            name: folder / f"finished-{study.plan.digest_of(name)}.json"
            for name in study.plan.analyses
        }

    def results(self) -> dict[str, Any]:
        return {name: read_finished(path) for name, path in self._paths.items() if path.exists()}

    def keep(self, results: dict[str, Any]) -> None:
        for name, result in results.items():
            if not self._paths[name].exists():
                write_finished(self._paths[name], result, private=True)
