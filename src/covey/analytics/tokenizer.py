"""Cuts text into words, and counts the words of one client."""

import functools
import itertools
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex

from covey import Dataset
from covey.analytics.columns import Column
from covey.core.errors import InputTypeError
from covey.queries import keyed as sparse

# The scripts in everyday use. The letters of all others count as one script.
_SCRIPTS = (
    "Latin Cyrillic Han Hiragana Katakana Arabic Hangul Greek Hebrew Devanagari Thai Armenian "
    "Bengali Bopomofo Canadian_Aboriginal Cherokee Ethiopic Georgian Gujarati Gurmukhi Kannada "
    "Khmer Lao Malayalam Mongolian Myanmar Oriya Sinhala Syriac Tamil Telugu Thaana Tibetan "
    "Tifinagh Yi"
)
_INVISIBLE = regex.compile(r"(?V1)[\p{Default_Ignorable_Code_Point}--\N{ZERO WIDTH SPACE}]")
_SPELLED_OUT = regex.compile(r"[\p{S}\p{No}]")  # NFKC would glue the 1 of "3½" to the 3

_SHORT = 4096  # bytes. Below it, calling Arrow and handing over the GIL cost more than they save
_PLAIN = (string.ascii_lowercase + "\n").encode()
# Lowers ASCII letters, and makes a line end of all ASCII that no word has. Other bytes stay.
_ASCII_FOLD = bytes(
    ord(chr(byte).lower() if chr(byte).isalnum() else "\n") for byte in range(128)
) + bytes(range(128, 256))


def tokenize(text: str) -> list[str]:
    """The words of a text, in NFKC form and case-folded.

    It is cut at spaces, punctuation, symbols and changes of script. A run of digits is a word.

    >>> tokenize("We know't. Straße 12b")
    ['we', 'know', 't', 'strasse', '12', 'b']
    """
    if not isinstance(text, str):
        raise InputTypeError(f"tokenize takes one str, not {type(text).__name__}.")
    return _word().findall(fold(text))


def fold(text: str) -> str:
    """The one spelling of text that differs only in case, width or invisible characters."""
    if text.isascii():
        return text.lower()
    text = _SPELLED_OUT.sub(r" \g<0> ", _INVISIBLE.sub("", text))
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


@functools.cache
def _word() -> regex.Pattern[str]:
    scripts = [rf"\p{{{name}}}" for name in _SCRIPTS.split()]
    scripts.append(f"[^{''.join(scripts)}]")
    letters = [rf"[{script}&&[\p{{L}}\p{{Nl}}]]" for script in scripts]
    attached = r"\p{M}[\p{Lm}&&\p{Common}]"  # accents, and signs such as the kana length mark
    runs = "|".join(f"{letter}[{letter}{attached}]*" for letter in letters)
    return regex.compile(rf"(?V1)(?=[\p{{L}}\p{{N}}])(?:{runs}|\p{{N}}+)")


def words_in(text: Column, dataset: Dataset) -> sparse.Keyed:
    """One client's distinct words in a column, with their counts."""
    return count_words(text.read(dataset).to_pylist())


def count_words(texts: Sequence[str]) -> sparse.Keyed:
    """The distinct words that `tokenize` finds in the texts, and how often each occurs.

    The text is cut at ASCII separators and its pieces are counted, all in C. Only the distinct
    pieces with more than ASCII letters in them need `tokenize`.
    """
    lines = f" {' '.join(texts)} ".encode().translate(_ASCII_FOLD)
    if len(lines) < _SHORT:
        counter = Counter(lines.split())
        pieces, counts = b"\n".join([*counter, b""]), np.fromiter(counter.values(), np.int64)
    else:  # the first line is empty, so all empty lines are counted in the first place
        counted = sparse.to_arrow(lines).value_counts()
        pieces = counted.field(0).buffers()[2].to_pybytes()[1:]
        counts = np.frombuffer(counted.field(1).buffers()[1], np.int64, len(counted))[1:]
    return _cut(pieces, counts) if pieces.translate(None, _PLAIN) else (pieces.decode(), counts)


def _cut(pieces: bytes, counts: np.ndarray) -> sparse.Keyed:
    """Puts the words of each piece that is not plain in its place."""
    lines = pieces.split()
    plain = list(map(bytes.isalpha, lines))
    mask = np.array(plain)
    cut = [tokenize(lines[index].decode()) for index in np.flatnonzero(~mask)]
    kept = b"\n".join([*itertools.compress(lines, plain), b""]).decode()
    return sparse.combine(
        kept + sparse.pack(itertools.chain.from_iterable(cut)),
        np.concatenate([counts[mask], np.repeat(counts[~mask], list(map(len, cut)))]),
    )
