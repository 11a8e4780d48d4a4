"""Signed messages: a signature, the length of a header in JSON, the header, and a body.

The signature covers the header, which holds the size and hash of the body. So a receiver knows who
speaks before it reads a body.
"""

import contextlib
import functools
import importlib.metadata
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypedDict

import msgspec

from covey.core.errors import Refusal
from covey.core.representation.codec import Buffer
from covey.sites.keys import Key, Party, sha256

VERSION = 2
CHUNK = 4 << 20  # the largest body, in bytes
LARGEST_HEADER = 1024
PREFIX = 66  # the bytes before the header
POLL = 20.0  # seconds for which the coordinator holds a message when it has nothing to ask
_DOMAIN = b"covey message\n"

Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Header(NamedTuple):
    """A site counts its messages within the coordinator's `session`, so none can be replayed. A
    reply repeats the message's `nonce`. A body may be the chunk `index` of a `request`'s `step`.
    `software` is what the sender runs, and `version` is that of the messages."""

    kind: str
    study: str
    sender: str
    session: str = ""
    nonce: str = ""
    count: Natural = 0  # type: ignore[assignment]
    request: str = ""
    step: str = ""
    index: Natural = 0  # type: ignore[assignment]
    last: bool = True
    size: Natural = 0
    hash: str = ""
    software: str = ""
    version: int = VERSION


_HeaderFields = TypedDict("_HeaderFields", Header.__annotations__)  # type: ignore[misc]


class OtherVersion(Refusal):
    """A party of the study, the `sender`, runs a covey that cannot work with this one."""

    def __init__(self, sender: str, fields: dict[str, Any]) -> None:
        runs = printable(str(fields.get("software") or "an earlier covey"))[:80]
        super().__init__(
            f"{sender} runs {runs}, with version {quoted(fields.get('version'))} of covey's "
            f"messages. That cannot work with {software()}, which has version {VERSION}. Install "
            "the same version of covey everywhere."
        )
        self.sender = sender


@functools.cache
def software() -> str:
    return f"covey {importlib.metadata.version('covey')}"


class Body(NamedTuple):
    """Bytes in pieces, with their hash."""

    pieces: list[memoryview]
    hash: str

    @classmethod
    def of(cls, *pieces: Buffer) -> "Body":
        views = [memoryview(piece) for piece in pieces]  # type: ignore[arg-type]
        return cls(views, sha256(*views))

    @classmethod
    def json(cls, value: object) -> "Body":
        return cls.of(json.dumps(value).encode())

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))


EMPTY = Body.of()


def chunks(pieces: Iterable[Buffer]) -> Iterator[Body]:
    """Regroups bytes into at least one body. All but the last are full."""
    held: list[memoryview] = []
    room = CHUNK
    for piece in pieces:
        view = memoryview(piece)  # type: ignore[arg-type]
        while len(view) > room:
            yield Body.of(*held, view[:room])
            held, view, room = [], view[room:], CHUNK
        held.append(view)
        room -= len(view)
    yield Body.of(*held)


def hash_of(chunk_hashes: Iterable[str]) -> str:
    """The hash of all the chunks of something."""
    return Body.of(*map(str.encode, chunk_hashes)).hash


def sealed(key: Key, header: Header, body: Body) -> bytes:
    """The bytes that go before the body."""
    header = header._replace(size=body.size, hash=body.hash, software=software())
    text = json.dumps(header._asdict()).encode()
    return key.sign(_DOMAIN + text) + len(text).to_bytes(2) + text


def header_size(start: bytes | bytearray) -> int:
    """How many bytes come before the body, as far as the first bytes tell."""
    size = int.from_bytes(start[PREFIX - 2 : PREFIX]) if len(start) >= PREFIX else 0
    if size > LARGEST_HEADER:
        raise Refusal("It is no message of covey's.")
    return PREFIX + size


def opened(start: bytes, parties: dict[str, Party], largest: int = CHUNK) -> Header:
    """The header, if one of these parties has signed it."""
    text = start[PREFIX:]
    fields = parse(text, dict)
    sender = fields.get("sender")
    party = parties.get(sender) if isinstance(sender, str) else None
    if party is None:
        raise Refusal(f"The key of {quoted(sender)} is unknown: the study has no such party.")
    if not party.signed(_DOMAIN + text, start[: PREFIX - 2]):
        raise Refusal(f"The signature is bad: it was not made with the key of {party.name}.")
    if fields.get("version") != VERSION:
        raise OtherVersion(party.name, fields)
    header = Header(**checked(fields, _HeaderFields))
    if header.size > largest:
        raise Refusal(f"A message holds at most {largest:,} bytes, not {header.size:,}.")
    return header


def verified(header: Header, body: Buffer) -> Buffer:
    if len(body) != header.size or Body.of(body).hash != header.hash:
        raise Refusal(f"The message is not what {header.sender} signed.")
    return body


def parse(text: Buffer | str, kind: Any) -> Any:
    """JSON of this type."""
    try:
        value = json.loads(text if isinstance(text, str) else bytes(text).decode())
    except (ValueError, RecursionError):
        raise Refusal("The message is not JSON.") from None
    return checked(value, kind)


def checked(value: Any, kind: Any) -> Any:
    """`value`, if msgspec finds it to be of this type, with no keys that a TypedDict lacks."""
    with contextlib.suppress(msgspec.ValidationError, UnicodeError):
        converted = msgspec.convert(value, kind)  # it drops unknown keys
        if converted == value:
            return converted
    raise Refusal("The message does not have the form that this version of covey expects.")


def quoted(value: object) -> str:
    """Another party's value, for a message."""
    return ascii(value)[:80]


def printable(text: str) -> str:
    """Another party's sentence, for a terminal or a log."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:1000])
