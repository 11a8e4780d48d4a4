"""Drafts a schema from what `inspect` has found, for people to edit."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from covey.core.errors import ExistingFileError
from covey.frame import roles
from covey.tabular.inputs import features
from covey.tabular.inputs.features import LeftOut
from covey.tabular.inputs.label import in_order
from covey.tabular.inputs.profile import Profile

_HEAD = """\
# The agreed variables. This draft shows what the data holds, so read it before you send it round.
# Delete the variables that the study does not need, and correct the levels and ranges.
version = 1
"""
_TAIL = """
# A site that writes a variable its own way says how:
#   [sites.north.sex]
#   column = "gender"
#   codes = { F = "female", M = "male" }
#   [sites.north.weight]
#   scale = 0.4536
#   missing = [-9]
# The time between two dates is a variable too:
#   [variables.stay]
#   type = "number"
#   between = ["admitted", "discharged"]
#   unit = "days"
"""


def check_new(path: str | os.PathLike[str]) -> None:
    if Path(path).exists():
        raise ExistingFileError(f"{path} exists, and may have been edited. Choose another name.")


def write(
    path: str | os.PathLike[str],
    profiles: Sequence[Profile],
    labels: dict[str, Profile],
    left_out: dict[str, LeftOut],
    disagreements: Sequence[dict[str, Any]],
    missing: dict[str, list[str]],
) -> None:
    """The `labels` hold classes, even if those are written as numbers."""
    lines = [_HEAD.rstrip()]
    for column in (each for each in profiles if each.kind != "other"):
        bare = re.fullmatch(r"[A-Za-z0-9_-]+", column.name)
        lines += ["", f"[variables.{column.name if bare else _quoted(column.name)}]"]
        lines += _entry(labels.get(column.name, column), left_out.get(column.name))
        codes = missing.get(column.name)
        if codes:
            lines.append(f"missing = [{', '.join(map(_quoted, codes))}]")
        remarks = (each["text"] for each in disagreements if each["column"] == column.name)
        lines += [f"# {remark}" for remark in map(_printable, remarks)]
    with Path(path).open("x", encoding="utf-8") as file:
        file.write("\n".join([*lines, _TAIL]))


def _entry(column: Profile, left_out: LeftOut | None) -> Iterator[str]:
    holds, numbers = left_out and left_out.holds, column.numbers
    if holds == "ids":
        yield 'type = "id"'
    elif numbers and not 0 < column.distinct <= features.MOST_CATEGORIES:
        yield 'type = "number"'
        span = numbers.max - numbers.min
        if span > 0 and max(-numbers.min, numbers.max) < 1e100:
            digits = -math.floor(math.log10(span / 2))  # rounded outwards, which hides the extremes
            ends = math.floor(numbers.min * 10**digits), math.ceil(numbers.max * 10**digits)
            yield f"range = [{', '.join(f'{end / 10**digits:.15g}' for end in ends)}]"
        else:
            yield "# Give the range of what is plausible, such as range = [0, 120]."
    elif roles.are_dates(column.categories):
        yield 'type = "date"'
        if not all(re.match(r"\d{4}-\d\d-\d\d", text) for text in column.categories):
            yield '# Say how it is written, such as format = "%d/%m/%Y".'
    elif holds == "free text" or not 0 < column.distinct <= features.MOST_CATEGORIES:
        yield 'type = "text"'
    else:
        yield 'type = "category"'
        yield f"levels = [{', '.join(map(_quoted, in_order(column)))}]"
        if column.withheld:
            yield "# Some levels are too rare to leave the sites. Ask for them."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)
