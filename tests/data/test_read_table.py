import csv
import datetime
import decimal
import gc
import gzip
import json
import pickle
import random
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import plain

from covey.data import read_table
from covey.data.readers.tables import loading
from covey.data.readers.tables.sources import base

CLEAN = 'site,age,weight,note\n007,61,71.5,n/a\no\'neil,45,,"a, b"\n007,50,1234.5,é\n7,38,-2.25,?\n'
WANT = {
    "007": {"age": [61, 50], "weight": [71.5, 1234.5], "note": ["n/a", "é"]},
    "o'neil": {"age": [45], "weight": [None], "note": ["a, b"]},
    "7": {"age": [38], "weight": [-2.25], "note": ["?"]},
}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",").replace("a; b", "a, b")
HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


@pytest.fixture
def write(tmp_path):
    def write(text, name="t.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def column(write):
    """Reads one column of cells, and returns its dtype and values."""

    def read(*cells, separator=",", **options):
        rows = "".join(f'a{separator}"{cell}"\n' for cell in cells)
        clients = read_table(write(f"site{separator}x\n{rows}"), client="site", **options)
        return str(clients.element_type["x"]), plain(clients)["a"]["x"]

    return read


def test_a_clean_file(write):
    clients = read_table(write(CLEAN), client="site")
    assert clients.client_ids == ["007", "o'neil", "7"]
    assert str(clients.element_type) == "<age=int64,weight=float64,note=str>"
    assert plain(clients) == WANT


MESSY = {
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2).replace("é\n", "é\r"),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "pipes": SEMICOLONS.replace(";", "|"),
    "decimal commas": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1234", "1.234"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "names": CLEAN.replace("site,age", " SITE , Age"),
    "spaces": CLEAN.replace(",", ", ").replace(",  b", ", b"),
    "empty rows": "\n" + CLEAN.replace("\n7", "\n\n,,,\n  \n7") + ",,,\n\n",
    "title": "Patients, by site\n\n" + CLEAN,
    "padded title": "Patients,,,\nExported,today,,\n,,,\n" + CLEAN,
    "title of two lines": '"Patients\nby site"\n' + CLEAN,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "question mark": CLEAN.replace("45,,", "45,?,"),
    "n/a": CLEAN.replace("45,,", "45,N/A,"),
}


@pytest.mark.parametrize("kind", MESSY)
def test_a_messy_file_gives_the_clean_result(write, kind):
    path = write(MESSY[kind], "my [1] files*.CSV")
    assert plain(read_table(path, client="site", select=["age", "weight", "note"])) == WANT
    # The header is also found with no name to go by.
    whole = plain(read_table(write(MESSY[kind].replace("o'neil", "8"))))["t"]
    assert list(map(str.lower, whole)) == ["site", "age", "weight", "note"]
    assert whole["weight"] == [71.5, None, 1234.5, -2.25]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("50", "5O"), r"t.csv, row 4, column 'age': '5O' is not a plain number"),
        ("Title\n\n" + CLEAN.replace("\n007,50", "\n\n007,x"), "row 7, column 'age'"),
        (CLEAN.replace("71.5", '"71,5"'), "row 4, column 'weight'.*another decimal mark"),
        (CLEAN.replace("61", "$61"), "row 2, column 'age'"),
        (CLEAN.replace("61", "true"), "row 2, column 'age'"),
        (CLEAN.replace("71.5", "1e999"), "row 2, column 'weight'"),
        (CLEAN.replace("71.5", str(2**53 + 1)), "row 2, column 'weight'.*more digits than float64"),
        (CLEAN.replace("61", str(2**63)), "row 2, column 'age'.*more digits than int64"),
        (CLEAN.replace("o'neil", ""), "row 3, column 'site'.*id is missing"),
        (CLEAN.replace(",é", ""), "row 4: the header has 4 columns, but the row has 3"),
        (CLEAN.replace('"', ""), "row 3: the header has 4 columns, but the row has 5"),
        (CLEAN.replace("é", '"é'), "row 4: a quoted cell does not end"),
        (CLEAN + "Total,194,1303.75,\n", "row 6.*row of totals"),
        (CLEAN.replace("weight", "age"), "2 columns named 'age'"),
        (CLEAN.replace("site", "place"), "no column 'site'. Its columns are 'place', 'age'"),
        (CLEAN.partition("\n")[2], "row 1: this should be the header.*columns="),
        (CLEAN.partition("\n")[0], "no rows"),
        ("", "no rows"),
        ("site\na\n", "no column to read besides 'site'"),
        ("site," + "x," * 20_000 + "\n", "limit is 20,000"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_is_named(write, text, message):
    with pytest.raises(ValueError, match=message):
        read_table(write(text), client="site")


@pytest.mark.parametrize("rows_before", [0, 400])
def test_long_rows(write, rows_before):
    start = "site,x\n" + "a,b\n" * rows_before + "a,"
    assert plain(read_table(write(start + "w" * 200_000), "site"))["a"]["x"][-1] == "w" * 200_000
    with pytest.raises(ValueError, match=f"row {rows_before + 2}.*limit of 16 MB"):
        read_table(write(start + "w" * 17 * 2**20 + "\n"), "site")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(write, encoding):
    path = write(CLEAN, encoding=encoding)
    assert plain(read_table(path, "site", encoding=encoding)) == WANT
    with pytest.raises(ValueError, match=r"t.csv, row [14]: this is not utf-8.*encoding="):
        read_table(path, "site")


def test_types_lose_nothing(column):
    assert column(2**63 - 1, -(2**63), "+7") == ("int64", [2**63 - 1, -(2**63), 7])
    assert column("0.1", "1e-3", ".5", "-inf") == ("float64", [0.1, 0.001, 0.5, -np.inf])
    assert column("1 234", "2 000,5", "1e2") == ("float64", [1234, 2000.5, 100])
    assert column("TRUE", "false") == ("bool", [True, False])
    assert column("true", "?") == ("float64", [1, None])
    assert column("?", "") == ("float64", [None, None])
    assert column("red", "NA", "", "7", "blue") == ("str", ["red", "NA", "", "7", "blue"])


def test_options_for_columns(column):
    assert column("02134", "?", "1.10", text=["x"]) == ("str", ["02134", "?", "1.10"])
    assert column("1", "-999", missing=["-999"]) == ("float64", [1, None])
    assert column("red", "?", missing=["?"]) == ("str", ["red", ""])
    assert column("red", "?", missing=["?"], text=["x"]) == ("str", ["red", "?"])
    with pytest.raises(ValueError, match="row 2, column 'x': 'old' is not a plain number"):
        column("old", numbers=["x"])
    with pytest.raises(ValueError, match="'2 kg' is not a plain number"):
        column("2 kg", "3.5 kg")
    assert plain(read_table({"x": [1, -999]}, missing=["-999"]))["table"] == {"x": [1, None]}


def test_a_doubtful_decimal_mark_is_never_guessed(column):
    assert column("1.234", "5")[1] == [1.234, 5]
    assert column("1.234", "0,5", separator=";")[1] == [1234, 0.5]
    for cell, separator in (("1,234", ","), ("1,234", ";"), ("1.234", ";")):
        with pytest.raises(ValueError, match=r"row 2, column 'x'.*decimal="):
            column(cell, "5", separator=separator)
    assert column("1,234", decimal=".")[1] == [1234]
    assert column("1,234", decimal=",")[1] == [1.234]
    with pytest.raises(ValueError, match="not a number with the decimal mark ','"):
        column("1.5", decimal=",")


@pytest.mark.parametrize("top", ["", "Report\n", "Report,,,\n,,,\n", "Site,Age,Weight,Note\n"])
def test_columns_names_a_file_without_a_header(write, top):
    path = write(top + CLEAN.partition("\n")[2])
    assert plain(read_table(path, "site", columns=["site", "age", "weight", "note"])) == WANT


def test_the_wrong_number_of_names_is_refused(write):
    with pytest.raises(ValueError, match=r"row 1.*names 2 columns, but the row has 3"):
        read_table(write("1,2,3\n4,5,6\n"), columns=["a", "b"])
    for table in (write("a,b,c\n1,2,3\n"), {"a": [1], "b": [2], "c": [3]}):
        with pytest.raises(ValueError, match="use select="):
            read_table(table, columns=["a", "b"])


def test_unusual_headers(write):
    assert list(plain(read_table(write(",t,T\n0,1,2\n")))["t"]) == ["Unnamed: 0", "t", "T"]
    assert list(plain(read_table(write("y,0,1,2,3\n5,6,7,8,9\n")))["t"]) == list("y0123")
    assert plain(read_table(write('text\n"a, b"\nc; d\ne\n')))["t"] == {
        "text": ["a, b", "c; d", "e"]
    }


def test_select_orders_columns_and_leaves_the_rest_unchecked(write):
    clients = read_table(write(CLEAN.replace("61", "x")), "site", select=["Note", "site"])
    assert plain(clients)["007"] == {"Note": ["n/a", "é"], "site": ["007", "007"]}


def test_every_format_gives_the_same(tmp_path, write, need):
    table = {"site": ["007", "o'neil", "007", "7"], "age": [61, 45, 50, 38]}
    table |= {"weight": [71.5, None, 1234.5, -2.25], "note": ["n/a", "a, b", "é", "?"]}
    arrow = pa.table(table)
    pq.write_table(arrow, tmp_path / "t.parquet", row_group_size=3)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    lines = write("".join(json.dumps(row) + "\n\n" for row in arrow.to_pylist()), "t.jsonl")
    frame = need("pandas").DataFrame(table)
    frames = frame, frame.convert_dtypes(), frame.astype({"site": "category"}).set_index("site")
    for given in (table, arrow, tmp_path / "t.parquet", tmp_path / "t.csv.gz", lines, *frames):
        assert plain(read_table(given, client="site")) == WANT
        assert plain(read_table(given, "Site", select=["AGE"]))["7"] == {"AGE": [38]}


@pytest.mark.parametrize("in_memory", [True, False])
def test_stored_types(tmp_path, in_memory):
    table = {
        "id": [10**12, 7, 10**12],
        "small": pa.array([1, 2, 3], pa.uint8()),
        "half": np.array([1, 2, 3], np.float16),
        "day": [datetime.date(2024, 1, d) for d in (1, 2, 3)],
        "price": [decimal.Decimal("0.10"), None, decimal.Decimal("2.50")],
        "raw": [b"\xff", None, b"a"],
        "at": [{"x": 1}, {"x": 2}, {"x": 3}],
        "image": [[[1, 2]], [[3, 4]], [[5, 6]]],
        "tokens": [["a"], [], ["b", "c"]],
    }
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    clients = read_table(tmp_path / "t.parquet", "id", in_memory=in_memory)
    assert str(clients.element_type) == (
        '<small=uint8,half=float32,day=str,price=float64,raw=str,"at.x"=int64,'
        "image=int64[1,2],tokens=str[?]>"
    )
    assert list(plain(clients)["1000000000000"].values()) == [
        [1, 3], [1, 3], ["2024-01-01", "2024-01-03"], [0.1, 2.5], [b"\xff", b"a"], [1, 3],
        [[[1, 2]], [[5, 6]]], [["a"], ["b", "c"]],
    ]  # fmt: skip
    assert plain(clients)["7"]["tokens"] == [[]]


def test_arrays_keep_their_shape_and_are_copied():
    x = np.arange(12, dtype=np.float32).reshape(3, 2, 2)
    clients = read_table({"id": np.array([5.0, 6.0, 5.0]), "x": x}, "id")
    want = x[[0, 2]].tolist()
    x[:] = 0
    assert str(clients.element_type) == "<x=float32[2,2]>"
    assert plain(clients)["5"]["x"] == want


@pytest.mark.parametrize("chunk_bytes", [1, 2**20])
def test_json_lines_as_they_come(write, monkeypatch, chunk_bytes):
    monkeypatch.setattr(base, "CHUNK_BYTES", chunk_bytes)
    text = (
        '{"id":1,"x":1,"s":"a"}\n{"ID":"1","X":"n/a","late":{"y":2}}\n{"id":1,"x":2.5,"s":null}\n'
    )
    want = {"x": [1, None, 2.5], "s": ["a", "", ""], "late.y": [None, 2, None]}
    assert plain(read_table(write(text, "t.jsonl"), "id")) == {"1": want}
    for line, message in [
        ('{"id":1,"x":"tall"}', "row 5, column 'x': 'tall'"),
        ('{"id":1,"x":true}', "row 5, column 'x'"),
        ('{"id":1,"x":[1]}', "column 'x'"),
        ('{"x":1}', "row 5, column 'id'.*missing"),
        ('{"id":1,', "row 5: this is not valid JSON"),
        ("[1]", "row 5: this is not a JSON object"),
        ("[" * 100_000, "row 5.*limit of 16 levels"),
        ('{"id":1,"z":' + '{"a":' * 20 + "1" + "}" * 21, "row 5.*limit of 16 levels"),
        ('{"id":1,"z":' + "[" * 20 + "]" * 20 + "}", "column 'z'"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_table(write(f"{text}\n{line}\n", "t.jsonl"), "id")


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_folder_has_one_type_for_each_column(write, tmp_path, in_memory):
    write("x,y\n1,?\n", "b.csv")
    write("Y ;X\nred;2,5\n", "007.csv")
    write("x,y\n", ".hidden.csv")
    write("About", "README.txt")
    pq.write_table(pa.table({"x": [3], "y": ["blue"]}), tmp_path / "c.parquet")
    clients = read_table(tmp_path, select=["x", "y"], in_memory=in_memory)
    assert str(clients.element_type) == "<x=float64,y=str>"
    assert plain(pickle.loads(pickle.dumps(clients))) == {
        "007": {"x": [2.5], "y": ["red"]},
        "b": {"x": [1], "y": ["?"]},
        "c": {"x": [3], "y": ["blue"]},
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.csv", "z\n1\n", r"a.csv has none of the columns 'z'"),
        ("b.csv", "x,y\n" + "low,1\n" * 50, r"b.csv, row 2, column 'x': 'low'"),
        ("b.csv", "x,y\n", "b.csv has no rows"),
        ("a.tsv", "x\ty\n1\t2\n", "both be the client 'a'"),
        ("b.xlsx", "PK", "b.xlsx cannot be read as a workbook"),
        ("b.parquet", "PAR1", "b.parquet cannot be read as Parquet"),
    ],
)
def test_a_fault_in_a_folder_is_named(write, tmp_path, name, text, message):
    write("x,y\n" + "1,2\n" * 10, "a.csv")
    write(text, name)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path)


def test_doubts_are_warnings_at_the_callers_line(write, tmp_path):
    write("x\n1\n")
    write("{}", "b.json")
    for given, client, message in [
        (tmp_path, None, "not read as tables: 'b.json'"),
        ({"id": ["a", "North", "north "], "x": [1, 2, 3]}, "id", "'North' and 'north ' look alike"),
        ({"x": ["1", "2", "?"]}, None, "'x' looks like numbers but is stored as text"),
    ]:
        with pytest.warns(UserWarning, match=message) as caught:
            read_table(given, client)
        assert caught[0].filename == __file__
    assert plain(read_table({"x": ["1", "?"]}, numbers=["x"]))["table"] == {"x": [1, None]}


@pytest.mark.parametrize("seed", range(8))
def test_random_tables_come_back_as_they_were_written(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(base, "CHUNK_BYTES", rng.choice([500, 2**20]))
    monkeypatch.setattr(loading, "MEMORY_BUDGET", [2000, 2**30][seed % 2])
    separator, mark = rng.choice([",.", ";,", "\t.", "\t,", "|."])
    want = {}
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, quoting=rng.choice([0, 1]))
        writer.writerow(["n", "id", "x", "s"])
        for _ in range(200):
            client_id = rng.choice(["007", "7", "o'neil", "?", "<b>", "a,b"])
            n, x = (
                rng.randint(-(2**63), 2**63 - 1),
                rng.uniform(-1, 1) * 10.0 ** rng.randint(-30, 30),
            )
            s = "w" + "".join(rng.choices(',;|\t\n"é #\\', k=rng.randrange(6))) + "w"
            writer.writerow([n, client_id, repr(x).replace(".", mark), s])
            for name, value in {"n": n, "x": x, "s": s}.items():
                want.setdefault(client_id, {}).setdefault(name, []).append(value)
    clients = read_table(tmp_path / "t.csv", "id")
    assert (clients._sizes(["7"]) is None) == (seed % 2 == 0)
    assert clients.client_ids == list(want)
    assert plain(clients) == want


def test_a_table_on_disk_cleans_up_and_can_be_reopened(tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(tmp_path)
    pq.write_table(pa.table({"id": np.arange(30_000) % 3, "x": np.arange(30_000)}), "t.parquet")
    clients = read_table("t.parquet", "id", in_memory=False)
    saved, fingerprint = pickle.dumps(clients), clients._fingerprint()
    assert len(saved) < 10_000
    assert plain(pickle.loads(saved)) == {
        str(i): {"x": list(range(i, 30_000, 3))} for i in range(3)
    }
    assert len(list(scratch.iterdir())) == 1
    del clients
    gc.collect()
    assert not list(scratch.iterdir())
    monkeypatch.chdir(scratch)
    assert len(pickle.loads(saved).dataset("2")) == 10_000
    gc.collect()
    pq.write_table(pa.table({"id": [0, 1, 2], "x": [0, 1, 2]}), tmp_path / "t.parquet")
    assert read_table("../t.parquet", "id", in_memory=False)._fingerprint() != fingerprint
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(saved).dataset("2")


@pytest.mark.parametrize("client", [None, "id"])
def test_tables_on_disk_are_read_from_several_threads(write, tmp_path, client):
    for n in range(4):
        write(f"id,x\n{n},{n}\n{n},9\n", f"{n}.csv")
    clients = read_table(tmp_path, client, in_memory=False)
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(clients.dataset, clients.client_ids * 5))
    assert [ds.columns()["x"].tolist() for ds in datasets] == [[n, 9] for n in range(4)] * 5


def test_the_heart_files_load_as_they_are(shared):
    clients = read_table(shared / "data/heart", columns=HEART.split())
    assert [len(dataset) for dataset in clients.datasets()] == [303, 294, 123, 200]
    for client_id in clients.client_ids:
        want = np.genfromtxt(shared / f"data/heart/{client_id}.data", delimiter=",")
        got = np.column_stack(list(clients.dataset(client_id).columns().values()))
        np.testing.assert_array_equal(got, want)


def test_shakespeare_is_what_the_csv_module_reads(shared):
    want = {}
    with (shared / "data/shakespeare.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            lines = want.setdefault(row["speaker"], {"snippets": []})["snippets"]
            lines.append(row["snippets"].strip(" "))
    with warnings.catch_warnings(action="ignore"):
        assert plain(read_table(shared / "data/shakespeare.csv", client="speaker")) == want


@pytest.mark.slow
def test_a_million_clients():
    clients = read_table({"id": np.arange(2_000_000) % 1_000_000, "x": np.arange(2_000_000)}, "id")
    assert len(clients) == 1_000_000
    assert clients.dataset("999999").columns()["x"].tolist() == [999_999, 1_999_999]
