"""What a site's staff read before they approve: a study, and its rehearsal."""

import json
from typing import TYPE_CHECKING, Any

from covey.report.terminal import Terminal

if TYPE_CHECKING:
    from covey.sites import Study

_KINDS = {
    "description": "In the clear: the data's type, and a keyed hash that shows only if it changes",
    "masked scale": "Masked: the largest magnitude in each large tensor",
    "masked": "Masked",
    "clear": "IN THE CLEAR",
}


def show_study(study: "Study", page: Terminal) -> None:
    from covey.sites.built_in import CLEAR

    rules, count, main = study.rules, len(study.sites), study.settings["program"]
    page.say(f"Study {study.path}", "bold")
    page.say(f"Digest: {study.digest}")
    page.say(f"The sites dial {study.url}")
    page.heading("Parties")
    hub, sites = study.coordinator, study.sites.values()
    page.table(
        ("role", "name", "public key"), [("coordinator", *hub), *(("site", *s) for s in sites)]
    )
    page.heading("What a site runs")
    if main:
        page.say(f"The program {main}, with the rights of the site's user. Read all its files.")
    if rules.questions:
        page.say("covey's built-in questions about the data: summaries, words and models.")
    if study.schema:
        names = ", ".join(study.schema["variables"])
        page.say(f"Those questions see only the variables in schema.toml: {names}.")
    page.heading("What leaves a site")
    page.say(
        f"Sums, masked: the coordinator learns their total over at least {rules.quorum} sites."
    )
    if rules.quorum < count:
        page.say(
            f"The quorum is below all {count} sites. Two totals over cohorts that differ by one "
            "site reveal that site's values.",
            "yellow",
        )
    else:
        page.say("That is all of them: totals that differed by one site would reveal that site.")
    page.say("The names and types of its data's columns.")
    if rules.by_site:
        page.say("Results by site, in the clear.", "yellow")
    for name in rules.clear:
        meaning = CLEAR.get(name) if rules.questions else None
        page.say(f"In the clear, {name}: {meaning or 'uploads that are no sums'}", "yellow")
    if not (rules.by_site or rules.clear):
        page.say("Nothing else: no results by site, and no uploads in the clear.")
    if rules.questions:
        page.say(f"The built-in questions withhold what rests on fewer than {rules.min_rows} rows.")
    page.heading("Files")
    page.table(("file", "SHA-256"), study.files.items())


def show_rehearsal(results: list[dict[str, Any]]) -> None:
    page = Terminal()
    page.say("A rehearsal, with no network. Masked values are shown here before their masks.")
    for result in results:
        page.heading(result["name"])
        for upload in result["uploads"]:
            values = json.dumps(upload["values"], ensure_ascii=False)[1:-1]
            more = ", ..." * upload["more"]
            style = "yellow" * (upload["kind"] == "clear")
            page.say(f"{_KINDS[upload['kind']]}: {upload['type']}: {values}{more}", style)
        if result["failed"]:
            page.say(f"It stops: {result['failed']}", "red")
