"""A site's visit to a mailbox: it answers the latest order, and leaves its key for the next.

A reply is whole in the state folder, and the key that masked it is erased, before any of it leaves.
So whenever the site is killed, it either sends that same reply or has sent none.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from covey.core.errors import CoveyError, Refusal, option, warn
from covey.formats import Format, files
from covey.report import Block, Paragraph, Result, save
from covey.sites.failures import LOG, declined, kind_of_failure
from covey.sites.keys import Key
from covey.sites.masks import Masks, check_cohort
from covey.sites.transport.mailbox import letters
from covey.sites.transport.mailbox.answers import Answers
from covey.sites.transport.mailbox.envelopes import NotForUs
from covey.sites.transport.mailbox.folder import Mailbox
from covey.sites.transport.mailbox.letters import Letter, Order, Post, Reply
from covey.sites.work import Work

_PAUSE = 1.0  # seconds between two looks at the mailbox
_BY_STAFF = "Its staff have declined this round."


class _State(msgspec.Struct):
    """For the study with this `digest`: the `private` key for the next round, and the site's reply
    to the last `round`, which is the file `letter`. That may be `held`. Its uploads' `records` are
    not yet in the audit log. `declined` is the last round that it has declined, with the
    `reason`."""

    digest: str
    private: bytes
    round: int = -1
    letter: str = ""
    held: bool = False
    records: list[dict[str, Any]] = []
    declined: int = -1
    reason: str = ""


_STATE = Format("covey mailbox key", 1, _State, cure="Delete it, and the site makes a new key.")


@dataclass
class Visit(Result):
    """What a visit did for a `round`, of which the first visit's is 0. `sent` is the file that it
    left in the mailbox, and `held` the page of what waits for the staff."""

    round: int
    message: str
    sent: str | None = None
    held: str | None = None
    notes: list[str] = field(default_factory=list)

    def blocks(self) -> list[Block]:
        return [*(Paragraph(note, "warning") for note in self.notes), Paragraph(self.message)]


class Visitor:
    def __init__(self, work: Work, key: Key, mailbox: Mailbox) -> None:
        self._work, self._key, self._study = work, key, work.catalog.study
        self._post = Post(self._study, key, mailbox)
        self._folder = work.state.folder_of(self._study.origin)
        self._path, self._page = self._folder / "mailbox.json", self._folder / "held.html"
        self._state = _STATE.read(self._path) if self._path.exists() else _State("", b"")
        if self._state.digest != self._study.digest:
            self._state = _State(self._study.digest, _new_key())

    def watch(self, stop: threading.Event, hold: bool) -> Visit:
        """Visits until it is stopped, or has something for the staff to look at."""
        said: set[str] = set()
        visit = Visit(0, "The site was stopped.")
        while not stop.is_set() and not visit.held:
            self._study.require_running()
            pause = _PAUSE
            try:
                visit = self.visit(hold=hold)
                news = [*visit.notes, visit.message]
            except (CoveyError, OSError) as error:
                news, pause = [str(error)], 60 * _PAUSE
            for line in (line for line in news if line not in said):
                LOG.info(line)
            said = set(news)
            stop.wait(0 if visit.held else pause)
        return visit

    def visit(self, hold: bool = False, release: bool = False, decline: bool = False) -> Visit:
        self._post.notes.clear()
        orders = self._post.letters([self._study.coordinator.name], max(self._state.round, 0) + 1)
        due = orders[-1].round if orders else max(self._state.round, 0)
        if decline:
            return self._decline_by_staff(due)
        has_declined = self._state.declined == due and self._state.reason == _BY_STAFF
        if has_declined and not release:
            return self._visit(
                due, f"This site has declined round {due}. {option('release')} takes that back."
            )
        if due > self._state.round:
            hold = hold or (release and not has_declined)  # nobody has seen this round yet
            try:
                self._reply(due, [order for order in orders if order.round == due], hold)
            except _NoOrder:
                return self._visit(
                    due, f"The order for round {due} cannot be read yet. Nothing was sent."
                )
            except Exception as error:
                self._decline(due, declined(self._work.state, "", error), kind_of_failure(error))
                raise
        elif release:
            self._state.held = False
        if self._state.held:
            message = (
                f"Nothing was sent. Look at {self._page}, and then give {option('release')} or "
                f"{option('decline')}."
            )
            return self._visit(due, message, held=str(self._page))
        return self._send()

    def _reply(self, round_: int, orders: list[Letter], hold: bool) -> None:
        """To the order, or else with only a new key, which lets the coordinator start the round
        again."""
        work, private = self._work, X25519PrivateKey.from_private_bytes(self._state.private)
        masks = Masks(self._study, self._key, letters.OFFER, private)
        opened = None if self._has_replied(round_) else self._opened(orders, private, masks)
        letter, order, own = opened or ("", Order({}, []), b"[]")
        work.reread()
        answers, next_key = Answers(work, self._key, masks, letter, order, self._folder), _new_key()
        reply = Reply(time.time_ns(), self._offer(next_key), order=letter)
        if self._study.plan is not None:
            reply.description = work.describe({"part": None, "steps": []})
            answers.describe(letter, reply.description)
        reply.uploads = answers.uploads(own)
        name, file = self._written(letters.ANSWER if opened else letters.NEW_KEY, round_, reply)
        if hold:
            save(answers.shown.blocks(), self._page, title=f"What would leave in round {round_}")
        files.write(self._folder / name, file, private=True)
        self._state = _State(self._study.digest, next_key, round_, name, hold, answers.records)
        self._save()
        if opened:
            answers.forget_other_calls()
        for earlier in set(self._folder.glob("*.covey")) - {self._folder / name}:
            earlier.unlink()

    def _has_replied(self, round_: int) -> bool:
        """Whether the mailbox has a reply that the state does not know, which is then from a
        backup."""
        replies = self._post.letters([self._key.party.name], max(self._state.round, 0) + 1)
        is_stale = any(letter.header.kind != letters.DECLINE for letter in replies)
        if is_stale:
            warn(
                "The site's state is older than its replies. It makes a new key for round "
                f"{round_}."
            )
        return is_stale

    def _opened(
        self, orders: list[Letter], private: X25519PrivateKey, masks: Masks
    ) -> tuple[str, Order, bytes] | None:
        for letter in orders:
            try:
                order, own = self._post.read(letter, private, Order)
            except NotForUs:
                return None
            except (Refusal, OSError) as error:
                self._post.note(letter.name, str(error))
                continue
            check_cohort(self._study, letters.OFFER, order.offers)
            if (
                order.offers.keys() != self._study.sites.keys()
                or order.offers[self._key.party.name] != masks.offer
            ):
                raise Refusal("The order does not have every site's key.")
            self._work.state.audit(
                "session", coordinator=letter.header.software, round=letter.round
            )
            return letter.header.hash, order, own
        if orders:
            raise _NoOrder
        return None

    def _send(self) -> Visit:
        state = self._state
        for record in state.records:
            self._work.state.audit("upload", **record)
        if state.records or self._page.exists():
            state.records, state.declined = [], -1
            self._save()
            self._page.unlink(missing_ok=True)
        if self._post.ensure(state.letter, (self._folder / state.letter).read_bytes()):
            what = f"the reply to round {state.round}" if state.round else "the site's first key"
            return self._visit(
                state.round, f"Left {what} in the mailbox: {state.letter}", sent=state.letter
            )
        wanted = self._post.pattern(state.round + 1, self._study.coordinator.name)
        return self._visit(
            state.round,
            f"Nothing is asked yet. The next order will be {wanted}, from "
            f"{self._study.coordinator.name}.",
        )

    def _decline_by_staff(self, round_: int) -> Visit:
        if round_ == self._state.round and not self._state.held:
            return self._visit(
                round_, f"The reply to round {round_} has left already, and nothing else is asked."
            )
        self._work.state.audit("refusal", reason=_BY_STAFF, round=round_)
        return self._visit(
            round_, f"Declined round {round_}.", sent=self._decline(round_, _BY_STAFF, _BY_STAFF)
        )

    def _decline(self, round_: int, reason: str, cause: str) -> str | None:
        """It keeps its key, so it can still answer. The same `cause` is told once."""
        state = self._state
        if (state.declined, state.reason) == (round_, cause):
            return None
        name, file = self._written(
            letters.DECLINE, round_, Reply(time.time_ns(), {}, reason=reason)
        )
        self._post.ensure(name, file)
        state.declined, state.reason = round_, cause
        self._save()
        return name

    def _offer(self, private: bytes) -> dict[str, str]:
        return Masks(
            self._study, self._key, letters.OFFER, X25519PrivateKey.from_private_bytes(private)
        ).offer

    def _written(self, kind: str, round_: int, reply: Reply) -> tuple[str, bytes]:
        reader = {self._study.coordinator.name: (self._study.settings["mailbox_key"], b"")}
        return self._post.written(kind, round_, reply, reader)

    def _visit(self, round_: int, message: str, **fields: Any) -> Visit:
        return Visit(round_, message, **fields, notes=list(self._post.notes))

    def _save(self) -> None:
        _STATE.write(self._path, self._state, private=True)


class _NoOrder(Exception):
    """All copies of the order are damaged."""


def _new_key() -> bytes:
    return X25519PrivateKey.generate().private_bytes_raw()
