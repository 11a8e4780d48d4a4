"""Renders blocks as a LaTeX document, which needs only packages of every distribution."""

import re
import unicodedata
from collections.abc import Sequence

from covey.report.blocks import Blocks, Bullets, Note, Paragraph
from covey.report.documents import outline
from covey.report.documents.outline import Part, Printed, Title, one_line

_PREAMBLE = r"""\documentclass[10pt,a4paper]{article}
\usepackage[margin=2cm]{geometry}
\usepackage{array,booktabs,iftex,longtable}
\ifPDFTeX
  \usepackage[T1]{fontenc}
  \usepackage{lmodern}
\else
  \usepackage{fontspec}
  \tracinglostchars=2
\fi
\setcounter{secnumdepth}{0}
\setlength{\parindent}{0pt}
\setlength{\parskip}{5pt}
\setlength{\emergencystretch}{3em}
"""
_OTHER_SCRIPTS = r"""% pdfLaTeX prints the number of a character that it lacks.
% For other scripts, use XeLaTeX or LuaLaTeX, and choose a font with \setmainfont.
\newcommand{\orItsNumber}[2]{\ifPDFTeX\ifcsname u8:\detokenize{#1}\endcsname\else
  \DeclareUnicodeCharacter{#2}{\allowbreak\texttt{[U+#2]}}\fi\fi}
"""
_HEADINGS = ("section", "subsection", "subsubsection")
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)


def _greek(name: str) -> str:
    case = "CAPITAL" if name.istitle() else "SMALL"
    return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")


_ESCAPES = str.maketrans(
    {
        **{mark: "\\" + mark for mark in "#$%&{}"},
        **{mark: "{" + mark + "}" for mark in "[]*"},  # or the command before would take them
        **{_greek(name): rf"\ensuremath{{\{name}}}" for name in _GREEK.split()},
        "_": r"\_\allowbreak{}",
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\textquotedbl{}",
        "`": r"\textasciigrave{}",
        "\N{LESS-THAN OR EQUAL TO}": r"\ensuremath{\leq}",
        "\N{GREATER-THAN OR EQUAL TO}": r"\ensuremath{\geq}",
        "\N{NOT EQUAL TO}": r"\ensuremath{\neq}",
        "\N{MINUS SIGN}": r"\ensuremath{-}",
        "\N{INFINITY}": r"\ensuremath{\infty}",
    }
)
_LIGATURE = re.compile(r"([-,'])(?=\1)")  # such as --, which would become a dash


def render(title: str, blocks: Blocks) -> bytes:
    top = rf"{{\LARGE\bfseries\raggedright {escaped(title)}\par}}"
    body = "\n\n".join([top, *map(_part, outline.parts(blocks))])
    others = sorted(character for character in set(body) if not character.isascii())
    declared = [rf"\orItsNumber{{{each}}}{{{ord(each):04X}}}" + "\n" for each in others]
    preamble = "".join([_PREAMBLE, _OTHER_SCRIPTS if others else "", *declared])
    return f"{preamble}\\begin{{document}}\n{body}\n\\end{{document}}\n".encode()


def escaped(text: str) -> str:
    composed = unicodedata.normalize("NFC", one_line(text))
    return _LIGATURE.sub(r"\1{\\kern0pt}", composed.translate(_ESCAPES))


def _part(part: Part) -> str:
    match part:
        case Title(text, level):
            return rf"\{_HEADINGS[min(level, len(_HEADINGS)) - 1]}*{{{escaped(text)}}}"
        case Paragraph(text, tone):
            return escaped(text) if tone == "plain" else rf"\textbf{{{escaped(text)}}}"
        case Note(text, subject):
            return rf"{{\small {_labelled(subject, text)}\par}}"
        case Bullets(items):
            lines = [rf"\item {escaped(item)}" for item in items]
            return "\n".join([r"\begin{itemize}", *lines, r"\end{itemize}"])
    return _table(part)


def _labelled(label: str, text: str) -> str:
    return rf"\textbf{{{escaped(label)}.}} {escaped(text)}" if label else escaped(text)


def _table(table: Printed) -> str:
    columns = [
        rf">{{\ragged{'left' if place else 'right'}\arraybackslash}}"
        rf"p{{\dimexpr{share * 0.999:.4f}\linewidth-2\tabcolsep}}"
        for place, share in enumerate(table.shares)
    ]
    header = [r"\toprule", _row(table.header), r"\midrule"]
    whole_width = rf"\multicolumn{{{len(columns)}}}{{@{{}}p{{0.99\linewidth}}@{{}}}}"
    return "\n".join(
        [
            r"{\small\setlength{\tabcolsep}{4pt}\begin{longtable}{%",
            "%\n".join(columns) + "}",
            rf"{whole_width}{{{_labelled(table.label, table.caption)}}} \\",
            *header,
            r"\endfirsthead",
            *header,
            r"\endhead",
            r"\bottomrule",
            r"\endlastfoot",
            *map(_row, table.rows),
            r"\end{longtable}}",
        ]
    )


def _row(texts: Sequence[str]) -> str:
    indent = r"\quad " if texts[0].startswith(" ") else ""
    return indent + " & ".join(escaped(text.lstrip(" ")) for text in texts) + r" \\"
