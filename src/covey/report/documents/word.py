"""Renders blocks as a Word document, with Word's own styles and tables."""

import io
from collections.abc import Sequence
from typing import Any

import docx
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Cm, Emu, Pt, RGBColor

from covey.report.blocks import Blocks, Bullets, Note, Paragraph
from covey.report.documents import outline
from covey.report.documents.outline import Printed, Title, one_line

_WIDTH, _HEIGHT, _MARGIN = Cm(21), Cm(29.7), Cm(2)  # A4
_CELL, _NOTE = "Table Text", "Note"
_LONGEST_PROPERTY = 255


def render(title: str, blocks: Blocks) -> bytes:
    document = _blank()
    document.core_properties.title = one_line(title)[:_LONGEST_PROPERTY]
    document.add_heading(one_line(title), 0)
    for part in outline.parts(blocks):
        match part:
            case Title(text, level):
                document.add_heading(one_line(text), min(level, 9))
            case Paragraph(text, tone):
                document.add_paragraph().add_run(one_line(text)).bold = tone != "plain" or None
            case Note(text, subject):
                _labelled(document.add_paragraph(style=_NOTE), subject, text)
            case Bullets(items):
                for item in items:
                    document.add_paragraph(one_line(item), "List Bullet")
            case Printed():
                _labelled(document.add_paragraph(style="Caption"), part.label, part.caption)
                _table(document, part)
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def _blank() -> Any:
    document: Any = docx.Document()
    document.core_properties.author = document.core_properties.comments = ""
    [section], styles = document.sections, document.styles
    section.page_width, section.page_height = _WIDTH, _HEIGHT
    section.left_margin = section.right_margin = _MARGIN
    for name, space in ((_CELL, 2), (_NOTE, 4)):
        style = styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH)
        style.base_style, style.font.size = styles["Normal"], Pt(9)
        style.paragraph_format.space_before = style.paragraph_format.space_after = Pt(space)
        style.paragraph_format.line_spacing = 1
    for name in ("Title", "Caption", *(f"Heading {level}" for level in range(1, 10))):
        styles[name].font.color.rgb = RGBColor(0, 0, 0)
    caption = styles["Caption"]
    caption.font.bold, caption.font.size = False, Pt(10)
    caption.paragraph_format.keep_with_next = True
    caption.paragraph_format.space_before, caption.paragraph_format.space_after = Pt(10), Pt(4)
    return document


def _labelled(paragraph: Any, label: str, text: str) -> None:
    if label:
        paragraph.add_run(f"{one_line(label)}. ").bold = True
    paragraph.add_run(one_line(text))


def _table(document: Any, printed: Printed) -> None:
    """With a rule above and below the header, and one at the end."""
    table, style = document.add_table(0, len(printed.header)), document.styles[_CELL]
    table.autofit = False
    for column, share in zip(table.columns, printed.shares, strict=True):
        column.width = Emu(round(share * (_WIDTH - 2 * _MARGIN)))

    def add_row(texts: Sequence[str], *rules: str) -> Any:
        row = table.add_row()
        row._tr.get_or_add_trPr().append(OxmlElement("w:cantSplit"))
        for place, (cell, text) in enumerate(zip(row.cells, texts, strict=True)):
            [paragraph] = cell.paragraphs
            paragraph._p.style = style.style_id  # the public setter looks it up each time
            paragraph.add_run(one_line(text.lstrip(" ")))
            if place:
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
            elif text.startswith(" "):
                paragraph.paragraph_format.left_indent = Pt(10)
            if rules:
                cell._tc.get_or_add_tcPr().append(_borders(rules))
        return row

    header = add_row(printed.header, "top", "bottom")
    header._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))  # it repeats on each page
    for texts in printed.rows[:-1]:
        add_row(texts)
    add_row(printed.rows[-1], "bottom")


def _borders(sides: Sequence[str]) -> Any:
    borders = OxmlElement("w:tcBorders")
    for side in sides:
        borders.append(OxmlElement(f"w:{side}", {qn("w:val"): "single", qn("w:sz"): "6"}))
    return borders
