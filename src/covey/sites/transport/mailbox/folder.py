"""A mailbox's files: in a folder, or at an address that fsspec opens."""

import contextlib
import os
import secrets
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec

from covey.core.checks import require
from covey.core.errors import InputError, SiteError
from covey.data.readers.tables.addresses import is_address, without_passwords
from covey.formats import PathLike


class Mailbox:
    def __init__(self, address: PathLike) -> None:
        self._address = os.fspath(address)
        self.name = without_passwords(self._address, self._address)
        with self._reaching():
            if is_address(self._address):
                options = _options(self._address) | {"skip_instance_cache": True}
                self._system, self._root = fsspec.core.url_to_fs(self._address, **options)
            else:
                self._system = fsspec.filesystem("file")
                self._root = os.path.abspath(os.path.expanduser(self._address))

    def sizes(self) -> dict[str, int]:
        """Of its files, by name. A mailbox that does not exist yet has none."""
        with self._reaching():
            self._system.invalidate_cache()
            entries = (
                self._system.ls(self._root, detail=True) if self._system.exists(self._root) else []
            )
        files = (entry for entry in entries if entry["type"] == "file")
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in files}

    def wait_for_change(self, sizes: dict[str, int], pause: float, most: float) -> None:
        """Lists its files after each `pause`, until they differ from these `sizes` or `most`
        seconds have passed."""
        until = time.monotonic() + most
        while self.sizes() == sizes and time.monotonic() < until:
            time.sleep(pause)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with self._system.open(f"{self._root}/{name}", "rb") as file:
            yield file

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole, or not at all."""
        partial, path = f"{self._root}/.{secrets.token_hex(8)}.partial", f"{self._root}/{name}"
        with self._reaching():
            self._system.makedirs(self._root, exist_ok=True)
            self._system.pipe_file(partial, content)
            self._system.mv(partial, path)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        """Each of fsspec's drivers has errors of its own, which may show a password."""
        try:
            yield
        except Exception as error:
            cause = without_passwords(str(error), self._address) or type(error).__name__
            kind = InputError if isinstance(error, ImportError | ValueError) else SiteError
            raise kind(f"The mailbox {self.name} cannot be used: {cause.rstrip('.')}.") from None


def _options(address: str) -> dict[str, Any]:
    """fsspec trusts any SSH server. That is harmless with a key, but would give a password away."""
    parts = urllib.parse.urlsplit(address)
    if parts.scheme not in ("sftp", "ssh"):
        return {}
    paramiko, known_hosts = require("paramiko", extra="sftp"), Path.home() / ".ssh/known_hosts"

    class Known(paramiko.MissingHostKeyPolicy):  # type: ignore[name-defined]
        def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
            if not (known_hosts.exists() and paramiko.HostKeys(known_hosts).check(hostname, key)):
                raise InputError(f"Its key is not in {known_hosts}. Connect once with `sftp`.")

    return {"host_key_policy": Known} if parts.password else {}
