"""Runs a plan's analyses on any clients, and writes their results and one report."""

import dataclasses
import os
import types
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey import queries, report
from covey.core.checks import check_integer
from covey.core.errors import CoveyError, InputError, Refusal, SiteError, option
from covey.data import ClientData, read_cohorts, read_table
from covey.formats import PathLike
from covey.frame import FileOptions, with_keywords
from covey.plans.methods import analysis_class
from covey.plans.plan import Plan
from covey.plans.reading import PlanLike, read_plan
from covey.plans.results import Contents, write_results
from covey.queries import Journal, Policy, Question, with_policy
from covey.report import Block, Bullets, Paragraph, Result
from covey.report.wording import counted, listed
from covey.stats.base import Stored

MOCK = ".mock"  # a folder with this file has a plan's cohort, and not the tables of its SQL


@dataclass
class Progress(Result):
    """How far a plan has come. `analyses` has each finished one by name, and `failed` why each
    other that has ended gave no result. The sites that it is `waiting_for` may have `declined`,
    with a reason."""

    done: bool
    rounds: int
    waiting_for: list[str]
    analyses: dict[str, Any]
    failed: dict[str, str] = field(default_factory=dict)
    unfinished: list[str] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)
    report: str | None = None
    notes: list[str] = field(default_factory=list)

    def blocks(self) -> list[Block | None]:
        total = len(self.analyses) + len(self.failed) + len(self.unfinished)
        rounds = counted(self.rounds, "round")
        lines = [f"{len(self.analyses)} of {total} analyses are finished, after {rounds}."]
        if self.waiting_for:
            lines.append(
                f"Waiting for {listed(self.waiting_for, 1000)}. Run this again after their next "
                "visit."
            )
        lines += [f"Wrote {self.report}"] if self.report else []
        failures = [f"{name} failed: {why}" for name, why in self.failed.items()]
        return [*map(Paragraph, [*lines, *self.notes]), Bullets(failures) if failures else None]


class PlanRun:
    """The analyses of a plan as they advance. `results` may have some that were finished earlier.
    The `absent` sites have left the study. The rows may be `made_up`."""

    def __init__(
        self,
        plan: Plan,
        out: PathLike | None,
        results: Mapping[str, Any] | None = None,
        absent: Sequence[str] = (),
        made_up: bool = False,
    ) -> None:
        self.plan, self.out = plan, None if out is None else Path(out)
        self.results: dict[str, Any] = dict(results or {})
        self._finished_earlier = list(self.results)
        self.failed: dict[str, str] = {}
        self.refused: set[str] = set()  # those of the failed that a site would not answer
        self.rounds, self._absent, self._made_up = 0, tuple(absent), made_up
        self._handed_on = dict(self.results)  # a propensity model's weights come before its result

    @property
    def unfinished(self) -> list[str]:
        return [
            name
            for name in self.plan.analyses
            if name not in self.results and name not in self.failed
        ]

    def run(
        self, clients: ClientData, names: Sequence[str], journal: Journal | None = None
    ) -> None:
        """Advances these analyses together, so that a round carries the next queries of each.
        One that a site refuses costs only itself."""
        asked: list[list[Question]] = []
        analyses = (self._analyse(clients, name, names) for name in names)
        try:
            queries.run(queries.recorded(queries.together(*analyses), asked), journal)
        except Refusal as error:
            if len(names) == 1:
                self.failed[names[0]] = str(error)
                self.refused.add(names[0])
            for name in (name for name in self.unfinished if name in names):
                self.run(clients, [name], journal)
        finally:
            self.rounds += sum(map(bool, asked))

    def progress(self, **fields: Any) -> Progress:
        """It writes what is finished. An analysis is not, until those that it rests on are."""
        for name, planned in self.plan.analyses.items():
            for other in planned.earlier.values():
                if other not in self.results:
                    self.results.pop(name, None)
                if other in self.failed:
                    self.failed[name] = f"It needs {other}, which failed."
        results = {name: self.results[name] for name in self.plan.analyses if name in self.results}
        fields = {"rounds": self.rounds, "waiting_for": [], **fields}
        return Progress(
            done=not self.unfinished,
            analyses=results,
            failed=self.failed,
            unfinished=self.unfinished,
            report=None if self.out is None else self._write(self.out, results),
            **fields,
        )

    async def _analyse(self, clients: ClientData, name: str, beside: Sequence[str]) -> None:
        planned = self.plan.analyses[name]
        for other in planned.earlier.values():
            while other not in self._handed_on and other in beside and other not in self.failed:
                await _next_round()
            if other not in self._handed_on:
                return
        try:
            has_folder = "out" in {
                f.name for f in dataclasses.fields(analysis_class(planned.method))
            }
            folder = {"out": self.out / name} if has_folder and self.out else {}
            analysis = planned.analysis(self._handed_on, **folder)
            cohort = self.plan.cohort(clients, name)
            all_rows = cohort.filters[0].before if cohort.filters else cohort.clients
            checks = self.plan.checks.require(all_rows, name, self._finished_earlier)
            cohort = dataclasses.replace(cohort, absent=self._absent)
            early = {"ready": self._hand_on(name)} if planned.method == "propensity" else {}
            reported = analysis.reported(cohort, planned.title, **early)
            _, self.results[name] = await queries.together(checks, reported)
            self._handed_on[name] = self.results[name]
        except SiteError:
            raise
        except CoveyError as error:
            self.failed[name] = str(error)

    def _hand_on(self, name: str) -> Callable[[Any], None]:
        return lambda weighting: self._handed_on.update({name: weighting})

    def _write(self, out: Path, results: dict[str, Any]) -> str | None:
        if not results and not self.failed and not (out / "report.html").exists():
            return None
        for name, result in results.items():
            if isinstance(result, Stored):
                result.heading = self.plan.analyses[name].title
        lacking = self.failed | dict.fromkeys(self.unfinished, "It is not finished yet.")
        contents = Contents(self.plan.title, self._made_up, list(results), lacking)
        write_results(out, contents, results)
        parts = contents.reported(results)
        return str(report.write(*parts, out=out / "report.html", title=contents.heading()))


@types.coroutine
def _next_round() -> Generator[list[Question], Any, None]:
    yield []


@with_keywords
def run(
    plan: PlanLike,
    data: Any,
    *,
    out: PathLike | None = None,
    client: str | None = None,
    min_rows: int = 5,
    by_site: bool = False,
    form: FileOptions,
) -> Progress:
    """Runs a plan in simulation, under the policy of sites, and writes one report.

    `data` is a folder with a file for each site, or one table with the column `client`. For a plan
    with SQL it is as for `covey.data.read_cohorts`. `out` is the folder for each result and
    report.html. `min_rows` and `by_site` are the study's. A limit of 0 shows what only pooled rows
    would.
    """
    plan = read_plan(plan)
    if form.schema is not None:
        raise InputError(f"A plan has its own variables. Leave out {option('schema')}.")
    clients = plan.agreed(_read(plan, data, client, form))
    if check_integer(option("min_rows"), min_rows):
        clients = with_policy(clients, Policy(min_rows, by_site or bool(plan.by_site)))
    plan_run = PlanRun(plan, out, made_up=_is_mock(data))
    plan_run.run(clients, plan_run.unfinished)
    too_many = (
        f"Sites would stop after {plan.most_rounds} rounds. Give the plan a higher `most_rounds`."
    )
    return plan_run.progress(notes=[too_many] if plan_run.rounds > plan.most_rounds else [])


def _is_mock(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and Path(data, MOCK).exists()


def _read(plan: Plan, data: Any, client: str | None, form: FileOptions) -> ClientData:
    if isinstance(data, ClientData):
        raise InputError(
            "A plan reads the tables by its own variables. Pass their path, or a data frame."
        )
    given = form.given()
    is_mock = _is_mock(data)
    if plan.sql is None or is_mock:
        return read_table(
            data, None if is_mock else client or plan.codebook.client, schema=plan.schema, **given
        )
    schema = {key: value for key, value in plan.schema.items() if key != "client"}
    return read_cohorts(
        plan.sql, data, client or plan.codebook.client, schema=schema, **plan.sql_options, **given
    )
