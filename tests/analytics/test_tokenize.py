import json
import random
from collections import Counter

import pytest

from covey.analytics import tokenize
from covey.analytics.tokenizer import count_words

# Where TFF's tokenizer has accidents, by the position of the string in the reference.
OURS = {
    5: ["act", "3", "scene", "12"],
    6: ["3", "14", "and", "1", "000"],
    7: ["r", "2", "d", "2", "b", "4", "2", "nd"],
    8: ["5", "10", "1"],
    9: ["42", "7"],
    12: ["caf\xe9", "x"],
    17: ["東京", "タワー", "へ", "行", "く"],
    22: ["i", "it"],
    25: ["x", "2", "1", "2", "iv", "tm"],
    27: ["softhyphen", "zero", "width"],
    30: ["a", "1", "2", "b"],
}


def test_the_tricky_strings_of_the_reference(shared):
    cases = json.loads((shared / "reference/tff_top_words.json").read_bytes())["tricky_strings"]
    for position, case in enumerate(cases):
        assert tokenize(case["text"]) == OURS.get(position, case["tokens"]), case["text"]
        assert OURS.get(position) != case["tokens"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),  # vowel signs are marks
        ("3½ Acme™", ["3", "1", "2", "acme", "tm"]),
        ("don\xb4t", ["don", "t"]),  # NFKC makes a space and a lone accent of it
        ("\ufeffa\x00b\ud800c", ["a", "b", "c"]),
        ("ᚠᚢᚦabc", ["ᚠᚢᚦ", "abc"]),
    ],
)
def test_further_cases(text, words):
    assert tokenize(text) == words


def test_only_text_is_tokenized():
    with pytest.raises(TypeError, match="one str, not list"):
        tokenize(["a"])


def test_counting_agrees_with_tokenize_and_words_are_their_own_tokens():
    rng = random.Random(0)
    tricky = (
        "abIJZ09 \t\n\x00\x1c'=<_^ßẞİΣςǰяー東タ½™ﬁ\xb4\xad\xa0\u0301\u0307\u030c\u0338\u0345\u200b"
    )
    for _ in range(400):
        alphabet = tricky + "".join(chr(rng.randrange(0x80, 0x3400)) for _ in range(6))
        lines = ["".join(rng.choices(alphabet, k=rng.randrange(25))) for _ in range(3)]
        words, counts = count_words(lines)
        expected = Counter(word for line in lines for word in tokenize(line))
        assert sorted(zip(words.splitlines(), counts, strict=True)) == sorted(expected.items())
        assert all(tokenize(word) == [word] for word in expected), ascii(lines)
