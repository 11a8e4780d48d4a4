"""A site's state folder.

site.json     its version, and whose it is
audit.jsonl   each request, refusal, failure and upload
masked.txt    each request for which it has uploaded, and a hash of the cohort
ledger.json   the privacy budget, and what has been spent of it
outbox/       the latest request's uploads as they were sent, to send them again
clients/      what algorithms such as SCAFFOLD keep at the site
"""

import contextlib
import datetime
import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import filelock

from covey.core import codec
from covey.core.errors import InputError, Refusal
from covey.core.types import Type
from covey.core.values import RuntimeValue
from covey.formats import PathLike, files
from covey.sites.keys import sha256
from covey.sites.ledger import Ledger
from covey.sites.messages import CHUNK, Body, chunks

_FORMAT, _VERSION = "covey site", 1
_TOKEN = re.compile("[0-9a-f]{32}")


class Lost(Exception):
    """The site was restarted, and lacks what it held for the request. The call must begin anew."""


class State(contextlib.ExitStack):
    def __init__(self, path: PathLike, name: str) -> None:
        super().__init__()
        self.path, self._name = Path(path), name
        self._audit, self._masked = self.path / "audit.jsonl", self.path / "masked.txt"
        self._outbox, self._clients = self.path / "outbox", self.path / "clients"

    def __enter__(self) -> Self:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        own, note = {"format": _FORMAT, "version": _VERSION, "site": self._name}, "site.json"
        if (self.path / note).exists():
            with contextlib.suppress(ValueError):
                own = {} if json.loads((self.path / note).read_bytes()) == own else own
            if own:
                raise InputError(
                    f"{self.path} is the state of another site or of a newer covey, or its {note} "
                    "is damaged. Give each site a folder of its own."
                )
        try:
            self.enter_context(filelock.FileLock(self.path / "lock").acquire(timeout=0))
        except filelock.Timeout:
            raise InputError(f"Another site is running with {self.path}. Stop it first.") from None
        if own:
            files.write(self.path / note, json.dumps(own).encode())
        for folder in (self._outbox, self._clients):
            folder.mkdir(0o700, exist_ok=True)
        for log in (self._audit, self._masked):
            with log.open("a+b") as file:  # a crash may have cut the last line
                file.seek(max(file.tell() - 1, 0))
                file.write(b"" if file.read(1) in b"\n" else b"\n")
        lines = (line.split() for line in self._masked.read_text("ascii", "replace").splitlines())
        self.cohorts = {line[0]: line[1] for line in lines if len(line) == 2}
        return self

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.path)

    def audit(self, event: str, **facts: Any) -> None:
        """An upload is on the disk's record before it leaves."""
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": time, "event": event, **facts})
        files.append(self._audit, line.encode() + b"\n")
        if event == "upload":
            files.sync(self._audit)

    def bind(self, request: str, cohort: object) -> None:
        """Remembers for good that this request's values go to this cohort, and refuses another."""
        digest = sha256(json.dumps(cohort, sort_keys=True).encode())[:32]
        if request not in self.cohorts:
            files.append(self._masked, f"{request} {digest}\n".encode())
            files.sync(self._masked)
        if self.cohorts.setdefault(request, digest) != digest:
            raise Refusal(
                "The site has answered this request for another cohort, and does so once."
            )

    def put(self, request: str, step: str, pieces: Iterable[codec.Buffer]) -> list[str]:
        """Stores an upload, and returns the hashes of its chunks."""
        hashes = []
        with (self._outbox / f"{request}.{step}").open("wb") as file:
            for body in chunks(pieces):
                file.writelines(body.pieces)
                hashes.append(body.hash)
        (self._outbox / f"{request}.{step}.json").write_text(json.dumps(hashes))
        return hashes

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
        if (path := self._client(token)).exists():
            raise Lost
        pieces = codec.encode(value, type_)
        files.write(path, b"".join([sha256(str(type_).encode(), *pieces).encode(), *pieces]))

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
