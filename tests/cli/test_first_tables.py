"""The slips that are common in a first table."""

import pytest


def test_a_missing_number_matches_by_value(covey, write, tmp_path):
    columns = {"w": ["-999.0", 70.5, 80.5, "-999.000"], "y": ["0", "-999.00", "1", "1"]}
    table = write(tmp_path / "t.csv", columns)
    assert covey("stats", table, "--missing -999 --json").json["columns"]["w"]["mean"] == 75.5
    for flags in ("", "--categorical y,w"):
        found = covey("inspect", table, "--label y --missing -999 --json", flags).json
        assert found["label"]["counts"] == {"0": 1, "1": 2}
        assert found["columns"]["w"]["missing"] == 2


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "Unnamed: 0.1", "__index_level_0__"])
def test_a_saved_index_is_no_input(covey, write, tmp_path, name):
    table = write(tmp_path / "t.csv", {name: [0, 1, 2], "column1": [5, 3, 4], "y": [1, 0, 1]})
    columns = covey("inspect", table, "--json").json["columns"]
    assert [n for n in columns if "left_out" in columns[n]] == [name or "Unnamed: 0"]


@pytest.mark.parametrize("blank", ["-", ".", "#VALUE!"])
def test_a_placeholder_in_the_label_gets_a_warning_with_its_cure(covey, write, tmp_path, blank):
    table = write(tmp_path / "t.csv", {"x": range(5), "y": ["a", "b", "a", blank, "#N/A"]})
    warned = covey("inspect", table, "--label y --json")
    assert warned.json["label"]["counts"] == {"a": 2, "b": 1, blank: 1}
    assert warned.err.replace("'", "").endswith(f"--missing {blank}\n")
    cured = covey("inspect", table, "--label y --json --missing", blank)
    assert (cured.json["label"]["counts"], cured.err) == ({"a": 2, "b": 1}, "")


def test_training_ignores_a_column_of_one_file(covey, write, tmp_path):
    (folder := tmp_path / "sites").mkdir()
    columns = {"": range(10), "x": [1, 5] * 5, "y": ["a", "b"] * 5}
    write(folder / "a.csv", columns)
    write(folder / "b.csv", columns | {"notes": ["late"] * 10})
    flags = "--label y --one-vs-rest a --rounds 1 --json --out"
    warned = covey("inspect", folder).err
    assert "no column 'notes'" in warned and "--ignore" in warned
    result = covey("train", folder, flags, tmp_path / "run", "--ignore notes")
    assert result.json["features"] == ["x"] and "Left out: 'Unnamed: 0'" in result.err
    assert "--client" not in result.err
    other = write(tmp_path / "c.csv", columns | {"y": ["A", "B"] * 5})
    assert "is never 'a'" in covey("evaluate", tmp_path / "run", other).err


def test_training_on_one_client_names_the_flag(covey, write, tmp_path):
    table = write(tmp_path / "t.csv", {"x": [1, 5] * 5, "y": ["a", "b"] * 5})
    result = covey("train", table, "--label y --rounds 1 --out", tmp_path / "run")
    assert result.code == 0 and "one client, 't'" in result.err and "--client" in result.err
