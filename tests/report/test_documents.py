"""Word, LaTeX and figures' files, as their own readers see them."""

import shutil
import subprocess
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import docx
import pytest
from conftest import lacking
from typer.testing import CliRunner

from covey import InputError, report
from covey.cli.commands import app
from covey.report import Bullets, Facts, Heading, Note, Paragraph, Section, Table

TEXTS = [
    r"\end{document}\input{absent} $x^2_1$ & 50% #1 ~ ^^5c",
    "[3cm]*--a''b``c,,d!`",
    '</w:t><b onclick="x">&amp; {PAGE} =A1|',
    "Müller, Łódź, ±5 µg",
]
STORED = Path(__file__).parents[1]


def everywhere(text):
    """A text in each place where a user's can stand."""
    return Section(
        text,
        [
            Heading(text),
            Paragraph(text),
            Note(text, text),
            Bullets([text]),
            Facts([(text, text)]),
            Table([text, "n"], [[text, 1], [text, None]], caption=text),
            report.Forest([text], [report.ForestRow(text, 1, 0, 2)], title=text, note=text),
            report.Flow([report.FlowStep(text, 5, [(text, 2)])], text),
            report.Chart(text, [report.Line([0, 1], [0, 1], text)], report.Axis(text)),
        ],
    )


def cells(table):
    return [[cell.text for cell in row.cells] for row in table.rows]


def typeset(path):
    """The text of the PDF, without its spaces."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        lacking("Debian's texlive-latex-recommended, lmodern and poppler-utils")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-2000:]
    text = subprocess.check_output(["pdftotext", "-raw", path.with_suffix(".pdf"), "-"])
    return "".join(text.decode().split())


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text_in_word_and_in_figures(tmp_path, text):
    path = report.save([everywhere(text)], tmp_path / "a.docx", title=text, figures=tmp_path / "f")
    document = docx.Document(path)
    assert [each.text for each in document.paragraphs[:4]] == [text] * 4
    assert cells(document.tables[0]) == [[text, "n"], [text, "1"], [text, "\N{EN DASH}"]]
    assert cells(document.tables[2])[1:] == [[f"Left out: {text}", "2"], [text, "5"]]
    figures = [ElementTree.parse(each).getroot() for each in (tmp_path / "f").iterdir()]
    assert [figure[0].text for figure in figures] == [text] * 3


def test_text_stays_text_in_latex(tmp_path):
    printed = typeset(report.save(list(map(everywhere, TEXTS)), tmp_path / "a.tex", title="A"))
    for text in TEXTS:
        expected = "".join(text.split()).replace("'", "\N{RIGHT SINGLE QUOTATION MARK}")
        assert printed.count(expected) >= 12, text


def test_any_character_can_be_written_and_typeset(tmp_path):
    codes = [*range(0x500), *range(0x1E00, 0x2300), *range(0xFB00, 0xFB07), 0xD800, 0xFEFF, 0xFFFE]
    blocks = [Paragraph(" ".join(map(chr, codes))), Paragraph("年 ≥ 5 Δ")]
    paths = {"word": tmp_path / "a.docx", "latex": tmp_path / "a.tex"}
    report.save(blocks, tmp_path / "a.html", title="\0" + "long " * 99, **paths)
    assert docx.Document(paths["word"]).paragraphs[-1].text == "年 ≥ 5 Δ"
    assert "[U+5E74]≥5" in typeset(paths["latex"])


def test_a_wide_table_goes_on_with_its_first_column(tmp_path):
    header = ["site", *(f"measure{n}" for n in range(20))]
    table = Table(header, [["north", *range(20)]])
    path = report.save([Section("Results", [table])], tmp_path / "a.docx", title="A")
    document = docx.Document(path)
    parts = list(map(cells, document.tables))
    assert len(parts) == 3 and {part[1][0] for part in parts} == {"north"}
    assert [cell for part in parts for cell in part[1][1:]] == list(map(str, range(20)))
    captions = [each.text for each in document.paragraphs if each.style.name == "Caption"]
    assert captions[:2] == ["Table 1. Results", "Table 1, continued. Results"]


def test_the_table_of_a_cohort_with_three_groups_stays_whole(tmp_path):
    row = ["Follow-up (days), mean (SD)", *["63.0 (56.0 to 69.0)"] * 3, "0.25", "<0.001"]
    table = Table(["variable", "all", "sex: male", "sex: female", "SMD", "p"], [row])
    [whole] = docx.Document(report.save([table], tmp_path / "a.docx", title="A")).tables
    assert cells(whole)[1] == row


def test_a_file_of_another_kind_is_not_overwritten(tmp_path):
    with pytest.raises(InputError, match=r"ends in \.docx, but got"):
        report.save([], tmp_path / "a.html", title="A", word=tmp_path / "data.csv")
    assert not list(tmp_path.iterdir())


def test_the_command_takes_analyses_and_any_run_and_writes_every_kind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [str(STORED / "stats/results_v1"), str(STORED / "program/run_v1")]
    flags = "--out a.html --word a.docx --latex a.tex --figures figures --csv tables"
    done = CliRunner().invoke(app, ["report", *folders, *flags.split()], catch_exceptions=False)
    assert done.exit_code == 0
    document = docx.Document("a.docx")
    headings = [each.text for each in document.paragraphs if each.style.name == "Heading 1"]
    assert "Run run_v1" in headings and headings[-1] == "Methods"
    printed = typeset(tmp_path / "a.tex")
    for table in document.tables:
        assert "".join(cells(table)[-1][-1].split()) in printed
    captions = [each for each in document.paragraphs if each.text.startswith("Figure ")]
    assert len(captions) == len(list(Path("figures").glob("*.svg"))) >= 3
