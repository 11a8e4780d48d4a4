"""Formulas are parsed, and whatever else a site may be sent is refused."""

import numpy as np
import pytest

import covey
from covey import InputError
from covey.frame.formulas import coding, syntax
from covey.stats import glm


@pytest.mark.parametrize(
    "right",
    [
        "__import__('pathlib').Path('made').touch()",
        "open('made', 'w')",
        "I(open('made', 'w'))",
        "np.save('made', age)",
        "age.__class__",
        "age; w",
        "[x for x in age]",
        "age +",
        "(" * 100 + "age" + ")" * 100,
        "I(" + "-" * 5000 + "age)",
        "I(age" + " * age" * 3000 + ")",
        " * ".join(f"I(age + {n})" for n in range(40)),
        "age + " * 5000 + "w",
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_formula_is_refused_and_not_run(trial, right, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        glm(trial, f"cost ~ {right}", client="site")
    assert not list(tmp_path.iterdir())


def test_any_text_is_parsed_or_refused_and_a_label_parses_to_itself():
    rng, parsed = np.random.default_rng(0), 0
    pieces = [*"ab10()+-*:/,~='é", "**", "==", "C(", "I(", "Q('a b')", " ", "2.5", "a", "b", "a"]
    for _ in range(5000):
        try:
            tree = syntax.parse("".join(rng.choice(pieces, rng.integers(1, 8))))
            coding.expand(tree)
        except InputError:
            continue
        assert syntax.parse(tree.label) == tree
        parsed += 1
    assert parsed > 100


@pytest.mark.parametrize("text", ["-w ** 2", "2 ** -w", "w / f / 2", "w - f - 1", "w ** f ** 0.5"])
def test_arithmetic_binds_as_in_python(trial, text):
    clients = covey.data.read_table(trial.assign(x=trial.eval(text, engine="python")), "site")
    found, expected = (glm(clients, f"cost ~ {term}").params for term in (f"I({text})", "x"))
    assert list(found.values()) == pytest.approx(list(expected.values()))
