"""`read_audit`: checks a site's audit log, and says what was asked and what left."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.core.errors import InputError
from covey.formats import PathLike
from covey.report import Block, Bullets, Facts, Note, Paragraph, Result, Section, Table
from covey.report.wording import byte_size, counted, listed, short
from covey.sites.audit import log
from covey.sites.keys import sha256

_KINDS = {
    "masked": "masked sums",
    "masked scale": "masked sizes of large sums",
    "description": "not masked: the columns' names and types",
    "clear": "not masked: values",
}
_DESCRIPTION = "a description of the table"
_MOST_SHOWN, _LONGEST = 20, 300


@dataclass
class RequestTally:
    """Requests with the same name and settings. `request` has those as they arrived."""

    name: str
    request: Any
    first: str
    last: str
    times: int = 0


@dataclass
class Sent:
    """Uploads of one name and kind. `fewest_sites` is the smallest cohort that hid one, and
    `contents` says in words what they held."""

    name: str
    kind: str
    times: int = 0
    bytes: int = 0
    fewest_sites: int | None = None
    contents: list[str] = field(default_factory=list)


@dataclass
class Audit(Result):
    """What `read_audit` gives. The log is `intact` unless it has `problems`. `last_hash` is that of
    its last line, which depends on all earlier lines."""

    folder: str
    intact: bool
    problems: list[str]
    notes: list[str]
    lines: int
    last_hash: str
    first: str | None
    last: str | None
    studies: list[str]
    versions: list[str]
    asked: list[RequestTally]
    left: list[Sent]
    declined: dict[str, int]
    private_steps: int
    epsilon: float | None

    @property
    def title(self) -> str:
        return f"The audit log in {self.folder}"

    def blocks(self) -> list[Block | None]:
        verdict = Paragraph("The chain of hashes is whole.", "strong")
        if not self.intact:
            verdict = Paragraph("The log is not as the site wrote it.", "error")
        facts = [
            ("lines", self.lines),
            ("from", _to_the_minute(self.first)),
            ("to", _to_the_minute(self.last)),
            ("studies", listed(self.studies)),
            ("software", listed(self.versions) or "not recorded"),
            ("last hash", self.last_hash),
        ]
        if self.private_steps:
            facts.append(("private steps", self.private_steps))
        if self.epsilon is not None:
            facts.append(("epsilon spent", self.epsilon))
        declined = [f"{why} ({counted(times, 'time')})" for why, times in self.declined.items()]
        return [
            verdict,
            Bullets([*self.problems, *self.notes]),
            Facts(facts, tiles=False),
            Section("What was asked", self._asked()),
            Section("What left", self._left()),
            Section("What was refused, or failed", [Bullets(declined)] if declined else []),
        ]

    def _asked(self) -> list[Block | None]:
        if not self.asked:
            return [Paragraph("Nothing.")]
        by_name: dict[str, list[RequestTally]] = {}
        for each in self.asked:
            by_name.setdefault(each.name, []).append(each)
        rows = [
            [
                name,
                sum(each.times for each in group),
                _to_the_minute(min(each.first for each in group)),
                _to_the_minute(max(each.last for each in group)),
            ]
            for name, group in by_name.items()
        ]
        wordings = (_in_words(each.request) for each in self.asked if each.name != _DESCRIPTION)
        settings = list(dict.fromkeys(short(text, _LONGEST) for text in wordings))
        more = len(settings) - _MOST_SHOWN
        return [
            Table(["what", "requests", "first", "last"], rows, name="asked"),
            Paragraph("As the coordinator put them:") if settings else None,
            Bullets(settings[:_MOST_SHOWN]),
            Note(f"And {more:,} more, which the JSON lists.") if more > 0 else None,
        ]

    def _left(self) -> list[Block]:
        if not self.left:
            return [Paragraph("Nothing.")]
        rows = [
            [
                each.name,
                _KINDS.get(each.kind, each.kind),
                each.times,
                byte_size(each.bytes),
                each.fewest_sites,
            ]
            for each in self.left
        ]
        return [
            Table(["for", "what", "uploads", "size", "fewest sites"], rows),
            Bullets(list(dict.fromkeys(words for each in self.left for words in each.contents))),
            Note("Of what is masked, the coordinator can read only the total of so many sites."),
        ]


def read_audit(state: PathLike) -> Audit:
    """Checks the audit log in a site's state folder, and sums it up. The site may be running."""
    folder = Path(state)
    if not (folder / log.FILE).is_file():
        raise InputError(f"{folder} has no {log.FILE}. Give a site's state folder, as north-state.")
    chain, tally = _Chain(), _Tally()
    for entry in chain.entries(folder / log.FILE):
        try:
            tally.add(entry)
        except (KeyError, TypeError):
            chain.problems.append(f"Line {chain.lines:,} is no event that covey writes.")
    if log.is_shortened(folder):
        chain.problems.append("Lines at the end of the log were removed or changed.")
    return Audit(
        folder=str(folder),
        intact=not chain.problems,
        problems=chain.problems,
        notes=chain.notes,
        lines=chain.lines,
        last_hash=chain.last_hash,
        first=tally.first,
        last=tally.last,
        studies=list(tally.studies),
        versions=list(tally.versions),
        asked=list(tally.asked.values()),
        left=list(tally.left.values()),
        declined=dict(tally.declined),
        private_steps=tally.steps,
        epsilon=tally.epsilon,
    )


@dataclass
class _Chain:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lines: int = 0
    last_hash: str = sha256()

    def entries(self, path: Path) -> Iterator[dict[str, Any]]:
        """The events, while it follows the hashes."""
        before, unchained = hashlib.sha256(), 0
        with path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    self.notes.append("The last line is cut short. The site's next start mends it.")
                    break
                self.lines += 1
                entry = log.parsed(line)
                if unchained == self.lines - 1 and "previous" not in (entry or {}):
                    unchained += 1
                    before.update(line)
                    self.last_hash = before.hexdigest()
                    if entry is None:
                        self.notes.append(f"Line {self.lines:,} is cut short.")
                else:
                    self._follow(entry)
                    self.last_hash = sha256(line)
                if entry is not None:
                    yield entry
        if unchained:
            self.notes.append(f"No hashes link the first {counted(unchained, 'line')}.")

    def _follow(self, entry: dict[str, Any] | None) -> None:
        place = f"line {self.lines:,}"
        if entry is None:
            self.problems.append(f"There is no event on {place}.")
            return
        if entry.get("previous") != self.last_hash:
            self.problems.append(f"A line was changed, removed or added just before or at {place}.")
        if entry["event"] == "gap":
            self.problems.append(f"When the site started at {place}, the log had lost its end.")
        if entry["event"] == "cut":
            self.notes.append(f"A crash or a full disk cut a line short. It is kept in {place}.")
        if "missed" in entry:
            self.notes.append(
                f"The disk had no room for some events before {place}. None was an upload."
            )


class _Tally:
    def __init__(self) -> None:
        self.first: str | None = None
        self.last: str | None = None
        self.studies: dict[str, None] = {}
        self.versions: dict[str, None] = {}
        self.asked: dict[str, RequestTally] = {}
        self.left: dict[tuple[str, str], Sent] = {}
        self.declined = Counter[str]()
        self.steps = 0
        self.epsilon: float | None = None
        self._latest: RequestTally | None = None  # a site answers one request at a time

    def add(self, entry: dict[str, Any]) -> None:
        self.first, self.last = self.first or entry["time"], entry["time"]
        self.epsilon = entry.get("epsilon", self.epsilon)
        for party, key in (("this site", "software"), ("the coordinator", "coordinator")):
            if key in entry:
                self.versions[f"{entry[key]} at {party}"] = None
        match entry["event"]:
            case "start":
                self.studies[str(entry["study"])] = None
            case "request":
                self._request(entry)
            case "upload":
                self._upload(entry)
            case "privacy":
                self.steps += entry["steps"]
            case "refusal" | "failure":
                self.declined[str(entry["reason"])] += 1

    def _request(self, entry: dict[str, Any]) -> None:
        if entry["kind"] == "describe":
            name, request = _DESCRIPTION, {"part": entry["part"], "steps": entry["steps"]}
        else:
            name, request = short(_in_words(entry["name"]), 60), entry["name"]
        first = RequestTally(name, request, entry["time"], entry["time"])
        self._latest = asked = self.asked.setdefault(json.dumps(request), first)
        asked.times, asked.last = asked.times + 1, entry["time"]

    def _upload(self, entry: dict[str, Any]) -> None:
        name, kind = str(entry.get("name", _DESCRIPTION)), str(entry["kind"])
        if self._latest:
            self._latest.name = name
        sent = self.left.setdefault((name, kind), Sent(name, kind))
        sent.times, sent.bytes = sent.times + 1, sent.bytes + entry["size"]
        sent.contents = list(dict.fromkeys([*sent.contents, *map(str, entry.get("sends", ()))]))
        if kind.startswith("masked"):
            sites = len(entry["cohort"])
            sent.fewest_sites = min(sites, sent.fewest_sites or sites)


def _in_words(value: Any) -> str:
    """JSON without its quotes and without what is empty."""
    if isinstance(value, dict):
        given = {key: child for key, child in value.items() if child not in (None, "", [], {})}
        return ", ".join(f"{key} {_in_brackets(child)}" for key, child in given.items())
    if isinstance(value, list):
        return ", ".join(map(_in_brackets, value))
    return str(value)


def _in_brackets(value: Any) -> str:
    return f"({_in_words(value)})" if isinstance(value, dict | list) else str(value)


def _to_the_minute(time: str | None) -> str:
    return f"{time[:16].replace('T', ' ')} UTC" if time else "-"
