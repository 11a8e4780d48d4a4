"""A study: the folder that all parties hold, and whose digest each site approves.

It has `study.json` (the parties, the address and the rules), and perhaps the coordinator's
`certificate.pem`, a `plan.toml` or a `schema.toml`, and a folder `program`. After a change,
`earlier` has the files that it replaced. Reading it runs none of it.
"""

import datetime
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import msgspec

from covey.core.errors import InputError, Refusal, option
from covey.data.readers.tables import codebook
from covey.data.readers.tables.names import listed
from covey.data.remote import Rules
from covey.formats import Format, PathLike, files
from covey.queries.policy import FEWEST_SITES
from covey.sites.fixed_point import MOST_SITES
from covey.sites.keys import NAME, Key, Party, sha256
from covey.sites.messages import quoted

if TYPE_CHECKING:
    from covey.plans.plan import Plan

SETTINGS, CERTIFICATE, PROGRAM = "study.json", "certificate.pem", "program"
SCHEMA, PLAN, EARLIER = "schema.toml", "plan.toml", "earlier"
OTHERS = "others.sha256"  # in `earlier`: the hashes of the files that were in its folders
_MOST_FILES, _MOST_BYTES = 1000, 1 << 30


class _Exact(msgspec.Struct, forbid_unknown_fields=True):
    """A key that this covey does not know may be a rule that it would not enforce."""


class _Party(_Exact):
    name: str
    key: str


class _Rules(_Exact):
    quorum: int | None
    min_rows: Annotated[int, msgspec.Meta(ge=1)]
    by_site: bool
    questions: bool
    clear: list[str]


class _Settings(_Exact):
    """`mailbox_key` is the public key that sites encrypt their replies to. `history` has the
    digests that the study has had, and `removed` the sites that it has had. After each of its
    `restarts`, sites count a plan's rounds anew."""

    url: str | None
    coordinator: _Party
    sites: list[_Party]
    rules: _Rules
    program: str | None
    until: datetime.date | None = None
    mailbox_key: str | None = None
    history: list[str] = []
    removed: list[str] = []
    restarts: int = 0


_FORMAT = Format("covey study", 2, _Settings, cure="Copy the study anew, and do not edit it.")


@dataclass(frozen=True, repr=False)
class Study:
    """What `read_study` finds. `files` has the SHA-256 of each file, and `digest` covers those."""

    path: Path
    settings: dict[str, Any]
    certificate: str
    files: dict[str, str]
    schema: dict[str, Any] | None = None
    plan: "Plan | None" = None

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the lines that `sha256sum` prints for the files, in order."""
        return sha256("".join(f"{h}  {name}\n" for name, h in self.files.items()).encode())

    @cached_property
    def coordinator(self) -> Party:
        return Party(**self.settings["coordinator"])

    @cached_property
    def sites(self) -> dict[str, Party]:
        return {site["name"]: Party(**site) for site in self.settings["sites"]}

    @cached_property
    def rules(self) -> Rules:
        rules = self.settings["rules"]
        return Rules(**rules | {"quorum": rules["quorum"] or len(self.sites)}, schema=self.schema)

    @property
    def url(self) -> str:
        if self.settings["url"] is None:
            raise InputError(
                f"The study has no address, so it runs by mailbox. Give {option('mailbox')}, or "
                "give the study an address with `covey study change --url`."
            )
        return self.settings["url"]

    @property
    def origin(self) -> str:
        """The start of its first digest, which names it through all its changes."""
        return [*self.settings["history"], self.digest][0][:16]

    @cached_property
    def earlier(self) -> "Study | None":
        """As it was before its latest change. Its digest is worked out from its own files."""
        if f"{EARLIER}/{SETTINGS}" not in self.files:
            return None
        lines = (self.path / EARLIER / OTHERS).read_text("utf-8", "replace").splitlines()
        return self._read(self.path / EARLIER, {line[66:]: line[:64] for line in lines})

    def require_running(self) -> None:
        until = self.settings["until"]
        if until is not None and datetime.datetime.now(datetime.UTC).date().isoformat() > until:
            raise Refusal(
                f"The study ended on {until}. To go on, it needs `covey study change --until`."
            )

    def to_json(self) -> dict[str, Any]:
        """What `covey study show --json` prints."""
        rules = self.rules._asdict()
        more = {"schema": rules.pop("schema"), "rules": rules, "files": self.files}
        more |= {"plan": self.plan.content} if self.plan else {}
        return {"digest": self.digest, **self.settings, **more}

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r}, sites={list(self.sites)}, digest={self.digest!r})"

    def approved(self, digest: str) -> Self:
        if str(digest).strip().lower() != self.digest:
            raise Refusal(
                f"The study in {self.path} is not the one that was approved: its program, rules or "
                "roster differ, or the digest is mistyped. Review it with `covey study show`, "
                "which prints its digest."
            )
        return self

    def key_of(self, path: PathLike, *, coordinator: bool) -> Key:
        """Reads a private key, which must be that of the coordinator, or else of a site."""
        key = Key.read(path)
        if key.party not in ([self.coordinator] if coordinator else self.sites.values()):
            role = (
                f"its coordinator, {self.coordinator.name}" if coordinator else "any of its sites"
            )
            raise Refusal(f"The study {self.path} does not know {path} as the key of {role}.")
        return key

    def copy_program(self, folder: Path) -> None:
        """Copies exactly the files that the digest covers."""
        for name, expected in self.files.items():
            if name.startswith(f"{PROGRAM}/"):
                if sha256(content := (self.path / name).read_bytes()) != expected:
                    raise Refusal(f"The study's {name} has changed since it was read.")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)

    @classmethod
    def _read(cls, path: Path, covered: dict[str, str] | None = None) -> Self:
        """`covered` has the hashes of files that lie elsewhere."""
        own = [
            path / name for name in (SETTINGS, CERTIFICATE, SCHEMA, PLAN) if (path / name).exists()
        ]
        others = [*files_in(path / PROGRAM), *files_in(path / EARLIER)]
        if sum(each.stat().st_size for each in (*own, *others)) > _MOST_BYTES:
            raise InputError(f"A study holds at most 1 GiB, and {path} has more.")
        texts = {each.name: each.read_bytes() for each in own}
        elsewhere = {name: each for name, each in (covered or {}).items() if "/" in name}
        covered = elsewhere | {name: sha256(text) for name, text in texts.items()}
        covered |= {each.relative_to(path).as_posix(): sha256(each.read_bytes()) for each in others}
        settings, schema, plan = _parsed(texts[SETTINGS], path), None, None
        if SCHEMA in texts:
            schema = codebook.Codebook.of(codebook.parsed(texts[SCHEMA], path / SCHEMA)).stored
        if PLAN in texts:
            from covey.plans.reading import of_content  # it loads the statistics

            plan = of_content(codebook.parsed(texts[PLAN], path / PLAN), str(path / PLAN))
            schema = plan.schema
        check_kind(settings, plan, has_schema=SCHEMA in texts)
        needed = [f"{PROGRAM}/{settings['program']}"] if settings["program"] else []
        for name in [*needed, *([CERTIFICATE] if settings["url"] else [])]:
            if name not in covered:
                raise InputError(f"The study {path} lacks {quoted(name)}. Copy it anew.")
        certificate = texts.get(CERTIFICATE, b"").decode(errors="replace")
        return cls(path, settings, certificate, dict(sorted(covered.items())), schema, plan)


def is_study(path: PathLike) -> bool:
    return Path(path, SETTINGS).is_file()


def read_study(path: PathLike) -> Study:
    """Reads a study's folder. It imports nothing of it."""
    if not is_study(path):
        raise InputError(f"{path} is no study: it lacks {SETTINGS}. See `covey study new`.")
    return Study._read(Path(path))


def address(url: str) -> tuple[str, int]:
    """The host and port of the coordinator."""
    try:
        parts = urllib.parse.urlsplit(url)
        plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#")
        if plain and parts.scheme == "https" and parts.hostname and parts.port != 0:
            return parts.hostname, parts.port or 443
    except ValueError:
        pass
    raise InputError(
        f"The address is like https://hub.example.org:8443, not {quoted(url)}. TLS is always on."
    )


def write_settings(folder: Path, settings: dict[str, Any]) -> None:
    content = {key: value for key, value in settings.items() if key not in ("format", "version")}
    files.write(folder / SETTINGS, _FORMAT.dumps(content, indent=2) + b"\n")


def _parsed(text: bytes, path: Path) -> dict[str, Any]:
    settings = _FORMAT.to_json(_FORMAT.loads(text, path / SETTINGS))
    check_settings(settings)
    return settings


def check_settings(settings: dict[str, Any]) -> None:
    if settings["url"] is not None:
        address(settings["url"])
    parties = [Party(**party) for party in (settings["coordinator"], *settings["sites"])]
    count, rules, main = len(parties) - 1, settings["rules"], settings["program"]
    if not all(party.is_valid for party in parties):
        raise InputError("A party's name or key is damaged. Copy the study anew.")
    for values in ([party.name.lower() for party in parties], [party.key for party in parties]):
        for party in (p for p, x in zip(parties, values, strict=True) if values.count(x) > 1):
            raise InputError(
                f"The name or key of {party.name} occurs twice. Each party needs its own, even a "
                "coordinator that is also a site."
            )
    if not FEWEST_SITES <= count <= MOST_SITES:
        raise InputError(
            f"A study has from {FEWEST_SITES} to {MOST_SITES:,} sites, not {count}. With two, "
            "each could read the other's values from the total."
        )
    if rules["quorum"] is not None and not FEWEST_SITES <= rules["quorum"] <= count:
        raise InputError(
            f"{option('quorum')} is from {FEWEST_SITES} to the number of sites, {count}, "
            f"not {rules['quorum']}."
        )
    if main is not None and not (main.endswith(".py") and NAME.fullmatch(main)):
        raise InputError(f"The first {option('program')} is like train.py, not {quoted(main)}.")


def check_kind(settings: dict[str, Any], plan: "Plan | None", has_schema: bool) -> None:
    """A study has a plan, or else a program, open questions or both."""
    rules = settings["rules"]
    if plan is None:
        if settings["program"] is None and not rules["questions"]:
            raise InputError(
                f"Say what the sites are to answer: a {option('plan')}, a {option('program')}, or "
                f"any {option('questions')}. With those, an analyst can work out one patient's "
                "values by subtraction, so they need a contract."
            )
        return
    given = {"program": settings["program"], "questions": rules["questions"], "schema": has_schema}
    for name in filter(given.get, given):
        raise InputError(
            f"A plan has its own variables, and is all that sites answer. Leave out {option(name)}."
        )
    if rules["quorum"] is not None:
        raise InputError(
            "A plan needs all its sites, or two totals could show one. Leave out "
            f"{option('quorum')}."
        )
    if plan.by_site and not rules["by_site"]:
        raise InputError(
            f"The plan's {listed(plan.by_site)} would give results by site. That needs "
            f"{option('by_site')}."
        )


def files_in(folder: Path) -> Iterator[Path]:
    """All but hidden files and Python's caches, which are neither covered nor copied."""
    count = 0
    for path in folder.rglob("*"):
        inside = path.relative_to(folder)
        if any(part.startswith(".") or part == "__pycache__" for part in inside.parts):
            continue
        if path.is_symlink() or not str(inside).isprintable():
            raise InputError(f"A program holds no links or odd names, such as {quoted(str(path))}.")
        if (count := count + path.is_file()) > _MOST_FILES:
            raise InputError(f"A program has at most {_MOST_FILES:,} files, and {folder} has more.")
        if path.is_file():
            yield path
