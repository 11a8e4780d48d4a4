"""Keeps compiled code on disk, so that the next process need not compile it.

JAX makes the keys and serialises the code. Its own store is not used: there is one for the whole
process and it is opened once, so it would take the user's other code too, and ignore a folder that
the user names later. It also never replaces a damaged entry.

Compiled code holds what a function closes over, which may be someone's rows. So each entry is
encrypted under JAX's key for it, a hash of the code with its constants, and that key is not stored.
Only a process that has those constants already can read the entry.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.backends.jax.private import cache_hooks

VARIABLE = "COVEY_COMPILATION_CACHE"
MAX_BYTES = 512 << 20
_SUFFIX = ".covey-sealed"  # the folder may hold other files, which are left alone
_UNENCRYPTED = ".covey-code"  # entries of earlier releases, which are deleted
_NONCE, _TAG = 12, 16  # bytes
_LEAST_BYTES = 32 << 10  # what a small entry counts as, which bounds the number of files
_JAX_MIN_SECONDS = 1.0  # JAX's default. Ours is 0: even the smallest code loads sooner.


@contextlib.contextmanager
def disk_cache() -> Iterator[None]:
    """What this thread compiles meanwhile is cached, unless the user has set up JAX otherwise."""
    hooks = cache_hooks()
    if (
        hooks is None
        or os.environ.get(VARIABLE) in ("off", "0")
        or _setting("jax_compilation_cache_dir")
        or not _setting("jax_enable_compilation_cache")
        or hooks.module._cache not in (None, _store)
    ):
        yield
        return
    seconds = hooks.min_seconds.value
    with _lock:
        _store.threads.append(threading.get_ident())
        hooks.module._cache = _store
    try:
        with hooks.min_seconds(0.0 if seconds == _JAX_MIN_SECONDS else seconds):
            yield
    finally:
        with _lock:
            _store.threads.remove(threading.get_ident())
            if not _store.threads and hooks.module._cache is _store:
                hooks.module._cache = None


class _Store:
    """One file for each entry, written whole or not at all, so processes need no lock. Whatever
    goes wrong with the disk is a miss."""

    _path = Path(VARIABLE)  # JAX only logs it

    def __init__(self) -> None:
        self.threads: list[int] = []  # those inside `disk_cache`
        self.room: dict[Path, int] = {}  # how much may be written before a folder is trimmed again

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError, InvalidTag, ValueError):
            if path := self._file(key):
                with path.open("rb") as file:
                    if not _private(os.fstat(file.fileno())):
                        return None
                    nonce, sealed = file.read(_NONCE), file.read()
                with contextlib.suppress(OSError):
                    os.utime(path)
                return _cipher(key).decrypt(nonce, sealed, path.name.encode())
        return None

    def put(self, key: str, value: bytes) -> None:
        given = _setting("jax_compilation_cache_max_size")
        limit = MAX_BYTES if given is None or given < 0 else given
        size = max(_NONCE + len(value) + _TAG, _LEAST_BYTES)
        with contextlib.suppress(OSError, OverflowError):
            if size > limit or not (path := self._file(key)):
                return
            folder = path.parent
            if size > self.room.get(folder, 0):  # listing the folder each time would be slow
                self.room[folder] = max(size, limit // 16)
                _trim(folder, limit - self.room[folder])
            self.room[folder] -= size
            nonce = os.urandom(_NONCE)
            sealed = _cipher(key).encrypt(nonce, value, path.name.encode())
            handle, draft = tempfile.mkstemp(_SUFFIX, dir=folder)
            try:
                with open(handle, "wb") as file:
                    file.writelines([nonce, sealed])
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)

    def _file(self, key: str) -> Path | None:
        """Where an entry belongs. Whoever can write there can run code as this user."""
        if threading.get_ident() not in self.threads:
            return None
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        name = os.path.expanduser(os.environ.get(VARIABLE) or Path(home, "covey", "compiled"))
        if name.startswith("~"):  # the user has no home
            return None
        os.makedirs(name, mode=0o700, exist_ok=True)
        digest = hashlib.sha256(f"{key} {_processor()}".encode()).hexdigest()
        return Path(name, digest + _SUFFIX) if _private(os.stat(name)) else None


_store, _lock = _Store(), threading.Lock()


def _private(status: os.stat_result) -> bool:
    return os.name == "posix" and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _setting(name: str) -> Any:
    return getattr(jax.config, name, None)


def _cipher(key: str) -> AESGCM:
    return AESGCM(HKDF(hashes.SHA256(), 32, None, b"covey compiled code").derive(key.encode()))


def _trim(folder: Path, limit: int) -> None:
    """Deletes the entries that were used longest ago, until the rest fit."""
    for path in folder.glob(f"*{_UNENCRYPTED}"):
        path.unlink(missing_ok=True)
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            status = path.stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _LEAST_BYTES), path))
    for _, size, path in sorted(entries, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)


@functools.cache
def _processor() -> str:
    """Its model and features, or else the machine's name: machines may share a home folder."""
    lines = []
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        first = "".join(iter(lambda: file.readline().lstrip("\n"), ""))
        lines = re.findall(r"(?m)^(?:vendor_id|cpu family|model|flags|Features|CPU ).*", first)
    return "\n".join(lines) or platform.node()
