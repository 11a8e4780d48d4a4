import contextlib
import sqlite3

import pandas as pd
import pytest


def test_the_flags_for_a_format_reach_the_reader(covey, tmp_path, need):
    (text := tmp_path / "t.txt").write_text('site:said\na:"Well\nb:no\nc:yes"\n')
    covey("inspect", text, "--client site --separator :").refuses("--quote none")
    found = covey("inspect", text, "--client site --separator : --quote none --json").json
    assert list(found["clients"]) == ["a", "b", "c"]
    need("openpyxl")
    with pd.ExcelWriter(book := tmp_path / "t.xlsx") as writer:
        for name, x in {"May": [1, 2], "June": [3, 5]}.items():
            pd.DataFrame({"x": x}).to_excel(writer, sheet_name=name, index=False)
    covey("stats", book).refuses("--sheet May")
    assert covey("stats", book, "--sheet June --json").json["columns"]["x"]["mean"] == 4


def test_a_model_keeps_the_missing_code_of_one_column(covey, write, tmp_path):
    table = {"site": ["a", "b"] * 20, "chol": [0, 150, 250, 300] * 10, "y": [0, 0, 1, 1] * 10}
    path = write(tmp_path / "t.csv", table)
    columns = covey("stats", path, "--client site --missing chol=0 --json").json["columns"]
    assert columns["chol"]["mean"] == pytest.approx(700 / 3)
    assert (columns["chol"]["missing"], columns["y"]["missing"]) == (10, 0)
    flags = "--client site --label y --missing chol=0 --rounds 2 --json --out"
    assert covey("train", path, flags, tmp_path / "run").code == 0
    new = write(tmp_path / "new.csv", {"chol": [0, "?", 1]})
    zero, absent, one = (
        r["probability of 1"] for r in covey("predict", tmp_path / "run", new).rows
    )
    assert zero == absent != one


def test_the_commands_take_a_databases_address(covey, tmp_path, need):
    need("sqlalchemy")
    table = pd.DataFrame({"site": ["a", "b"] * 20, "x": range(40), "y": [0, 0, 1, 1] * 10})
    with contextlib.closing(sqlite3.connect(tmp_path / "ehr")) as database:
        table.to_sql("visits", database, index=False)
    address, run, out = f"sqlite:///{tmp_path}/ehr#visits", tmp_path / "run", tmp_path / "out.csv"
    assert covey("inspect", address, "--client site --json").json["rows"] == 40
    fit = covey("glm", address, "x~1 --client site --json").json
    assert fit["terms"]["Intercept"]["estimate"] == pytest.approx(19.5)
    assert covey("train", address, "--client site --label y --rounds 1 --out", run).code == 0
    out.write_text("earlier")
    assert covey("predict", run, address, "--out", out).code == 0
    assert len(pd.read_csv(out)) == 40


@pytest.mark.parametrize("address", ["nosuch://me:s3cret@db/ehr", "postgresql:/me:s3cret@db/ehr"])
def test_a_mistyped_address_shows_no_password(covey, address, need):
    need("sqlalchemy")
    result = covey("inspect", address)
    assert result.code == 2 and "s3cret" not in result.out + result.err
