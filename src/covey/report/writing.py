"""Writes reports: any blocks, or a study's results with what is gathered across them."""

import importlib
import importlib.metadata
from collections.abc import Iterable, Sequence
from pathlib import Path

from covey.core.errors import InputError, InputTypeError
from covey.formats import PathLike, files
from covey.report import sheets, svg
from covey.report.blocks import Block, Blocks, Bullets, Note, Paragraph, Section, Table, walk
from covey.report.figures import Figure
from covey.report.result import Reportable, slug
from covey.report.wording import count, listed

_RENDERERS = {".html": "page", ".htm": "page", ".docx": "documents.word", ".tex": "documents.latex"}
_AT_SITES = (
    "The rows stayed at the sites. Sums were masked, so that the coordinator could read only their "
    "total. Each site's audit log records what it sent."
)
_SIMULATED = (
    "This was a simulation: one party held all the rows, and nothing was masked. The simulated "
    "sites sent the following."
)
_MIXED = "Some of these analyses ran at real sites, with masked sums, and some in simulation."


def write(
    *results: Reportable,
    out: PathLike,
    title: str = "",
    csv: PathLike | None = None,
    figures: PathLike | None = None,
    word: PathLike | None = None,
    latex: PathLike | None = None,
) -> Path:
    """Writes results as the report of a study, and returns its path.

    `out` is one HTML file that needs no scripts and no network. `csv` is a folder in which to write
    every table, and `figures` one for every figure, as SVG. `word` (.docx) and `latex` (.tex) are
    files for the text and the tables, with the figures' captions. `out` may be of those kinds too.
    """
    if not results:
        raise InputError("Give some results to report.")
    for result in results:
        if not isinstance(result, Reportable):
            raise InputTypeError(
                f"A report takes results, such as those of covey.stats, not this "
                f"{type(result).__name__}. Your own class derives from covey.report.Result."
            )
    included = _included(results)
    sections = [Section(_title(each), [*each.blocks(), *_notices(each)]) for each in results]
    by_site = [Section(_title(each), each.between_sites()) for each in results]
    blocks = [
        included,
        *sections,
        _between_sites(results, by_site),
        _what_left(results),
        _methods(results),
    ]
    path = save(blocks, out, title=title or "Study report", word=word, latex=latex)
    parts: list[tuple[str, Blocks]] = [("included", [included])]
    for result, *its_blocks in zip(results, sections, by_site, strict=True):
        parts.append((result.file_stem(), its_blocks))
    _export(parts, csv, figures)
    return path


def save(
    blocks: Blocks,
    out: PathLike,
    *,
    title: str,
    csv: PathLike | None = None,
    figures: PathLike | None = None,
    word: PathLike | None = None,
    latex: PathLike | None = None,
) -> Path:
    """Writes these blocks and no others under a title. The arguments are as for `write`."""
    paths = [_named(out, ".html", ".htm", ".docx", ".tex")]
    paths += [_named(path, suffix) for path, suffix in ((word, ".docx"), (latex, ".tex")) if path]
    for path in paths:
        renderer = importlib.import_module(f"covey.report.{_RENDERERS[path.suffix.lower()]}")
        content = renderer.render(title, blocks)
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, content)
    parts = [(each.title if isinstance(each, Section) else title, [each]) for each in blocks]
    _export(parts, csv, figures)
    return paths[0]


def _named(given: PathLike, *suffixes: str) -> Path:
    """So that a slip cannot overwrite a file of another kind."""
    if Path(given).suffix.lower() not in suffixes:
        endings = " or ".join(suffix for suffix in suffixes if suffix != ".htm")
        raise InputError(f"The name of this report ends in {endings}, but got {given}.")
    return Path(given)


def _export(
    parts: Iterable[tuple[str, Blocks]], csv: PathLike | None, figures: PathLike | None
) -> None:
    """Writes the tables and the figures of each part, in files whose names begin with its stem."""
    taken: set[Path] = set()

    def free_path(folder: PathLike, stem: str, name: str, suffix: str) -> Path:
        base = "-".join(filter(None, (slug(stem), slug(name)))) or "report"
        path, number = Path(folder, base + suffix), 1
        while path in taken:
            number += 1
            path = Path(folder, f"{base}-{number}{suffix}")
        taken.add(path)
        return path

    for stem, blocks in parts:
        if csv is not None:
            for table in _exported_tables(blocks):
                sheets.write(free_path(csv, stem, table.name, ".csv"), table)
        if figures is not None:
            for figure in walk(blocks):
                if isinstance(figure, Figure) and (drawn := svg.file_of(figure)):
                    Path(figures).mkdir(parents=True, exist_ok=True)
                    name = figure.name or getattr(figure, "title", "")
                    files.write(free_path(figures, stem, name, ".svg"), drawn.encode())


def _exported_tables(blocks: Blocks) -> list[Table]:
    """All but those that only lay out, for one medium, what another table holds."""
    tables = [block for block in walk(blocks) if isinstance(block, Table)]
    main = next((table for table in tables if not table.name), None)
    return [table for table in tables if table is main or table.name or table.only in (None, "csv")]


def _title(result: Reportable) -> str:
    return result.title or type(result).__name__


def _notices(result: Reportable) -> list[Block]:
    return [Note(f"{kind}: {notice}") for kind, notice in result.notices()]


def _included(results: Sequence[Reportable]) -> Section | None:
    rows: list[list[str]] = []
    records, notes = [], []
    flows: list[Block] = []
    header = ["analysis", "rows", "left out", "analysed", "sites"]
    for result in results:
        who = result.included()
        if who is None:
            continue
        sites = count(who.sites)
        if who.contributing is not None:
            sites = f"{count(who.contributing)} of {sites}"
        numbers = who.rows, who.rows - who.analysed, who.analysed
        rows.append([_title(result), *map(count, numbers), sites])
        records.append(dict(zip(header, (_title(result), *numbers, sites), strict=True)))
        notes += [Note(note, _title(result)) for note in who.notes]
        if who.flow is not None and who.flow not in flows:
            flows.append(who.flow)
    if not rows:
        return None
    return Section("Who was included", [*flows, Table(header, rows, records=records), *notes])


def _between_sites(results: Sequence[Reportable], by_site: Sequence[Section]) -> Section | None:
    blocks: list[Block] = [section for section in by_site if any(section.blocks)]
    disclosures = list(filter(None, (result.disclosure() for result in results)))
    if disclosures and not blocks:
        if all(each.by_site_allowed for each in disclosures):
            blocks.append(Note("No results by site were asked for."))
        else:
            blocks.append(Note("The study allows no results by site."))
    return Section("Differences between sites", blocks)


def _what_left(results: Sequence[Reportable]) -> Section | None:
    disclosures = [result.disclosure() for result in results]
    known = list(filter(None, disclosures))
    if not known:
        return None
    places = {each.at_sites for each in known}
    opening = _MIXED if len(places) > 1 else _AT_SITES if True in places else _SIMULATED
    separate = list(dict.fromkeys(what for each in known for what in each.from_each_site))
    totals = dict.fromkeys(what for each in known for what in each.totals if what not in separate)
    silent = [_title(r) for r, each in zip(results, disclosures, strict=True) if each is None]
    blocks = [
        Paragraph(opening),
        Section("Only as a total of all sites", [Bullets(list(totals))]),
        Section("From each site", [Bullets(separate)]),
        Note(f"These lists do not cover {listed(silent)}.") if silent else None,
    ]
    return Section("What left the sites", blocks)


def _methods(results: Sequence[Reportable]) -> Section:
    version = importlib.metadata.version("covey")
    sentences = [f"The data were analysed with covey {version}, from sums over each site's rows."]
    sentences += [sentence for result in results for sentence in result.methods()]
    return Section("Methods", [Paragraph(" ".join(dict.fromkeys(sentences)))])
