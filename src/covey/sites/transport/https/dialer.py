"""A site's line to the coordinator: it dials out over HTTPS, and tries until it gets an answer."""

import contextlib
import random
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import httpx

from covey.core.errors import Refusal
from covey.sites import messages
from covey.sites.keys import Key
from covey.sites.messages import EMPTY, Body, Header
from covey.sites.studies.study import Study
from covey.sites.transport.https import https_client

_LONGEST_PAUSE = 10.0  # seconds


class Stopped(BaseException):
    """The site was told to stop."""


class Dialer(contextlib.AbstractContextManager["Dialer"]):
    """`notice(event, reason)` hears whenever the line's condition changes."""

    def __init__(
        self, study: Study, key: Key, notice: Callable[[str, str], None], stop: threading.Event
    ) -> None:
        self._study, self._key, self._notice, self._stop = study, key, notice, stop
        self.session, self._count, self._condition = "", 0, ("", "")
        self._clients = [https_client.pinned(study), https_client.by_authority(study)]

    def __exit__(self, *_: object) -> None:
        for client in self._clients:
            client.close()

    def send(self, kind: str, body: Body = EMPTY, **fields: Any) -> tuple[Header, bytes]:
        """The coordinator's reply. Every message may be repeated, so any fault is a retry."""
        began = time.monotonic()
        while not self._stop.is_set():
            try:
                reply, content = self._with_either_trust(kind, body, fields)
                if reply.kind == "refused":
                    raise Refusal(f"The coordinator refuses: {messages.parse(content, str)}")
                if reply.kind == "again":  # it is in a new session, or this site is
                    self.session, self._count = reply.session, reply.count
                    continue
                if reply.kind != "slower":
                    self._now("connected", f"Connected to {self._study.url}.")
                    return reply, content
            except Refusal as error:
                self._now("refusal", str(error))
            except httpx.HTTPError as error:
                why = str(error) or type(error).__name__
                self._now("waiting", f"Waiting for the coordinator at {self._study.url} ({why}).")
            pause = min(0.05 + (time.monotonic() - began) / 10, _LONGEST_PAUSE)
            self._stop.wait(pause * random.uniform(0.5, 1))
        raise Stopped

    def _with_either_trust(
        self, kind: str, body: Body, fields: dict[str, Any]
    ) -> tuple[Header, bytes]:
        """The client that last accepted the certificate goes first."""
        rejections = []
        for _ in range(len(self._clients)):
            try:
                return self._once(kind, body, fields)
            except httpx.HTTPError as error:
                if (rejection := https_client.certificate_error(error)) is None:
                    raise
                rejections.append(rejection)
                self._clients.reverse()
        raise Refusal(https_client.why_untrusted(rejections, self._study.url))

    def _once(self, kind: str, body: Body, fields: dict[str, Any]) -> tuple[Header, bytes]:
        self._count, nonce, name = self._count + 1, secrets.token_hex(16), self._key.party.name
        header = Header(kind, self._study.digest, name, self.session, nonce, self._count, **fields)
        start = messages.sealed(self._key, header, body)
        # httpx leaves each request to the cycle collector. A spent iterator holds no bytes.
        sent, pieces, size = iter([b"".join([start, *body.pieces])]), [], 0
        headers = _PLAIN | {"Content-Length": str(len(start) + body.size)}
        with self._clients[0].stream("POST", self._study.url, content=sent, headers=headers) as got:
            for piece in got.iter_raw():
                pieces.append(piece)
                if (size := size + len(piece)) > messages.CHUNK + 2 * messages.LARGEST_HEADER:
                    raise Refusal("The reply is larger than any message may be.")
        if got.status_code != 200:
            said = b"".join(pieces)[:200].decode(errors="replace")
            if got.status_code in (400, 403):  # unsigned, so it is told and not trusted
                raise Refusal(f"{self._study.url} refuses this site: {said}")
            raise httpx.ProtocolError(f"HTTP status {got.status_code}")
        content = b"".join(pieces)
        size, hub = messages.header_size(content), self._study.coordinator
        reply = messages.opened(content[:size], {hub.name: hub})
        if reply.nonce != nonce:
            raise Refusal("The reply is a replay: it answers another message.")
        return reply, bytes(messages.verified(reply, content[size:]))

    def _now(self, event: str, reason: str) -> None:
        if (condition := (event, messages.printable(reason))) != self._condition:
            self._condition = condition
            self._notice(*condition)


_PLAIN = {"Content-Type": "application/octet-stream", "Accept-Encoding": "identity"}
