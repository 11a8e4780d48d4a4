"""A site over HTTPS: it asks the coordinator what to do, checks that against the study, and
answers."""

import base64
import contextlib
import json
import logging
import threading
from typing import Any, NamedTuple, TypedDict

import numpy as np

from covey.core.datasets.table import aligned
from covey.core.errors import Refusal, warn
from covey.core.representation import codec
from covey.sites import messages, protocol
from covey.sites.failures import LOG, declined
from covey.sites.keys import Key, sha256
from covey.sites.masks import Masks, check_cohort
from covey.sites.messages import CHUNK, Body, Header
from covey.sites.state import Lost
from covey.sites.transport.https.dialer import Dialer, Stopped
from covey.sites.work import Uploads, Work

Reply = tuple[Header, bytes]


class _Order(TypedDict):
    order: str
    own: protocol.Own | None
    broadcast: str | None


class _Upload(TypedDict):
    cohort: dict[str, Any]
    magnitudes: list[float]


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
        try:
            self.work.check_data()
        except Exception as error:
            warn(f"Until this is put right, the site may fail when it is asked: {error}")
        with self.line, contextlib.suppress(Stopped):
            reply = self.line.send("wait")
            while True:
                reply = self._answer(*reply)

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
                return self._order(header, messages.parse(body, _Order))
            return self._upload(header, messages.parse(body, _Upload))
        except _Overtaken as overtaken:
            return overtaken.args[0]
        except Lost:
            reason = None
            self.state.audit("restart", request=header.request)
        except (Exception, SystemExit) as error:
            reason = declined(self.state, header.request, error)
        return self.line.send("decline", Body.json(reason), request=header.request)

    def _order(self, header: Header, given: dict[str, Any]) -> Reply:
        order = protocol.parse_order(given["order"])
        if (request := header.request) != sha256(given["order"].encode()):
            raise Refusal("The request is not named by its order.")
        if "describe" in order:
            self.work.note_request(request, order)
            body = Body.json(found := self.work.describe(order["describe"]))
            facts = {"type": found["type"], "size": body.size, "hash": body.hash}
            self.state.audit("upload", request=request, kind="description", **facts)
            return self.line.send("answer", body, request=request, step=header.step)
        if not self._ready or self._ready.request != request:
            self._ready = None
            self.work.note_request(request, order)
            if request in self.state.cohorts:
                raise Refusal("The site has answered this very request before.")
            self.state.empty_outbox()
            own = messages.checked(given["own"], protocol.Own)
            asked = [order[key] for key in ("name", "stage", "rows", "broadcast")]
            self.work.begin_round(sha256(json.dumps(asked).encode()))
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
        title, sends, site_stage, terms, clear, _, fault = self._ready.uploads
        magnitudes = asked["magnitudes"]
        pieces: Any
        if step == "clear":
            pieces, type_ = codec.encode(clear, site_stage.clear), str(site_stage.clear)
            if (size := sum(map(len, pieces))) > protocol.limit_of(site_stage.clear):
                raise Refusal("The site's upload in the clear is over 64 MiB, which is the limit.")
        else:
            layout = site_stage.layout
            if step == "magnitudes":
                layout, terms = layout.of_magnitudes(), [layout.magnitudes(terms)]
            mask = self._ready.masks.among(asked["cohort"], self._ready.broadcast, step, magnitudes)
            pieces, size = layout.encode(terms, magnitudes, mask, fault), layout.nbytes
            type_ = f"<{','.join(map(str, layout.types))}>"
        hashes = self.state.put(request, step, pieces)
        kind = {"clear": "clear", "sums": "masked", "magnitudes": "masked scale"}[step]
        facts: dict[str, Any] = {
            "kind": kind,
            "type": type_,
            "size": size,
            "hash": messages.hash_of(hashes),
        }
        facts |= {"sends": sends} if sends else {}
        self.state.audit("upload", request=request, name=title, **facts, cohort=[*asked["cohort"]])
        self.state.seal(request, step, hashes)
        LOG.debug("Sent %s bytes for %s (%s).", f"{size:,}", title, kind)
        return hashes


class _Overtaken(Exception):
    """The coordinator has moved on, and this is what it asks now."""
