"""What a word is, and how one client counts its own."""

from __future__ import annotations

import functools
import string
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

# The scripts in everyday use. The letters of all others count as one script.
_SCRIPTS = (
    "Latin Cyrillic Han Hiragana Katakana Arabic Hangul Greek Hebrew Devanagari Thai Armenian "
    "Bengali Bopomofo Canadian_Aboriginal Cherokee Ethiopic Georgian Gujarati Gurmukhi Kannada "
    "Khmer Lao Malayalam Mongolian Myanmar Oriya Sinhala Syriac Tamil Telugu Thaana Tibetan "
    "Tifinagh Yi"
)
_INVISIBLE = regex.compile(r"(?V1)[\p{Default_Ignorable_Code_Point}--\N{ZERO WIDTH SPACE}]")
_SPELLED_OUT = regex.compile(r"[\p{S}\p{No}]")  # NFKC would glue the 1 of "3½" to the 3

_PLAIN = (string.ascii_lowercase + " ").encode()
# Lowers ASCII letters, and makes a space of all ASCII that no word has. Other bytes stay.
_ASCII_FOLD = bytes(
    ord(chr(byte).lower() if chr(byte).isalnum() else " ") for byte in range(128)
) + bytes(range(128, 256))


def tokenize(text: str) -> list[str]:
    """The words of a text, in NFKC form and case-folded.

    It is cut at spaces, punctuation, symbols and changes of script. A run of digits is a word.

    >>> tokenize("We know't. Straße 12b")
    ['we', 'know', 't', 'strasse', '12', 'b']
    """
    if not isinstance(text, str):
        raise TypeError(f"tokenize takes one str, not {type(text).__name__}.")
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


def count_words(lines: Sequence[str]) -> tuple[pa.Array, np.ndarray]:
    """The distinct words that `tokenize` finds in the lines, and how often each occurs.

    The text is cut at ASCII separators and its pieces are counted, all in C. Only the distinct
    pieces with more than ASCII letters in them need `tokenize`.
    """
    spaced = " ".join(lines).encode().translate(_ASCII_FOLD).strip()
    if not spaced:
        return pa.array([], pa.large_string()), np.zeros(0, np.int64)
    pieces = pc.ascii_split_whitespace(pa.array([spaced], pa.large_string())).values
    words, counted = pieces.value_counts().flatten()
    counts = counted.to_numpy()
    if not spaced.translate(None, _PLAIN):
        return words, counts
    plain = pc.ascii_is_alpha(words).to_numpy(zero_copy_only=False)
    cut = [tokenize(piece) for piece in words.filter(~plain).to_pylist()]
    found = pa.array([word for part in cut for word in part], pa.large_string())
    return add_up(
        pa.concat_arrays([words.filter(plain), found]),
        np.concatenate([counts[plain], np.repeat(counts[~plain], list(map(len, cut)))]),
    )


def add_up(words: pa.Array, counts: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Each word once, with the sum of its counts."""
    encoded = words.dictionary_encode()
    totals = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(totals, encoded.indices.to_numpy(), counts)
    return encoded.dictionary, totals
