"""The coordinator's end of the protocol: who has been asked for what, and what has come back.

A reply tells a site what it owes now, whatever it sent. So messages may be lost or repeated, and
either side may be restarted.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from covey.core.errors import CoveyError, Refusal
from covey.core.representation.codec import Buffer
from covey.sites import messages
from covey.sites.keys import Key
from covey.sites.messages import EMPTY, Body, Header
from covey.sites.studies.study import Study

LOG = logging.getLogger("covey.sites")
RATE, BURST = 500, 2000  # a site's messages: in a second, and at once
_LOGGED = 20  # refusals in a second
_PATIENCE = 2.0  # seconds before it says who is not here. Of slow sites it speaks later.
Reply = tuple[Header, Body]


@dataclass
class Step:
    """Asks each of `sites` for some chunks. `take(site, index, bytes, is the last)` gets each once,
    in order, and may refuse it. `instruction(site)` says what to send."""

    request: str
    name: str
    sites: Sequence[str]
    instruction: Callable[[str], Body]
    take: Callable[[str, int, Buffer, bool], None]
    broadcast: Sequence[Body] = ()
    done: set[str] = field(default_factory=set)
    declined: dict[str, str | None] = field(default_factory=dict)  # None if it was restarted
    told: set[str] = field(default_factory=set)
    chunks: dict[str, int] = field(default_factory=dict)
    progress: float = field(default_factory=time.monotonic)

    def awaits(self, site: str) -> bool:
        return site in self.sites and site not in self.done and site not in self.declined


class Bucket:
    """Lets so many things happen in a second."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst, self._left, self._time = rate, burst, burst, time.monotonic()

    def take(self) -> bool:
        now, then = time.monotonic(), self._time
        self._left, self._time = min(self._left + (now - then) * self._rate, self._burst), now
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


class Exchange:
    """The user's thread calls `collect`, and the server's calls the others."""

    def __init__(self, study: Study, key: Key, deadline: float) -> None:
        self.study, self.key, self.deadline = study, key, deadline
        self.wake: Callable[[], None] = lambda: None  # tells the server that there is a new step
        self._session = secrets.token_hex(16)
        self._counts = dict.fromkeys(study.sites, 0)
        self._rates = {site: Bucket(RATE, BURST) for site in study.sites}
        self._log_rate, self._said = Bucket(_LOGGED, _LOGGED), ""
        self._turned_away: dict[str, str] = {}
        self._gone: set[str] = set()  # those that missed a deadline, and have not called since
        self.software: dict[str, str] = {}  # what each site that has called runs
        self._step: Step | None = None
        self._changed = threading.Condition()

    def collect(self, step: Step, least: int) -> dict[str, str | None]:
        """Waits until all have answered, the deadline has passed, or fewer than `least` are left.
        Returns why each of the others has not answered, as far as it is to blame. A site that is
        gone is waited for only if it is needed."""
        due, shown = time.monotonic() + 3 * _PATIENCE, None
        with self._changed:
            self._step = step
            self.wake()
            try:
                while waiting := [site for site in step.sites if step.awaits(site)]:
                    if len(waiting) + len(step.done) < least:
                        return step.declined
                    if (now := time.monotonic()) > step.progress + self.deadline:
                        self._gone.update(waiting)
                        break
                    if len(step.done) >= least and self._gone.issuperset(waiting):
                        break
                    away = [site for site in waiting if site not in step.told]
                    if now > due - _PATIENCE * (2 if away else 0) and shown != (waiting, away):
                        shown, due = (waiting, away), now + 4 * _PATIENCE
                        self._show(step, waiting)
                    self._changed.wait(0.1)
            finally:
                self._step = None
        return step.declined | {site: self._why_absent(step, site) for site in waiting}

    def _why_absent(self, step: Step, site: str) -> str:
        if site in self._turned_away:
            return f"It was not admitted. {self._turned_away[site]}"
        what = "finished" if site in step.told else "called"
        return f"It had not {what} by the deadline of {self.deadline:g} s."

    def _show(self, step: Step, waiting: list[str]) -> None:
        there = [site for site in step.sites if site in step.told]
        busy = [site for site in waiting if site in there]
        away = [site for site in waiting if site not in there]
        lists = {"Here": there, "Still working": busy, "Not here": away}
        shown = " ".join(f"{what}: {', '.join(sites)}." for what, sites in lists.items() if sites)
        LOG.warning("Waiting for the sites. %s", shown)

    def admit(self, start: bytes) -> tuple[Header, Reply | None]:
        """Checks a message before its body is read. If it gives a reply, that is the end of it."""
        try:
            header = messages.opened(start, self.study.sites)
        except messages.OtherVersion as error:
            self._turned_away[error.sender] = str(error)
            raise
        site = header.sender
        if header.study != self.study.digest:
            why = f"{site} has approved another study: the program, rules or roster differ."
            self._turned_away[site] = why
            self.refused(why, again=False)
            return header, self._reply(header, "refused", Body.json(why))
        if header.session != self._session or header.count <= self._counts[site]:
            if header.session == self._session:
                self.refused(f"It is a replay of an earlier message from {site}.")
            elif header.session:
                self.refused(f"{site} wrote it for an earlier session.", logging.INFO)
            return header, self._reply(header, "again", count=self._counts[site])
        self._counts[site] = header.count
        self._turned_away.pop(site, None)
        self._gone.discard(site)
        self._note_software(site, messages.printable(header.software))
        if not self._rates[site].take():
            self.refused(f"{site} sends more than {RATE} messages a second.", again=False)
            return header, self._reply(header, "slower")
        return header, None

    def _note_software(self, site: str, software: str) -> None:
        if self.software.get(site) == software:
            return
        self.software[site] = software
        if software == messages.software():
            LOG.info("%s runs %s.", site, software)
        else:
            LOG.warning("%s runs %s, and the coordinator %s.", site, software, messages.software())

    def refused(self, why: str, level: int = logging.WARNING, again: bool = True) -> None:
        if (again or why != self._said) and self._log_rate.take():
            self._said = why
            LOG.log(level, "Refused a message. %s", why)

    def receive(self, header: Header, body: Buffer) -> Reply | None:
        """Takes an admitted message. Returns None if the reply is whatever the site owes next."""
        site = header.sender
        with self._changed:
            step = self._step
            if not (step and step.request == header.request and step.awaits(site)):
                return None
            if header.kind == "fetch" and header.index < len(step.broadcast):
                return self._reply(header, "chunk", step.broadcast[header.index])
            expected = step.name, step.chunks.get(site, 0)
            try:
                if header.kind == "decline":
                    reason = messages.parse(body, str | None)
                    step.declined[site] = reason and messages.printable(reason)
                elif header.kind == "answer" and (header.step, header.index) == expected:
                    step.take(site, header.index, body, header.last)
                    step.chunks[site] = header.index + 1
                    if not header.last:
                        step.progress = time.monotonic()
                        return self._reply(header, "more")
                    step.done.add(site)
            except CoveyError as error:
                self.refused(f"From {site}: {error}")
                step.declined[site] = f"Its answer was refused: {error}"
            self._changed.notify()
        return None

    def instruction(self, header: Header) -> Reply | None:
        """What a site owes, if anything."""
        with self._changed:
            step, site = self._step, header.sender
            if not (step and step.awaits(site)):
                return None
            step.told.add(site)
            where = {"request": step.request, "step": step.name, "index": step.chunks.get(site, 0)}
            kind = "order" if step.name == "order" else "upload"
            return self._reply(header, kind, step.instruction(site), **where)

    def nothing(self, header: Header) -> Reply:
        return self._reply(header, "wait")

    def _reply(self, to: Header, kind: str, body: Body = EMPTY, **fields: object) -> Reply:
        if body.size > messages.CHUNK:
            raise Refusal("The order is over 4 MiB, which is the limit.")
        own = self.study.digest, self.key.party.name, self._session, to.nonce
        return Header(kind, *own, **fields), body  # type: ignore[arg-type]
