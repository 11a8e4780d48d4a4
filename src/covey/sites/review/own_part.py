"""A site's own part of what it sends, labelled and without masks, for its staff."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from covey.core.representation import structs
from covey.queries import Query
from covey.report import Block, Note, Paragraph, Section, Table
from covey.sites.catalog import Catalog
from covey.sites.work import Uploads

KINDS = {
    "description": "In the clear: the data's type, and a keyed hash that shows only if it changes",
    "masked": "Masked",
    "clear": "IN THE CLEAR",
}
_SHOWN = 24  # numbers of a tensor that is masked. Text, and what is in the clear, is shown whole
_MOST_SHOWN = 10_000


class OwnPart:
    """`uploads` has, for each value: its `kind`, what it is `for`, its `label` and `type`, its
    first `values`, and whether there are `more`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.uploads: list[dict[str, Any]] = []

    def add_description(self, description: Mapping[str, Any]) -> None:
        values = [description["mark"], f"min_rows {description['min_rows']}"]
        entry = {"kind": "description", "for": "The description of the data", "label": ""}
        self.uploads.append(entry | {"type": description["type"], "values": values, "more": False})

    def add_result(self, query: Query, result: Any) -> None:
        analyses = self._catalog.analyses_of(query)
        about = f"{', '.join(analyses)}: {query.sends}" if analyses else query.sends
        for label, values in _labelled(result):
            self._add("masked" if query.release == "total" else "clear", about, label, values)

    def add_uploads(self, uploads: Uploads) -> None:
        """Those of a query have been added as its result."""
        if uploads.are_queries:
            return
        about = "; ".join([uploads.title, *uploads.sends])
        for kind, tensors in (("masked", uploads.terms), ("clear", structs.flatten(uploads.clear))):
            for tensor in tensors:
                self._add(kind, about, "", tensor)

    def blocks(self) -> list[Block]:
        by_request: dict[str, list[dict[str, Any]]] = {}
        for upload in self.uploads:
            by_request.setdefault(upload["for"], []).append(upload)
        opening = (
            "These are this site's own values. Those that are masked leave as numbers that look "
            "random, and the coordinator can read only their total over all sites. This page stays "
            "here."
        )
        sections = [
            Section(
                about,
                [Table(["what", "how it leaves", "type", "values"], list(map(_row, uploads)))],
            )
            for about, uploads in by_request.items()
        ]
        return [
            Paragraph(opening),
            *sections,
            Note("A fresh public key for the next round's masks leaves too."),
        ]

    def _add(self, kind: str, about: str, label: str, values: Any) -> None:
        tensor = np.asarray(values)
        most = _SHOWN if kind == "masked" and tensor.dtype.kind not in "OU" else _MOST_SHOWN
        first = [
            x if isinstance(x, int | float | str) else repr(x)
            for x in tensor.reshape(-1)[:most].tolist()
        ]
        type_ = ("text" if tensor.dtype.kind in "OU" else tensor.dtype.name) + (
            str(list(tensor.shape)) if tensor.ndim else ""
        )
        if tensor.size:
            self.uploads.append(
                {
                    "kind": kind,
                    "for": about,
                    "label": label,
                    "type": type_,
                    "values": first,
                    "more": tensor.size > most,
                }
            )


def values_of(upload: Mapping[str, Any]) -> str:
    shown = (
        f"{x:.8g}" if isinstance(x, float) else json.dumps(x, ensure_ascii=False)
        for x in upload["values"]
    )
    return ", ".join([*shown, *(["..."] if upload["more"] else [])])


def _row(upload: Mapping[str, Any]) -> list[str]:
    return [upload["label"], KINDS[upload["kind"]], upload["type"], values_of(upload)]


def _labelled(value: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, tuple):
        value = dict(enumerate(value, 1))
    if not isinstance(value, Mapping):
        yield label, value
        return
    for name, part in value.items():
        yield from _labelled(part, f"{label}, {name}" if label else str(name))
