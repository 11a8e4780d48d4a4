"""`inspect`, `stats` and `top-words`."""

import json

import numpy as np
import pytest

from covey.frame.cells import level_name as category


def test_inspect_counts_clients_columns_and_skew(covey, write, tmp_path):
    columns = {"site": list("aaaabb"), "y": [0, 0, 0, 2, 1, "?"], "x": [1, 2, "", 4, 5, "inf"]}
    table = write(tmp_path / "t.csv", columns)
    found = covey("inspect", table, "--client site --label Y --one-vs-rest 0.0 --json").json
    assert found["label"]["counts"] == {"0": 3, "not 0": 2} and found["label"]["missing"] == 1
    assert found["clients"] == {
        "a": {"rows": 4, "labels": {"0": 3, "not 0": 1}, "skew": pytest.approx(0.75 - 0.6)},
        "b": {"rows": 2, "labels": {"not 0": 1}, "skew": pytest.approx(0.6)},
    }
    assert [found["columns"]["x"][key] for key in ("missing", "mean", "max")] == [2, 3, 5]


@pytest.mark.parametrize(
    ("values", "task", "said"),
    [
        ([0, 1] * 20, "classes", ""),
        (["TRUE", "false"] * 20, "classes", ""),
        (["yes", "no", "no", "Yes."], "classes", "'Yes.' and 'yes' count as different"),
        ([0.5, 1, 2, 3] * 10, "numbers", ""),
        ([1, 2, 3, 4] * 10, "classes", "pass --task numbers"),
        (range(40), "numbers", "pass --task classes"),
    ],
)
def test_an_ambiguous_label_is_stated(covey, write, tmp_path, values, task, said):
    result = covey("inspect", write(tmp_path / "t.csv", {"y": values}), "--label y --json")
    assert result.json["label"]["task"] == task
    assert said in result.err and bool(said) == bool(result.err)


def test_users_text_stays_text_in_the_terminal(covey, write, visits, tmp_path):
    shown = covey("inspect", write(tmp_path / "t.csv", visits), "--client site --label outcome").out
    assert "[red]north[/red]" in shown and r"\x1b[2Jsouth" in shown and "\x1b" not in shown
    assert "leaves out 'note'" in shown and "leaves out 'patient_id'" in shown


def test_stats_by_group_equal_numpys(covey, write, visits, tmp_path):
    table = write(tmp_path / "t.csv", visits | {"empty": [""] * 300})
    east = covey("stats", table, "--client site --by ward --json").json["groups"]["east"]
    ages = [
        a for a, w in zip(visits["age"], visits["ward"], strict=True) if w == "east" and a != "?"
    ]
    assert (east["clients"], east["rows"]) == (3, visits["ward"].count("east"))
    assert east["columns"]["age"]["mean"] == pytest.approx(np.mean(ages))
    assert east["columns"]["age"]["deviation"] == pytest.approx(np.std(ages))
    assert east["columns"]["empty"]["mean"] is None
    assert "ward = east" in covey("stats", table, "--client site --by ward").out


def test_stats_shows_what_r_and_pandas_show(covey, write, tmp_path):
    table = write(tmp_path / "t.csv", {"site": list("abab"), "x": [1, 2, 10, 20]})
    row = "x 0 8.25 8.808 1 1.75 6 12.5 20"
    assert row in " ".join(covey("stats", table, "--client site").out.split())


def test_missing_codes_count_in_categorical_columns_too(covey, write, tmp_path):
    table = write(tmp_path / "t.csv", {"code": [1, "-9.0", 2], "word": ["a", "Unknown", "b"]})
    for named in ("code", "code,word"):
        found = covey("stats", table, "--missing -9,unknown --json --categorical", named).json
        assert [(c["missing"], c["distinct"]) for c in found["columns"].values()] == [(1, 2)] * 2


def test_categories_have_one_spelling():
    assert {category(text) for text in ("1", "1.0", " 1,00 ")} == {"1"}
    assert {category(text) for text in ("", "?", "N/A", "nan")} == {""}
    assert category("cafe\u0301\u00a0 2") == "caf\u00e9 2"
    assert all(category(text) == text for text in ("007", "1,000", "1.5", "None", "-"))


def test_top_words_of_text_that_looks_like_numbers(covey, write, tmp_path):
    table = write(tmp_path / "t.csv", {"who": list("aab"), "said": ["007", "12", "007"]})
    flags = "--client WHO --text Said"
    assert covey("top-words", table, flags, "--json").json == [["007", 2], ["12", 1]]
    assert covey("top-words", table, flags, "-k 1").out.split()[-2:] == ["007", "2"]


def test_top_words_of_shakespeare_are_tffs(covey, shared):
    reference = json.loads((shared / "reference/tff_top_words.json").read_bytes())
    table = shared / "data/shakespeare.csv"
    found = covey("top-words", table, "--client speaker --text snippets --json").json
    assert found == reference["top_30"]


@pytest.mark.slow
def test_private_top_words_hide_one_clients_word(covey, write, need, tmp_path):
    need("dp_accounting")
    said = ["secret " * 5000] + ["hello"] * 500
    table = write(tmp_path / "t.csv", {"who": range(501), "said": said})
    result = covey("top-words", table, "--client who --text said --epsilon 3 --delta 1e-8 --json")
    [(word, clients)] = result.json
    assert word == "hello" and abs(clients - 500) < 50
    assert "epsilon 3 at delta 1e-08" in result.err
