"""Cohorts that SQL makes from files and data frames."""

import datetime
import tempfile

import numpy as np
import pandas as pd
import pytest
from reading import plain

from covey import CoveyError, InputError
from covey.data import check_sql, cohort_from_sql, read_cohorts, read_table
from covey.data.readers.tables.sources import base
from covey.data.sql import engine, statement

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FOLLOW_UP = """
    WITH seen AS (SELECT id, count(*) AS n, max(day) AS last, avg(bp) AS bp FROM visits GROUP BY id)
    SELECT id, age, coalesce(n, 0) AS n, last - entry AS days, bp
    FROM patients LEFT JOIN seen USING (id) WHERE age >= 40;
"""


def hospital(seed=0):
    rng = np.random.default_rng(seed)
    entry = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 300, 30), "D")
    patients = pd.DataFrame({"id": rng.permutation(30), "age": rng.integers(20, 90, 30)})
    day = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 300, 60), "D")
    bp = np.where(rng.random(60) < 0.2, np.nan, rng.integers(200, 360, 60) / 2)
    visits = pd.DataFrame({"id": rng.integers(0, 30, 60), "day": day, "bp": bp})
    return {"patients": patients.assign(entry=entry), "visits": visits}


def by_pandas(patients, visits):
    seen = visits.groupby("id").agg(n=("day", "size"), last=("day", "max"), bp=("bp", "mean"))
    rows = patients[patients.age >= 40].join(seen, on="id").sort_values("id")
    rows = rows.assign(n=rows.n.fillna(0), days=(rows["last"] - rows.entry).dt.days)
    return rows[["id", "age", "n", "days", "bp"]].to_numpy(float)


def saved(folder, tables, suffix=".csv"):
    folder.mkdir(exist_ok=True)
    for name, rows in tables.items():
        writers = {".csv": rows.to_csv, ".parquet": rows.to_parquet, ".xlsx": rows.to_excel}
        writers[suffix](folder / f"{name}{suffix}", index=False)
    return folder


def numbers(columns):
    return np.array([np.array(column, float) for column in columns.values()]).T


@pytest.fixture
def run(tmp_path):
    """Runs SQL on CSV files, given as text, and gives the cohort's columns."""

    def run(sql, options=None, **texts):
        for name, text in texts.items():
            (tmp_path / f"{name}.csv").write_text(text)
        return cohort_from_sql(sql, tmp_path, **options or {}).to_pydict()

    return run


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
def test_a_cohort_is_that_of_pandas_however_the_tables_are_named(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(base, "CHUNK_BYTES", 400)
    tables = hospital()
    folder = saved(tmp_path / "site=north", tables, suffix)
    listing = "".join(f'tables.{name}.file = "{folder.name}/{name}{suffix}"\n' for name in tables)
    (tmp_path / "tables.toml").write_text(listing)
    pairs = [f"{name}={folder}/{name}{suffix}" for name in tables]
    for given in (tables, folder, pairs, tmp_path / "tables.toml"):
        cohort = cohort_from_sql(FOLLOW_UP, given)
        np.testing.assert_allclose(numbers(cohort.to_pydict()), by_pandas(**tables))


def test_a_folder_can_hold_the_parts_of_one_table(tmp_path):
    saved(tmp_path, {"may": pd.DataFrame({"x": [1]}), "june": pd.DataFrame({"X": [2.5]})})
    assert cohort_from_sql("FROM t", f"t={tmp_path}").to_pydict() == {"X": [1, 2.5]}


def test_names_match_whatever_their_case_spaces_and_underscores(run):
    sql = "SELECT patient_id, v.visitno FROM lab_results JOIN visits v USING (patient_id)"
    tables = {"Lab Results": "Patient ID\n7\n", "VISITS": "PATIENTID,Visit_No\n7,1\n"}
    assert run(sql, **tables) == {"patient_id": [7], "visitno": [1]}


def test_rows_are_sorted_unless_the_query_orders_them(run):
    assert run("FROM t", t="a,b\n2,x\n1,z\n1,y\n") == {"a": [1, 1, 2], "b": ["y", "z", "x"]}
    assert run("SELECT b FROM t ORDER BY a DESC, b DESC") == {"b": ["x", "z", "y"]}


def test_what_is_missing_is_null(run):
    table = "n,x,ill,word,day\n9007199254740993,1.5,true,Na,2024-01-01\nNA,?,,NULL,NA\n,-9,,NA,\n"
    counts = run("SELECT count(COLUMNS(*)) FROM t", {"missing": ["x=-9"]}, t=table)
    assert list(counts.values()) == [[1]] * 5
    assert run("SELECT n FROM t WHERE ill") == {"n": [2**53 + 1]}
    assert run("SELECT count(*) AS n FROM t WHERE word = 'NA'") == {"n": [1]}
    assert run("SELECT count(word) AS n FROM t", {"text": ["word"]}) == {"n": [3]}
    assert run("FROM u", u="drug\nnone\nnone\n") == {"drug": ["none", "none"]}


def test_codes_keep_their_zeros(run, tmp_path):
    with pytest.warns(UserWarning, match="'icd' looks like numbers"):
        assert run("FROM t WHERE icd LIKE '038%'", t="icd\n038.9\n38.9\n") == {"icd": ["038.9"]}
    with pytest.raises(InputError, match=r"t\.csv, row 4, column 'icd': 'V45'.*text="):
        run("FROM t, u", t="icd\n250.10\n250.1\nV45\n", u="x\n1\n")
    assert run("FROM t, u", {"text": ["icd"]})["icd"] == ["250.1", "250.10", "V45"]
    clients = read_cohorts("FROM t", {"north": tmp_path}, text=["icd"])
    assert plain(clients) == {"north": {"icd": ["250.1", "250.10", "V45"]}}


def test_a_difference_of_dates_is_days_with_times_or_without(run):
    table = "a,b,c\n2024-02-27,2024-03-01 00:00:00,2024-03-01T14:00+02:00\n"
    assert run("SELECT b - a AS whole, c - a AS part, b FROM t", t=table) == {
        "whole": [3],
        "part": [3.5],
        "b": [datetime.date(2024, 3, 1)],
    }
    stays = {"t": {"stay": [datetime.timedelta(hours=36), datetime.timedelta(hours=1)]}}
    cohort = cohort_from_sql("FROM t WHERE stay > INTERVAL 1 DAY", stays)
    assert cohort.to_pydict() == {"stay": [1.5]}


def test_dates_are_never_compared_as_text(run):
    sql, formats = "SELECT min(day) AS day FROM t", ["%d/%m/%Y", "%d/%m/%Y %H:%M"]
    with pytest.raises(InputError, match=r"(?s)'01/02/2024' is no date.*date_format=.*'day'"):
        run(sql, t="day\n01/02/2024\n31/01/2024 08:00\n")
    assert run(sql, {"date_format": formats}) == {"day": [datetime.datetime(2024, 1, 31, 8)]}
    with pytest.raises(InputError, match="'unknown' is no date"):
        run(sql, t="day\n2024-01-02\n2024-01-01\nunknown\n")
    assert run(sql, {"missing": ["unknown"]}) == {"day": [datetime.date(2024, 1, 1)]}


@pytest.mark.parametrize("deaths", ["id,died,cause\n", "id,died,cause\n1,,\n"])
def test_a_site_may_have_no_row_or_no_value(run, deaths):
    sql = """
        SELECT id, year(died) AS year, coalesce(died, DATE '2024-01-11') - entry AS days,
            coalesce(cause LIKE 'I2%', false) AS heart
        FROM patients LEFT JOIN deaths USING (id) WHERE died IS NULL OR entry - died < 0
    """
    cohort = run(sql, patients="id,entry\n1,2024-01-01\n", deaths=deaths)
    assert cohort == {"id": [1], "year": [None], "days": [10], "heart": [False]}


def test_categories_keep_their_order_and_floats_their_decimals():
    levels = ("never", "former", "current")
    table = pd.DataFrame({"smoking": pd.Categorical(["current", "never"], levels)})
    table["sugar"] = np.float32([5.7, 6.4])
    sql = "SELECT smoking, sugar >= 5.7 AS high, 'b'::ENUM('b', 'a') AS arm FROM t"
    clients = read_cohorts(sql, {"north": {"t": table}})
    assert clients.variables["smoking"].levels == levels
    assert clients.variables["arm"].levels == ("b", "a")
    assert plain(clients)["north"]["high"] == [True, True]
    upper = cohort_from_sql("SELECT upper(smoking) AS smoking FROM t", {"t": table})
    assert upper.to_pydict() == {"smoking": ["CURRENT", "NEVER"]}


def test_what_the_query_does_not_name_is_not_read(run):
    tables = {"t": "id,odd\n1,5\n2,6\n3,5O\n", "u": "id,x\n1,2\n", "broken": "1,2\n3\n"}
    sql = "WITH a AS (SELECT u.* FROM t JOIN u USING (id)) SELECT * FROM a"
    assert run(sql, **tables) == {"id": [1], "x": [2]}
    assert run("SELECT count(*) AS n FROM t") == {"n": [3]}
    with pytest.raises(InputError, match="'5O' is not a plain number"):
        run("FROM t")


@pytest.mark.parametrize(
    ("sql", "want"),
    [
        ("SELECT count(*) AS n FROM t NATURAL JOIN u", 1),
        ("SELECT max(#2) AS n FROM t", 20),
        ("SELECT max(second) AS n FROM t AS renamed(first, second)", 20),
        ("SELECT count(DISTINCT t) AS n FROM t", 2),
        ("SELECT max(COLUMNS('^b')) AS n FROM t", 20),
        ("SELECT count(*) AS n FROM (PIVOT t ON a IN (1) USING count(*))", 2),
        ("WITH t AS (SELECT b + 1 AS c FROM t) SELECT max(c) AS n FROM t", 21),
        ("SELECT max((SELECT count(*) FROM u WHERE u.b = t.b)) AS n FROM t", 1),
        ("WITH RECURSIVE r(n) AS (SELECT max(a) FROM t UNION FROM r) FROM r", 1),
    ],
)
def test_columns_that_are_used_without_their_names_are_read(sql, want):
    tables = {"t": {"a": [1, 1], "b": [10, 20]}, "u": {"a": [1], "b": [10]}}
    assert cohort_from_sql(sql, tables).to_pydict() == {"n": [want]}


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("", "one query"),
        ("FROM t; FROM t", "one query"),
        ("DROP TABLE t", "one query"),
        ("COPY t TO 'out.csv'", "one query"),
        ("SET threads = 2", "one query"),
        ("DESCRIBE t", "one query"),
        ("WITH gone AS (DELETE FROM t RETURNING *) FROM gone", "one query"),
        ("PIVOT t ON a", "values after IN"),
        ("SELECT a\nFROM t WHERE AND", "line 2: syntax error"),
        ("SELECT 1", "reads no table"),
        pytest.param(f"SELECT {'a + ' * 900} 1 FROM t", "nested too deeply", id="deep"),
        ("FROM t, read_csv('other.csv')", r"reads from read_csv\(\)"),
        ("FROM t, query('SELECT 1')", r"reads from query\(\)"),
        ("FROM information_schema.tables", "with a schema"),
        ("FROM t WHERE random() < 0.5", r"uses random\(\)"),
        ("SELECT current_date - born FROM t", "uses current_date"),
        ("SELECT CURRENT_TIMESTAMP FROM t", "other rows each time"),
        ("SELECT age(born) FROM t", r"uses age\(\)"),
        ("FROM t USING SAMPLE 5", "uses a sample"),
    ],
)
def test_sql_that_no_site_runs(sql, message):
    with pytest.raises(InputError, match=message):
        check_sql(sql)


def test_duckdb_itself_is_locked(tmp_path):
    other = saved(tmp_path, {"other": pd.DataFrame({"x": [1]})}) / "other.csv"
    with pytest.raises(InputError, match="There is no table"):
        cohort_from_sql(f"FROM '{other}'", {"t": {"a": [1]}})
    for sql, message in {
        f"FROM read_csv('{other}')": "disabled by configuration",
        "SET enable_external_access = true": "locked",
    }.items():
        with (
            pytest.raises(InputError, match=message),
            engine.engine(statement.Statement(sql), {}, {}) as opened,
        ):
            opened.run()


@pytest.mark.parametrize(
    ("sql", "tables", "options", "message"),
    [
        ("FROM labs", None, {}, "no table 'labs'. The tables are 'patients', 'visits'"),
        ("SELECT sex FROM patients", None, {}, "(?s)sex.*'patients' has 'id', 'age', 'entry'"),
        ("FROM patients p JOIN visits v ON p.id = v.id", None, {}, "several columns the name 'id'"),
        ("FROM patients", None, {"select": ["id"]}, "no option 'select'"),
        ("FROM patients", None, {"date_format": "DD/MM"}, "needs the year, month and day"),
        ("FROM t", 7, {}, "not a int"),
        ("FROM t", ["t=a.csv", "t=b.csv"], {}, "Two tables have the name 't'"),
        ("FROM t", "t=absent.csv", {}, "no file or folder absent.csv"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(tmp_path, monkeypatch, sql, tables, options, message):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CoveyError, match=message):
        cohort_from_sql(sql, tables or hospital(), **options)
    assert not list(tmp_path.iterdir())


def test_a_sites_file_says_how_each_table_is_written(tmp_path):
    (tmp_path / "export.txt").write_bytes("007;Åre;31.01.2024;-9\n".encode("cp1252"))
    (listing := tmp_path / "tables.toml").write_text(
        'encoding = "cp1252"\nmissing = [-9]\n[tables.t]\nfile = "export.txt"\ntext = ["id"]\n'
        'columns = ["id", "town", "day", "x"]\n'
    )
    want = {"id": ["007"], "town": ["Åre"], "day": ["31.01.2024"], "x": [None]}
    assert plain(read_table(listing)) == {"export": want}
    listing.write_text(listing.read_text() + 'date_format = "%d.%m.%Y"')
    want["day"] = [datetime.date(2024, 1, 31)]
    assert cohort_from_sql("FROM t", listing).to_pydict() == want


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tables.t", "not TOML"),
        ("[tables]", "lists no table"),
        ("tables.t.fiel = 'a.csv'", "unknown field `fiel`"),
        ("tables.t.query = 'SELECT 1'", r"(?s)needs a `file`, or a `database`.*\[tables.t\]"),
        ("tables.t = {file = 'a.csv', table = 't'}", "not both"),
        ("version = 2\ntables.t.file = 'a.csv'", "Upgrade covey"),
    ],
)
def test_mistakes_in_a_sites_file(tmp_path, text, message):
    (tmp_path / "tables.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        cohort_from_sql("FROM t", tmp_path / "tables.toml")


def test_in_simulation_each_site_sees_only_its_own_rows(tmp_path):
    sites = {"St. Mary's": hospital(1), "north": hospital(2)}  # their patients have the same ids
    for name, tables in sites.items():
        saved(tmp_path / name, tables)
    (tmp_path / "README.md").write_text("Made up.")
    pooled = {
        name: pd.concat(tables[name].assign(Site=site) for site, tables in sites.items())
        for name in ("patients", "visits")
    }
    for arguments in ([tmp_path], [sites], [pooled, "site"]):
        clients = read_cohorts(FOLLOW_UP, *arguments)
        assert clients.client_ids == list(sites)
        for name, tables in sites.items():
            got = numbers(clients.dataset(name).columns())
            np.testing.assert_allclose(got, by_pandas(**tables))
    assert list(read_cohorts("FROM patients", pooled, "site").variables) == ["id", "age", "entry"]
    with pytest.raises(InputError, match="name the column that has the site with client="):
        read_cohorts(FOLLOW_UP, tmp_path / "north")
    with pytest.raises(InputError, match=r"(?s)no table 'labs'.*at the site \"St"):
        read_cohorts("FROM labs", tmp_path)


def test_pooled_tables_may_share_one_without_a_site():
    tables = {"t": {"site": [1, 2, 3], "code": [5, 6, 7]}}
    tables["codes"] = {"code": [5, 6], "sex": ["m", "f"]}
    schema = {"variables": {"sex": {"type": "category", "levels": ["m", "f"]}}}
    with pytest.warns(UserWarning, match="no rows at '3'"):
        clients = read_cohorts("FROM t JOIN codes USING (code)", tables, "site", schema=schema)
    assert plain(clients) == {"1": {"sex": ["m"]}, "2": {"sex": ["f"]}}
    for sql, message in {
        "FROM codes LEFT JOIN t USING (code)": "which every site would count",
        "FROM codes": "None of the tables 'codes' has the column 'site'",
        "FROM t WHERE false": "gives no rows",
    }.items():
        with pytest.raises(InputError, match=message):
            read_cohorts(sql, tables, "site")
    with pytest.raises(InputError, match="a row lacks its 'site'"):
        read_cohorts("FROM t", {"t": {"site": ["a", None], "x": [1, 2]}}, "site")
