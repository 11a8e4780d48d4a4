"""The coordinator's side of a mailbox: it posts a round, and adds the replies up into its journal.

It can be killed at any point. The journal is written before the round counts as finished, and an
order is kept before it is posted.
"""

import json
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from covey.core.errors import CoveyError, Refusal
from covey.core.types import TensorType, to_type
from covey.formats import Format, files
from covey.queries import Journal
from covey.sites import messages
from covey.sites.fixed_point import Layout, Total
from covey.sites.keys import Key
from covey.sites.masks import check_offer
from covey.sites.studies.study import Study
from covey.sites.transport import Description
from covey.sites.transport.mailbox import letters
from covey.sites.transport.mailbox.folder import Mailbox
from covey.sites.transport.mailbox.letters import Letter, Order, Post, Reply, Request, Upload

PAUSE = 1.0  # seconds between two looks at a mailbox
_OVERDUE = 7 * 86_400  # seconds


class _State(msgspec.Struct):
    """For the study with this `digest`: the number of the last `round`, whether it `is_open`, and
    what the sites last told. `finished` counts the rounds of all its amendments, and `secret` is
    for its noise."""

    digest: str
    secret: bytes
    finished: int = 0
    round: int = 0
    is_open: bool = True
    posted: float = 0
    letter: str = ""
    offers: dict[str, dict[str, str]] = {}
    descriptions: dict[str, dict[str, Any]] = {}


_STATE = Format("covey mailbox rounds", 1, _State, cure="Delete it, and the rounds are read again.")


class Wanted(NamedTuple):
    request: Request
    own: dict[str, Any]  # each site's values


class Rounds:
    """`wanted` has the requests for the next round. The round that is open is `waiting_for` some
    sites, of which some may have `declined`."""

    def __init__(self, study: Study, key: Key, mailbox: Mailbox, folder: Path) -> None:
        self.study, self._post, self._private = study, Post(study, key, mailbox), key.mailbox_key()
        self._path, self._outbox = folder / "mailbox.json", folder / "order.covey"
        stored = (
            _STATE.read(self._path) if self._path.exists() else _State("", secrets.token_bytes(32))
        )
        self._state = stored
        if stored.digest != study.digest:
            self._state = _State(study.digest, stored.secret, stored.finished, posted=time.time())
            self._save()
        self.journal = Journal(folder / "journal")
        self.wanted: dict[str, Wanted] = {}
        self.waiting_for: list[str] = list(study.sites)
        self.declined: dict[str, str] = {}
        self._absent: list[str] = []

    @property
    def notes(self) -> list[str]:
        return self._post.notes

    @property
    def secret(self) -> bytes:
        return self._state.secret

    @property
    def finished(self) -> int:
        return self._state.finished

    @property
    def descriptions(self) -> dict[str, dict[str, Any]]:
        """With a plan: each site's of its snapshot, once all have made their first visit."""
        return self._state.descriptions

    @property
    def is_overdue(self) -> bool:
        return self._state.is_open and time.time() - self._state.posted > _OVERDUE

    def missing(self) -> list[str]:
        """If only some sites' replies are there, the files that are not."""
        absent = [site for site in self._absent if site not in self.declined]
        if not 0 < len(absent) < len(self.study.sites):
            return []
        names = (f"{self._post.pattern(self._state.round, site)} from {site}" for site in absent)
        note = "To go on without a site that never answers, use `covey study change --remove`."
        return [f"Not yet there, or not whole: {', '.join(names)}. {note}"]

    def collect(self) -> None:
        """Finishes the open round if all its replies are there, and then any later round that is in
        the mailbox but not in the state folder."""
        while self._state.is_open or self._adopt():
            order = self._open_order()
            if not self._finish(order) and not (self._state.round == 0 and self._adopt()):
                return
        self.waiting_for = []

    def post(self) -> None:
        """Posts what is wanted, unless a round is open."""
        state, sites = self._state, self.study.sites
        if state.is_open or not self.wanted:
            return
        self.study.require_running()
        order = Order(state.offers, [wanted.request for wanted in self.wanted.values()])
        readers = {self.study.coordinator.name: (self.study.settings["mailbox_key"], b"")}
        for site in sites:
            own = json.dumps([wanted.own.get(site) for wanted in self.wanted.values()])
            readers[site] = state.offers[site]["key"], own.encode()
        self._begin(
            state.round + 1, *self._post.written(letters.ORDER, state.round + 1, order, readers)
        )
        self._open_order()
        self.wanted, self.waiting_for, self._absent = {}, list(sites), []

    def forget(self) -> None:
        """Drops the answers, so that a later run asks anew, and with other noise."""
        self.journal.clear()
        self._state.secret = secrets.token_bytes(32)
        self._save()

    def _begin(self, round_: int, name: str, file: bytes) -> None:
        files.write(self._outbox, file, private=True)
        state = self._state
        state.round, state.is_open, state.posted, state.letter = round_, True, time.time(), name
        self._save()

    def _adopt(self) -> bool:
        """Takes up an order of its own that is later than its state knows, as after a backup."""
        for letter in self._post.letters([self.study.coordinator.name], self._state.round + 1):
            try:
                self._post.read(letter, self._private, Order)
            except (Refusal, OSError) as error:
                self._post.note(letter.name, str(error))
                continue
            with self._post.mailbox.open(letter.name) as file:
                self._begin(letter.round, letter.name, file.read(letter.start + letter.header.size))
            return True
        return False

    def _open_order(self) -> tuple[str, Order] | None:
        """The hash and the content of the open round's order, which it posts if the mailbox lacks
        it. The first visits have none."""
        if not self._state.round:
            return None
        file, hub = self._outbox.read_bytes(), self.study.coordinator
        start = messages.header_size(file)
        header = messages.opened(file[:start], {hub.name: hub}, letters.LARGEST)
        self._post.ensure(self._state.letter, file)
        return header.hash, self._post.opened(header, file[start:], self._private, Order)[0]

    def _finish(self, order: tuple[str, Order] | None) -> bool:
        state = self._state
        sums = _Sums(order[1].requests if order else [])
        latest: dict[str, Reply] = {}
        self.declined = {}
        for letter in self._post.letters(self.study.sites, state.round):
            try:
                self._take(letter, order, sums, latest)
            except (CoveyError, OSError) as error:
                self._post.note(letter.name, str(error), letter.header.sender)
        self._absent = [site for site in self.study.sites if site not in latest]
        self.declined = {site: why for site, why in self.declined.items() if site not in latest}
        self.waiting_for = [
            site
            for site in self.study.sites
            if site not in latest or not self._has_same_rows(site, latest[site])
        ]
        if self.waiting_for:
            return False
        descriptions = {
            site: reply.description for site, reply in latest.items() if reply.description
        }
        again = [site for site in self.study.sites if site not in sums.sites]
        if order and again:
            self.notes.append(
                f"{', '.join(again)} had lost the key for round {state.round}, so it starts again."
            )
        elif order:
            self.journal.add_round(sums.answers(self.study))
        state.offers = {site: latest[site].offer for site in self.study.sites}
        state.descriptions, state.is_open = descriptions, False
        state.finished += order is not None
        self._save()
        return True

    def _take(
        self,
        letter: Letter,
        order: tuple[str, Order] | None,
        sums: "_Sums",
        latest: dict[str, Reply],
    ) -> None:
        site, kind = letter.header.sender, letter.header.kind
        if letter.round != self._state.round:
            if not self._post.letters([self.study.coordinator.name], letter.round):
                raise Refusal(
                    f"It is out of order: it is of round {letter.round}, which has not begun."
                )
            return
        reply, _ = self._post.read(letter, self._private, Reply)
        if kind == letters.DECLINE:
            self.declined[site] = messages.printable(reply.reason)
            return
        check_offer(self.study, letters.OFFER, site, reply.offer)
        if self.study.plan is not None:
            described = messages.checked(reply.description, Description)
            if described["type"] != str(self.study.plan.row_type):
                raise Refusal("Its rows do not have the plan's variables.")
        if kind == letters.ANSWER and order and reply.order == order[0] and site not in sums.sites:
            sums.add(site, reply.uploads)
        reply.uploads = []
        if site not in latest or reply.time > latest[site].time:
            latest[site] = reply

    def _has_same_rows(self, site: str, reply: Reply) -> bool:
        """Totals of two snapshots must not be mixed, and their difference would show the change."""
        before = self._state.descriptions.get(site)
        if before is None or (reply.description or {}).get("mark") == before["mark"]:
            return True
        self.notes.append(
            f"{site} has lost its snapshot, and its rows have changed since. It can restore its "
            "state folder, or delete that and give its earlier data. Or else amend the study with "
            "`covey study change --restart`."
        )
        return False

    def _save(self) -> None:
        _STATE.write(self._path, self._state, private=True)


class _Sums:
    """The uploads for a round's requests, as far as they have come. Only one site's are in
    memory."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.sites: list[str] = []
        self._requests = requests
        self._totals: dict[int, Total] = {}
        self._others: list[dict[str, Upload]] = [{} for _ in requests]

    def add(self, site: str, uploads: list[Upload]) -> None:
        if len(uploads) != len(self._requests):
            raise Refusal("It does not answer the round's requests.")
        layouts = {
            at: self._layout(at, upload) for at, upload in enumerate(uploads) if upload.types
        }
        for position, layout in layouts.items():
            total = self._totals.setdefault(position, Total(layout))
            total.add(0, np.frombuffer(uploads[position].masked, np.uint8))
        for others, upload in zip(self._others, uploads, strict=True):
            others[site] = msgspec.structs.replace(upload, masked=b"")
        self.sites.append(site)

    def answers(self, study: Study) -> dict[str, Any]:
        """For the journal: descriptions, or refusals, or the sums and then each site's bytes in the
        clear."""
        answers: dict[str, Any] = {}
        for position, (request, uploads) in enumerate(
            zip(self._requests, self._others, strict=True)
        ):
            refusals = {
                site: messages.printable(each.refusal)
                for site, each in uploads.items()
                if each.refusal
            }
            total = self._totals.get(position)
            if not refusals and total is not None and not total.is_unmasked:
                refusals = {
                    "the sites": "Their masks did not cancel, so one does not follow the protocol."
                }
            if refusals:
                answers[request.key] = {"refusals": refusals, "study": study.digest}
            elif any(upload.description for upload in uploads.values()):
                answers[request.key] = {
                    "descriptions": {site: each.description for site, each in uploads.items()}
                }
            else:
                answers[request.key] = _arrays(
                    total, [uploads[site] for site in study.sites], study.digest
                )
        return answers

    def _layout(self, position: int, upload: Upload) -> Layout:
        types = list(map(to_type, upload.types))
        are_numbers = all(
            isinstance(t, TensorType) and t.has_known_shape and t.dtype.kind in "iufcV"
            for t in types
        )
        layout = Layout(types, np.inf) if are_numbers else None  # type: ignore[arg-type]
        is_alike = position not in self._totals or self._totals[position].layout.types == types
        if layout is None or layout.nbytes != len(upload.masked) or not is_alike:
            raise Refusal("An upload does not have the size or the type of the others.")
        return layout


def _arrays(total: Total | None, uploads: list[Upload], digest: str) -> Any:
    try:
        sums = [] if total is None else total.decode([])
    except CoveyError as error:
        return {"refusals": {"the sites": str(error)}, "study": digest}
    return [*sums, *(np.frombuffer(upload.clear, np.uint8) for upload in uploads)]
