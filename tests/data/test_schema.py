"""`read_table` with a schema of agreed variables."""

import datetime
import random
import tomllib

import numpy as np
import pyarrow as pa
import pytest

from covey import InputError, data

SCHEMA = """
[variables.sex]
type = "category"
levels = ["female", "male"]
missing = ["unknown"]

[variables.weight]
type = "number"
unit = "kg"
range = [20, 300]

[variables.admitted]
type = "date"

[variables.left]
type = "date"

[variables.stay]
type = "number"
between = ["admitted", "left"]
range = [0, 400]

[sites.south]
sex = { column = "Gender", codes = { 1 = "male", 2 = "female" }, missing = [9] }
weight = { column = "lb", scale = 0.5, missing = [-9, "refused"] }
admitted = { format = "%d/%m/%Y" }
"""
NORTH = """name,sex,weight,admitted,left
Ann,female,70.5,2024-02-27,2024-03-02
Bo,unknown,?,2024-01-01,
"""
SOUTH = """Gender;LB;admitted;left
1;160,5;03/02/2024;2024-02-04 12:00
9;-9;;2024-01-01
2.0;refused;31/12/2023;2024-01-01
"""
EXPECTED = {
    "sex": ["female", "", "male", "", "female"],
    "weight": [70.5, np.nan, 80.25, np.nan, np.nan],
    "admitted": ["2024-02-27", "2024-01-01", "2024-02-03", "", "2023-12-31"],
    "left": ["2024-03-02", "", "2024-02-04T12:00", "2024-01-01", "2024-01-01"],
    "stay": [4, np.nan, 1.5, np.nan, 1],
}


@pytest.fixture
def read(tmp_path):
    def run(schema=SCHEMA, north=NORTH, south=SOUTH, **options):
        (folder := tmp_path / "sites").mkdir(exist_ok=True)
        (folder / "north.csv").write_text(north)
        (folder / "south.csv").write_text(south)
        (tmp_path / "schema.toml").write_bytes(schema.encode())
        return columns(data.read_table(folder, schema=tmp_path / "schema.toml", **options))

    return run


def columns(clients):
    return {name: column.tolist() for name, column in clients.pooled().columns().items()}


@pytest.mark.parametrize("in_memory", [True, False])
def test_each_sites_names_codes_units_and_dates_become_the_agreed_ones(read, in_memory):
    np.testing.assert_equal(read(in_memory=in_memory), EXPECTED)


def test_a_schema_from_notepad_is_the_same(read):
    np.testing.assert_equal(read("\ufeff" + SCHEMA.replace("\n", "\r\n")), EXPECTED)


def test_other_options_refer_to_the_agreed_variables(read):
    np.testing.assert_equal(read(select=["stay"]), {"stay": EXPECTED["stay"]})
    found = read(north=NORTH.replace("70.5", "heavy"), ignore=["weight", "left"])
    assert list(found) == ["sex", "admitted", "stay"]
    assert read(missing={"sex": "male"})["sex"] == ["female", "", "", "", "female"]
    with pytest.raises(InputError, match="'wieght', but the schema has only"):
        read(ignore=["wieght"])
    with pytest.raises(InputError, match=r"no column 'name'\. Of the schema's variables"):
        read(select=["name"])


def test_a_column_names_the_site_of_each_row():
    schema = {
        "variables": {"heat": {"type": "number"}, "day": {"type": "date", "format": "%d.%m.%y"}},
        "sites": {"7": {"heat": {"scale": 5 / 9, "offset": -160 / 9}}},
    }
    days = pa.array([datetime.date(2020, 1, 2), None, datetime.date(1960, 3, 4)])
    table = pa.table({"Site": [1, 7, 1], "heat": [37.0, 212.0, None], "day": days})
    found = columns(data.read_table(table, "site", schema=schema))
    np.testing.assert_allclose(found["heat"], [37, np.nan, 100])
    assert found["day"] == ["2020-01-02", "1960-03-04", ""]


@pytest.mark.parametrize("schema", [None, {"variables": {"age": {"type": "number"}}}])
def test_a_site_that_lacks_a_column_has_it_missing(tmp_path, schema):
    (tmp_path / "north.csv").write_text("age,pulse\n50,60\n60,80\n")
    (tmp_path / "south.csv").write_text("age\n70\n")
    schema = schema and {"variables": schema["variables"] | {"pulse": {"type": "number"}}}
    with pytest.warns(UserWarning, match="csv has no column 'pulse'"):
        found = columns(data.read_table(tmp_path, schema=schema))
    np.testing.assert_equal(found, {"age": [50, 60, 70], "pulse": [60, 80, np.nan]})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("female", "F", "north.csv, row 2, column 'sex': 'F' is none of the schema's levels"),
        ("70.5", "705", "row 2, column 'weight': '705' counts as 705, .* 20 to 300 kg"),
        ("70.5", "70 kg", "row 2, column 'weight': '70 kg' is not a plain number"),
        ("160,5", "30", "south.csv, row 2, column 'LB': '30' counts as 15"),
        ("2024-02-27", "27/02/2024", "'27/02/2024' is no date like 2024-12-31"),
        ("31/12/2023", "12/31/2023", "row 4, column 'admitted': '12/31/2023' is no date like %d"),
        ("2024-03-02", "2024-02-02", "row 2, column 'stay': -25.0 counts as -25"),
        ("LB", "pounds", "no column 'lb', in which the schema has 'weight'"),
        ("name,", "Sex,", "two columns like 'sex'"),
    ],
)
def test_a_cell_that_breaks_the_agreement_is_named(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(north=NORTH.replace(old, new), south=SOUTH.replace(old, new))


def test_values_outside_the_range_can_be_missing(read):
    schema = SCHEMA.replace("[20, 300]", '[75, 300]\noutside = "missing"')
    np.testing.assert_equal(read(schema)["weight"], [np.nan, np.nan, 80.25, np.nan, np.nan])


def test_entries_for_a_misspelt_site_are_not_passed_over():
    schema = {"variables": {"x": {"type": "number"}}, "sites": {"nroth": {"x": {"scale": 2}}}}
    with pytest.warns(UserWarning, match="entries for 'nroth', but no client"):
        data.read_table({"north": {"x": [1]}}, schema=schema)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("levels =", "level =", r"\[variables.sex\] cannot have 'level'. Write 'levels'"),
        ('"category"', '"factor"', "needs a type"),
        ('"category"', "category", "not TOML in UTF-8: .*line 3"),
        ('"female", "male"]', '"male", "male"]', "has a level twice"),
        ('["unknown"]', '["Male"]', "both as a level and as missing"),
        ('["unknown"]', '"unknown"', "is a list"),
        ("[20, 300]", "[300, 20]", "needs a range"),
        ("[20, 300]", "[20, inf]", "no finite number"),
        ('2 = "female"', '2 = "woman"', "'woman', which is none of its levels"),
        ('2 = "female"', '2 = "female", "2.0" = "male"', "two meanings"),
        ("missing = [9]", "missing = [2]", "two meanings"),
        ("scale = 0.5", "scale = 0", "scale of 0"),
        ("scale = 0.5", "range = [0, 1]", r"\[sites.south.weight\] cannot have 'range'"),
        ('"admitted", "left"', '"admitted", "sex"', "two variables of type date"),
        ("%d/%m/%Y", "dd/mm/yyyy", "a `format` with the year, month and day"),
        ("%d/%m/%Y", "%d/%M/%Y", "a `format` with the year, month and day"),
        ("admitted = {", "admited = {", "Write 'admitted'"),
        ("[variables.left]", "[variables.Admitted]", "a name of its own"),
        ("\n[variables.sex]", "version = 2\n[variables.sex]", "version 2. Upgrade"),
        pytest.param("kg", "k" * (5 << 20), "larger than a schema can be", id="large"),
    ],
)
def test_a_mistake_in_the_schema_is_named(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(SCHEMA.replace(old, new))


def test_no_schema_ends_in_a_traceback():
    def places(table):
        for name, value in table.items():
            yield table, name
            yield from places(value) if isinstance(value, dict) else ()

    odd = [0, -1.5, True, "", "x", "%Q", [], [[]], [1, "a"], {}, {"a": {}}, datetime.date.min]
    south = {"Gender": [1], "lb": [100], "admitted": ["01/02/2024"], "left": ["2024-02-03"]}
    draw, refused = random.Random(0), 0
    for _ in range(300):
        table, name = draw.choice(list(places(schema := tomllib.loads(SCHEMA))))
        table[name] = draw.choice(odd)
        try:
            data.read_table({"south": south}, schema=schema)
        except InputError:
            refused += 1
    assert refused > 200
