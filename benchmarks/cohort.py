"""Measures a cohort that SQL makes from ten million visits: cohort.py [ADDRESS]. Linux only.

ADDRESS is that of an empty PostgreSQL database, which then gets the tables too.
"""

import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from scale import memory

import covey

TABLES = {
    "patients": """
        SELECT range AS id, DATE '1930-01-01' + (hash(range) % 25000)::INT AS born,
            ['f', 'm'][range % 2 + 1] AS sex
        FROM range(1000000)""",
    "visits": """
        SELECT (hash(range) % 1000000)::BIGINT AS id,
            DATE '2010-01-01' + (hash(range, 1) % 5000)::INT AS seen,
            'I' || hash(range, 2) % 100 AS code, 90 + hash(range, 3) % 900 / 10 AS bp,
            'Seen in the clinic' AS note
        FROM range(10000000)""",
}
COLUMNS = {
    "patients": "id BIGINT, born DATE, sex TEXT",
    "visits": "id BIGINT, seen DATE, code TEXT, bp FLOAT, note TEXT",
}
SQL = """
    WITH first AS (
        SELECT id, seen, bp FROM visits
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY seen, bp) = 1
    ), later AS (
        SELECT id, min(seen) FILTER (code = 'I21') AS infarct, max(seen) AS last
        FROM visits GROUP BY id
    )
    SELECT id, sex, (seen - born) / 365.25 AS age, bp, infarct IS NOT NULL AS event,
        coalesce(infarct, last) - seen AS days
    FROM patients JOIN first USING (id) JOIN later USING (id)
"""


def measure(tables):
    start = time.perf_counter()
    rows = covey.data.read_cohorts(SQL, {"site": tables}).pooled()
    seconds = round(time.perf_counter() - start)
    days = int(rows.columns()["days"].sum())
    return {"s": seconds, "peak, MB": round(memory()), "patients": len(rows), "days": days}


def write(folder, address):
    """Writes the tables in each form, and gives what `--data` would be for each."""
    forms = {"CSV": folder / "csv", "Parquet": folder / "parquet", "SQLite": folder / "ehr.db"}
    forms["CSV"].mkdir()
    forms["Parquet"].mkdir()
    for name, query in TABLES.items():
        csv = forms["CSV"] / f"{name}.csv"
        duckdb.sql(query).write_csv(str(csv))
        duckdb.sql(query).write_parquet(str(forms["Parquet"] / f"{name}.parquet"))
        create = f"CREATE TABLE {name} ({COLUMNS[name]})"
        with sqlite3.connect(forms["SQLite"]) as connection, csv.open() as lines:
            marks = ", ".join("?" for _ in next(lines).split(","))
            rows = (line.rstrip().split(",") for line in lines)
            connection.execute(create).executemany(f"INSERT INTO {name} VALUES ({marks})", rows)
        if address:
            commands = ["-c", create, "-c", f"\\copy {name} FROM '{csv}' CSV HEADER"]
            subprocess.run(["psql", "--quiet", address, *commands], check=True)
            forms["PostgreSQL"] = address
    return forms


def main(address=None):
    with tempfile.TemporaryDirectory() as folder:
        for form, tables in write(Path(folder), address).items():
            code = f"import cohort, json; print(json.dumps(cohort.measure({str(tables)!r})))"
            result = subprocess.check_output([sys.executable, "-c", code], cwd=sys.path[0])
            print(form, json.loads(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
