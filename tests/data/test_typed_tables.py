"""Workbooks, the files of statistics packages, and what only pandas holds."""

import datetime
import sys

import numpy as np
import pandas as pd
import pytest
from reading import plain

from covey.data import read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def workbook(tmp_path, need):
    def save(rows, edit=lambda sheet: None):
        book = need("openpyxl").Workbook()
        for row in rows:
            book.active.append(row)
        edit(book.active)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


def test_a_workbook_with_a_title_and_leading_zeros(workbook):
    rows = [["Visits in May"], [], ["id", "age", "dose", "day", "ill"]]
    rows += [["007", 61, 1.234, datetime.date(2024, 5, 2), True], [], ["7", 45, "n/a", None, False]]
    clients = read_table(workbook(rows), "id")
    assert str(clients.element_type) == "<age=int64,dose=float64,day=str,ill=bool>"
    assert plain(clients) == {
        "007": {"age": [61], "dose": [1.234], "day": ["2024-05-02"], "ill": [True]},
        "7": {"age": [45], "dose": [None], "day": [""], "ill": [False]},
    }
    with pytest.raises(ValueError, match=r"t\.xlsx, row 7, column 'age': '5O'"):
        read_table(workbook([*rows, ["8", "5O"]]), "id")


def test_a_note_under_the_table_is_no_client(workbook):
    with pytest.warns(UserWarning, match="from row 5 on .'Source: registry'. it has notes"):
        found = read_table(
            workbook([["id", "x"], ["a", 1], ["b", 2], [], ["Source: registry"]]), "id"
        )
    assert found.client_ids == ["a", "b"]


def test_zeros_in_front_are_kept_or_pointed_out(workbook):
    with pytest.warns(UserWarning, match="'code' looks like numbers"):
        found = plain(read_table(workbook([["code"], ["0389"], [250.1]])))
    assert found == {"t": {"code": ["0389", "250.1"]}}
    path = workbook([["id", "x"], [7, 1]], lambda s: setattr(s["A2"], "number_format", "000"))
    with pytest.warns(UserWarning, match="adds zeros in front"):
        assert read_table(path, "id").client_ids == ["7"]


def test_a_stored_number_does_not_decide_a_typed_ones_mark(workbook):
    assert plain(read_table(workbook([["x"], ["1,5"], [1.234]])))["t"]["x"] == [1.5, 1.234]
    path = workbook([["x"], ["1,234"], [-2.5], [1.5e-9]])
    with pytest.raises(ValueError, match=r"row 2, column 'x'.*decimal="):
        read_table(path)
    assert plain(read_table(path, decimal=","))["t"]["x"] == [1.234, -2.5, 1.5e-9]
    assert plain(read_table(path, decimal="."))["t"]["x"] == [1234, -2.5, 1.5e-9]


def test_a_sheet_must_be_chosen_among_several(workbook):
    def add(sheet):
        june = sheet.parent.create_sheet("June")
        june["B2"], june["B3"] = "x", 2

    path = workbook([["x"], [1]], add)
    assert plain(read_table(path, sheet="june")) == {"t": {"x": [2]}}
    with pytest.raises(ValueError, match=r"several sheets: 'Sheet', 'June'.*sheet="):
        read_table(path)
    with pytest.raises(ValueError, match="no sheet 'July'"):
        read_table(path, sheet="July")
    with pytest.raises(ValueError, match="several sheets"):
        read_table(path, select=["x"])
    with pytest.warns(UserWarning, match="Only one has the columns.*sheet='June'"):
        assert plain(read_table(workbook([["Read me"]], add), select=["x"])) == {"t": {"x": [2]}}


def test_merged_cells_errors_and_totals(workbook):
    rows = [["site", "x"], ["a", 1], [None, "#DIV/0!"], ["b", 3]]
    path = workbook(rows, lambda sheet: sheet.merge_cells("A2:A3"))
    assert plain(read_table(path, "site")) == {"a": {"x": [1, None]}, "b": {"x": [3]}}
    with pytest.raises(ValueError, match=r"row 5.*totals"):
        read_table(workbook([*rows, ["Total", 4]]))


CODED = pd.DataFrame({"site": [1, 2, 1], "sex": [1, 2, 9], "chol": [200.5, -99, 180]})
LABELS = {"site": {1: "N", 2: "S"}, "sex": {1: "m", 2: "f", 9: "unknown"}, "chol": {-99: "refused"}}
DECODED = {"N": {"sex": ["m", ""], "chol": [200.5, 180]}, "S": {"sex": ["f"], "chol": [None]}}


def test_spss_labels_and_declared_missing_values(tmp_path, need):
    path, declared = tmp_path / "t.sav", {"sex": [9], "chol": [{"lo": -99, "hi": -1}]}
    write = need("pyreadstat").write_sav
    write(CODED, str(path), variable_value_labels=LABELS, missing_ranges=declared)
    assert plain(read_table(path, "site")) == DECODED
    assert plain(read_table(path, "site", numbers=["sex"]))["N"]["sex"] == [1, None]


def test_stata_codes_that_are_only_labelled(tmp_path, need):
    path = tmp_path / "t.dta"
    CODED.to_stata(path, write_index=False, value_labels=LABELS)
    need("pyreadstat")
    with pytest.warns(UserWarning, match=r"'refused'.*missing=\['chol=-99"):
        assert plain(read_table(path, "site"))["S"]["chol"] == [-99]
    assert plain(read_table(path, "site", missing={"chol": -99, "sex": 9})) == DECODED


def test_stata_letters_are_missing(tmp_path, need):
    table, path = pd.DataFrame({"x": [1.5, "a"]}), tmp_path / "t.dta"
    need("pyreadstat").write_dta(table, str(path), missing_user_values={"x": ["a"]})
    assert plain(read_table(path)) == {"t": {"x": [1.5, None]}}


def test_a_sas_transport_file(tmp_path, need):
    table = {"id": ["007", "7"], "x": [1.5, None], "day": [datetime.date(2020, 1, 2)] * 2}
    need("pyreadstat").write_xport(pd.DataFrame(table), str(tmp_path / "t.xpt"))
    assert plain(read_table(tmp_path, "id")) == {
        "007": {"x": [1.5], "day": ["2020-01-02"]},
        "7": {"x": [None], "day": ["2020-01-02"]},
    }


@pytest.mark.parametrize("suffix", [".sav", ".por", ".dta", ".sas7bdat", ".xpt"])
def test_a_damaged_file_or_an_absent_extra_is_named(tmp_path, need, monkeypatch, suffix):
    (path := tmp_path / f"t{suffix}").write_text("a,b\n1,2\n")
    need("pyreadstat")
    with pytest.raises(ValueError, match=f"cannot be read as a {suffix} file"):
        read_table(path)
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(ImportError, match=r"covey\[readstat\]"):
        read_table(path)


def test_a_dict_of_tables_has_a_client_for_each():
    frame = pd.DataFrame({"x": [1, 2]})
    want = {"a": {"x": [1, 2]}, "7": {"x": [3]}}
    assert plain(read_table({"a": frame, 7: {"X": [3]}})) == want
    with pytest.raises(ValueError, match="no column in common"):
        read_table({"x": frame, "y": pd.DataFrame({"label": [0, 1]})})


def test_durations_are_seconds_and_intervals_are_text(tmp_path):
    frame = pd.DataFrame({"stay": pd.to_timedelta([3, None], unit="D")})
    frame["band"] = pd.cut([1, 70], [0, 5, 10])
    frame["month"] = pd.period_range("2020-01", periods=2, freq="M")
    want = {"stay": [259200, None], "band": ["(0, 5]", ""], "month": ["2020-01", "2020-02"]}
    assert plain(read_table(frame)) == {"table": want}
    frame.drop(columns="band").to_parquet(tmp_path / "t.parquet")
    assert plain(read_table(tmp_path))["t"] == {name: want[name] for name in ("stay", "month")}
    for unit in ("D", "ms", "ns"):
        stay = np.array([3], "m8[D]").astype(f"m8[{unit}]")
        assert plain(read_table({"stay": stay}))["table"] == {"stay": [259200]}
