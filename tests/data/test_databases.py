"""Tables in SQLite, and in a PostgreSQL server that the tests start on loopback."""

import datetime
import itertools
import os
import socket
import sqlite3
import subprocess
import tempfile
import traceback
import urllib.parse
from pathlib import Path

import pytest
from reading import plain

from covey import CoveyError, InputError
from covey.data import DatabaseTable, cohort_from_sql, read_cohorts, read_table
from covey.data.readers.tables.sources import database

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PASSWORD = "op3n@s3same/#%"
NUMBERS = itertools.count()
HOSPITAL = [
    "CREATE TABLE patients (id INTEGER, sex CHAR(3), born DATE, kg NUMERIC(5, 1))",
    "INSERT INTO patients VALUES (3, NULL, NULL, NULL), (2, 'm', '1950-03-01', 80),"
    " (1, 'f', '1950-02-27', 61.5)",
    'CREATE TABLE "Visits" ("Patient ID" BIGINT, seen TIMESTAMP, code TEXT)',
    """INSERT INTO "Visits" VALUES (1, '1950-03-02 12:00:00', 'I21'),"""
    " (2, '1950-03-02 00:00:00', 'NA'), (1, '1950-03-01 00:00:00', 'I10')",
    "CREATE TABLE deaths (id INTEGER, died DATE)",
]
SQL = """
    SELECT id, any_value(sex) AS sex, any_value(kg) AS kg, count(code) AS n, first(code) AS code,
        max(seen - born) AS days, max(year(died)) AS died
    FROM patients LEFT JOIN visits ON id = patient_id LEFT JOIN deaths USING (id)
    WHERE code IS DISTINCT FROM 'I21' OR id = 1 GROUP BY id
"""
COHORT = {"id": [1, 2, 3], "sex": ["f", "m", None], "kg": [61.5, 80, None], "n": [2, 1, 0]}
COHORT |= {"days": [3.5, 1, None], "died": [None] * 3}
PATIENTS = {"id": [1, 2, 3], "sex": ["f", "m", ""], "born": ["1950-02-27", "1950-03-01", ""]}
PATIENTS |= {"kg": [61.5, 80, None]}


@pytest.fixture(scope="module")
def postgresql(need, system_program):
    """The server's address, without a database."""
    need("psycopg")
    programs = system_program("initdb", "/usr/lib/postgresql/*/bin").parent
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as probe:

        def call(name, *arguments):
            command = [programs / name, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        port = probe.getsockname()[1]
        Path(folder).chmod(0o777)
        Path(folder, "password").write_text(PASSWORD)
        login = ["--username=reader", "--pwfile=password", "--auth=scram-sha-256"]
        call("initdb", *login, "--encoding=UTF8", "--no-locale", "--no-sync")
        probe.close()
        settings = f"-F -h 127.0.0.1 -p {port} -c unix_socket_directories="
        call("pg_ctl", "-o", settings, "-l", "log", "start")
        try:
            yield f"postgresql://reader:{urllib.parse.quote(PASSWORD, '')}@127.0.0.1:{port}"
        finally:
            call("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture
def execute(need):
    sa = need("sqlalchemy")

    def execute(address, *statements):
        options = {"poolclass": sa.NullPool, "isolation_level": "AUTOCOMMIT"}
        with sa.create_engine(address, **options).connect() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    return execute


@pytest.fixture(params=["sqlite", "postgresql"])
def address(request, tmp_path, execute, monkeypatch):
    """A new database with a hospital's tables, which is read two or three rows at a time."""
    monkeypatch.setattr(database, "CELLS_A_FETCH", 8)
    address = f"sqlite:///{tmp_path}/ehr.db"
    if request.param == "postgresql":
        server, name = request.getfixturevalue("postgresql"), f"ehr{next(NUMBERS)}"
        execute(f"{server}/postgres", f"CREATE DATABASE {name}")
        address = f"{server}/{name}"
    execute(address, *HOSPITAL)
    return address


def whole(error):
    return "".join(traceback.format_exception(error.value))


def test_a_cohort_from_a_database_does_not_depend_on_the_order_of_its_rows(address, execute):
    cohort = cohort_from_sql(SQL, address)
    assert cohort.drop_columns("code").to_pydict() == COHORT
    execute(
        address,
        """DELETE FROM "Visits" WHERE code = 'I21'""",
        """INSERT INTO "Visits" VALUES (1, '1950-03-02 12:00:00', 'I21')""",
    )
    assert cohort_from_sql(SQL, address).equals(cohort)


def test_a_sites_file_gives_a_query_for_each_table(address, tmp_path):
    (tmp_path / "wards.csv").write_text("id,ward\n1,east\n")
    (tmp_path / "tables.toml").write_text(
        f'''database = "{address}"
        [tables.patients]
        [tables.all_visits]
        table = "Visits"
        [tables.heart]
        query = """SELECT "Patient ID" AS id, ':x' AS x FROM "Visits" WHERE code LIKE 'I2%'"""
        [tables.wards]
        file = "wards.csv"
        '''
    )
    sql = """SELECT sex, x, ward, (SELECT count(*) FROM all_visits) AS n
        FROM patients JOIN heart USING (id) JOIN wards USING (id)"""
    cohort = cohort_from_sql(sql, tmp_path / "tables.toml")
    assert cohort.to_pydict() == {"sex": ["f"], "x": [":x"], "ward": ["east"], "n": [3]}


def test_one_table_is_read_in_one_order(address, tmp_path):
    (listing := tmp_path / "t.toml").write_text(f"database = '{address}'\n[tables.patients]")
    for table in (f"{address}#patients", DatabaseTable(address, "patients"), listing):
        clients = read_table(table)
        assert plain(clients) == {"patients": PATIENTS}
        assert clients.variables["born"].type == "date"
        assert plain(read_table(table, select=["kg"])) == {"patients": {"kg": PATIENTS["kg"]}}
    query = DatabaseTable(address, query="SELECT sex, id FROM patients WHERE id < 3")
    assert plain(read_table(query, "sex")) == {"f": {"id": [1]}, "m": {"id": [2]}}
    with pytest.raises(InputError, match=r"several tables, 'Visits', 'deaths'.*ADDRESS#"):
        read_table(address)
    with pytest.raises(InputError, match="has no rows"):
        read_table(f"{address}#deaths")


def test_a_query_cannot_write(address):
    query = "WITH one AS (SELECT 1) DELETE FROM patients RETURNING id"
    for each in (query, "DROP TABLE patients"):
        with pytest.raises(InputError, match="cannot be read"):
            read_table(DatabaseTable(address, query=each))
    assert len(read_table(f"{address}#patients").pooled()) == 3


def test_postgresqls_own_types(postgresql, execute):
    address = f"{postgresql}/postgres"
    execute(
        address,
        "CREATE SCHEMA cdm",
        """CREATE TABLE cdm.t AS SELECT 5.7::real AS sugar, true AS ill, 'NaN'::numeric AS x,
            interval '36 hours' AS stay, '2024-03-01 14:00+02'::timestamptz AS seen,
            md5('')::uuid AS id, '[1]'::json AS notes, 9007199254740993::numeric AS n""",
        "CREATE VIEW cdm.open AS SELECT sugar, 'infinity'::date AS ends FROM cdm.t",
    )
    assert cohort_from_sql("FROM t", f"{address}#cdm.t").to_pylist() == [
        {"sugar": 5.7, "ill": True, "x": None, "stay": 1.5}
        | {"seen": datetime.datetime(2024, 3, 1, 12), "id": "d41d8cd9-8f00-b204-e980-0998ecf8427e"}
        | {"notes": "[1]", "n": 2**53 + 1}
    ]
    in_schema = f"{address}?options=-csearch_path%3Dcdm"
    assert cohort_from_sql("SELECT sugar FROM open", in_schema).to_pydict() == {"sugar": [5.7]}
    assert read_table(f"{in_schema}#t").variables["stay"].unit == "seconds"


def test_sqlite_files_are_sites_and_may_mix_types_in_a_column(tmp_path, need, monkeypatch):
    need("sqlalchemy")
    monkeypatch.setattr(database, "CELLS_A_FETCH", 2)
    for name, values in {"a?.sqlite": [1, 2, "", 2.5], "b.db": [4]}.items():
        connection = sqlite3.connect(tmp_path / name, isolation_level=None)
        connection.execute("CREATE TABLE t (x NUMERIC)")
        connection.executemany("INSERT INTO t VALUES (?)", [[value] for value in values])
        connection.close()
    clients = read_cohorts("SELECT sum(x) AS x FROM t", tmp_path)
    assert plain(clients) == {"a?": {"x": [5.5]}, "b": {"x": [4]}}
    assert plain(read_table(tmp_path / "a?.sqlite")) == {"t": {"x": [None, 1, 2, 2.5]}}
    with pytest.raises(FileNotFoundError, match="no database"):
        read_table(tmp_path / "c.db")
    assert not (tmp_path / "c.db").exists()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("postgresql://reader:op3ns3same@{host}/postgres", "password authentication failed"),
        ("postgresql://reader:{right}@{host}/absent", '"absent" does not exist'),
        ("postgresql://reader:{right}@{host}/postgres#absent", '"absent" does not exist'),
        ("postgresql://reader@{host}/postgres?password=op3ns3same", "authentication failed"),
        ("postgresql://reader@{host}/postgres&password=op3ns3same", "cannot be read"),
        ("postgresql://reader:op3n@s3same@{host}/postgres", "%40 for an @"),
        ("postgresql://reader:op3ns3same", "address cannot be read"),
        ("postgres://reader:op3ns3same@{host}/postgres", "no database of the kind 'postgres'"),
        ("postgresql+pg8000://reader:op3ns3same@{host}/postgres", "needs the driver pg8000"),
        ("postgresql:/reader:op3ns3same@{host}/postgres", "no file or folder"),
        ("postgresql//reader:op3ns3same@{host}/postgres", "no file or folder"),
        ("jdbc:postgresql://{host}/postgres?password=op3ns3same", "no file or folder"),
        ("user=reader password=op3ns3same", "no file or folder"),
        ("password=op3ns3same user=reader", "no file or folder"),
    ],
)
def test_no_error_shows_a_password(postgresql, written, message):
    before, _, host = postgresql.rpartition("@")
    given = written.format(host=host, right=before.rpartition(":")[2])
    with pytest.raises(CoveyError, match=message) as error:
        read_table(given)
    shown = whole(error) + repr(DatabaseTable(given, "t"))
    assert "op3n" not in shown
    assert "s3same" not in shown
