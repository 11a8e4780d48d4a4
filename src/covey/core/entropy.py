"""Secret random bytes, for noise and for keys of sampling.

They come from the operating system, unless work is to be replayed. Work that a mailbox spreads over
several processes must draw the same noise each time, or it would ask another question each time,
and a site would put two values under one mask.
"""

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator
from contextvars import ContextVar


class Stream:
    """Bytes that follow from a secret, from what is being done, and from how many were drawn for
    that."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.restart(b"")

    def restart(self, purpose: bytes) -> None:
        """Whatever the bytes are used on must follow from the `purpose`: the same noise on two
        different values would show their difference."""
        self._key, self._draws = hashlib.sha256(self._secret + purpose).digest(), 0

    def draw(self, size: int) -> bytes:
        self._draws += 1
        return hashlib.shake_256(self._key + self._draws.to_bytes(8)).digest(size)


_STREAM: ContextVar[Stream | None] = ContextVar("covey_entropy", default=None)
_AT_A_SITE = ContextVar("covey_at_a_site", default=False)


def secret_bytes(size: int) -> bytes:
    stream = _STREAM.get()
    return os.urandom(size) if stream is None else stream.draw(size)


@contextlib.contextmanager
def replaying(stream: Stream) -> Iterator[None]:
    token = _STREAM.set(stream)
    try:
        yield
    finally:
        _STREAM.reset(token)


@contextlib.contextmanager
def at_a_site() -> Iterator[None]:
    token = _AT_A_SITE.set(True)
    try:
        yield
    finally:
        _AT_A_SITE.reset(token)


def site_words() -> list[int]:
    """What joins the seeds of a user's own training code: nothing in a simulation, and a secret at
    a real site, or else the coordinator could subtract any noise that the code adds."""
    return list(struct.unpack("<4I", secret_bytes(16))) if _AT_A_SITE.get() else []
