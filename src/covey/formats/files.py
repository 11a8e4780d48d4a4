"""Atomic, durable writes: a crash cannot leave a file half written."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

UNFINISHED = ".partial"


def write(path: Path, content: bytes, *, private: bool = False) -> None:
    """Afterwards `path` has all of its old content or all of the new, even if the power fails.
    Only its owner can read a `private` file."""
    with replacing(path, private=private) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Like `write`, for content that the block writes to the file that it is given."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{UNFINISHED}")
    try:
        with _naming(path):
            if private:
                partial.touch(0o600)
            yield partial
            sync(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Windows and some network drives cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def append(path: Path, content: bytes) -> None:
    with _naming(path), path.open("ab") as file:
        file.write(content)


def sync(path: Path) -> None:
    with _naming(path), path.open("ab") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Adds the path to an OSError, because the one for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
