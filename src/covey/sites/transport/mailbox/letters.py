"""The files of a mailbox. Each is a signed message whose body is an envelope, and is written once.

A file's name has the start of the study's digest, the round, the sender and the start of its hash.
The name serves only to skip old rounds, and to say whose a damaged file is. All else comes from the
signed header.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from covey.core.errors import InputError, Refusal
from covey.sites import messages
from covey.sites.keys import Key
from covey.sites.messages import Body, Header
from covey.sites.studies.study import Study
from covey.sites.transport.mailbox import envelopes
from covey.sites.transport.mailbox.folder import Mailbox

Content = TypeVar("Content")

LARGEST = 512 << 20  # bytes of a file
# What a key is offered for, since the request that it will serve is not known yet.
OFFER = "mailbox"
ORDER, ANSWER, NEW_KEY, DECLINE = "order", "answer", "key", "decline"  # the kinds of letter

_DIGITS = 12  # of the digest, in a name
_NAME = re.compile(
    rf"(?P<study>[0-9a-f]{{{_DIGITS}}})-(?P<round>[0-9]{{5,9}})-(?P<sender>.+?)-[0-9a-f]{{8}}"
)


class Request(msgspec.Struct):
    """An `order` as the HTTPS transport has it, in JSON. The coordinator's journal has it under
    `key`."""

    key: str
    order: str
    broadcast: bytes = b""


class Order(msgspec.Struct):
    """A round. A site's own part of the letter is a list with its values for each request, in
    JSON."""

    offers: dict[str, dict[str, str]]
    requests: list[Request]


class Upload(msgspec.Struct):
    """For one request: the `masked` tensors of these `types` and what is in the `clear`, or a
    `description`, or the reason for a `refusal`."""

    types: list[str] = []
    masked: bytes = b""
    clear: bytes = b""
    description: dict[str, Any] | None = None
    refusal: str | None = None


class Reply(msgspec.Struct):
    """The `offer` is of the site's key for the next round. Of several replies, the latest `time`
    has the one that counts. With a plan, it has the `description` of its snapshot. An answer has
    the hash of its `order` and the `uploads`, and a site that declines gives a `reason`."""

    time: int
    offer: dict[str, str]
    description: dict[str, Any] | None = None
    order: str = ""
    uploads: list[Upload] = []
    reason: str = ""


class Letter(NamedTuple):
    """A file whose `header` is signed, and whose body starts at `start`."""

    name: str
    header: Header
    start: int

    @property
    def round(self) -> int:
        return self.header.count


class Post:
    """One party's side of a mailbox. `notes` say which files it could not use, and why."""

    def __init__(self, study: Study, key: Key, mailbox: Mailbox) -> None:
        if study.settings["mailbox_key"] is None:
            raise InputError(
                "The study is of an earlier covey, and has no key for a mailbox. The coordinator "
                "can add one with `covey study change`, which the sites must approve."
            )
        self.study, self.key, self.mailbox = study, key, mailbox
        self.notes: list[str] = []

    def pattern(self, round_: int, sender: str) -> str:
        return f"{self.study.digest[:_DIGITS]}-{round_:05}-{sender}-*.covey"

    def written(
        self, kind: str, round_: int, content: Any, readers: Mapping[str, tuple[str, bytes]]
    ) -> tuple[str, bytes]:
        """The name and the bytes of a new letter."""
        header = Header(kind, self.study.digest, self.key.party.name, count=round_)
        body = Body.of(envelopes.seal(msgspec.msgpack.encode(content), readers, _context(header)))
        file = b"".join([messages.sealed(self.key, header, body), *body.pieces])
        if len(file) > LARGEST:
            raise Refusal(
                f"The round needs a file of over {LARGEST >> 20} MiB, which is a mailbox's limit."
            )
        return self.pattern(round_, header.sender).replace("*", body.hash[:8]), file

    def ensure(self, name: str, file: bytes) -> bool:
        """Posts a letter unless the mailbox has it whole. Says whether it had to."""
        if self.mailbox.sizes().get(name) == len(file):
            with self.mailbox.open(name) as posted:
                if posted.read(len(file)) == file:
                    return False
        self.mailbox.write(name, file)
        return True

    def letters(self, senders: Collection[str], since: int) -> list[Letter]:
        """Those of these senders from a round on, in the order of the rounds."""
        earlier = {digest[:_DIGITS] for digest in self.study.settings["history"]}
        letters: dict[str, Letter] = {}
        sizes = self.mailbox.sizes()
        for name in sorted(sizes, key=lambda name: (len(name), name)):
            named = _NAME.match(name)
            if name.startswith(".") or not (named or ".covey" in name):
                continue
            if named and named["study"] in earlier:
                continue
            is_ours = named and named["study"] == self.study.digest[:_DIGITS]
            if (
                named
                and is_ours
                and (int(named["round"]) < since or named["sender"] not in senders)
            ):
                continue
            try:
                letter = self._letter(name, sizes[name], named)
            except (Refusal, OSError) as error:
                self.note(name, str(error))
                continue
            if letter.header.sender in senders and letter.round >= since:
                first = letters.setdefault(letter.header.hash, letter)
                if first is not letter:
                    letters[name] = letter  # it may be the one that is whole
                    self.note(name, f"It repeats {first.name}.", letter.header.sender)
        return sorted(letters.values(), key=lambda letter: letter.round)

    def read(
        self, letter: Letter, private: X25519PrivateKey, kind: type[Content]
    ) -> tuple[Content, bytes]:
        """Its content, and this party's own part."""
        with self.mailbox.open(letter.name) as file:
            body = file.read(letter.start + letter.header.size)[letter.start :]
        return self.opened(letter.header, body, private, kind)

    def opened(
        self, header: Header, body: bytes, private: X25519PrivateKey, kind: type[Content]
    ) -> tuple[Content, bytes]:
        try:
            messages.verified(header, body)
        except Refusal:
            raise Refusal(f"It was altered: it is not what {header.sender} signed.") from None
        content, own = envelopes.unseal(body, self.key.party.name, private, _context(header))
        try:
            return msgspec.msgpack.decode(content, type=kind), own
        except (ValueError, RecursionError):
            raise Refusal("It does not have the form that this version of covey expects.") from None

    def note(self, name: str, why: str, sender: str | None = None) -> None:
        named = _NAME.match(name)
        sender = sender or (named["sender"] if named else "an unknown sender")
        note = messages.printable(f"The file {name}, from {sender}, is not used. {why}")
        if note not in self.notes:
            self.notes.append(note)

    def _letter(self, name: str, size: int, named: re.Match[str] | None) -> Letter:
        if size > LARGEST:
            raise Refusal(f"It has {size:,} bytes, and the limit is {LARGEST:,}.")
        with self.mailbox.open(name) as file:
            first = file.read(messages.PREFIX + messages.LARGEST_HEADER)
        start = messages.header_size(first)
        if len(first) < start:
            raise Refusal(_CUT)
        if named and named["study"] != self.study.digest[:_DIGITS]:
            raise Refusal(_OTHER_STUDY)
        parties = {self.study.coordinator.name: self.study.coordinator, **self.study.sites}
        header = messages.opened(first[:start], parties, LARGEST)
        if header.study != self.study.digest:
            raise Refusal(_OTHER_STUDY)
        if named and (int(named["round"]), named["sender"]) != (header.count, header.sender):
            raise Refusal(f"It is out of order: it holds round {header.count} of {header.sender}.")
        if size != start + header.size:
            raise Refusal(_CUT if size < start + header.size else "It was altered: it has grown.")
        return Letter(name, header, start)


_CUT = (
    "It is cut short. If it is still being copied, try later. If not, its sender's next run "
    "replaces it."
)
_OTHER_STUDY = "It is of another study, or of an amendment that this party does not have."


def _context(header: Header) -> bytes:
    return f"{header.study} {header.kind} {header.count} {header.sender}".encode()
