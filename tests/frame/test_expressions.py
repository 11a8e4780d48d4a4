"""Expressions against SQLite, which has the same arithmetic and the same logic of missing
values."""

import sqlite3

import numpy as np
import pandas as pd
import pytest

import covey
from covey import frame
from covey.frame import Expression, cells

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({name: RNG.choice([-2, 0, 0.5, 1, 3, np.nan], 60) for name in "abc"})
ROWS["word"] = RNG.choice(["x", "y", "z", ""], 60)
COLUMNS = {name: ROWS[name].to_numpy() for name in "abc"} | {"word": cells.as_text(ROWS.word)}


def number(rng, depth):
    kind = rng.integers(4) if depth else 0
    if kind == 0:
        return rng.choice(["a", "b", "c"])
    if kind == 1:
        return f"abs({number(rng, depth - 1)})"
    right = rng.choice([number(rng, depth - 1), "2", "0.5"])
    text = f"{number(rng, depth - 1)} {rng.choice(['+', '-', '*'])} {right}"
    return f"({text})" if kind == 2 else text


def condition(rng, depth):
    kind = rng.integers(7 if depth else 4)
    if kind == 0:
        return f"{number(rng, 2)} {rng.choice(['<', '<=', '==', '!=', '>'])} {number(rng, 1)}"
    if kind == 1:
        return f"{number(rng, 1)} {rng.choice(['in', 'not in'])} (0, 1, -2)"
    if kind == 2:
        return f"{rng.choice(['a', 'word', '(b + c)'])} is {rng.choice(['', 'not '])}null"
    if kind == 3:
        return f"word {rng.choice(['== ', '!= '])}'x'" if rng.integers(2) else "word in ('y', 'z')"
    if kind == 4:
        return f"not {condition(rng, depth - 1)}"
    text = f"{condition(rng, depth - 1)} {rng.choice(['and', 'or'])} {condition(rng, depth - 1)}"
    return f"({text})" if kind == 5 else text


@pytest.mark.parametrize("draw", [number, condition])
def test_random_expressions_have_the_values_of_sql(draw):
    rng, database = np.random.default_rng(1), sqlite3.connect(":memory:")
    ROWS.replace("", None).to_sql("t", database)
    for _ in range(300):
        text = str(draw(rng, 3))
        expected = np.array(database.execute(f"select {text} from t").fetchall(), float)[:, 0]
        np.testing.assert_allclose(Expression.of(text).numbers(COLUMNS), expected, err_msg=text)
    database.close()


def test_a_condition_keeps_the_rows_that_sql_keeps():
    rng, database = np.random.default_rng(2), sqlite3.connect(":memory:")
    rows = ROWS.assign(site=np.arange(60) % 3, position=np.arange(60)).replace("", None)
    rows.to_sql("t", database)
    clients = covey.data.read_table(rows, client="site")
    for _ in range(30):
        texts = [str(condition(rng, 2)) for _ in range(2)]
        kept = frame.read(clients, where=texts).clients.pooled().columns()["position"]
        expected = database.execute("select position from t where ({}) and ({})".format(*texts))
        assert sorted(kept) == [position for (position,) in expected], texts
    database.close()


def test_a_comparison_is_not_decided_by_rounding():
    columns = {"a": np.array([0.1, 1.1]), "b": np.array([0.2, 2.2])}
    assert Expression.of("a + b in [0.3, 3.3]").numbers(columns).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age + 1", "is no condition"),
        ("18 < age < 65", "two comparisons"),
        ("age == 'old'", "holds numbers"),
        ("sex > 1", "holds text"),
        ("sex == 'F'", "other letter case"),
        ("came > 2020", "is a date"),
        ("height > 1", "no column 'height'"),
        ("max(age) > 1", "cannot compute"),
        ("age > 200", "No rows remain"),
    ],
)
def test_a_condition_that_makes_no_sense_is_named(text, message):
    rows = pd.DataFrame({"site": [0, 1] * 3, "age": range(6), "sex": list("fmffmm")})
    rows["came"] = pd.date_range("2020-01-01", periods=6)
    with pytest.raises(covey.CoveyError, match=message):
        covey.stats.glm(rows, "age ~ 1", where=text, client="site")
