"""Reads images from folders laid out as `client/label/file`."""

from __future__ import annotations

import functools
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from covey.core.checks import check_choice, check_integer, require
from covey.core.datasets.dataset import Dataset
from covey.core.datasets.table import Table
from covey.core.errors import InputError, InputTypeError, warn
from covey.core.types import StructType, TensorType, Type
from covey.data import digest
from covey.data.client_data import ClientData
from covey.data.readers.limits import MAX_PIXELS

_FORMATS = {
    ".bmp": "BMP", ".gif": "GIF", ".jpeg": "JPEG", ".jpg": "JPEG", ".pgm": "PPM", ".png": "PNG",
    ".ppm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
_CHANNELS = {"L": 1, "RGB": 3, "RGBA": 4}
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")


def read_images(
    folder: str | os.PathLike[str],
    *,
    size: tuple[int, int] | None = None,
    mode: Literal["L", "RGB", "RGBA"] = "RGB",
    labels: Sequence[str] | None = None,
) -> ImageFolders:
    """Clients whose elements are `<x=uint8[height,width,channels],y=int32>`, read on demand.

    Images are turned upright by their EXIF tag and stretched to `size`, (height, width). Without
    it they must all have one size. `y` is a position in the result's `labels`: the label folders
    of all clients in order, unless they are given, as they should be for a separate test set.
    """
    check_choice("mode=", mode, _CHANNELS)
    if size is not None:
        if np.shape(size) != (2,):
            raise InputTypeError(f"size= is (height, width), not {size!r}.")
        height, width = (check_integer("Each side in size=", side, least=1) for side in size)
        size = height, width
    return ImageFolders(Path(folder).expanduser().absolute(), size, mode, labels)


class ImageFolders(ClientData):
    """The result of `read_images`. `labels` holds the name of each label number."""

    def __init__(
        self, root: Path, size: tuple[int, int] | None, mode: str, labels: Sequence[str] | None
    ) -> None:
        self._root, self._mode, self._resizes = root, mode, size is not None
        self._files = _find_images(root)
        super().__init__(self._files)
        found = {_label(name) for names in self._files.values() for name in names}
        self.labels = _ordered(found) if labels is None else list(labels)
        if len(set(self.labels)) < len(self.labels):
            raise InputError(f"labels= names a label twice: {self.labels}.")
        if unknown := found - set(self.labels):
            raise InputError(f"{root} has the labels {_ordered(unknown)}, which labels= lacks.")
        self._model = self._paths(self._ids[0])[0]
        self._size = size or self._open(self._model).size[::-1]
        image = TensorType(np.uint8, (*self._size, _CHANNELS[mode]))
        self._type = StructType({"x": image, "y": np.int32})

    @property
    def element_type(self) -> Type:
        return self._type

    def _load(self, client_ids: Sequence[str]) -> Iterator[Dataset]:
        numbers = {label: number for number, label in enumerate(self.labels)}
        for client_id in client_ids:
            x = np.stack([self._pixels(path) for path in self._paths(client_id)])
            y = np.array([numbers[_label(name)] for name in self._files[client_id]], np.int32)
            yield Dataset(Table([x, y], self._type), owner=client_id)

    @functools.cached_property
    def _digest(self) -> str:
        sizes = [path.stat().st_size for client_id in self._ids for path in self._paths(client_id)]
        first = digest.of_files(self._paths(self._ids[0]))
        return digest.of_json([self._files, self.labels, sizes, first])

    def _paths(self, client_id: str) -> list[Path]:
        return [self._root / client_id / name for name in self._files[client_id]]

    def _pixels(self, path: Path) -> np.ndarray:
        image = self._open(path)
        if self._resizes:
            image = image.resize(self._size[::-1])
        if image.size[::-1] != self._size:
            raise InputError(
                f"{path} has the height and width {image.size[::-1]}, but {self._model} has "
                f"{self._size}. Pass size= to bring all images to one size."
            )
        return np.atleast_3d(np.asarray(image))

    def _open(self, path: Path) -> Any:
        pillow, operations = (require(f"PIL.{m}", extra="datasets") for m in ("Image", "ImageOps"))
        try:
            with pillow.open(path, formats=sorted(set(_FORMATS.values()))) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise InputError(f"it has more pixels than the limit of {MAX_PIXELS:,}")
                if image.mode[0] in "IF":  # converting it would clip every value at 255
                    raise InputError("it has more than 8 bits a pixel. Scale it to 8 first")
                return operations.exif_transpose(image).convert(self._mode)
        except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
            raise InputError(f"{path} cannot be read as an image: {error}.") from error


def _find_images(root: Path) -> dict[str, list[str]]:
    """Each client's images, as `label/file`."""
    files: dict[str, list[str]] = {}
    skipped = []
    for client in filter(Path.is_dir, _entries(root)):
        names = files[client.name] = []
        for label in _entries(client):
            for path in _entries(label) if label.is_dir() else [label]:
                if path != label and path.suffix.lower() in _FORMATS:
                    names.append(f"{label.name}/{path.name}")
                else:
                    skipped.append(path)
        if not names:
            raise InputError(f"{client} has no images in the layout client/label/file.")
    if not files:
        raise InputError(f"{root} has no folders. The layout is client/label/file.")
    if skipped:
        warn(
            f"{len(skipped)} entries are not read, such as {skipped[0]}. An image lies at "
            f"client/label/file and ends in {', '.join(_FORMATS)}."
        )
    return files


def _entries(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]


def _label(name: str) -> str:
    return unicodedata.normalize("NFC", name.partition("/")[0])  # macOS takes accents apart


def _ordered(labels: set[str]) -> list[str]:
    """In alphabetical order, but 2 before 10 if all are numbers."""
    ordered = sorted(labels)
    return sorted(ordered, key=int) if all(map(str.isdecimal, labels)) else ordered
