"""The result of a regression: its tables, its figures, and its sentences of a report's methods."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.frame import Expression, sides
from covey.report import (
    Axis,
    Band,
    Block,
    Chart,
    Forest,
    ForestRow,
    Heading,
    Line,
    Note,
    Reference,
    Table,
)
from covey.report.wording import NONE, count, counted, interval, listed, number, p_value
from covey.stats.regression.families import FAMILIES
from covey.stats.regression.fitted import Fitted, Spline, Subgroups, Term
from covey.stats.survival.wording import intervals_in_words

_MOST_TERMS, _MOST_SITES = 12, 40
_MEANINGS = {
    "difference": "Above 0, the outcome is higher",
    "odds ratio": "Above 1, the event is more likely",
    "risk ratio": "Above 1, the event is more likely",
    "rate ratio": "Above 1, events are more frequent",
    "hazard ratio": "Above 1, the event comes sooner",
    "subdistribution hazard ratio": "Above 1, the event's cumulative incidence is higher",
}
_ERRORS = {
    True: "robust errors",
    "person": "errors clustered by person",
    "client": "errors clustered by site",
}


@dataclass(kw_only=True)
class Fit(Fitted):
    """A regression, which prints as its table. See `Fitted` for what can be asked of it."""

    def subject(self) -> str:
        return _subject(self)

    def body(self) -> list[Block | None]:
        return _body(self)

    def between_sites(self) -> list[Block]:
        return _between_sites(self)

    def methods(self) -> list[str]:
        return [*_methods(self), *super().methods()]


def _subject(fit: Fitted) -> str:
    if fit.family:
        model = f"{FAMILIES[fit.family].title} {'mixed model' if fit.random else 'regression'}"
        outcome = Expression.of(str(sides(fit.formula)[0]))
        name = fit.labels.get(outcome.label, outcome.name or outcome.label)
        return f"{model[0].upper()}{model[1:]} of {name}"
    model = "Cox regression" if fit.kind == "cox" else "Fine and Gray's regression"
    return f"{model}, {_strata(fit)}"


def _body(fit: Fitted) -> list[Block | None]:
    blocks: list[Block | None] = [_table(fit), *_forest_of_terms(fit), *map(Note, _remarks(fit))]
    if fit.random:
        blocks += _variances(fit)
    blocks += [_spline(fit, spline) for spline in (fit.splines or {}).values()]
    blocks += _tests(fit)
    for by, subgroups in (fit.subgroups or {}).items():
        blocks += _subgroups(fit, by, subgroups)
    return [*blocks, *_sites_in_a_terminal(fit), _sites_for_export(fit)]


def _methods(fit: Fitted) -> list[str]:
    if fit.family:
        model = f"A {FAMILIES[fit.family].title} {'mixed model' if fit.random else 'regression'}"
        method = fit.random.method if fit.random else "maximum likelihood"
        sentence = f"{model} ({fit.formula}) was fitted by {method}"
    else:
        model = "A Cox model" if fit.kind == "cox" else "Fine and Gray's model"
        sentence = (
            f"{model} of the time to the event ({fit.outcome}) on {fit.formula} was fitted with "
        )
        sentence += f"{str(fit.ties).title()}'s method for ties, {_strata(fit)}"
    for role, text in _roles(fit).items():
        sentence += (
            f", weighted by {text}" if role == "Weights" else f", with {role.lower()} {text}"
        )
    sentences = [f"{sentence}, with {_ERRORS[fit.robust]}." if fit.robust else f"{sentence}."]
    sentences += intervals_in_words(fit.grid, fit.rounded)
    if fit.proportional_hazards:
        sentences.append("Proportional hazards were tested by Grambsch and Therneau's score test.")
    if fit.splines:
        sentences.append("Natural cubic splines are shown as curves, each with a joint Wald test.")
    if fit.subgroups:
        sentences.append(
            "Estimates within subgroups are from models with an interaction, which was tested."
        )
    if fit.sites is not None:
        sentences.append(
            "The sites' own estimates were combined by DerSimonian and Laird's random-effects "
            "method, and their heterogeneity is given as I²."
        )
    last = (
        "Regressions used complete cases, and have Wald's 95% confidence intervals and two-sided "
        "p-values, with no adjustment for multiple comparisons."
    )
    uses_t = any(term.df for term in fit.terms.values())
    return [
        *sentences,
        last,
        *(["Where the degrees of freedom are finite, these use t."] if uses_t else []),
    ]


def _between_sites(fit: Fitted) -> list[Block]:
    summaries, sites = fit.random_effects or {}, fit.sites or {}
    blocks: list[Block] = [*_summaries(fit, "page"), *map(Note, _unfitted(fit))]
    for name, summary in list(summaries.items())[:_MOST_TERMS]:
        rows = [
            _row(site, fit.effect(*own.terms[name]), count(own.rows or math.nan))
            for site, own in sites.items()
            if name in own.terms and summary.sites <= _MOST_SITES
        ]
        effect = fit.effect(summary.estimate, summary.se, summary.sites - 1)
        rows.append(_row(f"Random effects, I² {summary.i2:.0%}", effect, "", summary=True))
        blocks.append(_forest(fit, "site", "rows", rows, fit.terms[name].title))
    if len(summaries) > _MOST_TERMS or any(each.sites > _MOST_SITES for each in summaries.values()):
        blocks.append(Note("There are too many to draw them all. The tables in CSV have the rest."))
    return blocks


def _strata(fit: Fitted) -> str:
    strata = [*(["site"] if fit.stratify else []), *([fit.label(fit.strata)] if fit.strata else [])]
    return f"stratified by {' and '.join(strata)}" if strata else "not stratified"


def _roles(fit: Fitted) -> dict[str, str]:
    roles = {
        "Entry": fit.entry,
        "Censoring by": fit.censoring,
        "Offset": fit.offset,
        "Weights": fit.weights,
        "Frequencies": fit.freq_weights,
    }
    return {role: text for role, text in roles.items() if text}


def _effect(fit: Fitted, term: Term) -> tuple[float, ...]:
    return fit.effect(term.estimate, term.se, term.df)


def _record(fit: Fitted, estimate: float, se: float, df: float | None = None) -> dict[str, Any]:
    names = fit.measure.replace(" ", "_"), "low", "high"
    return {
        "estimate": estimate,
        "se": se,
        **dict(zip(names, fit.effect(estimate, se, df), strict=True)),
    }


def _table(fit: Fitted) -> Table:
    rows, records = [], []
    for name, term in fit.terms.items():
        se = NONE if math.isnan(term.se) else f"{term.se:.6g}"
        rows.append(
            [name, f"{term.estimate:.6g}", se, interval(*_effect(fit, term)), p_value(term.p)]
        )
        records.append({"term": name, **_record(fit, term.estimate, term.se, term.df), "p": term.p})
    header = ["term", "estimate", "std. error", f"{fit.measure} (95% CI)", "p"]
    return Table(header, rows, records=records, only="terminal")


def _row(label: str, effect: tuple[float, ...], more: str, summary: bool = False) -> ForestRow:
    estimate, low, high = effect
    return ForestRow(label, estimate, low, high, [interval(estimate, low, high), more], summary)


def _forest(fit: Fitted, first: str, last: str, rows: list[ForestRow], title: str = "") -> Forest:
    is_ratio = fit.measure != "difference"
    header = [first, f"{fit.measure} (95% CI)", last]
    return Forest(header, rows, null=float(is_ratio), log=is_ratio, title=title)


def _forest_of_terms(fit: Fitted) -> list[Block]:
    """A spline's coefficients mean nothing by themselves, and its curve is shown instead."""
    hidden = ("Intercept", *(f"{label}[" for label in fit.splines or ()))
    terms = [term for name, term in fit.terms.items() if ":" in name or not name.startswith(hidden)]
    if not terms and fit.splines:
        return []
    rows = [
        _row(term.title, _effect(fit, term), p_value(term.p))
        for term in terms or fit.terms.values()
    ]
    meaning = (
        f"{_MEANINGS[fit.measure]}. Each estimate is for one unit more, or against the level "
        "named, with the other terms held fixed."
    )
    if any(term.interaction for term in terms):
        meaning += (
            " A term that is part of an interaction (\N{MULTIPLICATION SIGN}) applies where the "
            "other part is 0 or at its reference level."
        )
    return [_forest(fit, "term", "p", rows), *([Note(meaning, only="page")] if terms else [])]


def _remarks(fit: Fitted) -> list[str]:
    sentences = [f"Model: {fit.formula}.", f"Outcome: {fit.outcome}."]
    if fit.events is not None:
        sentences[1] = f"Event: {fit.outcome}, in {counted(fit.events, 'row')}."
    if fit.competing_events is not None:
        sentences.append(f"Competing events: {count(fit.competing_events)}.")
    if fit.person_time is not None:
        sentences.append(f"Time at risk, in {fit.label(str(fit.time))}: {number(fit.person_time)}.")
    sentences += [f"{role}: {text}." for role, text in _roles(fit).items()]
    if fit.robust:
        sentences.append(f"{_ERRORS[fit.robust].capitalize()}.")
    if fit.dispersion is not None:
        sentences.append(f"Pearson's dispersion: {fit.dispersion:.3g}.")
    if fit.theta is not None:
        sentences.append(f"Theta: {fit.theta:.4g}.")
    return [" ".join(sentences), *intervals_in_words(fit.grid, fit.rounded)]


def _variances(fit: Fitted) -> list[Block]:
    random = fit.random
    assert random
    rows: list[list[Any]] = [
        [name, sd, ", ".join(f"{each:.2f}" for each in random.correlation[at][:at])]
        for at, (name, sd) in enumerate(zip(random.terms, random.sd, strict=True))
    ]
    if random.residual is not None:
        rows.append(["residual", random.residual, ""])
    caption = f"Random terms, in {random.groups:,} groups of {fit.label(random.group)}"
    header = ["term", "standard deviation", "correlation"]
    return [Table(header, rows, name="random-terms", caption=caption)]


def _spline(fit: Fitted, spline: Spline) -> Chart:
    estimate, low, high = np.array(
        [fit.effect(*pair) for pair in zip(spline.estimate, spline.se, strict=True)]
    ).T
    is_ratio = fit.measure != "difference"
    layers = [Band(spline.x, low, high), Line(spline.x, estimate), Reference(y=float(is_ratio))]
    y = Axis(fit.measure, scale="log" if is_ratio else "linear")
    note = f"Against {number(spline.reference)}, with its 95% interval."
    return Chart(spline.title, layers, Axis(spline.title), y, note=note)  # type: ignore[arg-type]


def _tests(fit: Fitted) -> Iterator[Block]:
    for name, caption, tests in (
        ("joint-tests", "Joint tests", fit.tests),
        ("proportional-hazards", "Tests of proportional hazards", fit.proportional_hazards),
    ):
        if tests:
            rows = [
                [fit.label(term), test.statistic, test.df, p_value(test.p)]
                for term, test in tests.items()
            ]
            records = [{"term": term, **vars(test)} for term, test in tests.items()]
            statistic = "F" if any(test.df_residual for test in tests.values()) else "chi-squared"
            yield Table(
                ["term", statistic, "df", "p"], rows, name=name, caption=caption, records=records
            )


def _subgroups(fit: Fitted, by: str, subgroups: Subgroups) -> Iterator[Block]:
    named = [(level, term) for level, terms in subgroups.levels.items() for term in terms.values()]
    rows = [
        _row(f"{level}; {term.title}", _effect(fit, term), p_value(term.p)) for level, term in named
    ]
    records = [
        {
            "subgroup": level,
            "term": term.title,
            **_record(fit, term.estimate, term.se, term.df),
            "p": term.p,
        }
        for level, term in named
    ]
    forest = _forest(fit, "subgroup", "p", rows, f"Within subgroups of {fit.label(by)}")
    yield Heading(forest.title, only="terminal")
    yield Table(
        forest.header, forest.table().rows, name=f"by-{by}", records=records, only="terminal"
    )
    yield forest
    yield Note(f"Interaction: {subgroups.interaction}.")


def _summaries(fit: Fitted, only: Any) -> list[Block]:
    summaries = fit.random_effects or {}
    rows = [
        [
            fit.terms[name].title,
            str(summary.sites),
            interval(*fit.effect(summary.estimate, summary.se, summary.sites - 1)),
            f"{summary.i2:.0%}",
            p_value(summary.p),
        ]
        for name, summary in summaries.items()
    ]
    header = ["term", "sites", f"random-effects {fit.measure} (95% CI)", "I²", "p of Q"]
    note = "I² is the share of the sites' differences that is beyond chance."
    if any(summary.one_step for summary in summaries.values()):
        note += (
            " So that sites without estimates count too, the summary is of estimates after one "
            "step."
        )
    return [Table(header, rows, only=only), Note(note, only=only)] if rows else []


def _unfitted(fit: Fitted) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, site in (fit.sites or {}).items():
        if site.reason:
            by_reason.setdefault(site.reason, []).append(name)
    return [
        f"No estimates from {listed(names, 20)}: {reason}." for reason, names in by_reason.items()
    ]


def _sites_in_a_terminal(fit: Fitted) -> list[Block]:
    if fit.sites is None:
        return []
    names = [name for name in fit.terms if any(name in site.terms for site in fit.sites.values())]
    rows = [
        [
            site,
            own.rows,
            *(interval(*fit.effect(*own.terms[n])) if n in own.terms else NONE for n in names),
        ]
        for site, own in fit.sites.items()
        if own.terms
    ]
    return [
        Heading(f"Each site's {fit.measure} (95% CI)", only="terminal"),
        *([Table(["site", "rows", *names], rows, only="terminal")] if rows else []),
        *_summaries(fit, "terminal"),
        *(Note(line, only="terminal") for line in _unfitted(fit)),
    ]


def _sites_for_export(fit: Fitted) -> Table | None:
    records = [
        {"term": name, "site": site, "rows": own.rows, **_record(fit, *pair)}
        for site, own in (fit.sites or {}).items()
        for name, pair in own.terms.items()
    ]
    for name, summary in (fit.random_effects or {}).items():
        effect = _record(fit, summary.estimate, summary.se, summary.sites - 1)
        records.append({"term": name, "site": "(random effects)", **effect, **vars(summary)})
    return Table([], [], name="by-site", records=records, only="csv") if records else None
