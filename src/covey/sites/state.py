"""A site's state folder.

- site.json: its version, and whose it is
- secret.json: the key of the hashes that show whether its rows have changed
- audit.jsonl: each request, refusal, failure and upload; audit.last says where it ends
- masked.txt: each request for which it has uploaded, and a hash of the cohort
- ledger.json: the privacy budget, and what has been spent of it
- outbox/: the latest request's uploads as they were sent, to send them again
- clients/: what algorithms such as SCAFFOLD keep at the site
- studies/: for each study with a plan or a mailbox, its snapshot, what was asked and its next key
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import msgspec
from cryptography.hazmat.primitives import hmac
from cryptography.hazmat.primitives.hashes import SHA256

from covey.core.errors import InputError, Refusal
from covey.core.representation import codec
from covey.core.representation.values import RuntimeValue
from covey.core.types import Type
from covey.data.digest import fingerprint
from covey.formats import Format, PathLike, files
from covey.sites.audit.log import AuditLog
from covey.sites.keys import Key, sha256
from covey.sites.ledger import Ledger
from covey.sites.messages import CHUNK, Body, chunks

_TOKEN = re.compile("[0-9a-f]{32}")


class _Owner(msgspec.Struct):
    site: str


class _Secret(msgspec.Struct):
    secret: bytes


_SITE = Format("covey site", 1, _Owner)
_SECRET = Format("covey site secret", 1, _Secret)


class Lost(Exception):
    """The site was restarted, and lacks what it held for the request. The call must begin anew."""


class State(contextlib.ExitStack):
    """`ledger_copies` are the places outside the folder where its ledger is kept too."""

    def __init__(self, path: PathLike, name: str, ledger_copies: Sequence[Path] = ()) -> None:
        super().__init__()
        self.path, self._name, self._ledger_copies = Path(path), name, ledger_copies
        self._masked = self.path / "masked.txt"
        self._outbox, self._clients = self.path / "outbox", self.path / "clients"

    def __enter__(self) -> Self:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        note = self.path / "site.json"
        if note.exists() and _SITE.read(note).site != self._name:
            raise InputError(
                f"{self.path} is the state of another site. Give each site a folder of its own."
            )
        try:
            self.enter_context(filelock.FileLock(self.path / "lock").acquire(timeout=0))
        except filelock.Timeout:
            raise InputError(f"Another site is running with {self.path}. Stop it first.") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._open(note)
            on_failure.pop_all()
        return self

    def _open(self, note: Path) -> None:
        used = note.exists() or (self.path / "audit.jsonl").exists()
        self.ledger = Ledger(self.path, self._ledger_copies, used)
        if not used:
            self.ledger.set_budget(None, None, ())  # from now on, its absence is a loss
        if not note.exists():
            _SITE.write(note, _Owner(self._name))
        for folder in (self._outbox, self._clients):
            folder.mkdir(0o700, exist_ok=True)
        self._log = AuditLog(self.path)
        self._masked.touch()
        lines = (line.split() for line in self._masked.read_text("ascii", "replace").splitlines())
        self.cohorts = {line[0]: line[1] for line in lines if len(line) == 2}

    def folder_of(self, study: str) -> Path:
        for folder in (self.path / "studies", self.path / "studies" / study):
            folder.mkdir(0o700, exist_ok=True)
        return folder

    def audit(self, event: str, **facts: Any) -> None:
        """An upload is on the disk's record before it leaves."""
        self._log.append(event, **facts)

    def keyed_hash(self, key: Key, message: bytes) -> str:
        """A hash that nobody else can compute, and so test guesses against. Its secret comes from
        the first key that the folder was used with, so that a run outlives that key."""
        path = self.path / "secret.json"
        if not path.exists():
            _SECRET.write(path, _Secret(key.secret(b"covey mark")), private=True)
        mac = hmac.HMAC(_SECRET.read(path).secret, SHA256())
        mac.update(message)
        return mac.finalize().hex()[:32]

    def bind(self, request: str, cohort: object) -> None:
        """Remembers for good that this request's values go to this cohort, and refuses another."""
        digest = fingerprint(cohort)
        if request not in self.cohorts:
            # It begins a line, since a crash or a full disk may have cut the last.
            files.append(self._masked, f"\n{request} {digest}".encode())
            files.sync(self._masked)
        if self.cohorts.setdefault(request, digest) != digest:
            raise Refusal(
                "The site has answered this request for another cohort, and does so once."
            )

    def put(self, request: str, step: str, pieces: Iterable[codec.Buffer]) -> list[str]:
        """Stores an upload, and returns the hashes of its chunks. It is not `stored` until it is
        on record, and then sealed."""
        hashes = []
        with (self._outbox / f"{request}.{step}").open("wb") as file:
            for body in chunks(pieces):
                file.writelines(body.pieces)
                hashes.append(body.hash)
        return hashes

    def seal(self, request: str, step: str, hashes: list[str]) -> None:
        (self._outbox / f"{request}.{step}.json").write_text(json.dumps(hashes))

    def stored(self, request: str, step: str) -> list[str] | None:
        """The hashes of an upload's chunks, if all of it has survived."""
        with contextlib.suppress(OSError, ValueError):
            hashes = json.loads((self._outbox / f"{request}.{step}.json").read_bytes())
            if all(Body.of(self.chunk(request, step, i)).hash == h for i, h in enumerate(hashes)):
                return hashes
        return None

    def chunk(self, request: str, step: str, index: int) -> bytes:
        with (self._outbox / f"{request}.{step}").open("rb") as file:
            file.seek(index * CHUNK)
            return file.read(CHUNK)

    def empty_outbox(self) -> None:
        for path in self._outbox.iterdir():
            path.unlink()

    def keep(self, token: str, value: RuntimeValue, type_: Type) -> None:
        """A state is never changed. A round that is run again starts from the same one."""
        path, pieces = self._client(token), codec.encode(value, type_)
        content = b"".join([sha256(str(type_).encode(), *pieces).encode(), *pieces])
        if path.exists() and path.read_bytes() != content:
            raise Lost
        files.write(path, content)

    def kept(self, token: str, type_: Type) -> RuntimeValue:
        path = self._client(token)
        content = memoryview(path.read_bytes() if path.exists() else b"")
        if sha256(str(type_).encode(), content[64:]).encode() != content[:64]:
            raise Refusal(
                "The site no longer has its state from the earlier rounds. Start it with the "
                "--state that it had then, or begin a new run."
            )
        return codec.decode(content[64:], type_)

    def forget(self, token: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._client(token))

    def _client(self, token: str) -> Path:
        if not _TOKEN.fullmatch(token):
            raise Refusal("That is no name of a state.")
        return self._clients / token
