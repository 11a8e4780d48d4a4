"""The `missing` and `ignore` options of `read_table`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import plain

from covey.data import read_table


def values(table, **options):
    column = read_table(table, **options).pooled().columns()["x"].tolist()
    return [None if value != value else value for value in column]


@pytest.mark.parametrize(
    ("cells", "code", "expected"),
    [
        (
            "-999.0 70.5 -999 -9.99e2 -999.000 -999.5",
            "-999",
            [None, 70.5, None, None, None, -999.5],
        ),
        ("-999,0 70,5 -999,000 -999.000", "-999", [None, 70.5, None, -999000]),
        ("-999 70 \N{MINUS SIGN}0999", "-999.0", [None, 70, None]),
        ("-99,90 1,5", "-99.9", [None, 1.5]),
        ("-99.90 1.5", "-99,9", [None, 1.5]),
        ("9.999 1,5", "9999", [None, 1.5]),
        ("1E+30 2", "1e30", [None, 2]),
        ("red -999.0 blue", "-999", ["red", "", "blue"]),
        ("true false ?", "0", [1, 0, None]),
        (f"red {'9' * 400} blue", "-999", ["red", "9" * 400, "blue"]),
    ],
)
def test_written_numbers_are_missing_by_value(tmp_path, cells, code, expected):
    path = tmp_path / "t.csv"
    path.write_text("x;y\n" + "".join(f"{cell};a\n" for cell in cells.split()), "utf-8")
    assert values(path, missing=[code]) == expected
    assert values(path, missing=[code], in_memory=False) == expected


@pytest.mark.parametrize(
    ("stored", "code"),
    [(np.float32(-99.9), "-99.9"), (-999.0, "-999"), (-999, "-999,0"), (1e30, "1e30")],
)
def test_stored_numbers_are_missing_by_value(tmp_path, stored, code):
    table = {"x": np.array([stored, 2], type(stored))}
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    lines = (json.dumps({"x": json.loads(str(value))}) for value in table["x"])
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    for each in (table, tmp_path / "t.parquet", tmp_path / "t.jsonl"):
        assert values(each, missing=[code]) == [None, 2]


def test_false_is_not_the_number_zero():
    assert values({"x": [True, False]}, missing=["0"]) == [True, False]


def test_an_ignored_column_needs_to_be_in_only_one_file(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    (tmp_path / "b.csv").write_text("x,Notes,y\n3,late,4\n")
    with pytest.warns(UserWarning, match=r"no column 'Notes'.*ignore="):
        read_table(tmp_path)
    assert list(read_table(tmp_path, ignore=["notes"]).pooled()) == [
        {"x": 1, "y": 2},
        {"x": 3, "y": 4},
    ]
    with pytest.raises(ValueError, match="no column 'nots'"):
        read_table(tmp_path, ignore=["nots"])
    with pytest.raises(ValueError, match="no column to read"):
        read_table(tmp_path, ignore=["x", "y", "notes"])


@pytest.mark.parametrize("missing", [["chol=0", "sex=x"], {"Chol": [0, -9], "sex": "x"}])
def test_a_code_can_belong_to_one_column(tmp_path, missing):
    (tmp_path / "t.csv").write_text("chol,n,sex,ward\n0.0,0,x,x\n200,1,f,y\n")
    want = {"chol": [None, 200], "n": [0, 1], "sex": ["", "f"], "ward": ["x", "y"]}
    assert plain(read_table(tmp_path, missing=missing)) == {"t": want}


def test_a_code_for_no_column_is_pointed_out():
    with pytest.raises(ValueError, match=r"names no column\. Did you mean 'chol'"):
        read_table({"chol": [0]}, missing=["chl=0"])
    with pytest.warns(UserWarning, match="'age=0' in missing= names no column"):
        read_table({"chol": [0]}, missing=["age=0"])
    assert plain(read_table({"s": ["a=b", "c"]}, missing=["a=b"]))["table"] == {"s": ["", "c"]}


def test_a_column_that_one_site_lacks_is_missing_there(tmp_path):
    (tmp_path / "a.csv").write_text("age,pulse\n50,60\n")
    (tmp_path / "b.csv").write_text("age\n70\n")
    with pytest.warns(UserWarning, match="b.csv has no column 'pulse'"):
        assert plain(read_table(tmp_path))["b"] == {"age": [70], "pulse": [None]}
