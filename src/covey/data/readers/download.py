"""Fetches an LZMA-compressed file, checks it, and keeps it unpacked in a cache."""

import hashlib
import lzma
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from covey.core.checks import require
from covey.core.errors import InputError, MissingFileError
from covey.data import digest

Place = str | os.PathLike[str] | None


def fetch(
    name: str, sha256: str | None, source: str | os.PathLike[str], cache: Place, progress: bool
) -> Path:
    """The unpacked file `name`, from an address, a file or a folder. The hash is of `name`.lzma."""
    folder = _default_cache() if cache is None else Path(cache).expanduser()
    if str(source).startswith(("http://", "https://")):
        url = (
            str(source)
            if str(source).endswith(".lzma")
            else f"{str(source).rstrip('/')}/{name}.lzma"
        )
        # Without a known hash, one source's file must not pass for another's.
        target = folder / (sha256 or digest.of_json(url))[:16] / name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                _unpack(_download(url, Path(scratch), progress), url, sha256, target, progress)
        return target
    copy = _local_copy(Path(source).expanduser(), name)
    if copy.suffix != ".lzma":
        return copy
    target = folder / digest.of_files([copy])[:16] / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        _unpack(copy, str(copy), sha256, target, progress)
    return target


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "covey")


def _local_copy(path: Path, name: str) -> Path:
    candidates = [path / name, path / f"{name}.lzma"] if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise MissingFileError(f"There is no file {' or '.join(map(str, candidates))}.")


def _download(url: str, folder: Path, progress: bool) -> Path:
    pooch = require("pooch", extra="datasets")
    target = folder / "download.lzma"
    with _bars(progress) as bars:
        bar = _DownloadBar(bars, f"Downloading {url.rpartition('/')[2]}")
        try:
            pooch.HTTPDownloader(progressbar=bar, chunk_size=2**20)(url, str(target), None)
        except OSError as error:
            raise OSError(
                f"{url} could not be downloaded: {error}. Try again, or pass a copy as source=."
            ) from error
    return target


def _unpack(packed: Path, origin: str, sha256: str | None, target: Path, progress: bool) -> None:
    """`target` appears only when it is complete."""
    if sha256 is not None:
        with packed.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != sha256:
            raise InputError(
                f"{origin} has the SHA-256 {found}, not {sha256}. Fetch it again or, if you "
                "trust it, unpack it and pass that file as source=."
            )
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch, _bars(progress) as bars:
        partial = Path(scratch, target.name)
        with (
            bars.open(packed, "rb", description=f"Unpacking {target.name}") as raw,
            lzma.open(raw) as unpacked,
            partial.open("wb") as out,
        ):
            try:
                shutil.copyfileobj(unpacked, out, 2**20)
            except (EOFError, lzma.LZMAError) as error:
                raise InputError(f"{origin} is damaged or cut short. Fetch it again.") from error
            out.flush()
            os.fsync(out.fileno())
        partial.replace(target)


def _bars(shown: bool) -> Any:
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    return Progress(*columns, console=Console(stderr=True, quiet=not shown), disable=not shown)


class _DownloadBar:
    """The bar that Pooch drives, drawn by Rich."""

    def __init__(self, bars: Any, description: str) -> None:
        self.total = 0
        self._bars, self._task = bars, bars.add_task(description, total=None)

    def update(self, size: int) -> None:
        self._bars.update(self._task, total=self.total or None, advance=size)

    def reset(self) -> None:
        self._bars.update(self._task, completed=0)

    def close(self) -> None:
        self._bars.refresh()
