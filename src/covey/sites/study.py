"""A study: the folder that all parties hold, and whose digest each site approves.

It has `study.json` (the parties, the address and the rules), the coordinator's `certificate.pem`,
and perhaps a `schema.toml` and a folder `program`. Reading it runs none of it.
"""

import dataclasses
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from covey.core.checks import check_integer
from covey.core.errors import ExistingFileError, InputError, Refusal, option
from covey.data.readers.tables import codebook
from covey.data.readers.tables.names import listed
from covey.data.remote import Rules
from covey.formats import Format, PathLike, files
from covey.sites.fixed_point import MOST_SITES
from covey.sites.keys import NAME, Key, Party, sha256
from covey.sites.messages import quoted

FEWEST_SITES = 3
SETTINGS, CERTIFICATE, PROGRAM = "study.json", "certificate.pem", "program"
SCHEMA = "schema.toml"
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
    url: str
    coordinator: _Party
    sites: list[_Party]
    rules: _Rules
    program: str | None


_FORMAT = Format("covey study", 1, _Settings, cure="Copy the study anew, and do not edit it.")


@dataclass(frozen=True, repr=False)
class Study:
    """What `read_study` finds. `files` has the SHA-256 of each file, and `digest` covers those."""

    path: Path
    settings: dict[str, Any]
    certificate: str
    files: dict[str, str]
    schema: dict[str, Any] | None = None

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
        return self.settings["url"]

    def to_json(self) -> dict[str, Any]:
        """What `covey study show --json` prints."""
        rules = self.rules._asdict()
        more = {"schema": rules.pop("schema"), "rules": rules, "files": self.files}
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
    def _read(cls, path: Path) -> Self:
        found = [path / CERTIFICATE, path / SETTINGS, *_files_in(path / PROGRAM)]
        if sum(each.stat().st_size for each in found) > _MOST_BYTES:
            raise InputError(f"A study holds at most 1 GiB, and {path} has more.")
        certificate, settings = (each.read_bytes() for each in found[:2])
        hashes = [
            *map(sha256, (certificate, settings)),
            *(sha256(f.read_bytes()) for f in found[2:]),
        ]
        names = (each.relative_to(path).as_posix() for each in found)
        covered, schema = dict(zip(names, hashes, strict=True)), None
        if (path / SCHEMA).exists():
            with (path / SCHEMA).open("rb") as file:
                text = file.read(_MOST_BYTES)
            covered[SCHEMA], schema = sha256(text), codebook.parsed(text, path / SCHEMA)
            codebook.Codebook.of(schema)
        read = _parsed(settings, path), certificate.decode(errors="replace")
        study = cls(path, *read, dict(sorted(covered.items())), schema)
        if (main := study.settings["program"]) and f"{PROGRAM}/{main}" not in covered:
            raise InputError(f"The study {path} lacks its program, {quoted(main)}. Copy it anew.")
        return study


def is_study(path: PathLike) -> bool:
    return Path(path, SETTINGS).is_file() and Path(path, CERTIFICATE).is_file()


def read_study(path: PathLike) -> Study:
    """Reads a study's folder. It imports nothing of it."""
    if not is_study(path):
        raise InputError(
            f"{path} is no study: it lacks {SETTINGS} or {CERTIFICATE}. See `covey study new`."
        )
    return Study._read(Path(path))


def new_study(
    path: PathLike,
    *,
    key: PathLike,
    url: str,
    sites: Iterable[PathLike],
    program: PathLike | Iterable[PathLike] = (),
    quorum: int | None = None,
    min_rows: int = 5,
    by_site: bool = False,
    questions: bool | None = None,
    clear: Iterable[str] = (),
    schema: PathLike | None = None,
) -> Study:
    """Writes a study's folder, for the coordinator with the private `key` at the address `url`.

    `sites` are public keys. `program` is the main Python file, then any files and folders that go
    beside it. By default the `quorum` is all sites, and covey's built-in `questions` are allowed
    only without a program. `by_site` allows results for each site. `clear` names the computations
    of the program, and the kinds of question, that may upload without masks. With a `schema`,
    each site reads its table as those variables, and reads nothing else of it.
    """
    path, hub, given = Path(path), Key.read(key), [Path(each) for each in _several(program)]
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise ExistingFileError(f"{path} exists. Use another folder, or `covey study change`.")
    rules = {
        "quorum": quorum if quorum is None else check_integer(option("quorum"), quorum),
        "min_rows": check_integer(option("min_rows"), min_rows, least=1),
        "by_site": bool(by_site),
        "questions": not given if questions is None else bool(questions),
        "clear": sorted(set(_several(clear))),
    }
    settings: dict[str, Any] = {
        "url": url,
        "coordinator": hub.party._asdict(),
        "sites": [Party.read(site)._asdict() for site in _several(sites)],
        "rules": rules,
        "program": given[0].name if given else None,
    }
    _check(settings)
    names = {site["name"] for site in settings["sites"]}
    if schema is not None and (others := codebook.Codebook.of(schema).sites.keys() - names):
        raise InputError(f"{schema} has entries for {listed(sorted(others))}, which is no site.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (made := Path(scratch, "study")).mkdir()
        for source in given:
            if (made / PROGRAM / source.resolve().name).exists():
                raise InputError(f"The program has two files named {source.name}. Rename one.")
            for file in _files_in(source.resolve()) if source.is_dir() else [source]:
                inside = file.relative_to(source.resolve().parent) if source.is_dir() else file.name
                (made / PROGRAM / inside).parent.mkdir(parents=True, exist_ok=True)
                if file.suffix == ".key":
                    raise InputError(f"A study goes to every site. Leave {file} out of it.")
                shutil.copyfile(file, made / PROGRAM / inside)
        if schema is not None:
            shutil.copyfile(Path(schema).expanduser(), made / SCHEMA)
        (made / CERTIFICATE).write_bytes(hub.certificate(address(url)[0]))
        _write(made, settings)
        read_study(made)
        if path.exists():
            path.rmdir()
        made.rename(path)
    return read_study(path)


def change_study(
    path: PathLike,
    *,
    key: PathLike,
    add: Iterable[PathLike] = (),
    remove: Iterable[str] = (),
    replace: Iterable[PathLike] = (),
    url: str | None = None,
    quorum: int | None = None,
) -> Study:
    """Adds sites by their public keys, and removes others by name. `replace` has new public keys of
    parties that keep their names; if the coordinator is among them, `key` is its new one. With
    `url` the coordinator has that address, and a new certificate. The digest changes, so every site
    must get the folder and approve it anew. Runs go on after a new key or address."""
    study, remove = read_study(path), _several(remove)
    for name in set(remove) - study.sites.keys():
        raise InputError(f"The study has no site {name!r}. It has {', '.join(study.sites)}.")
    added = list(map(Party.read, _several(add)))
    new_keys = {party.name: party for party in map(Party.read, _several(replace))}
    for name in new_keys.keys() - {study.coordinator.name, *study.sites}:
        raise InputError(f"The study has no party {name!r} whose key could be replaced.")
    # A site that is removed and added again keeps its place, on which a run depends.
    returning = {party.name: party for party in added if party.name in remove}
    sites = [
        (new_keys | returning).get(name, site)
        for name, site in study.sites.items()
        if name not in remove or name in returning
    ]
    sites += [party for party in added if party.name not in returning]
    coordinator = new_keys.get(study.coordinator.name, study.coordinator)
    settings: dict[str, Any] = study.settings | {
        "url": url or study.settings["url"],
        "coordinator": coordinator._asdict(),
        "sites": [site._asdict() for site in sites],
    }
    hub = dataclasses.replace(study, settings=settings).key_of(key, coordinator=True)
    if quorum is not None:
        settings["rules"] = settings["rules"] | {"quorum": check_integer(option("quorum"), quorum)}
    _check(settings)
    if url or coordinator != study.coordinator:
        files.write(study.path / CERTIFICATE, hub.certificate(address(settings["url"])[0]))
    _write(study.path, settings)
    return read_study(path)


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


def _write(folder: Path, settings: dict[str, Any]) -> None:
    files.write(folder / SETTINGS, _FORMAT.dumps(settings, indent=2) + b"\n")


def _parsed(text: bytes, path: Path) -> dict[str, Any]:
    settings = _FORMAT.to_json(_FORMAT.loads(text, path / SETTINGS))
    _check(settings)
    return settings


def _check(settings: dict[str, Any]) -> None:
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
    if main is None and not rules["questions"]:
        raise InputError("Without a program or the built-in questions, a study could do nothing.")


def _files_in(folder: Path) -> Iterator[Path]:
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


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
