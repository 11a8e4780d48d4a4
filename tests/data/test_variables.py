"""Values keep their meaning: `clients.variables`, dates, durations, labels and 32-bit floats."""

import datetime
import json
import random
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import plain

from covey import InputError, data
from covey.data import Variable, as_days, as_decimals, read_table
from covey.data.readers.tables.columns.metadata import common_order
from covey.data.readers.tables.sources.display_formats import time_format

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SMOKING = ("never", "former", "current")


@pytest.fixture
def save(tmp_path, need):
    """Writes a file of SPSS, Stata or SAS."""

    def save(name, columns, **options):
        kind = {"sav": "sav", "dta": "dta", "xpt": "xport"}[name[-3:]]
        write = getattr(need("pyreadstat"), f"write_{kind}")
        write(pd.DataFrame(columns), str(tmp_path / name), **options)
        return tmp_path / name

    return save


def cells(clients, name):
    return [cell for rows in plain(clients).values() for cell in rows[name]]


def types(clients):
    return {name: variable.type for name, variable in clients.variables.items()}


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_text_file_shows_its_types_and_splits_keep_them(tmp_path, in_memory):
    header = "site,age,smokes,came,local,note\n"
    (tmp_path / "t.csv").write_text(
        f"{header}a,61,true,2024-02-27,27/02/2024,x\na,45,,NA,,2024-01-01\n"
        "b,50,FALSE,2024-03-01T08:30,01/03/2024,y\n"
    )
    clients = read_table(tmp_path, "site", select=header.strip().split(","), in_memory=in_memory)
    want = {"site": "id", "age": "number", "smokes": "boolean", "came": "date"}
    want |= {"local": "text", "note": "text"}
    parts = *data.split_within_clients(clients), *data.split_across_clients(clients)
    assert all(types(each) == want for each in (clients, *parts))
    assert cells(clients, "smokes") == [1, None, 0]
    assert types(clients.preprocess(lambda rows: rows))["came"] == "text"
    assert types(read_table(tmp_path, text=["came"]))["came"] == "text"


def test_concept_ids_are_categories():
    table = {"gender_concept_id": [8507, 8532], "person_id": [1, 2]}
    want = {"gender_concept_id": "category", "person_id": "number"}
    assert types(read_table(table)) == want == types(data.FromTensorSlicesClientData({"a": table}))
    assert set(types(read_table(table, numbers=list(table))).values()) == {"number"}


def test_clients_that_are_no_table_have_no_variables():
    assert data.FromTensorSlicesClientData({"a": [1.0]}).variables == {}
    made = data.FromTensorSlicesClientData({"a": {"x": [1.0], "ill": [True], "word": ["a"]}})
    assert types(made) == {"x": "number", "ill": "boolean", "word": "text"}


def test_pandas_and_parquet_keep_categories_dates_and_durations(tmp_path):
    frame = pd.DataFrame({"smoking": pd.Categorical(["current", None], SMOKING)})
    frame["came"] = pd.to_datetime(["2024-02-27", None])
    frame["stay"] = pd.to_timedelta([36, None], unit="h")
    frame["ill"] = [True, None]
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=1)
    want = {"smoking": Variable("category", SMOKING), "came": Variable("date")}
    want |= {"stay": Variable("number", unit="seconds"), "ill": Variable("boolean")}
    for table in (frame, pa.table(frame), tmp_path):
        assert read_table(table).variables == want
    assert read_table(frame, missing=["former"]).variables["smoking"].levels == ("never", "current")


def test_categories_of_numbers_and_of_intervals_keep_their_order():
    frame = pd.DataFrame({"stage": pd.Categorical([1, 3], [3, 2, 1])})
    frame["band"] = pd.cut([12, 7], [0, 5, 10, 15])
    clients = read_table(frame)
    assert clients.variables["stage"] == Variable("category", ("3", "2", "1"))
    assert clients.variables["band"].levels == ("(0, 5]", "(5, 10]", "(10, 15]")
    assert cells(clients, "stage") == [1, 3]


def test_the_orders_of_several_files_are_joined():
    def site(*levels):
        return pd.DataFrame({"x": pd.Categorical(levels, levels)})

    sites = {"a": site("never", "current"), "b": site(*SMOKING), "blank": {"x": [np.nan]}}
    assert read_table(sites).variables["x"].levels == SMOKING
    with pytest.warns(UserWarning, match="different orders"):
        mixed = read_table({"a": site(*SMOKING), "b": site(*sorted(SMOKING))})
    assert mixed.variables["x"].levels == SMOKING


@pytest.mark.parametrize("seed", range(5))
def test_a_common_order_agrees_with_each_part(seed):
    rng = random.Random(seed)
    whole = rng.sample("abcdefgh", 8)
    parts = [[level for level in whole if rng.random() < 0.5] for _ in range(4)]
    order = common_order(parts)
    assert all([level for level in order if level in part] == part for part in parts)
    assert common_order(parts[::-1]) == order


def test_a_schema_says_what_its_variables_are():
    variables = {
        "sex": {"type": "category", "levels": ["m", "f"], "description": "At birth"},
        "kg": {"type": "number", "unit": "kg"},
        "mrn": {"type": "id"},
        "came": {"type": "date"},
        "wait": {"type": "number", "between": ["came", "came"]},
    }
    table = {"sex": ["f"], "kg": [70], "mrn": [7], "came": ["2024-01-01"]}
    assert read_table(table, schema={"variables": variables}).variables == {
        "sex": Variable("category", ("m", "f"), description="At birth", from_schema=True),
        "kg": Variable("number", unit="kg", from_schema=True),
        "mrn": Variable("id", from_schema=True),
        "came": Variable("date", from_schema=True),
        "wait": Variable("number", unit="days", from_schema=True),
    }


def test_durations_beside_plain_numbers_need_a_unit():
    def schema(**more):
        return {"variables": {"stay": {"type": "number", **more}}}

    sites = {"a": {"stay": [datetime.timedelta(hours=36)]}, "b": {"stay": [2]}}
    for without_unit in (None, schema()):
        with pytest.raises(InputError, match=r"durations in The table 'a'.*`unit`"):
            read_table(sites, schema=without_unit)
    assert cells(read_table(sites, schema=schema(unit="days")), "stay") == [1.5, 2]
    scaled = schema(unit="d") | {"sites": {"a": {"stay": {"scale": 1 / 86400}}}}
    assert cells(read_table(sites, schema=scaled), "stay") == [1.5, 2]
    with pytest.raises(InputError, match="a `scale` that turns seconds into d"):
        read_table(sites, schema=schema(unit="d"))


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Kolkata"])
def test_days_are_those_of_pandas(unit, zone):
    seconds = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, 50)
    times = pd.Series(pd.to_datetime(seconds, unit="s")).dt.as_unit(unit).dt.tz_localize(zone)
    epoch = pd.Timestamp("1970-01-01", tz=zone and "UTC")
    got = as_days(read_table(pd.DataFrame({"at": times})).pooled().columns()["at"])
    np.testing.assert_allclose(got, (times - epoch) / pd.Timedelta(days=1), rtol=0, atol=1e-9)


def test_what_is_no_date_is_refused():
    np.testing.assert_equal(as_days(["1970-01-03", "NA", "", None]), [2, np.nan, np.nan, np.nan])
    assert as_days(["1970-01-02T06:00+06", "1970-01-02 12:00:00.0Z"]).tolist() == [1, 1.5]
    assert as_days([]).tolist() == []
    for text in ("03/02/2024", "2024-02-30", "275750-01-01"):
        with pytest.raises(InputError, match=f"'{text}' is no date.*`format`"):
            as_days(["2024-01-01", text])


def test_decimals_are_what_numpy_prints():
    stored = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32).view(np.float32)
    decimals = [float(str(each)) for each in stored]
    np.testing.assert_equal(as_decimals(stored), decimals)
    times = 100_000 // len(stored) + 1
    np.testing.assert_equal(as_decimals(np.tile(stored, (times, 1))), np.tile(decimals, (times, 1)))


def test_a_32_bit_float_is_the_decimal_that_it_shows(tmp_path, need):
    need("pyreadstat")
    frame = pd.DataFrame({"x": np.float32([5.7, 6.4, np.nan, -99.9])})
    frame.to_stata(tmp_path / "a.dta", write_index=False)
    frame.to_parquet(tmp_path / "b.parquet")
    want = [5.7, 6.4, None, None]
    for table in (tmp_path / "a.dta", tmp_path / "b.parquet", frame):
        assert cells(read_table(table, missing=["-99.9"]), "x") == want
    arrays = {"x": frame["x"].to_numpy()}
    assert str(read_table(arrays).element_type) == "<x=float32>"
    assert cells(read_table({"a": arrays, "b": {"x": [5.7]}}, missing=["-99.9"]), "x")[:4] == want
    ranged = {"variables": {"x": {"type": "number", "range": [5.7, 6.4], "outside": "missing"}}}
    assert cells(read_table(arrays, schema=ranged), "x") == want
    assert cells(read_table(tmp_path, schema=ranged), "x") == want * 2


def test_value_labels_are_in_the_order_of_their_codes(save):
    labels = {"x": {3: "current", 9: "unknown", 1: "never", 2: "former"}}
    options = {"missing_ranges": {"x": [9]}, "column_labels": {"x": "Smoking"}}
    path = save("t.sav", {"x": [3, 9, 1]}, variable_value_labels=labels, **options)
    known = dict(enumerate(SMOKING, 1))
    assert read_table(path).variables["x"] == Variable("category", SMOKING, known, "Smoking")
    assert read_table(path, numbers=["x"]).variables["x"] == Variable(
        "number", (), known, "Smoking"
    )


@pytest.mark.parametrize("south", [[0, 0], [0, 10], [np.nan, np.nan], [5, 5]])
def test_files_with_the_same_labels_are_read_alike(save, tmp_path, south):
    labels = {"pain": {0: "None", 10: "Worst"}}
    save("a.sav", {"pain": south, "y": [1, 2]}, variable_value_labels=labels)
    save("b.dta", {"pain": [0, 3, 10], "y": [1, 2, 3]}, variable_value_labels=labels)
    with pytest.warns(UserWarning, match="only some values of 'pain' have labels"):
        clients = read_table(tmp_path)
    np.testing.assert_equal(clients.pooled().columns()["pain"], [*south, 0, 3, 10])


def test_labels_join_files_whose_codes_differ_and_codes_do_not(save, tmp_path):
    save("a.sav", {"sex": [1, 2]}, variable_value_labels={"sex": {1: "m", 2: "f"}})
    save("b.sav", {"sex": [0, 1]}, variable_value_labels={"sex": {0: "M", 1: "f"}})
    assert cells(read_table(tmp_path), "sex") == ["m", "f", "M", "f"]
    save("b.sav", {"sex": [0, 7]}, variable_value_labels={"sex": {0: "M", 1: "f"}})
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(InputError, match=r"'M' has the code 1 in .*a.sav, but 0 in"),
    ):
        read_table(tmp_path)


@pytest.mark.parametrize("codes", [{}, {"1": "m", "2": "f"}])
@pytest.mark.parametrize("last", [2, 7, 9])
def test_a_schema_takes_labels_or_their_codes(save, codes, last):
    labels = {1: "man", 2: "woman"} if codes else {1: "m", 2: "f"}
    path = save("t.sav", {"x": [1, last]}, variable_value_labels={"x": labels | {9: "refused"}})
    variable = {"type": "category", "levels": ["f", "m"], "missing": [7, 9]}
    schema = {"variables": {"x": variable | ({"codes": codes} if codes else {})}}
    assert cells(read_table(path, schema=schema), "x") == ["m", "f" if last == 2 else ""]


SINCE_1960 = (datetime.date(2024, 3, 1) - datetime.date(1960, 1, 1)).days
SINCE_1582 = (datetime.date(2024, 3, 1) - datetime.date(1582, 10, 14)).days * 86400


@pytest.mark.parametrize(
    ("name", "formats", "stored", "want"),
    [
        ("t.dta", "%td %d %tdDD/NN/CCYY %-tdnn/dd/YY %dD_m_Y", SINCE_1960, "2024-03-01"),
        ("t.dta", "%tc %tcDD/NN/CCYY_HH:MM", (SINCE_1960 + 0.5) * 864e5, "2024-03-01 12:00:00"),
        ("t.dta", "%td", -1, "1959-12-31"),
        ("t.dta", "%tm %tmCCYY-NN", 64 * 12 + 2, "2024-03-01"),
        ("t.dta", "%tq", -1, "1959-10-01"),
        ("t.dta", "%tw", 64 * 52 + 1, "2024-01-08"),
        ("t.dta", "%tcHH:MM %tchh:MM_am", 36 * 3600e3, 36 * 3600),
        ("t.dta", "%ty %9.0g", 2024, 2024),
        ("t.sav", "DATE11 EDATE10 SDATE10 MOYR8", SINCE_1582, "2024-03-01"),
        ("t.sav", "DATETIME20", SINCE_1582 + 61, "2024-03-01 00:01:01"),
        ("t.sav", "TIME8 DTIME11", 60 * 3600, 60 * 3600),
        ("t.xpt", "DATE9. DDMMYYP10. MONYY7. WORDDATE18. NLDATE20.", SINCE_1960, "2024-03-01"),
        ("t.xpt", "DATETIME20. E8601DT19. DTDATE9.", SINCE_1960 * 86400, "2024-03-01 00:00:00"),
        ("t.xpt", "TIME8. HHMM5. MMSS5.", -36 * 3600, -36 * 3600),
    ],
)
def test_dates_and_durations_in_any_display_format(save, name, formats, stored, want):
    formats = {f"x{at}": shown for at, shown in enumerate(formats.split())}
    path = save(
        name,
        {column: [stored, np.nan] for column in formats} | {"y": [1, 2]},
        variable_format=formats,
    )
    clients, is_date = read_table(path), isinstance(want, str)
    for column in formats:
        assert cells(clients, column) == [want, "" if is_date else None]
        assert clients.variables[column].type == ("date" if is_date else "number")
        assert clients.variables[column].unit == ("" if is_date or want == 2024 else "seconds")


@pytest.mark.parametrize("shown", ["BEST12.", "DOLLAR8.2", "F8.2", "DATEFLAG.", "TIMING.", ""])
def test_other_formats_are_no_dates(shown):
    assert time_format(shown, ".xpt") is time_format(shown, ".sav") is None


def test_a_far_date_is_refused_only_where_it_is_used(save):
    path = save("t.dta", {"seen": [0, 99999999, 1e300]}, variable_format={"seen": "%td"})
    seen = read_table(path).pooled().columns()["seen"]
    with pytest.raises(InputError, match="is no date"):
        as_days(seen)
    assert cells(read_table(path, missing=["99999999", "1e300"]), "seen") == ["1960-01-01", "", ""]


@pytest.mark.parametrize(
    "options",
    [{"select": ["x"]}, {"ignore": ["odd"]}, {"schema": {"variables": {"x": {"type": "number"}}}}],
)
def test_a_column_that_is_left_out_may_hold_anything(tmp_path, need, options):
    need("pyreadstat")
    mixed = {"x": [1, 2], "odd": [[1], {"a": 2}]}
    rows = (dict(zip(mixed, row, strict=True)) for row in zip(*mixed.values(), strict=True))
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pairs = pa.array([[("a", 1)]] * 2, pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"odd": pairs, "x": [1, 2]}), tmp_path / "t.parquet")
    stata = tmp_path / "t.dta"
    pd.DataFrame({"odd": ["zzz"] * 2, "x": [1, 2]}).to_stata(stata, write_index=False, version=118)
    stata.write_bytes(stata.read_bytes().replace(b"zzz", b"\xff\xfez"))
    for table in (mixed, pd.DataFrame(mixed), *tmp_path.iterdir()):
        assert cells(read_table(table, **options), "x") == [1, 2]
        with pytest.raises(InputError, match="no column 'y'"):
            read_table(table, select=["y"])
        with pytest.raises(InputError):
            read_table(table)


@pytest.mark.parametrize(("encoding", "word"), [("cp1258", "Đông"), ("cp1255", "צפון")])
def test_text_keeps_its_last_letter_in_any_encoding(tmp_path, need, encoding, word):
    need("pyreadstat")
    words = ["north", word, "east"]
    stored = [each.encode(encoding).decode("latin-1") for each in words]
    frame = pd.DataFrame({"region": stored, "coded": pd.Categorical(stored, stored)})
    frame.to_stata(tmp_path / "t.dta", write_index=False, version=114)
    assert plain(read_table(tmp_path, encoding=encoding))["t"] == {"region": words, "coded": words}
