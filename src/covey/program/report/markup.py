"""Builds HTML. Every string is escaped, unless it is `Markup` that this module made."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any


class Markup(str):
    """Needs no more escaping."""


def join(*children: Any) -> Markup:
    """Takes text, markup and lists of them, and leaves out None."""
    return Markup("".join(map(_rendered, children)))


def _rendered(child: Any) -> str:
    if isinstance(child, list):
        return join(*child)
    return child if isinstance(child, Markup) else "" if child is None else html.escape(str(child))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    written = ""
    for key, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float) else html.escape(str(value))
        written += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def section(title: str, *children: Any) -> Markup | None:
    """None if there is nothing to show."""
    content = join(*children)
    return tag("section", tag("h2", title), content) if content else None


def note(*children: Any) -> Markup:
    return tag("p", *children, class_="note")


def grid(figures: Iterable[Markup | None]) -> Markup | None:
    content = join(*figures)
    return tag("div", content, class_="grid") if content else None


def tiles(facts: Iterable[tuple[str, str]]) -> Markup:
    cells = [tag("div", tag("dt", name), tag("dd", value)) for name, value in facts]
    return tag("dl", cells, class_="tiles")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    head = tag("thead", tag("tr", [tag("th", name) for name in header]))
    body = [tag("tr", tag("th", first), [tag("td", x) for x in rest]) for first, *rest in rows]
    return tag("div", tag("table", head, tag("tbody", body)), class_="scroll")


def bar(shares: Iterable[tuple[float, str, str]]) -> Markup:
    """Pieces side by side, each a share of the width, a colour's class and a tooltip."""
    pieces = [
        tag("i", class_=colour, style=f"width:{share:.1%}", title=title)
        for share, colour, title in shares
        if share > 0
    ]
    return tag("span", pieces, class_="bar")


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    keys = [tag("span", tag("i", class_=colour), tag("bdi", name)) for name, colour in entries]
    return tag("span", keys, class_="legend")


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return "\N{EN DASH}"
    if math.isfinite(value) and abs(value) < 1e12 and (isinstance(value, int) or abs(value) >= 1e3):
        return f"{value:,.0f}"
    return f"{value:#.4g}" if value else "0"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def byte_size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"
