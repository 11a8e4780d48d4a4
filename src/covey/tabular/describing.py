"""What a table holds: its clients, the statistics of its columns, and its commonest words."""

import itertools
import math
import os
import statistics
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from covey import analytics, frame, queries
from covey.core.checks import check_integer
from covey.core.errors import InputError, Refusal, option
from covey.data import MissingCodes, label_skew
from covey.frame import Analysis, Cohort, Columns, FileOptions, People, Rules, with_keywords
from covey.queries import Request, together
from covey.tabular import comparing, drafting
from covey.tabular.inputs import counting, features, profile
from covey.tabular.inputs.counting import Counts
from covey.tabular.inputs.features import LeftOut
from covey.tabular.inputs.label import Amount, Classes, Label, choose
from covey.tabular.inputs.preprocessing import Json, tagged
from covey.tabular.inputs.profile import Profile
from covey.tabular.options import Budget, Target, Task
from covey.tabular.results import Inspection, Statistics, WordCounts, withheld

_COMMONEST = 10
_VOTES = 10  # words for each client: more of them reach rarer words, but need more noise


@with_keywords
def inspect(
    data: frame.Data,
    *,
    client: str | None = None,
    label: str | None = None,
    draft: str | os.PathLike[str] | None = None,
    target: Target,
    form: FileOptions,
    columns: Columns,
    people: People,
    rules: Rules,
) -> Inspection:
    """The clients, their sizes, the columns and where the clients disagree on them; with a `label`,
    how that differs by client. `draft` is a new file, which gets a schema of these columns."""
    if draft is not None:
        drafting.check_new(draft)
    analysis = Inspect(label=label, **vars(target))
    return queries.run(
        analysis.run(_read(analysis, data, client, form, columns, people, rules), draft)
    )


@with_keywords
def stats(
    data: frame.Data,
    *,
    client: str | None = None,
    by: str | None = None,
    form: FileOptions,
    columns: Columns,
    people: People,
    rules: Rules,
) -> Statistics:
    """Each column's counts, mean, quartiles or commonest values, perhaps for each value of `by`."""
    analysis = Stats(by=by)
    return queries.run(analysis.run(_read(analysis, data, client, form, columns, people, rules)))


@with_keywords
def top_words(
    data: frame.Data,
    *,
    text: str,
    client: str | None = None,
    k: int = 30,
    budget: Budget,
    form: FileOptions,
    people: People,
    rules: Rules,
) -> WordCounts:
    """The `k` commonest words in the column `text`: exact, or private with an `epsilon`."""
    analysis = TopWords(text=text, k=k, **vars(budget))
    if frame.is_remote(data):
        analysis.check_at_sites()
    columns = Columns(select=[text], categorical=[text])
    return queries.run(analysis.run(_read(analysis, data, client, form, columns, people, rules)))


@dataclass(frozen=True)
class Inspect(Analysis[Inspection]):
    """`tabular.inspect` as a value."""

    method = "inspect"
    _: KW_ONLY
    label: str | None = None
    task: Task | None = None
    one_vs_rest: str | None = None

    def __post_init__(self) -> None:
        if self.label is None and self.target != Target():
            given = f"{option('task')} and {option('one_vs_rest')}"
            raise InputError(f"{given} describe the label. Name it with {option('label')}.")

    @property
    def target(self) -> Target:
        return Target(self.task, self.one_vs_rest)

    def needs(self) -> list[str]:
        return [frame.quoted(self.label)] if self.label else []

    def in_words(self) -> str:
        label = f", and the distribution of {self.label}" if self.label else ""
        return f"A summary of each variable, the ways in which sites differ in them{label}."

    def requests(self, cohort: Cohort) -> list[Request]:
        name = profile.column_named(cohort, self.label) if self.label else ""
        names = profile.columns_in(cohort, also=name)
        asked = [*cohort.requests(), *profile.requests(cohort, names)]
        asked += comparing.requests(cohort, names)
        if name:
            asked += [*profile.label_requests(name), counting.LabelCounts(outcome=name)]
        if self.one_vs_rest is not None:
            asked.append(comparing.spellings_query(name, self.one_vs_rest))
        if cohort.policy.by_site:
            asked.append(counting.ClientSizes(outcome=name))
        return asked

    async def run(self, cohort: Cohort, draft: str | os.PathLike[str] | None = None) -> Inspection:
        name = profile.column_named(cohort, self.label) if self.label else None
        names = profile.columns_in(cohort, also=name)
        steps = await cohort.steps()
        _, rows, profiles = (await profile.of_groups(cohort, names, None, exact=True))[None]
        uses = await features.uses(cohort, [each for each in profiles if each.name != name])
        left_out = {column: use for column, use in uses.items() if isinstance(use, LeftOut)}
        columns = {each.name: _column(each) for each in profiles}
        for column, why in left_out.items():
            columns[column]["left_out"] = why.reason
        unique = {column for column, why in left_out.items() if why.holds != "other"}
        compared = [each for each in profiles if each.withheld or each.name not in unique]
        disagreements, (values, label) = await together(
            comparing.disagreements(cohort, names, compared), self._label(cohort, name)
        )
        if draft is not None:
            codes = MissingCodes.parse(cohort.columns.missing or ())
            missing = {n: [c for c in codes.of(n, names) if "=" not in c] for n in names}
            classes = {label.name: values} if isinstance(label, Classes) else {}
            drafting.write(draft, profiles, classes, left_out, disagreements, missing)
        if isinstance(label, Classes) and label.rest:
            await comparing.check_one_vs_rest(cohort, label)
        counts = None
        if label is not None:
            counts = await counting.count(cohort.clients, {"outcome": name, "label": tagged(label)})
        clients = await counting.by_client(cohort.clients, rows, counts)
        for each in clients.values():
            each.pop("examples", None)
        about_label = None if counts is None else _about_label(counts, clients.values())
        return Inspection(
            rows=rows,
            sizes=_sizes(clients),
            clients=clients,
            columns=columns,
            disagreements=disagreements,
            label=about_label,
            steps=steps or None,
            withheld=withheld(cohort.policy),
        )

    async def _label(self, cohort: Cohort, name: str | None) -> tuple[Profile | None, Label | None]:
        if name is None:
            return None, None
        values, variable = await profile.of_label(cohort, name), cohort.variables[name]
        levels = variable.levels if variable.from_schema else ()
        return values, choose(values, self.target, levels, cohort.policy.is_open)


@dataclass(frozen=True)
class Stats(Analysis[Statistics]):
    """`tabular.stats` as a value."""

    method = "stats"
    _: KW_ONLY
    by: str | None = None

    def needs(self) -> list[str]:
        return [frame.quoted(self.by)] if self.by else []

    def in_words(self) -> str:
        by = f", by {self.by}" if self.by else ""
        return (
            f"Each variable's counts, mean, quartiles and histogram, or its commonest values{by}."
        )

    def requests(self, cohort: Cohort) -> list[Request]:
        by = profile.column_named(cohort, self.by) if self.by else None
        described = profile.requests(cohort, profile.columns_in(cohort, by), by)
        return [*cohort.requests(), *described]

    async def run(self, cohort: Cohort) -> Statistics:
        by = profile.column_named(cohort, self.by) if self.by else None
        steps = await cohort.steps()
        described = await profile.of_groups(cohort, profile.columns_in(cohort, by), by, exact=True)
        groups: dict[Any, Json] = {
            name: {"clients": clients, "rows": rows, "columns": {p.name: _column(p) for p in each}}
            for name, (clients, rows, each) in described.items()
        }
        content = groups[None] if by is None else {"by": by, "groups": groups}
        lacking = withheld(cohort.policy, by_client=False)
        return Statistics(**content, steps=steps or None, withheld=lacking)


@dataclass(frozen=True)
class TopWords(Analysis[WordCounts]):
    """`tabular.top_words` as a value. Its result is a list, as its JSON is."""

    method = "top_words"
    _: KW_ONLY
    text: str
    k: int = 30
    epsilon: float | None = None
    delta: float | None = None

    def __post_init__(self) -> None:
        check_integer("The number of words, k,", self.k, least=1)
        Budget(self.epsilon, self.delta)

    def needs(self) -> list[str]:
        return [frame.quoted(self.text)]

    def in_words(self) -> str:
        return f"The {self.k} commonest words in {self.text}, with their counts."

    def check_at_sites(self) -> None:
        if self.epsilon is not None:
            raise Refusal(
                f"{option('epsilon')} hides whole clients, and shows a word only if about a "
                "hundred have it. Leave it out: sites withhold their rare words anyway."
            )

    def requests(self, cohort: Cohort) -> list[Request]:
        self.check_at_sites()
        column = profile.column_named(cohort, self.text)
        return [*cohort.requests(), *analytics.word_requests(column)]

    async def run(self, cohort: Cohort) -> WordCounts:
        clients, column = cohort.clients, profile.column_named(cohort, self.text)
        await cohort.steps()
        if not cohort.policy.is_open:
            self.check_at_sites()
            return WordCounts(await analytics.commonest_words(clients, self.k, column))
        if self.epsilon is None or self.delta is None:
            return WordCounts(analytics.top_k_words(clients, self.k, column=column))
        privacy = analytics.Privacy(epsilon=self.epsilon, delta=self.delta, per_client=_VOTES)
        hitters = analytics.private_heavy_hitters(clients, self.k, privacy=privacy, column=column)
        words = WordCounts(hitters.words)
        words.guarantee = (
            f"epsilon {self.epsilon:g} at delta {self.delta:g}, for each client, each time this "
            f"is run. A count is the number of clients that have the word among their {_VOTES} "
            f"commonest, with noise of deviation {hitters.stddev:.3g}. Only words above "
            f"{hitters.threshold:.0f} are shown. Messages about the file are not covered."
        )
        return words


def _read(analysis: Analysis[Any], data: frame.Data, client: str | None, *groups: Any) -> Cohort:
    analysis.require_allowed(data)
    options = {name: value for group in groups for name, value in vars(group).items()}
    return frame.read(data, client=client, needs=analysis.needs(), **options)


def _column(column: Profile) -> Json:
    if column.kind not in ("numbers", "text"):
        return {"kind": column.kind}
    counts = (None, None) if column.is_hidden else (column.count, column.missing)
    about: Json = {"kind": column.kind, "count": counts[0], "missing": counts[1]}
    if column.numbers is not None:
        deviation, count = math.sqrt(column.numbers.variance), column.count
        of_sample = deviation * math.sqrt(count / (count - 1)) if count > 1 else math.nan
        about |= {"mean": column.numbers.mean, "sd": of_sample, "deviation": deviation}
        copied = ("sum", "min", "quartiles", "max", "histogram", "edges")
        return about | {name: getattr(column.numbers, name) for name in copied}
    counted = (pair for pair in column.categories.items() if pair[0] not in column.uncounted)
    commonest = dict(itertools.islice(counted, _COMMONEST))
    if column.withheld or column.is_hidden:
        return about | {
            "distinct": None,
            "commonest": commonest,
            "withheld": column.withheld or None,
        }
    return about | {"distinct": column.distinct, "commonest": commonest}


def _sizes(clients: dict[str, Json]) -> Json | None:
    sizes = [each["rows"] for each in clients.values() if "rows" in each]
    if len(sizes) < len(clients):
        return None
    return {"min": min(sizes), "median": statistics.median(sizes), "max": max(sizes)}


def _about_label(counts: Counts, clients: Iterable[Json]) -> Json:
    """It adds to each of the `clients` how its labels differ from everyone's."""
    label = counts.label
    about = {"name": label.name, "missing": counts.unlabelled}
    if isinstance(label, Amount):
        for each in (each for each in clients if "mean" in each):
            each["skew"] = abs(each["mean"] - label.mean) / label.deviation
        return about | {"task": "numbers", "mean": label.mean}
    shown, total = counts.shown_classes, sum(counts.classes.values())
    if None not in shown.values():
        mix = {value: count / total for value, count in counts.classes.items()}
        for each in (each for each in clients if "labels" in each):
            each["skew"] = label_skew(each["labels"], mix)
    return about | {"task": "classes", "counts": shown}
