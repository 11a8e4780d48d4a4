"""Sites that write things differently: `inspect` finds it, and a schema settles it."""

import tomllib

import numpy as np
import pytest

from covey import InputError, tabular

SCHEMA = """
[variables]
weight = { type = "number", range = [20, 200] }
sex = { type = "category", levels = ["male", "female"] }
outcome = { type = "category", levels = ["yes", "no"] }
mrn = { type = "id" }
seen = { type = "date" }

[sites.c]
weight = { scale = 0.4536 }
outcome = { codes = { Y = "yes", N = "no" } }
"""


def site(seed, size=80):
    rng = np.random.default_rng(seed)
    weight = rng.normal(75, 12, size).round(1)
    return {
        "mrn": rng.integers(10**6, 10**7, size),
        "seen": np.datetime_as_string(np.datetime64("2024-01-01") + rng.integers(9, size=size)),
        "weight": weight,
        "chol": rng.normal(220, 40, size).round(),
        "sex": rng.choice(["male", "female"], size),
        "outcome": np.where(weight + rng.normal(0, 4, size) > 75, "yes", "no"),
    }


@pytest.fixture(scope="module")
def folder(write, tmp_path_factory):
    folder, (a, b, c) = tmp_path_factory.mktemp("sites"), map(site, range(3))
    b["chol"][:30] = 0
    c |= {"weight": c["weight"] / 0.4536, "outcome": np.where(c["outcome"] == "yes", "Y", "N")}
    del a["sex"]
    for name, columns in zip("abc", (a, b, c), strict=True):
        write(folder / f"{name}.csv", columns)
    return folder


def test_inspect_says_where_the_sites_disagree(covey, folder):
    found = covey("inspect", folder, "--json").json["disagreements"]
    assert {(each["column"], each["kind"], *each["clients"]) for each in found} == {
        ("sex", "absent", "a"),
        ("chol", "zeros", "b"),
        ("weight", "larger", "c"),
        ("outcome", "levels", "c"),
    }
    assert "--missing chol=0" in covey("inspect", folder).out


def test_a_code_for_no_value_is_named_and_does_not_hide_a_unit():
    weights = np.random.default_rng(0).normal(75, 12, (3, 60)).round(1) * [[1], [1], [2.2]]
    weights[2, :10] = -9
    found = tabular.inspect({name: {"weight": w} for name, w in zip("abc", weights, strict=True)})
    kinds = {(each["kind"], *each["clients"]) for each in found["disagreements"]}
    assert kinds == {("larger", "c"), ("codes", "c")}


def test_sites_that_differ_by_chance_alone_agree():
    assert tabular.inspect({name: site(name, 30) for name in range(12)})["disagreements"] == []


@pytest.mark.filterwarnings("ignore:In the column")
def test_one_vs_rest_stops_at_another_spelling_but_not_at_a_site_without_cases(covey, folder):
    flags = "--label outcome --one-vs-rest yes"
    for command in (["inspect"], ["train --out", folder.with_name("run")]):
        covey(*command, folder, flags).refuses("1 of 3 clients", "'Y', 'N'", "--schema")
    sites = {"a": site(0), "b": site(1) | {"outcome": ["no"] * 80}}
    assert tabular.inspect(sites, label="outcome", one_vs_rest="yes")["label"]["counts"]["yes"]
    for other in ("Yes", "y", "TRUE", "1"):
        sites["b"]["outcome"][0] = other
        with pytest.raises(InputError, match="written another way"):
            tabular.inspect(sites, label="outcome", one_vs_rest="yes")


def test_record_numbers_and_dates_are_no_inputs():
    table = site(0) | {"chart": site(1)["mrn"], "PatientID": range(80), "acid": site(2)["chol"]}
    columns = tabular.inspect(table)["columns"]
    left_out = {name for name, column in columns.items() if "left_out" in column}
    assert left_out == {"mrn", "seen", "chart", "PatientID"}
    assert "left_out" not in tabular.inspect(table, numeric=["chart"])["columns"]["chart"]


def test_a_draft_reads_the_table_as_it_is(covey, write, tmp_path):
    odd = {'a "b".c': ['x"\\', "é\x7f"] * 40, "dead": [0, 1] * 40, "dose": [-9, 0.013] * 40}
    table, draft = write(tmp_path / "t.csv", site(0) | odd), tmp_path / "schema.toml"
    flags = "--missing dose=-9 --categorical dead --json"
    assert covey("inspect", table, "--label dead --missing dose=-9 --draft", draft).code == 0
    found = tomllib.loads(draft.read_text("utf-8"))["variables"]
    assert [found[name]["type"] for name in ("mrn", "seen")] == ["id", "date"]
    assert found["dead"] == {"type": "category", "levels": ["0", "1"]}
    agreed, plain = covey("stats", table, "--json --schema", draft), covey("stats", table, flags)
    assert {**agreed.json["columns"], "mrn": 0} == {**plain.json["columns"], "mrn": 0}
    covey("inspect", table, "--draft", draft).refuses("exists")


def test_a_model_keeps_its_schema_for_new_tables(covey, write, folder, tmp_path):
    (schema := tmp_path / "schema.toml").write_text(SCHEMA)
    flags, run = "--label outcome --model trees --rounds 12 --json --schema", tmp_path / "run"
    found = covey("train", folder, "--out", run, flags, schema).json
    assert (found["classes"], found["features"]) == (["yes", "no"], ["weight", "sex"])
    assert found["clients"]["c"]["auc"] > 0.85
    schema.write_text("[sites.west]\nweight = { column = 'grams', scale = 0.001 }")
    assert covey("evaluate", run, folder, "--json").json["overall"] == found["overall"]
    rows = {"sex": ["male"] * 2, "note": ["07", "x"]}
    kilos = write(tmp_path / "new.csv", rows | {"weight": [60, 90]})
    pounds = write(tmp_path / "c.csv", rows | {"weight": [132.3, 198.4]})
    grams = write(tmp_path / "ours.csv", rows | {"grams": [60_000, 90_000]})
    first, *others = (
        covey("predict", run, *table, "--keep note").rows
        for table in ([kilos], [pounds], [grams, "--schema", schema])
    )
    assert [(row["note"], row["prediction"]) for row in first] == [("07", "no"), ("x", "yes")]
    assert others == [first, first]


def test_predict_warns_of_values_far_outside_those_of_training():
    options = {"label": "outcome", "select": ["weight"], "model": "trees", "rounds": 6}
    model = tabular.train({"a": site(0), "b": site(1)}, **options)
    with pytest.warns(UserWarning, match="'weight', values such as 190 lie far outside.*: 2 of"):
        model.predict({"weight": [190, 110, -9]})
