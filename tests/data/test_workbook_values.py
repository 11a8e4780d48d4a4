"""Formulas, dates, durations and charts in workbooks."""

import datetime
import re
import struct
import zipfile

import pytest
from reading import plain

from covey import InputError
from covey.data import Variable, as_days, read_table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BMI = [["=TODAY()"], [], ["kg", "m", "bmi"], [70, 1.8, 21.6], [95, 1.7, "=A5/B5^2"]]


@pytest.fixture
def workbook(tmp_path, need):
    def save(rows, formats=()):
        book = need("openpyxl").Workbook()
        for row in rows:
            book.active.append(row)
        for row in book.active.iter_rows(min_row=2):
            for cell, shown in zip(row, formats, strict=False):
                cell.number_format = shown
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


def edit(path, pattern, replacement):
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    assert any(re.search(pattern, text) for text in parts.values())
    with zipfile.ZipFile(path, "w") as book:
        for name, text in parts.items():
            book.writestr(name, re.sub(pattern, replacement, text))


def test_a_formula_without_its_result_is_refused_where_it_is_read(workbook):
    path = workbook(BMI)
    with pytest.raises(InputError, match=r"row 5, column 'bmi'.*without its result"):
        read_table(path)
    schema = {"variables": {"kg": {"type": "number"}}}
    for options in ({"select": ["kg"]}, {"ignore": ["m", "bmi"]}, {"schema": schema}):
        assert plain(read_table(path, **options)) == {"t": {"kg": [70, 95]}}


@pytest.mark.parametrize(
    ("cell", "want"),
    [
        ("><f>1</f><v>32.9</v>", 32.9),
        (' t="str"><f>""</f><v></v>', None),
        (' t="e"><f>1/0</f><v>#DIV/0!</v>', None),
    ],
)
def test_a_saved_result_is_read(workbook, cell, want):
    path = workbook(BMI[2:])
    edit(path, r'(<c r="C3").*?(</c>)', rf"\1{cell}\2")
    assert plain(read_table(path))["t"]["bmi"] == [21.6, want]


def test_a_zero_that_awaits_calculation_is_no_result(workbook):
    path = workbook(BMI[2:])
    edit(path, r"</f><v ?/>|</f><v></v>", "</f><v>0</v>")
    with pytest.raises(InputError, match="row 3, column 'bmi'"):
        read_table(path)
    edit(path, ' fullCalcOnLoad="1"', "")
    assert plain(read_table(path))["t"]["bmi"] == [21.6, 0]


NAME = '<table:table-cell office:value-type="string" office:string-value="{}"/>'
ONE = 'office:value-type="float" office:value="1"'


def open_document(folder, *rows):
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    spaces = " ".join(
        f'xmlns:{space}="urn:oasis:names:tc:opendocument:xmlns:{space}:1.0"'
        for space in ("office", "table")
    )
    with zipfile.ZipFile(folder / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f'<office:document {spaces}><table:table table:name="s">{body}</table:table>'
            "</office:document>",
        )
    return folder / "t.ods"


def test_formulas_of_open_document(tmp_path):
    def save(result):
        row = (
            f'<table:table-cell {ONE} table:number-columns-repeated="2"/>'
            f'<table:table-cell table:formula="of:=[.A2]" {ONE if result else ""}/>'
        )
        return open_document(tmp_path, "".join(map(NAME.format, "abc")), row)

    assert plain(read_table(save(True))) == {"t": {"a": [1], "b": [1], "c": [1]}}
    with pytest.raises(InputError, match=r"row 2, column 'c'.*without its result"):
        read_table(save(False))


def test_a_cell_of_open_document_that_is_merged_down_counts_in_each_row(tmp_path):
    path = open_document(
        tmp_path,
        "".join(map(NAME.format, "ab")),
        f'{NAME.format("x")}<table:table-cell {ONE} table:number-rows-spanned="2"/>',
        f"{NAME.format('y')}<table:covered-table-cell/>",
    )
    assert plain(read_table(path)) == {"t": {"a": ["x", "y"], "b": [1, 1]}}


def test_dates_in_any_display_format(workbook):
    formats = ["dd/mm/yyyy", "d-mmm-yy", "mmm-yy", 'yyyy"年"m"月"d"日"', "[$-F800]dddd", "m/d h:mm"]
    names = list("abcdef")
    clients = read_table(workbook([names, [45352] * 6, [45353.25] * 6, ["n/a"] * 6], formats))
    first = (datetime.date(2024, 3, 1) - datetime.date(1970, 1, 1)).days
    for name, column in clients.pooled().columns().items():
        assert clients.variables[name] == Variable("date")
        assert as_days(column)[:2].tolist() == [first, first + 1.25]


def test_a_date_that_no_calendar_has_spoils_no_other_column(workbook):
    path = workbook([["seen", "x"], [45352, 1], [99999999, 2], [-5, 3]], ["yyyy-mm-dd"])
    assert plain(read_table(path, select=["x"])) == {"t": {"x": [1, 2, 3]}}


def test_durations_keep_their_days_and_name_their_unit(workbook):
    path = workbook([["stay", "wait"], [1.5, 0.25], [0.5, 0], ["n/a", 0.5]], ["[h]:mm", "h:mm"])
    clients = read_table(path)
    assert plain(clients)["t"] == {"stay": [129600, 43200, None], "wait": [21600, 0, 43200]}
    assert set(clients.variables.values()) == {Variable("number", unit="seconds")}
    schema = {"variables": {"stay": {"type": "number", "unit": "days"}}}
    assert plain(read_table(path, schema=schema))["t"] == {"stay": [1.5, 0.5, None]}
    assert plain(read_table(path, text=["wait"]))["t"]["wait"][0] == "06:00:00"


def test_durations_whose_days_or_unit_are_in_doubt_are_refused(workbook):
    path = workbook([["stay", "x"], [0.5, 1], [1.5, 2]], ["h:mm"])
    with pytest.raises(InputError, match=r"row 3, column 'stay'.*\[h\]:mm:ss"):
        read_table(path)
    assert plain(read_table(path, ignore=["stay"])) == {"t": {"x": [1, 2]}}
    path = workbook([["stay"], [datetime.timedelta(hours=1)], [-9]])
    with pytest.raises(InputError, match="-9 is a plain number among durations"):
        read_table(path)
    assert plain(read_table(path, missing=["-9"])) == {"t": {"stay": [3600, None]}}


def test_a_sheet_with_a_chart_is_passed_over(tmp_path):
    def record(kind, body=b""):
        number = [kind] if kind < 128 else [kind % 128 + 128, kind // 128]
        return bytes([*number, len(body)]) + body

    def text(word):
        return struct.pack("<I", len(word)) + word.encode("utf-16-le")

    cells = record(0, bytes(17)) + record(6, bytes(8) + text("age"))
    cells += record(0, struct.pack("<I13x", 1)) + record(5, struct.pack("<8xd", 40))
    table = record(148, struct.pack("<4I", 0, 1, 0, 0)) + record(145) + cells + record(146)
    sheets, links = b"", ""
    with zipfile.ZipFile(tmp_path / "t.xlsb", "w") as book:
        for number, (kind, body) in enumerate({"chartsheet": b"", "worksheet": table}.items()):
            book.writestr(f"xl/{kind}s/s.bin", record(129) + body + record(130))
            links += f'<Relationship Id="{kind}" Type="/{kind}" Target="{kind}s/s.bin"/>'
            sheets += record(156, struct.pack("<2I", 0, number) + 2 * text(kind))
        book.writestr("xl/workbook.bin", sheets + record(144) + record(157))
        book.writestr("xl/_rels/workbook.bin.rels", f"<Relationships>{links}</Relationships>")
        kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
        root = f'<Relationship Id="r" Target="xl/workbook.bin" Type="{kind}"/>'
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
    assert plain(read_table(tmp_path)) == {"t": {"age": [40]}}
    with pytest.raises(InputError, match=r"no sheet 'chartsheet'\. Its sheets are 'worksheet'"):
        read_table(tmp_path, sheet="chartsheet")
