"""Sites whose tables are in a database, or are several."""

import json
import sqlite3
import threading

import pytest
from sites.helpers import in_process, make_study
from typer.testing import CliRunner

import covey
from covey.cli.commands import app

COHORT = """
import covey

def load(data):
    sql = "SELECT age, count(*) AS visits FROM patients JOIN visits USING (id) GROUP BY ALL"
    return covey.data.read_table(covey.data.cohort_from_sql(sql, data))
"""


def test_a_site_reads_its_table_from_a_database(tmp_path, need):
    need("sqlalchemy")
    ages = {name: [20 + 7 * n % 50 + len(name) for n in range(30)] for name in ("a", "bb", "ccc")}
    for name in ages:
        connection = sqlite3.connect(tmp_path / f"{name}.db", isolation_level=None)
        connection.executescript("CREATE TABLE other (x); CREATE TABLE patients (age INTEGER)")
        connection.executemany("INSERT INTO patients VALUES (?)", [[age] for age in ages[name]])
        connection.close()
    with in_process(
        {name: f"sqlite:///{tmp_path}/{name}.db#patients" for name in ages}, questions=True
    ) as sites:
        described = covey.tabular.stats(sites)
    assert described["columns"]["age"]["mean"] == pytest.approx(sum(map(sum, ages.values())) / 90)


def test_a_program_gets_every_table_that_the_command_names(tmp_path):
    study = make_study(tmp_path, ["a", "b", "c"], COHORT)
    (tmp_path / "p.csv").write_text("id,age\n1,50\n")
    (tmp_path / "v.csv").write_text("id\n1\n1\n")
    words = ["site", study.path, "--key", tmp_path / "a.key", "--rehearse", "--json"]
    words += ["--data", f"patients={tmp_path}/p.csv", "--data", f"visits={tmp_path}/v.csv"]
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert [trial["failed"] for trial in json.loads(result.stdout)] == [None]


def test_an_address_reaches_the_program_as_typed_and_its_password_no_message(tmp_path):
    program = "def load(data):\n    raise OSError(f'No answer from {data}')\n"
    study = make_study(tmp_path, ["a", "b", "c"], program)
    address = "postgresql://reader:s3same@127.0.0.1/ehr"
    (trial,) = covey.sites.rehearse(study.path, key=tmp_path / "a.key", data=address)
    assert "No answer from postgresql://reader:***@127.0.0.1/ehr" in trial["failed"]
    assert "s3same" not in trial["failed"]


@pytest.mark.parametrize("scheme", ["postgres://", "postgresql:/"])
def test_a_site_that_starts_with_a_wrong_address_warns_without_its_password(tmp_path, scheme):
    study, stop = make_study(tmp_path, ["a", "b", "c"], questions=True), threading.Event()
    stop.set()
    options = {"key": tmp_path / "a.key", "state": tmp_path / "state", "approve": study.digest}
    with pytest.warns(UserWarning, match="Until this is put right") as warned:
        covey.sites.run_site(
            study.path, data=f"{scheme}reader:s3same@127.0.0.1/ehr", stop=stop, **options
        )
    log = (tmp_path / "state" / "audit.jsonl").read_text()
    assert "s3same" not in log + str([each.message for each in warned])
