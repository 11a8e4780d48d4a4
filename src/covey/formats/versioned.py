"""A stored format, declared once: its name, its version, its type and its migrations."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from covey.core.errors import InputError
from covey.formats import files, records
from covey.formats.files import PathLike

T = TypeVar("T")
Json = dict[str, Any]

# What code raises when it meets content of the wrong shape.
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Format(Generic[T]):
    """A JSON object that begins with `format` and `version`, and whose other keys are a `content`.

    `content` is a type that msgspec checks: a Struct, a dataclass, a TypedDict or `dict`.
    `migrations[n]` turns the content of version n into that of n + 1. A version with no entry needs
    no change. Then `complete` fills in what earlier releases left out. `cure` ends the message for
    a damaged file, which is raised as an `error`. The files of a format that is not `named` have
    only a `version`. A format that is no JSON has its own reader, which calls `check_version`.

    >>> TALLY = Format("covey tally", 2, dict, migrations={1: lambda old: {"count": old["n"]}})
    >>> TALLY.from_json({"format": "covey tally", "version": 1, "n": 3}, "tally.json")
    {'count': 3}
    """

    name: str
    version: int
    content: type[T]
    _: KW_ONLY
    migrations: Mapping[int, Callable[[Json], Json]] = field(default_factory=dict)
    complete: Callable[[Json], Json] = dict
    cure: str = "Restore it from a backup."
    error: type[InputError] = InputError
    named: bool = True

    def __post_init__(self) -> None:
        if is_dataclass(self.content) and issubclass(self.content, dict):  # msgspec would crash
            raise TypeError("Declare a result's format with dict, and rebuild it by from_json.")

    def read(self, path: PathLike) -> T:
        """A file that is absent raises FileNotFoundError."""
        return self.loads(Path(path).read_bytes(), path)

    def write(
        self, path: PathLike, value: T, *, indent: int | None = None, private: bool = False
    ) -> None:
        """Replaces the file atomically. Only its owner can read a `private` one."""
        files.write(Path(path), self.dumps(value, indent=indent), private=private)

    def loads(self, text: bytes | str, source: object) -> T:
        """`source` is what a message calls the text, such as its path."""
        with self.reading(source):
            stored = json.loads(text)  # msgspec's own parser refuses lone surrogates and NaN
        return self.from_json(stored, source)

    def dumps(self, value: T | Json, *, indent: int | None = None) -> bytes:
        """Strict JSON, in which NaN is null and an infinity is text."""
        return json.dumps(records.strict(self.to_json(value)), indent=indent).encode()

    def to_json(self, value: T | Json) -> Json:
        name = {"format": self.name} if self.named else {}
        content = value if isinstance(value, dict) else msgspec.to_builtins(value)
        return {**name, "version": self.version, **content}

    def from_json(self, stored: Any, source: object) -> T:
        """The content, migrated to this version and checked."""
        if not self.claims(stored):
            raise self.damaged(source, f'it is no "{self.name}"')
        version = self.check_version(stored.get("version"), source)
        header = ("format", "version") if self.named else ("version",)
        content = {key: value for key, value in stored.items() if key not in header}
        with self.reading(source):
            for older in range(version, self.version):
                if older in self.migrations:
                    content = self.migrations[older](content)
            return msgspec.convert(self.complete(content), self.content)

    def check_version(self, version: Any, source: object) -> int:
        if type(version) is not int or version < 1:
            raise self.damaged(source, "it has no version")
        if version > self.version:
            raise self.error(f"{source} has version {version}. Upgrade covey to read it.")
        return version

    def claims(self, stored: Any) -> bool:
        """Whether parsed JSON says that it is of this format, in any version."""
        return isinstance(stored, dict) and (not self.named or stored.get("format") == self.name)

    @contextlib.contextmanager
    def reading(self, source: object) -> Iterator[None]:
        """Within it, an error that content of the wrong shape would cause is `damaged`."""
        try:
            yield
        except _WRONG_SHAPE as error:
            if type(error) is self.error and self.error is not InputError:
                raise  # it already says what is wrong
            why = f"it lacks {error}" if type(error) is KeyError else str(error).rstrip(".")
            raise self.damaged(source, why) from error

    def damaged(self, source: object, why: str) -> InputError:
        return self.error(f"{source} is damaged ({why[:200]}). {self.cure}")
