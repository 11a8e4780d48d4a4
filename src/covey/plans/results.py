"""The folder of a plan's results: a file for each, and a list of all that the plan has."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from covey.formats import Format
from covey.report import Block, Bullets, Reportable
from covey.stats.base import Stored, read_result, stored

CONTENTS = "_plan.json"  # no analysis has such a name


class Contents(msgspec.Struct):
    """The `finished` analyses are in the plan's order. `lacking` says why each other has no
    result."""

    title: str
    is_made_up: bool
    finished: list[str]
    lacking: dict[str, str]

    def heading(self, title: str = "") -> str:
        return (title or self.title) + (" (made-up rows)" if self.is_made_up else "")

    def reported(self, results: Mapping[str, Any]) -> list[Reportable]:
        lacking = [_Lacking(self.lacking)] if self.lacking else []
        return [*(results[name] for name in self.finished), *lacking]


_CONTENTS = Format("covey plan results", 1, Contents, cure="Repeat its `covey run`.")
_FINISHED = Format(
    "covey finished analysis", 1, dict, cure="Delete it, and it is worked out again."
)


@dataclass
class _Lacking(Reportable):
    """A reader must see all that the plan has, and not only what worked."""

    reasons: dict[str, str]
    title = "Planned analyses without a result"  # type: ignore[assignment]

    def blocks(self) -> list[Block]:
        return [Bullets([f"{name}: {why}" for name, why in self.reasons.items()])]


def write_results(folder: Path, contents: Contents, results: Mapping[str, Any]) -> None:
    """What an earlier run has left there, perhaps of made-up rows or under a name that the plan no
    longer has, must not pass for a result."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = contents_of(folder)
    stale = {*contents.lacking, *(earlier.finished if earlier else ())} - results.keys()
    for path in [path for path in folder.glob("*.json") if path.stem in stale]:
        path.unlink()
    for name, result in results.items():
        if isinstance(result, Stored):
            result.save(folder, name)
        else:
            write_finished(folder / f"{name}.json", result)
    _CONTENTS.write(folder / CONTENTS, contents)


def contents_of(folder: Path) -> Contents | None:
    """None if no plan has been run into it."""
    return _CONTENTS.read(folder / CONTENTS) if (folder / CONTENTS).exists() else None


def read_results(folder: Path, contents: Contents) -> list[Reportable]:
    """Those of the plan, and then any that other commands have stored there."""
    results: dict[str, Any] = {result.name: result for result in stored(folder)}
    others = [result for name, result in results.items() if name not in contents.finished]
    for name in set(contents.finished) - results.keys():
        path = folder / f"{name}.json"
        results[name] = read_finished(path) if path.exists() else read_result(path)
    return [*contents.reported(results), *others]


def write_finished(path: Path, result: Any, private: bool = False) -> None:
    """The result of any method."""
    kind = f"{type(result).__module__.removeprefix('covey.')}:{type(result).__name__}"
    _FINISHED.write(path, {"class": kind, "result": dict(result)}, private=private)


def read_finished(path: Path) -> Any:
    content = _FINISHED.read(path)
    with _FINISHED.reading(path):
        return pkgutil.resolve_name(f"covey.{content['class']}").from_json(content["result"])
