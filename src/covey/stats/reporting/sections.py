"""The sections of a study's report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from covey.program.report import markup, model_sections
from covey.program.report.markup import Markup, counted, join, note, section, tag
from covey.stats.reporting import figures
from covey.stats.reporting.figures import Line
from covey.stats.results import Analysis, Curves, Fit, Table
from covey.stats.wording import count, interval, p_value

Model = Mapping[str, Any]  # the results of `tabular.train`

_MOST_TERMS, _MOST_SITES = 12, 40
_MEANINGS = {
    "difference": "Above 0, the outcome is higher",
    "odds ratio": "Above 1, the event is more likely",
    "risk ratio": "Above 1, the event is more likely",
    "rate ratio": "Above 1, events are more frequent",
    "hazard ratio": "Above 1, the event comes sooner",
}


def flow_table(analyses: Sequence[Analysis], models: Sequence[Model]) -> Table:
    rows = []
    for each in analyses:
        flow = each["flow"]
        sites = f"{flow['contributing']:,} of {flow['clients']:,}"
        numbers = flow["rows"], flow["rows"] - flow["analysed"], flow["analysed"]
        rows.append([each.title, *map(count, numbers), sites])
    for model in models:
        used, gone = model["rows"]["train"] + model["rows"]["test"], model["rows"]["without_label"]
        numbers = used + gone, gone, used
        rows.append([title_of(model), *map(count, numbers), count(model["settings"]["clients"])])
    return Table(["analysis", "rows", "left out", "analysed", "sites"], rows)


def included(analyses: Sequence[Analysis], models: Sequence[Model]) -> Markup | None:
    reasons = [(each.title, why) for each in analyses for why in each.exclusions()]
    reasons += [
        (title_of(model), f"Left out for a missing outcome: {gone:,}.")
        for model in models
        if (gone := model["rows"]["without_label"])
    ]
    return section(
        "Who was included",
        markup.table(*flow_table(analyses, models)),
        [note(tag("b", title), ". ", why) for title, why in reasons],
    )


def title_of(model: Model) -> str:
    return f"Prediction of {model['label']} ({model['settings']['model']})"


def of_analysis(each: Analysis) -> Markup | None:
    if isinstance(each, Fit):
        content = _regression(each)
    else:
        plot = figures.survival(each) if isinstance(each, Curves) else None
        content = join(plot, tag("div", markup.table(*each.table()), class_=each["kind"]))
    remarks = dict.fromkeys([*each.remarks(), *each["notes"]])
    return section(each.title, content, list(map(note, remarks)))


def _regression(fit: Fit) -> Markup:
    terms = {name: term for name, term in fit["terms"].items() if name != "Intercept"}
    lines = [
        _line(fit, term["title"], term["estimate"], term["se"], p_value(term["p"]))
        for term in (terms or fit["terms"]).values()
    ]
    meaning = (
        f"{_MEANINGS[fit.measure]}. Each estimate is for one unit more, or against the level "
        "named, with the other terms held fixed."
    )
    if any(term["interaction"] for term in terms.values()):
        meaning += " A term that is part of an interaction (\N{MULTIPLICATION SIGN}) applies "
        meaning += "where the other part is 0 or at its reference level."
    return join(_forest(fit, "term", "p", lines), note(meaning) if terms else None)


def _line(fit: Fit, label: str, estimate: float, se: float, more: str) -> Line:
    return Line(label, span := fit.effect(estimate, se), interval(*span), more)


def _forest(fit: Fit, first: str, last: str, lines: list[Line]) -> Markup:
    ratio = fit.measure != "difference"
    return figures.forest([first, f"{fit.measure} (95% CI)", last], lines, float(ratio), ratio)


def between_sites(analyses: Sequence[Analysis], models: Sequence[Model]) -> Markup | None:
    fits = [each for each in analyses if isinstance(each, Fit) and "sites" in each]
    parts = [part for fit in fits for part in _sites_of_fit(fit)]
    if any(fit["random_effects"] for fit in fits):
        parts.append(note("I² is the share of the sites' differences that is beyond chance."))
    parts += [_sites_of_model(model) for model in models if model["client_intervals"]]
    if not parts:
        barred = any(not each["study"]["by_site"] for each in analyses if "study" in each)
        why = (
            "The study allows no results by site."
            if barred
            else "No results by site were asked for."
        )
        parts.append(note(why))
    return section("Differences between sites", parts)


def _sites_of_fit(fit: Fit) -> Iterator[Markup]:
    yield tag("h3", fit.title)
    summaries = fit["random_effects"]
    if summaries:
        yield markup.table(*fit.between_sites())
    yield from map(note, fit.unfitted())
    for name, summary in list(summaries.items())[:_MOST_TERMS]:
        lines = [
            _line(fit, site, *own["terms"][name], count(own["rows"]))  # type: ignore[call-arg]
            for site, own in fit["sites"].items()
            if name in own["terms"] and summary["sites"] <= _MOST_SITES
        ]
        label = f"Random effects, I² {summary['i2']:.0%}"
        lines += [_line(fit, label, summary["estimate"], summary["se"], "")._replace(summary=True)]
        caption = tag("figcaption", tag("b", fit["terms"][name]["title"]))
        yield tag("figure", caption, _forest(fit, "site", "rows", lines), class_="sites")
    if len(summaries) > _MOST_TERMS or any(s["sites"] > _MOST_SITES for s in summaries.values()):
        yield note("There are too many to draw them all. The tables in CSV have the rest.")


def _sites_of_model(model: Model) -> Markup:
    spans = model["intervals"]
    key = next(key for key in ("auc", "accuracy", "rmse") if key in spans)

    def line(name: str, span: list[float], rows: int) -> Line:
        return Line(name, span, model_sections.span(span, model), count(rows))

    lines = [
        line(site, own[key], model["clients"][site]["num_examples"])
        for site, own in model["client_intervals"].items()
        if math.isfinite(own[key][0])
    ]
    lacking = len(model["client_intervals"]) - len(lines)
    whole = line("All sites", spans[key], model["overall"]["num_examples"])._replace(summary=True)
    header = ["site", f"{key if key == 'accuracy' else key.upper()} (95% CI)", "rows"]
    null = 0.5 if key == "auc" else spans[key][0]
    return join(
        tag("h3", title_of(model)),
        figures.forest(header, [*lines[:_MOST_SITES], whole], null, False),
        note(f"With too few rows to tell: {counted(lacking, 'site')}.") if lacking else None,
        note(f"Only the first {_MOST_SITES} are drawn.") if len(lines) > _MOST_SITES else None,
    )


def what_left(analyses: Sequence[Analysis], models: Sequence[Model]) -> Markup | None:
    real = {"study" in each for each in analyses} | {"withheld" in each for each in models}
    sent = {what: masked for each in analyses for what, masked in each["sent"].items()}
    for model in models:
        robust = model["settings"]["aggregator"] in ("median", "trimmed-mean", "krum")
        sent["Sums that describe the model's columns, and that score it"] = True
        if robust or model["scored"] == "left out":
            sent["Each site's own updates of the model, or totals that show them"] = False
        else:
            sent["Updates of the model, in each round"] = True
        if model["clients"]:
            sent["Each site's size, outcomes and scores"] = False
    sent["The names and types of the columns"] = False
    lists = {
        "Only as a total of all sites": [what for what, masked in sent.items() if masked],
        "From each site": [what for what, masked in sent.items() if not masked],
    }
    opening = {
        True: "The rows stayed at the sites. Sums were masked, so that the coordinator could read "
        "only their total. Each site's audit log records what it sent.",
        False: "This was a simulation: one party held all the rows, and nothing was masked or "
        "withheld. The simulated sites sent the following.",
    }
    mixed = "Some of these analyses ran at real sites, with masked sums, and some in simulation."
    return section(
        "What left the sites",
        tag("p", mixed if len(real) > 1 else opening[real.pop()]),
        [[tag("h3", how), tag("ul", [tag("li", x) for x in own])] for how, own in lists.items()],
    )
