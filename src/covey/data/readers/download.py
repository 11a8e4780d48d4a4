"""Fetches an LZMA-compressed file, checks it, and keeps it unpacked in a cache."""

from __future__ import annotations

import hashlib
import lzma
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from covey.core.checks import require
from covey.core.errors import InputError, MissingFileError
from covey.data import digest

if TYPE_CHECKING:
    from rich.progress import Progress

Place = str | os.PathLike[str] | None


def fetch(
    name: str, sha256: str | None, source: str | os.PathLike[str], cache: Place, progress: bool
) -> Path:
    """The unpacked file `name`, from an address, a file or a folder. The hash is of `name`.lzma.

    The file appears in the cache only when it is complete.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "covey")
    folder = default if cache is None else Path(cache).expanduser()
    if (url := str(source)).startswith(("http://", "https://")):
        url = url if url.endswith(".lzma") else f"{url.rstrip('/')}/{name}.lzma"
        # Without a known hash, one source's file must not pass for another's.
        copy, origin, version = None, url, sha256 or digest.of_json(url)
    else:
        if (copy := _local_copy(Path(source).expanduser(), name)).suffix != ".lzma":
            return copy
        origin, version = str(copy), digest.of_files([copy])
    if not (target := folder / version[:16] / name).exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch, _bars(progress) as bars:
            packed = copy or _download(url, Path(scratch, "download.lzma"), bars)
            _check_hash(packed, origin, sha256)
            _unpack(packed, origin, Path(scratch, name), bars).replace(target)
    return target


def _local_copy(path: Path, name: str) -> Path:
    candidates = [path / name, path / f"{name}.lzma"] if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise MissingFileError(f"There is no file {' or '.join(map(str, candidates))}.")


def _download(url: str, target: Path, bars: Progress) -> Path:
    pooch = require("pooch", extra="datasets")
    bar = _DownloadBar(bars, f"Downloading {url.rpartition('/')[2]}")
    try:
        pooch.HTTPDownloader(progressbar=bar, chunk_size=2**20)(url, str(target), None)
    except OSError as error:
        raise OSError(
            f"{url} could not be downloaded: {error}. Try again, or pass a copy as source=."
        ) from error
    return target


def _check_hash(packed: Path, origin: str, sha256: str | None) -> None:
    with packed.open("rb") as file:
        if sha256 and (found := hashlib.file_digest(file, "sha256").hexdigest()) != sha256:
            raise InputError(
                f"{origin} has the SHA-256 {found}, not {sha256}. Fetch it again or, if you "
                "trust it, unpack it and pass that file as source=."
            )


def _unpack(packed: Path, origin: str, target: Path, bars: Progress) -> Path:
    raw = bars.open(packed, "rb", description=f"Unpacking {target.name}")
    with raw, lzma.open(raw) as unpacked, target.open("wb") as out:
        try:
            shutil.copyfileobj(unpacked, out, 2**20)
        except (EOFError, lzma.LZMAError) as error:
            raise InputError(f"{origin} is damaged or cut short. Fetch it again.") from error
        out.flush()
        os.fsync(out.fileno())
    return target


def _bars(shown: bool) -> Progress:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    return Progress(*columns, console=Console(stderr=True, quiet=not shown), disable=not shown)


class _DownloadBar:
    """The bar that Pooch drives, drawn by Rich."""

    def __init__(self, bars: Progress, description: str) -> None:
        self.total = 0
        self._bars, self._task = bars, bars.add_task(description, total=None)

    def update(self, size: int) -> None:
        self._bars.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._bars.update(self._task, completed=0)

    def close(self) -> None:
        self._bars.refresh()
