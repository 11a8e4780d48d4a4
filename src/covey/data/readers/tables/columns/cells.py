"""Tells what the text of cells stands for, and turns it into numbers."""

import enum
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# What stands for a missing value among numbers, in any letter case.
MISSING = ("", "?", "-", ".", "n/a", "n.a.", "#n/a", "na", "<na>", "nan", "null", "none", "\\n")

# Text that is meant as a date, in whatever order: 2024-12-31, 31.12.2024, 12/31/24, 31DEC2024.
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
ANY_DATE = (
    r"(?i)(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[-/. ]*{_MONTH}[-/., ]*\d\d(?:\d\d)?|{_MONTH}\.? \d\d?,? \d{{4}})"
    r"(?:[T :]+\d\d?:\d\d.*)?"
)

_SIGN = r"[+\-\x{2212}]?"
_GAP = r" '\x{a0}\x{2009}\x{2019}\x{202f}"  # between thousands
_EXPONENT = r"([eE](-\d+|\+?0*([12]?\d?\d|30[0-7])))?"  # a larger one would overflow


class Kind(enum.IntEnum):
    WORD = 0
    MISSING = enum.auto()
    BOOLEAN = enum.auto()
    INTEGER = enum.auto()
    PLAIN = enum.auto()  # the same number whatever the decimal mark: 1e5
    POINT = enum.auto()  # a number only if the decimal mark is a point: 1.5
    COMMA = enum.auto()  # 1,5
    POINT_3 = enum.auto()  # a number with either mark, but not the same one: 1.234
    COMMA_3 = enum.auto()  # 1,234
    DRESSED = enum.auto()  # meant as a number, but not plainly one: $5, 7%, (3), 2 kg


def _number(mark: str, group: str) -> str:
    plain = rf"(\d+\{mark}\d*|\{mark}\d+){_EXPONENT}"
    grouped = rf"[1-9]\d{{0,2}}((\{group}\d{{3}})+(\{mark}\d*)?|([{_GAP}]\d{{3}})+\{mark}\d*)"
    return f"{_SIGN}({plain}|{grouped})"


# The first pattern that fits decides.
_PATTERNS = {
    Kind.INTEGER: rf"{_SIGN}\d+",
    Kind.POINT_3: rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}",
    Kind.COMMA_3: rf"{_SIGN}[1-9]\d{{0,2}},\d{{3}}",
    Kind.POINT: _number(".", ","),
    Kind.COMMA: _number(",", "."),
    Kind.PLAIN: rf"{_SIGN}((\d+|[1-9]\d{{0,2}}([{_GAP}]\d{{3}})+){_EXPONENT}|(?i:inf(inity)?))",
    Kind.BOOLEAN: "(?i:true|false)",
    Kind.DRESSED: rf"[(\p{{Sc}} ]*{_SIGN}\p{{Sc}}? ?\p{{Nd}}+([,.{_GAP}]\d{{3}})*([.,]\p{{Nd}}+)?"
    r"([)%\-\p{Sc} \x{a0}]*|[ \x{a0}][\pL°]{1,4}(/\pL{1,3})?)",
}


# The cells that are the same number in any file, by the decimal mark that they are read with.
_CERTAIN = {".": (Kind.INTEGER, Kind.PLAIN, Kind.POINT), ",": (Kind.COMMA,)}


def classify(cells: pa.Array, missing: Sequence[str]) -> np.ndarray:
    """The `Kind` of each cell. `missing` are further ways to write a missing value."""
    return _kinds(cells, is_missing(cells, (*MISSING, *missing)))


def is_missing(cells: pa.Array, spellings: Sequence[str], decimal: str | None = None) -> np.ndarray:
    """Words match in any case, and numbers by value: 1.234 only once `decimal` is known."""
    known = pc.ascii_lower(pa.array(spellings, cells.type))
    absent = mask(pc.is_in(pc.ascii_lower(cells), known))
    if numbers := codes(tuple(spellings)):
        kinds = _kinds(cells, absent)
        for mark, certain in _CERTAIN.items():
            doubtful = (Kind.POINT_3, Kind.COMMA_3) if mark == decimal else ()
            at = np.flatnonzero(np.isin(kinds, certain + doubtful))
            absent[at] = np.isin(_parsed(cells.take(at), pa.float64(), mark).to_numpy(), numbers)
    return absent


def has_padding(cells: pa.Array) -> bool:
    """Whether some cell is like 007 or 038.9."""
    return pc.match_substring_regex(cells, r"^0\d+(\.\d+)?$").true_count > 0


def to_numbers(cells: pa.Array, dtype: np.dtype, decimal: str, missing: Sequence[str]) -> pa.Array:
    """Converts cells that are all numbers, truth values or missing."""
    absent = is_missing(cells, (*MISSING, *missing), decimal)
    cells = pc.if_else(absent, None, cells) if absent.any() else cells
    return _parsed(cells, pa.from_numpy_dtype(dtype), decimal)


def without(numbers: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Stored numbers, with nulls for those that stand for a missing value."""
    coded, floating = pa.array(codes(tuple(missing))), pa.types.is_floating(numbers.type)
    if not len(coded) or not (floating or pa.types.is_integer(numbers.type)):
        return numbers
    if floating:  # -99.9 is another number in float32
        coded = coded.cast(numbers.type)
    absent = np.isin(numbers.to_numpy(zero_copy_only=False), coded.to_numpy())
    return pc.if_else(absent, None, numbers)


@functools.lru_cache(maxsize=64)
def codes(spellings: tuple[str, ...]) -> tuple[float, ...]:
    """The numbers among these spellings. 9,999 is ambiguous, and so matches only as text."""
    cells = pa.array(spellings, pa.large_string())
    kinds = _kinds(cells, np.zeros(len(cells), bool))
    kinds[kinds == Kind.POINT_3] = Kind.POINT
    return tuple(
        code
        for mark, certain in _CERTAIN.items()
        for code in _parsed(cells.filter(np.isin(kinds, certain)), pa.float64(), mark).to_pylist()
    )


def _kinds(cells: pa.Array, absent: np.ndarray) -> np.ndarray:
    kinds = np.where(absent, Kind.MISSING, Kind.WORD).astype(np.int8)
    rest = np.flatnonzero(~absent)
    for kind, pattern in _PATTERNS.items():
        if not len(rest):
            break
        unknown = cells if len(rest) == len(cells) else cells.take(rest)
        fits = mask(pc.match_substring_regex(unknown, f"^({pattern})$"))
        kinds[rest[fits]] = kind
        rest = rest[~fits]
    return kinds


def _parsed(cells: pa.Array, target: pa.DataType, decimal: str) -> pa.Array:
    if decimal == ".":
        try:
            return cells.cast(target)
        except pa.ArrowInvalid:
            pass
    group = "," if decimal == "." else "."
    cells = pc.replace_substring_regex(pc.utf8_lower(cells), rf"^\+|[{group}{_GAP}]", "")
    for old, new in ((decimal, "."), ("\N{MINUS SIGN}", "-"), ("true", "1"), ("false", "0")):
        cells = pc.replace_substring(cells, old, new)
    return cells.cast(target)


def mask(truths: pa.Array) -> np.ndarray:
    return truths.to_numpy(zero_copy_only=False)
