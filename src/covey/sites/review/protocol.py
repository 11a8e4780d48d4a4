"""A study as a protocol: what a site's staff and their review board read before they approve it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from covey.formats import PathLike
from covey.plans.methods import toml
from covey.plans.plan import Plan
from covey.queries.policy import FEWEST_SITES
from covey.report import Block, Bullets, Facts, Note, Paragraph, Reportable, Section, Table, save
from covey.report.wording import counted, listed
from covey.sites.built_in import CLEAR
from covey.sites.studies.study import PROGRAM, SCHEMA, Study, read_study

_TIMES = "times at most"


@dataclass(repr=False)
class StudyProtocol(Reportable):
    study: Study

    @property
    def title(self) -> str:
        return (
            f"Protocol: {self.study.plan.title}" if self.study.plan else f"Study {self.study.path}"
        )

    def blocks(self) -> list[Block | None]:
        return _blocks(self.study)

    def save(self, out: PathLike) -> Path:
        """Writes it as one HTML file."""
        return save(self.blocks(), out, title=self.title)


def protocol_of(study: Study | PathLike) -> StudyProtocol:
    """What `covey study show` prints: each analysis in words, what leaves for it, and what an
    amendment changes."""
    return StudyProtocol(study if isinstance(study, Study) else read_study(study))


def _blocks(study: Study) -> list[Block | None]:
    plan, settings = study.plan, study.settings
    route = (
        f"The sites dial {settings['url']}, or use a mailbox."
        if settings["url"]
        else "The sites use a mailbox."
    )
    ending = (
        f"They answer nothing after {settings['until']}."
        if settings["until"]
        else "The study has no end date."
    )
    parties = [
        ("coordinator", *study.coordinator),
        *(("site", *site) for site in study.sites.values()),
    ]
    return [
        Paragraph(f"Digest: {study.digest}"),
        Paragraph(plan.description) if plan and plan.description else None,
        Paragraph(f"{route} {ending}"),
        Section("What this amendment changes", list(_changes(study, study.earlier)))
        if study.earlier
        else None,
        Section("Parties", [Table(("role", "name", "public key"), parties)]),
        *(
            _of_plan(study, plan)
            if plan
            else [Section("What a site runs", list(_what_runs(study)))]
        ),
        Section("What leaves a site", list(_what_leaves(study))),
        Section("Files", [Table(("file", "SHA-256"), list(study.files.items()))]),
    ]


def _what_runs(study: Study) -> Iterator[Block]:
    main = study.settings["program"]
    if main:
        yield Paragraph(
            f"The program {main}, with the rights of the site's user. Read all its files. "
            "The coordinator can run its computations any number of times, and ask the built-in "
            "queries that it lists as QUERIES, about any of the table's columns."
        )
    if study.rules.questions:
        yield Paragraph(
            "Any of covey's built-in questions about the data, any number of times: summaries, "
            "words and models. A determined analyst can work out one patient's values from the "
            "differences between answers, so this needs a contract.",
            "warning",
        )
    if study.schema:
        beside = " The program can read whatever its `load` does." if main else ""
        yield Paragraph(
            "Built-in questions see only the variables in schema.toml: "
            f"{listed(study.schema['variables'], 1000)}.{beside}"
        )


def _of_plan(study: Study, plan: Plan) -> Iterator[Block]:
    rows = [
        [name, each.type, each.description, _values(each)]
        for name, each in plan.codebook.variables.items()
    ]
    rows += [[view.column, "derived", view.description, view.expression] for view in plan.derived]
    yield Section(
        "The rows",
        [
            Paragraph(
                "At its first visit a site keeps a snapshot of these variables, and it reads "
                "nothing else."
            ),
            Table(["variable", "type", "description", "values"], rows),
            Paragraph("It makes them from its tables by this query:") if plan.sql else None,
            *(Note(line) for line in (plan.sql or "").strip().splitlines()),
            Paragraph(f"Only those are analysed who meet: {'; '.join(plan.where)}.")
            if plan.where
            else None,
        ],
    )
    sent = {name: _sent(plan, name, study.rules.by_site) for name in plan.analyses}
    first, *others = sent.values()
    common = [what for what in first if others and all(what in each for each in others)]
    opening = (
        "A site answers these, with the formulas and settings of its own copy of the plan, and "
        "nothing else. They share their rounds, and most need five rounds. A site answers at most "
        f"{counted(plan.most_rounds, 'round')}, and each question at most as often as is said here."
    )
    for_each = [(what, max(each[what] for each in sent.values())) for what in common]
    yield Section(
        "The analyses",
        [
            Paragraph(opening),
            Table(["what leaves for each of them", _TIMES], for_each) if common else None,
            *(
                _analysis(
                    plan, name, [each for each in sent[name].items() if each[0] not in common]
                )
                for name in plan.analyses
            ),
        ],
    )


def _sent(plan: Plan, name: str, by_site: bool) -> Counter[str]:
    """What leaves for an analysis, in words, and how often at most."""
    times = Counter[str]()
    for asked in plan.asked(name, by_site):
        request: Any = asked.request
        is_total = getattr(request, "release", "total") == "total"
        is_masked = is_total and not getattr(request, "clear", None)
        times[request.sends if is_masked else f"IN THE CLEAR: {request.sends}"] += request.most_asks
    return times


def _analysis(plan: Plan, name: str, sent: list[tuple[str, int]]) -> Section:
    planned = plan.analyses[name]
    entry = [(key, toml(value)) for key, value in planned.entry.items() if key != "title"]
    return Section(
        f"{name}: {planned.title}" if planned.title else name,
        [
            Paragraph(plan.blank(name)[0].in_words()),
            Facts(entry, tiles=False),
            Table(["what leaves for it", _TIMES], sent) if sent else None,
        ],
    )


def _values(definition: Any) -> str:
    parts = [
        ", ".join(definition.levels),
        " to ".join(f"{end:g}" for end in definition.range),
        definition.unit,
    ]
    return " ".join(
        filter(
            None,
            [*parts, "between " + " and ".join(definition.between) if definition.between else ""],
        )
    )


def _what_leaves(study: Study) -> Iterator[Block]:
    rules, count = study.rules, len(study.sites)
    yield Paragraph(
        f"Sums, masked: the coordinator learns their total over at least {rules.quorum} sites."
    )
    if rules.quorum < count:
        yield Paragraph(
            f"The quorum is below all {count} sites. Two totals over cohorts that differ by one "
            "site reveal that site's values.",
            "warning",
        )
    else:
        yield Paragraph(
            "That is all of them: totals that differed by one site would reveal that site."
        )
    columns = "" if study.plan else "The names and types of its data's columns. "
    yield Paragraph(
        f"{columns}A keyed hash that shows only whether its rows have changed, its limit on small "
        "counts, its version of covey, and the kind of any failure."
    )
    if rules.by_site:
        yield Paragraph("Results by site, in the clear.", "warning")
    has_built_ins = rules.questions or study.plan is not None
    for name in rules.clear:
        meaning = CLEAR.get(name) if has_built_ins else None
        yield Paragraph(
            f"In the clear, {name}: {meaning or 'uploads that are not sums'}", "warning"
        )
    if not (rules.by_site or rules.clear):
        yield Paragraph("There are no results by site, and no uploads in the clear.")
    if has_built_ins:
        sites = "" if rules.by_site else f", or on fewer than {FEWEST_SITES} sites"
        yield Paragraph(
            f"covey's results withhold what rests on fewer than {rules.min_rows} people{sites}. "
            "The totals include the names of categories that enough people have. The coordinator's "
            "software learns the totals before it withholds the small ones, and altered software "
            "could choose the numbers that it sends so as to learn more."
        )


def _changes(study: Study, earlier: Study) -> Iterator[Block]:
    yield Paragraph(
        f"It amends the study with the digest {earlier.digest}. Compare that with the one that you "
        "approved."
    )
    lines = [
        *_differences("the party", _parties(earlier), _parties(study), "has a new key"),
        *_differences("the setting", _settings(earlier), _settings(study)),
        *_differences("the file", _code(earlier), _code(study), "has changed"),
    ]
    if study.plan and earlier.plan:
        old, new = dict(earlier.plan.content), dict(study.plan.content)
        for key, what in (
            ("variables", "the variable"),
            ("derived", "the derived variable"),
            ("analyses", "the analysis"),
        ):
            lines += _differences(what, old.pop(key, {}), new.pop(key, {}))
        lines += _differences("the plan's", old, new)
    yield Bullets(lines or ["Nothing but its keys for TLS and the mailbox."])
    for name in sorted(study.sites.keys() ^ earlier.sites.keys()):
        yield Paragraph(
            f"The coordinator may have totals both with and without {name}. Their difference would "
            "show that site's own sums. Unfinished analyses are asked again from their start.",
            "warning",
        )
    if study.settings["restarts"] != earlier.settings["restarts"]:
        yield Paragraph(
            "The analyses may be asked again from their start. If a site's rows have changed, the "
            "difference of the two totals would show that change.",
            "warning",
        )
    if study.plan and earlier.plan and study.plan.content != earlier.plan.content:
        yield Paragraph(
            "Finished analyses are not asked again, unless they differ. Where two analyses differ "
            "by only a few people, the difference of their totals would show those people's "
            "values.",
            "warning",
        )


def _parties(study: Study) -> dict[str, str]:
    return {party.name: party.key for party in (study.coordinator, *study.sites.values())}


def _settings(study: Study) -> dict[str, Any]:
    settings = study.settings
    named = {"address": "url", "last day": "until", "restarts": "restarts"}
    given = {name: settings[key] for name, key in named.items()} | settings["rules"]
    return {name: value for name, value in given.items() if value is not None}


def _code(study: Study) -> dict[str, str]:
    return {name: each for name, each in study.files.items() if name.startswith((PROGRAM, SCHEMA))}


def _differences(
    what: str, old: dict[str, Any], new: dict[str, Any], how: str = ""
) -> Iterator[str]:
    """It shows the values, unless told `how` to say that one differs."""
    for name in {**old, **new}:
        if name not in old or name not in new:
            shown = "" if how else f": {toml(new.get(name, old.get(name)))}"
            yield f"{'Adds' if name in new else 'Removes'} {what} {name}{shown}"
        elif old[name] != new[name]:
            change = how or f"was {toml(old[name])}, and is now {toml(new[name])}"
            yield f"{what.capitalize()} {name} {change}"
