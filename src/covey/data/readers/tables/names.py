"""Matches the spellings of columns' names, and those of categories."""

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Self

from covey.core.errors import InputError

# Not "none" or "-", which are missing among numbers but make good categories.
_MISSING = frozenset(("?", "n/a", "n.a.", "#n/a", "na", "<na>", "nan", "null", "\\n"))
_WHOLE = re.compile(r"(-?\d+)[.,]00?")

_NUMBER = r"[\W_]?(id|no\.?|nr|nbr|num|number|key|#)"
_PERSON = re.compile(
    r"(^|[\W_])(mrn|ssn|upn|urn)$|^(id|patid|pid|ptid|rid|u?subjid)$|(^|[\W_])(patient|pat|pt|person"
    rf"|subject|participant|member|customer|user|nhs|medical[\W_]?record){_NUMBER}$|^(record|case|chart)"
    rf"{_NUMBER}$|^hospital[\W_]?(no\.?|nr|num|number)$",
    re.IGNORECASE,
)
_RECORD = re.compile(
    rf"(^|[\W_])(uid|uuid)$|^accession$|^(admission|encounter|account|accession){_NUMBER}$"
    r"|^(visit|visit_occurrence|stay|hadm)[\W_]?id$",
    re.IGNORECASE,
)
_PERHAPS_A_PERSON = re.compile(
    r"patient|pat|person|subject|subj|participant|respondent|individual|(f\.)?eid"
    rf"|study{_NUMBER}",
    re.IGNORECASE,
)
_PERHAPS_A_ROW = re.compile(
    rf"record|(encounter|admission|visit|episode|case)({_NUMBER})?", re.IGNORECASE
)


class NoColumnError(InputError):
    """A table lacks a column that was asked for. `header` has those that were found."""

    header: Sequence[str] = ()


@functools.lru_cache(maxsize=1 << 14)
def key(name: str) -> str:
    """What two spellings of one name have in common."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


@functools.lru_cache(maxsize=2**16)
def category(value: str) -> str:
    """One name for `1`, `1.0` and ` 1`, or for `TRUE` and `true`. Missing values are ""."""
    text = " ".join(unicodedata.normalize("NFKC", value).split())
    if (lower := text.lower()) in _MISSING:
        return ""
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else lower if lower in ("true", "false") else text


@functools.lru_cache(maxsize=1 << 14)
def is_record_number(name: str) -> bool:
    """Whether a column's name says that it identifies a person, or one of their records."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip())
    return bool(_PERSON.search(words) or _RECORD.search(words) or _PERSON.search(name.strip()))


def may_be_record_number(name: str) -> bool:
    """Whether it `is_record_number`, or has a name like `patient`, for which the values decide."""
    return is_record_number(name) or bool(_PERHAPS_A_PERSON.fullmatch(name.strip()))


def may_number_rows(name: str) -> bool:
    """Whether it has a name like `encounter` or `visit`, which serial numbers often have."""
    return bool(_PERHAPS_A_ROW.fullmatch(name.strip()))


def listed(names: Iterable[str], most: int = 30) -> str:
    """The first few names, for a message."""
    shown = list(map(repr, names))
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


class Spellings:
    """Gives every column the spelling with which it was first seen."""

    def __init__(self) -> None:
        self._by_key: defaultdict[str, list[str]] = defaultdict(list)
        self._resolved: dict[tuple[str, ...], list[str]] = {}

    @classmethod
    def of(cls, header: Iterable[str]) -> Self:
        spellings = cls()
        spellings.resolve(list(header))
        return spellings

    def resolve(self, header: Sequence[str]) -> list[str]:
        """The known spelling of each name. Names in one header stay apart, like `t` and `T`."""
        if (header := tuple(header)) not in self._resolved:
            if len(self._resolved) > 1000:  # every row of JSON Lines may have other keys
                self._resolved = {}
            names = [name.strip() for name in header]
            present = set(names)
            new = Counter(key(name) for name in present if name not in self._by_key[key(name)])
            self._resolved[header] = [self._spelling(name, present, new) for name in names]
        return self._resolved[header]

    def _spelling(self, name: str, present: set[str], new: Counter[str]) -> str:
        known = self._by_key[key(name)]
        if name not in known:
            absent = [spelling for spelling in known if spelling not in present]
            if len(absent) == 1 and new[key(name)] == 1:
                return absent[0]
            known.append(name)
        return name
