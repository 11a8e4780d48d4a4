"""The site: it asks the coordinator what to do, checks that against the study, and answers."""

import base64
import contextlib
import logging
import secrets
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from covey.core import codec
from covey.core.checks import check_integer
from covey.core.datasets.table import aligned
from covey.core.errors import Refusal, option, spelling_options, warn
from covey.formats import PathLike
from covey.frame.options import Format, with_keywords
from covey.sites import messages, protocol
from covey.sites.catalog import Catalog
from covey.sites.dialer import Dialer, Stopped
from covey.sites.failures import kind_of_failure
from covey.sites.keys import Key, sha256
from covey.sites.ledger import copies_for
from covey.sites.masks import Masks, check_cohort
from covey.sites.messages import CHUNK, Body, Header
from covey.sites.program import Program
from covey.sites.state import Lost, State
from covey.sites.study import Study, read_study
from covey.sites.work import SiteData, Uploads, Work

LOG = logging.getLogger("covey.sites")
Reply = tuple[Header, bytes]

_ORDER = {"order": str, "own": (protocol.OWN, None), "broadcast": (str, None)}
_UPLOAD = {"cohort": dict, "magnitudes": [float]}


@with_keywords
def run_site(
    study: PathLike,
    *,
    key: PathLike,
    data: SiteData,
    approve: str,
    state: PathLike | None = None,
    min_rows: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    unprotected: Sequence[str] = (),
    stop: threading.Event | None = None,
    form: Format,
) -> None:
    """Answers the coordinator of the study whose digest is `approve`, until Ctrl-C or `stop`.

    `data` goes to the program's `load` as text, or as a list if it is several. Or else it is a
    table, in a file or a database, which the other keywords describe as for `read_table`. `state`
    is the folder for the audit log and the clients' state, by default NAME-state. `min_rows` may be
    stricter than the study's.

    `epsilon` and `delta` (1e-5) are the privacy budget of each row, over all runs. They are
    remembered for the key, whatever the state folder. With a budget, the site refuses whatever uses
    its rows without noise, unless its name matches a pattern in `unprotected`.
    """
    found = read_study(study).approved(approve)
    own = found.key_of(key, coordinator=False)
    with working(found, own, data, state or f"{own.party.name}-state", min_rows, form) as work:
        work.state.ledger.set_budget(epsilon, delta, unprotected)
        site = Site(work, own, stop or threading.Event())
        with site.line, contextlib.suppress(Stopped):
            site.run()


@contextlib.contextmanager
def working(
    study: Study,
    key: Key,
    data: SiteData,
    state: PathLike,
    min_rows: int | None,
    form: Format,
    *,
    rehearsing: bool = False,
) -> Iterator[Work]:
    least = study.rules.min_rows
    least = least if min_rows is None else check_integer(option("min_rows"), min_rows, least)
    copies = [] if rehearsing else copies_for(key)
    analysts_names = spelling_options(text="categorical", numbers="numeric")  # in its messages
    with analysts_names, State(state, key.party.name, copies) as folder, Program(study) as program:
        yield Work(Catalog(study, program, least), key, folder, data, vars(form))


class Ready(NamedTuple):
    """The stage that a site has computed, until the next order."""

    request: str
    broadcast: str
    uploads: Uploads
    masks: Masks


class Site:
    def __init__(self, work: Work, key: Key, stop: threading.Event) -> None:
        self.work, self.key, self.state, self.study = work, key, work.state, work.catalog.study
        self.line = Dialer(self.study, key, self._notice, stop)
        self._ready: Ready | None = None
        self._session: str | None = None

    def run(self) -> None:
        budget = self.state.ledger.balance()
        facts = {"study": self.study.digest, "software": messages.software(), **budget}
        self.state.audit("start", site=self.key.party.name, **facts)
        if budget:
            LOG.info("Epsilon spent: %(epsilon).4g of %(budget)g, at delta %(delta)g.", budget)
        try:
            try:
                self.work.check_data()
            except Exception as error:
                warn(f"Until this is put right, the site may fail when it is asked: {error}")
            reply = self.line.send("wait")
            while True:
                reply = self._answer(*reply)
        finally:
            self.state.audit("stop")

    def _notice(self, event: str, reason: str) -> None:
        LOG.log(logging.WARNING if event == "refusal" else logging.INFO, reason)
        if event != "waiting":
            self.state.audit(event, reason=reason)

    def _answer(self, header: Header, body: bytes) -> Reply:
        """Does what the coordinator has asked, and returns what it asks next."""
        if header.kind == "wait":
            return self.line.send("wait")
        if self._session != header.session:
            self.work.reread()
            LOG.info("The coordinator runs %s.", messages.printable(header.software))
            self.state.audit("session", coordinator=header.software)
        self._session = header.session
        try:
            if header.kind == "order":
                return self._order(header, messages.parse(body, _ORDER))
            return self._upload(header, messages.parse(body, _UPLOAD))
        except _Overtaken as overtaken:
            return overtaken.args[0]
        except Lost:
            reason = None
            self.state.audit("restart", request=header.request)
        except (Exception, SystemExit) as error:
            reason = self._declined(header.request, error)
        return self.line.send("decline", Body.json(reason), request=header.request)

    def _declined(self, request: str, error: BaseException) -> str:
        """Logs an error, and returns what the coordinator may hear of it."""
        reference, refused = secrets.token_hex(4), isinstance(error, Refusal)
        # Only the first line: those after it say in which client's data, and perhaps at what.
        reason = str(error).partition("\n")[0] if refused else kind_of_failure(error)
        facts = {"request": request, "reference": reference, "reason": reason}
        if not refused or error.__cause__:
            facts["details"] = "".join(traceback.format_exception(error))
        self.state.audit("refusal" if refused else "failure", **facts)
        lines = [
            f"Declined, reference {reference}: {reason}",
            *facts.get("details", "").split("\n"),
        ]
        LOG.warning("\n".join(map(messages.printable, filter(None, lines))))
        return f"{reason} (reference {reference} in its audit log)"

    def _order(self, header: Header, given: dict[str, Any]) -> Reply:
        order = messages.parse(given["order"], (protocol.DESCRIBE, protocol.COMPUTE))
        if (request := header.request) != sha256(given["order"].encode()):
            raise Refusal("The request is not named by its order.")
        if "describe" in order:
            self.state.audit("request", request=request, **order["describe"], kind="describe")
            body = Body.json(found := self.work.describe(order["describe"]))
            facts = {"type": found["type"], "size": body.size, "hash": body.hash}
            self.state.audit("upload", request=request, kind="description", **facts)
            return self.line.send("answer", body, request=request, step=header.step)
        if not self._ready or self._ready.request != request:
            self._ready = None
            shown = {name: order[name] for name in ("stage", "sites", "rows", "broadcast")}
            name = messages.parse(order["name"], dict)
            self.state.audit("request", request=request, kind="compute", name=name, **shown)
            if request in self.state.cohorts:
                raise Refusal("The site has answered this very request before.")
            self.state.empty_outbox()
            own = messages.checked(given["own"], protocol.OWN)
            uploads = self.work.compute(order, own, lambda: self._fetch(request, order, given))
            masks = Masks(self.study, self.key, request)
            self._ready = Ready(request, order["broadcast"]["hash"], uploads, masks)
        offer = Body.json(self._ready.masks.offer)
        return self.line.send("answer", offer, request=request, step=header.step)

    def _fetch(self, request: str, order: dict[str, Any], given: dict[str, Any]) -> codec.Buffer:
        size, hashes = order["broadcast"]["size"], []
        buffer = aligned((size,), np.dtype(np.uint8))
        for index, start in enumerate(range(0, max(size, 1), CHUNK)):
            if given["broadcast"] is None:
                header, chunk = reply = self.line.send("fetch", request=request, index=index)
                if header.kind != "chunk":
                    raise _Overtaken(reply)
            else:
                chunk = base64.b64decode(given["broadcast"])
            hashes.append(header.hash if given["broadcast"] is None else Body.of(chunk).hash)
            if len(chunk) != min(CHUNK, size - start):
                raise Refusal("The broadcast does not have the size that the order gives.")
            buffer[start : start + CHUNK] = np.frombuffer(chunk, np.uint8)
        if messages.hash_of(hashes) != order["broadcast"]["hash"]:
            raise Refusal("The broadcast is not the one that all sites were promised.")
        return buffer

    def _upload(self, header: Header, asked: dict[str, Any]) -> Reply:
        request, step, cohort = header.request, header.step, asked["cohort"]
        if step not in ("magnitudes", "sums", "clear") or self.key.party.name not in cohort:
            raise Refusal("The site is asked for an upload that the protocol does not have.")
        check_cohort(self.study, request, cohort)
        self.state.bind(request, cohort)
        hashes = self.state.stored(request, step) or self._prepare(request, step, asked)
        for index in range(min(header.index, len(hashes) - 1), len(hashes)):
            body = Body([memoryview(self.state.chunk(request, step, index))], hashes[index])
            where = {"request": request, "step": step, "index": index}
            reply = self.line.send("answer", body, **where, last=index + 1 == len(hashes))
            if reply[0].kind != "more":
                return reply
        raise Refusal("The coordinator asks for more than the upload holds.")

    def _prepare(self, request: str, step: str, asked: dict[str, Any]) -> list[str]:
        """Masks or encodes an upload, stores it and logs it. Returns its chunks' hashes."""
        if not self._ready or self._ready.request != request:
            raise Lost
        (title, trip, terms, clear), magnitudes = self._ready.uploads, asked["magnitudes"]
        pieces: Any
        if step == "clear":
            pieces, type_ = codec.encode(clear, trip.clear), str(trip.clear)
            if (size := sum(map(len, pieces))) > protocol.limit_of(trip.clear):
                raise Refusal("The site's upload in the clear is over 64 MiB, which is the limit.")
        else:
            layout = trip.layout
            if step == "magnitudes":
                layout, terms = layout.of_magnitudes(), [layout.magnitudes(terms)]
            mask = self._ready.masks.among(asked["cohort"], self._ready.broadcast, step, magnitudes)
            pieces, size = layout.encode(terms, magnitudes, mask), layout.nbytes
            type_ = f"<{','.join(map(str, layout.types))}>"
        hashes = self.state.put(request, step, pieces)
        kind = {"clear": "clear", "sums": "masked", "magnitudes": "masked scale"}[step]
        facts = {"kind": kind, "type": type_, "size": size, "hash": messages.hash_of(hashes)}
        self.state.audit("upload", request=request, name=title, **facts, cohort=[*asked["cohort"]])
        self.state.seal(request, step, hashes)
        LOG.debug("Sent %s bytes for %s (%s).", f"{size:,}", title, kind)
        return hashes


class _Overtaken(Exception):
    """The coordinator has moved on, and this is what it asks now."""
