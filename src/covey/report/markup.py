"""Builds HTML and SVG. Every string is escaped, unless it is `Markup` that this module made."""

import html
from typing import Any

from covey.report.wording import inert


class Markup(str):
    """Needs no more escaping."""


def join(*children: Any) -> Markup:
    """Takes text, markup and lists of them, and leaves out None."""
    return Markup("".join(map(_rendered, children)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`. None is left out."""
    written = ""
    for key, value in attributes.items():
        if value is not None:
            text = f"{value:.1f}" if isinstance(value, float) else _escaped(value)
            written += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def _rendered(child: Any) -> str:
    if child is None:
        return ""
    if isinstance(child, list):
        return join(*child)
    return child if isinstance(child, Markup) else _escaped(child)


def _escaped(value: object) -> str:
    return html.escape("\n".join(map(inert, str(value).split("\n"))))
