"""The base of every analysis's result: a dataclass, the dict of its JSON, and its blocks."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from covey.core.checks import require
from covey.core.errors import InputError, InputTypeError
from covey.formats import PathLike, fields
from covey.report import sheets
from covey.report.blocks import Block, Blocks, Heading, Paragraph, Table, shown, walk
from covey.report.figures import Flow


@dataclass(frozen=True)
class Inclusion:
    """Of so many `rows` at so many `sites`, those that were `analysed`, and how many sites were
    `contributing` to them. NaN is withheld. `notes` are sentences on who was left out. Results
    with the same `flow` diagram share it."""

    rows: float
    analysed: float
    sites: int
    contributing: float | None = None
    notes: Sequence[str] = ()
    flow: Flow | None = None


@dataclass(frozen=True)
class Disclosure:
    """What left the sites, in words: only in `totals` of all sites, or `from_each_site`. `at_sites`
    is false for a simulation. `by_site_allowed` is false if the study forbids results by site."""

    at_sites: bool
    totals: Sequence[str] = ()
    from_each_site: Sequence[str] = ()
    by_site_allowed: bool = True


class _NoTitle:
    """Empty text on an instance. The class has none, which `dataclass` would take as a default."""

    def __get__(self, instance: object, owner: type) -> str:
        if instance is None:
            raise AttributeError("title")
        return ""


class Reportable:
    """What can be printed and reported. A subclass gives `blocks`, and perhaps the hooks, whose
    answers `write` gathers across results. Most are a `Result`.

    `title` heads it in a report and in a terminal. It may be a property, a field or a constant.
    """

    if TYPE_CHECKING:

        @property
        def title(self) -> str: ...

    else:
        title = _NoTitle()

    def blocks(self) -> Blocks:
        """How it is shown."""
        raise NotImplementedError(f"{type(self).__name__} must say how it is shown, in blocks().")

    def methods(self) -> Sequence[str]:
        """Its sentences of a report's methods. One that several results have is said once."""
        return ()

    def included(self) -> Inclusion | None:
        """Its line of "Who was included"."""
        return None

    def between_sites(self) -> Blocks:
        """Its part of "Differences between sites". Only a report shows it."""
        return ()

    def disclosure(self) -> Disclosure | None:
        """Its part of "What left the sites"."""
        return None

    def notices(self) -> Sequence[tuple[str, str]]:
        """The kind and the text of what a command says on stderr, such as ("Withheld", why). They
        follow the blocks when it is printed, and in a report."""
        return ()

    def file_stem(self) -> str:
        """How the names of its tables' and figures' files begin."""
        return slug(self.title) or slug(type(self).__name__)

    def main_table(self) -> Table:
        """Its first table without a name, or else its first."""
        tables = [block for block in walk(self.blocks()) if isinstance(block, Table)]
        if not tables:
            raise InputError(f"This {type(self).__name__} has no table.")
        return next((table for table in tables if not table.name), tables[0])

    def to_pandas(self) -> Any:
        """Its main table as a `DataFrame`, unrounded."""
        header, rows = self.main_table().unrounded()
        return require("pandas", extra="pandas").DataFrame(rows, columns=header)

    def to_csv(self, path: PathLike) -> None:
        """Writes its main table, unrounded."""
        sheets.write(Path(path), self.main_table())

    def __repr__(self) -> str:
        notices = [Paragraph(f"{kind}: {notice}") for kind, notice in self.notices()]
        return text([*for_terminal(self), *notices])


class Result(Reportable, dict[str, Any]):
    """A subclass is a plain `@dataclass` with `blocks`. It is also the dict that `--json` prints.

    That has the fields in order, with dataclasses as dicts, and arrays and tuples as lists. It
    lacks those that are None, unless they have `field(metadata={"keep_none": True})`, and those
    whose names begin with an underscore. Setting a field sets its key. `from_json` is the inverse.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in vars(cls).get("__annotations__", ()):
            if callable(getattr(Result, name, None)):
                raise InputTypeError(
                    f"{cls.__name__} cannot have a field {name!r}, since every result has a method "
                    "of that name. Rename the field."
                )
        # `dataclass` writes its own, unless the class itself has them.
        for name in ("__repr__", "__eq__"):
            if name not in vars(cls):
                setattr(cls, name, getattr(cls, name))

    def __post_init__(self) -> None:
        # A frozen dataclass sets its fields without `__setattr__`.
        content = fields.to_dict(self, known=dict(self))
        self.clear()
        self.update(content)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        field = getattr(self, "__dataclass_fields__", {}).get(name)
        if field is None:
            return
        if fields.is_stored(field, value):
            self[name] = fields.to_plain(value)
        else:
            self.pop(name, None)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuilds a result from its parsed JSON, by the types of its fields. Where a `float` is
        expected, null is NaN. Content of another shape raises a ValueError."""
        if not dataclasses.is_dataclass(cls):
            raise InputTypeError(f"{cls.__name__} must be a dataclass.")
        return fields.from_plain(stored, cls)


def text(blocks: Blocks) -> str:
    """The blocks as a terminal shows them, without colours. Figures are left out."""
    from covey.report import terminal

    return terminal.render(blocks)


def for_terminal(result: Reportable) -> list[Block]:
    """Its blocks below its title, unless they begin with a heading of their own."""
    blocks = shown(result.blocks(), "terminal")
    if not result.title or (blocks and isinstance(blocks[0], Heading)):
        return blocks
    return [Heading(result.title), *blocks]


def slug(words: str) -> str:
    """A part of a file's name that is safe on any system."""
    return "-".join(re.findall(r"[^\W_]+", words.lower()))[:60].rstrip("-")
