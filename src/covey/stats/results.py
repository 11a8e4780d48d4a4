"""The results. Each is the dict that `--json` prints and `out=` stores, and prints as a table."""

import abc
import hashlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from scipy import special

from covey import report
from covey.core.checks import check_number
from covey.core.errors import InputError
from covey.formats import PathLike, files, records
from covey.report import sheets
from covey.report.terminal import Terminal
from covey.report.wording import NONE, WITHHELD, count, counted, interval, p_value, rounded, share
from covey.tabular.results import Result

Row = dict[str, Any]
Z = float(special.ndtri(0.975))
FORMAT, VERSION = "covey statistics", 1


class Table(NamedTuple):
    """As a reader sees it."""

    header: list[str]
    rows: list[list[str]]


class Analysis(Result, dict[str, Any]):
    @classmethod
    def of(cls, asked: Row, found: Row, out: PathLike | None, also: object = None) -> Self:
        """Its `name` follows from what was `asked`, so that asking again replaces the file."""
        question = records.to_json(records.plain([asked, found.get("robust"), also]))
        about = f"{asked['kind']} {asked.get('formula', asked.get('by', ''))}"
        words = "-".join(re.findall(r"[a-z0-9]+", about.lower()))[:40].rstrip("-")
        name = f"{words}-{hashlib.sha256(question.encode()).hexdigest()[:6]}"
        result = cls(  # type: ignore[abstract]
            records.plain({"format": FORMAT, "version": VERSION, "name": name} | asked | found)
        )
        if out is not None:
            Path(out).mkdir(parents=True, exist_ok=True)
            files.write(Path(out, f"{name}.json"), records.to_json(dict(result)).encode())
        return result

    @property
    @abc.abstractmethod
    def title(self) -> str: ...

    @abc.abstractmethod
    def table(self) -> Table: ...

    @abc.abstractmethod
    def remarks(self) -> list[str]:
        """What a reader of the table must know."""

    def label(self, column: str) -> str:
        """As the schema describes it, if there is one."""
        return self["labels"].get(column, column)

    def exclusions(self) -> list[str]:
        gaps = ", ".join(f"{name}: {n:,}" for name, n in self["flow"]["missing"].items())
        return [
            f"Left out for {why}: {rows:,}{f' ({gaps})' * ('missing' in why)}."
            for why, rows in self["flow"]["left_out"].items()
        ]

    def sheets(self) -> dict[str, list[Row]]:
        """The tables to export, by the end of their files' names."""
        return {"": list(map(dict, self._records()))}

    def to_csv(self, path: PathLike) -> None:
        """Writes the main table."""
        sheets.write(Path(path), report.Table([], [], records=self.sheets()[""]))

    def show(self, page: Terminal) -> None:
        flow = self["flow"]
        page.say(self.title, "bold")
        rows, clients = counted(flow["rows"], "row"), counted(flow["contributing"], "client")
        page.say(f"{flow['analysed']:,} of {rows}, at {clients}.")
        for line in self.exclusions():
            page.say(line)
        page.say()
        page.table(*self.table())
        page.say()
        for remark in self.remarks():
            page.say(remark)

    def _grid(self) -> str:
        grid = self["grid"]
        if len(grid) > 2 and all(math.isclose(t, n * grid[0]) for n, t in enumerate(grid, 1)):
            return f"a grid in steps of {grid[0]:g}, up to {grid[-1]:g}"
        listed = [f"{time:g}" for time in grid]
        listed = listed if len(grid) <= 16 else [*listed[:3], "...", listed[-1]]
        return f"a grid of {len(grid):,} times ({', '.join(listed)})"

    def _on_grid(self) -> list[str]:
        if not self.get("grid"):
            return []
        return [
            f"Times are rounded up to {self._grid()}, where follow-up ends. The results can differ "
            "from those for exact times."
        ]


class Fit(Analysis):
    """A regression. `params`, `bse`, `tvalues` and `pvalues` are dicts by term, as statsmodels
    names them. Tests and intervals are Wald's, from the normal distribution."""

    @property
    def params(self) -> dict[str, float]:
        return {name: term["estimate"] for name, term in self["terms"].items()}

    @property
    def bse(self) -> dict[str, float]:
        return {name: term["se"] for name, term in self["terms"].items()}

    @property
    def tvalues(self) -> dict[str, float]:
        return {name: term["z"] for name, term in self["terms"].items()}

    @property
    def pvalues(self) -> dict[str, float]:
        return {name: term["p"] for name, term in self["terms"].items()}

    @property
    def nobs(self) -> int:
        return self["nobs"]

    def conf_int(self, alpha: float = 0.05) -> dict[str, tuple[float, float]]:
        z = -float(special.ndtri(check_number("alpha", alpha, "(0, 1)") / 2))
        errors = self.bse
        return {n: (b - z * errors[n], b + z * errors[n]) for n, b in self.params.items()}

    @property
    def strata(self) -> list[str]:
        return ["site"] * self.get("stratify", False) + [self.get("strata", "")] * (
            "strata" in self
        )

    @property
    def measure(self) -> str:
        """What the coefficients mean to a reader. A ratio is the exponential of one."""
        if self.get("family") == "poisson":
            return "risk ratio" if "events" in self and "offset" not in self else "rate ratio"
        return {"gaussian": "difference", "binomial": "odds ratio"}.get(
            self.get("family", ""), "hazard ratio"
        )

    @property
    def title(self) -> str:
        kinds = {"gaussian": "Linear", "binomial": "Logistic", "poisson": "Poisson"}
        if "family" in self:
            return f"{kinds[self['family']]} regression: {self['formula']}"
        how = f"stratified by {' and '.join(self.strata)}" if self.strata else "not stratified"
        return f"Cox regression, {how}: {self['formula']}"

    def effect(self, estimate: float, se: float) -> tuple[float, ...]:
        """On the scale of the `measure`, with its 95% interval."""
        ends = estimate, estimate - Z * se, estimate + Z * se
        return (
            ends
            if self.measure == "difference"
            else tuple(math.exp(x) if x < 709 else math.inf for x in ends)
        )

    def table(self) -> Table:
        p = self.pvalues
        rows = [
            [name, f"{b:.6g}", f"{se:.6g}", interval(*self.effect(b, se)), p_value(p[name])]
            for (name, b), se in zip(self.params.items(), self.bse.values(), strict=True)
        ]
        return Table(["term", "estimate", "std. error", f"{self.measure} (95% CI)", "p"], rows)

    def between_sites(self) -> Table:
        rows = [
            [
                self["terms"][name]["title"],
                str(own["sites"]),
                interval(*self.effect(own["estimate"], own["se"])),
                f"{own['i2']:.0%}",
                p_value(own["p"]),
            ]
            for name, own in self.get("random_effects", {}).items()
        ]
        header = ["term", "sites", f"random-effects {self.measure} (95% CI)", "I²", "p of Q"]
        return Table(header, rows)

    def unfitted(self) -> list[str]:
        """Which sites have no estimates, and why."""
        reasons: dict[str, list[str]] = {}
        for site, own in self.get("sites", {}).items():
            if "reason" in own:
                reasons.setdefault(own["reason"], []).append(site)
        return [
            f"No estimates from {', '.join(sites[:20])}{' and others' * (len(sites) > 20)}: {why}."
            for why, sites in reasons.items()
        ]

    def remarks(self) -> list[str]:
        found = [f"Outcome: {self['outcome']}."]
        if "events" in self:
            found = [f"Event: {self['outcome']}, in {counted(self['events'], 'row')}."]
        roles = {"offset": "Offset", "weights": "Weights", "freq_weights": "Frequencies"}
        found += [f"{text}: {self[role]}." for role, text in roles.items() if role in self]
        if self["robust"]:
            found.append(f"Robust errors{', clustered by site' * (self['robust'] == 'client')}.")
        if self["robust"] == "client" and self["flow"]["contributing"] < 30:
            found.append("With so few sites, clustered errors tend to be too small.")
        found = [" ".join(found), *self._on_grid()]
        if "grid" in self and (least := self.get("study", {}).get("min_rows", 0)) > 1:
            found.append(f"Fewer than {least} events or censored rows are joined with neighbours.")
        return found

    def show(self, page: Terminal) -> None:
        super().show(page)
        if "sites" in self:
            page.heading(f"Each site's {self.measure} (95% CI)")
            names = list(self["random_effects"])
            page.table(
                ["site", "rows", *names],
                (
                    [
                        site,
                        own["rows"],
                        *(
                            interval(*self.effect(*own["terms"][n])) if n in own["terms"] else NONE
                            for n in names
                        ),
                    ]
                    for site, own in self["sites"].items()
                    if own["terms"]
                ),
            )
            page.say()
            page.table(*self.between_sites())
            for remark in self.unfitted():
                page.say(remark)

    def sheets(self) -> dict[str, list[Row]]:
        each = [
            {"term": name, "site": site, "rows": own["rows"], **self._record(*found)}
            for site, own in self.get("sites", {}).items()
            for name, found in own["terms"].items()
        ]
        for name, own in self.get("random_effects", {}).items():
            first = {"term": name, "site": "(random effects)"}
            each.append(first | self._record(own["estimate"], own["se"]) | own)
        return super().sheets() | ({"-by-site": each} if each else {})

    def _record(self, estimate: float, se: float) -> Row:
        names = (self.measure.replace(" ", "_"), "low", "high")
        return {
            "estimate": estimate,
            "se": se,
            **dict(zip(names, self.effect(estimate, se), strict=True)),
        }

    def _records(self) -> Iterator[Row]:
        for name, p in self.pvalues.items():
            term = self["terms"][name]
            yield {"term": name, **self._record(term["estimate"], term["se"]), "p": p}


class Curves(Analysis):
    """`groups` has each curve as lists, and its `median` with that one's 95% interval. In pandas, a
    row for each point."""

    @property
    def title(self) -> str:
        return "Survival" + (f" by {self['by']}" if "by" in self else "")

    def table(self) -> Table:
        rows = []
        for name, own in self["groups"].items():
            # At sites a curve's tail is withheld, and the median may lie there.
            cut = self.get("study", {}).get("min_rows", 0) > 1
            beyond = f"over {own['end']:.6g}" if cut else "not reached"
            median, low, high = (beyond if math.isnan(x) else f"{x:.6g}" for x in own["median"])
            text = WITHHELD if math.isnan(own["events"]) else f"{median} ({low} to {high})"
            rows.append([str(name), count(own["rows"]), count(own["events"]), text])
        return Table(
            [
                self.get("by", "group"),
                "rows",
                "events",
                f"{self.label(self['time'])}, median (95% CI)",
            ],
            rows,
        )

    def remarks(self) -> list[str]:
        found = [f"Event: {self['outcome']}."]
        if test := self.get("log_rank"):
            p = p_value(test["p"])
            found.append(
                f"Log-rank test: chi-squared {test['statistic']:.2f} on {test['df']} df, "
                f"p {'< ' + p[1:] if p[0] == '<' else '= ' + p}."
            )
        found += self._on_grid()
        if (least := self.get("study", {}).get("min_rows", 0)) > 1:
            found.append(
                f"Each point of a curve rests on at least {least} more events, so a median may lie "
                f"between two. {WITHHELD} is a smaller count, which is withheld."
            )
        return found

    def sheets(self) -> dict[str, list[Row]]:
        ends = ("median", "low", "high")
        medians = [
            {
                "group": name,
                "rows": own["rows"],
                "events": own["events"],
                **dict(zip(ends, own["median"], strict=True)),
            }
            for name, own in self["groups"].items()
        ]
        return super().sheets() | {"-medians": medians}

    def _records(self) -> Iterator[Row]:
        keys = ("time", "at_risk", "died", "survival", "se", "low", "high")
        names = [key.replace("died", "events") for key in keys]
        for name, own in self["groups"].items():
            for point in zip(*(own[key] for key in keys), strict=True):
                yield {"group": name, **dict(zip(names, point, strict=True))}


class TableOne(Analysis):
    """`variables` has each column's numbers as lists: for all rows, then for each of the `groups`.
    In pandas, the table as it is printed."""

    @property
    def title(self) -> str:
        return "The cohort" + (f", by {self['by']}" if "by" in self else "")

    def table(self) -> Table:
        names = ["all", *(f"{self['by']}: {group}" for group in self["groups"])]
        compared = len(names) > 2
        rows = [["rows", *map(count, self["sizes"])]]
        for column, own in self["variables"].items():
            name = self.label(column)
            smd, p = own.get("smd", math.nan), p_value(own.get("p", math.nan))
            tests = [
                NONE if math.isnan(smd) else f"{smd:.2f}",
                p + "†" * own.get("sparse", False),
            ] * compared
            if "counts" in own:
                rows.append([f"{name}, n (%)", *[""] * len(names), *tests])
                known = [
                    size - gone for size, gone in zip(self["sizes"], own["missing"], strict=True)
                ]
                for level, counts in own["counts"].items():
                    rows.append([f"  {level}", *map(share, counts, known)])
            else:
                spread = own["sd"][0]
                means = (
                    f"{rounded(m, spread)} ({rounded(s, spread)})"
                    for m, s in zip(own["mean"], own["sd"], strict=True)
                )
                rows.append([f"{name}, mean (SD)", *means, *tests])
                ranks = ([rounded(x, spread) for x in three] for three in own["quartiles"])
                rows.append(["  median (quartiles)", *(f"{b} ({a} to {c})" for a, b, c in ranks)])
            if own["missing"][0]:
                rows.append(["  missing", *map(count, own["missing"])])
        header = ["variable", *names, *["SMD", "p"] * compared]
        return Table(header, [row + [""] * (len(header) - len(row)) for row in rows])

    def remarks(self) -> list[str]:
        found = ["Percentages are of the rows that have a value."]
        if len(self["groups"]) > 1:
            found.append(
                "SMD is the standardised mean difference. p is from Welch's test of means, or "
                "Pearson's chi-squared test of counts."
            )
        if any(own.get("sparse") for own in self["variables"].values()):
            found.append("† An expected count is below 5, so this p is rough.")
        if (least := self.get("study", {}).get("min_rows", 0)) > 1:
            found.append(
                f"{WITHHELD} is withheld: it rests on fewer than {least} rows, or subtraction "
                f"would give such a count. {NONE} cannot be given, or rests on too few rows."
            )
        return found + [note for note in self["notes"] if note.startswith("The table leaves")]

    def _records(self) -> Iterator[Row]:
        header, rows = self.table()
        return (dict(zip(header, row, strict=True)) for row in rows)


KINDS: dict[str, Any] = {"table-one": TableOne, "kaplan-meier": Curves, "glm": Fit, "cox": Fit}


def stored(folder: Path) -> list[Analysis]:
    """The results in a folder, oldest first. Other files are passed over."""
    found = []
    for path in sorted(folder.glob("*.json"), key=lambda path: (path.stat().st_mtime_ns, path)):
        if FORMAT.encode() not in (text := path.read_bytes())[:60]:
            continue
        try:
            content = records.from_json(text)
            if content["version"] <= VERSION:
                found.append(KINDS[content["kind"]](content | {"name": path.stem}))
                repr(found[-1])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged. Repeat its analysis, or delete it.") from None
        if content["version"] > VERSION:
            raise InputError(f"{path} has version {content['version']}. Upgrade covey.")
    return found
