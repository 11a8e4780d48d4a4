"""The audit log: a line of JSON for each event, in a chain of hashes.

A line's `previous` is the SHA-256 of the line before it, with its line end. The first line of the
chain has that of all before it, which may be nothing, or lines of a release that kept no chain.
The file audit.last says where the last line that is known to be on the disk begins, and its hash.
So lines that are taken from the end are missed too.
"""

import contextlib
import datetime
import json
import mmap
import os
from pathlib import Path
from typing import Any

import msgspec

from covey.core.errors import InputError
from covey.formats import Format, files
from covey.sites.keys import sha256

FILE, LAST = "audit.jsonl", "audit.last"
_REQUIRED = ("request", "privacy", "upload")  # what may not happen unless it is on record
_SYNCED = ("start", "stop", "cut", "gap", "upload")


class Last(msgspec.Struct):
    offset: int
    hash: str


_LAST = Format("covey audit end", 1, Last)


class AuditLog:
    """Opening it mends a last line that a crash has cut."""

    def __init__(self, folder: Path) -> None:
        self._path, self._last = folder / FILE, folder / LAST
        self._missed = 0
        self._path.touch()
        shortened = is_shortened(folder)
        self._size, self._previous, fragment = _end_of(self._path)
        if shortened:
            self.append("gap", reason="Lines at the end of the log were removed or changed.")
        if fragment:
            self.append("cut", text=fragment.decode(errors="replace"))

    def append(self, event: str, **facts: Any) -> None:
        """If the disk takes no more, the log stays whole. The next line that fits says how many
        were `missed`, and an event that must be on record raises the OSError."""
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "event": event, **facts}
        if self._missed:
            entry["missed"] = self._missed
        line = json.dumps(entry | {"previous": self._previous}).encode() + b"\n"
        try:
            self._write(line, sync=event in _SYNCED)
        except OSError:
            if event in _REQUIRED:
                raise
            self._missed += 1
            return
        last = Last(self._size, sha256(line))
        self._size, self._previous, self._missed = self._size + len(line), last.hash, 0
        if event in _SYNCED:
            with contextlib.suppress(OSError):  # it then names an earlier line, which is true too
                self._note(last)

    def _write(self, line: bytes, sync: bool) -> None:
        self._drop_fragment()
        try:
            files.append(self._path, line)
            if sync:
                files.sync(self._path)
        except OSError:
            self._drop_fragment()
            raise

    def _drop_fragment(self) -> None:
        if self._path.exists() and self._path.stat().st_size > self._size:
            os.truncate(self._path, self._size)

    def _note(self, last: Last) -> None:
        """In place, which is quick and needs no room on the disk."""
        self._last.touch()
        with self._last.open("r+b") as file:
            file.write(_LAST.dumps(last).ljust(200))


def parsed(line: bytes) -> dict[str, Any] | None:
    """The event on a line, unless it is none."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(line):
            case {"time": str(), "event": str()} as entry:
                return entry
    return None


def is_shortened(folder: Path) -> bool:
    """Whether the line that audit.last names is gone. It may have been cut short."""
    try:
        last = _LAST.read(folder / LAST)
    except (FileNotFoundError, InputError):
        return False
    with (folder / FILE).open("rb") as file:
        file.seek(max(last.offset, 0))
        line = file.readline()
    is_cut = bool(line) and not line.endswith(b"\n")
    return not is_cut and sha256(line) != last.hash


def _end_of(path: Path) -> tuple[int, str, bytes]:
    """The size of the whole lines, the next line's `previous`, and what follows those lines."""
    if not path.stat().st_size:
        return 0, sha256(), b""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        size = content.rfind(b"\n") + 1
        line = content[content.rfind(b"\n", 0, max(size - 1, 0)) + 1 : size]
        is_chained = "previous" in (parsed(line) or {})
        return size, sha256(line if is_chained else content[:size]), content[size:]
