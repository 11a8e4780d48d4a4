"""A rehearsal: a site runs the study alone, with no network, to see what would leave it.

The rehearsal plays the coordinator, with the site's own uploads in the place of the totals.
"""

import contextlib
import functools
import json
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from covey import frame, stats, tabular
from covey.core.computation import Computation
from covey.core.errors import CoveyError, Refusal
from covey.core.representation import structs
from covey.core.types import STRING, SequenceType, StructType, Type, unplaced, varies_by_client
from covey.formats import PathLike
from covey.frame.options import FileOptions, with_keywords
from covey.learning import LearningProcess
from covey.learning.evaluation import Evaluation
from covey.plans import running
from covey.queries.policy import FEWEST_SITES
from covey.queries.rounds import watching
from covey.sites.coordinator import Sites
from covey.sites.fixed_point import Layout
from covey.sites.planned.work import PlannedWork
from covey.sites.protocol import SiteStage
from covey.sites.review.own_part import OwnPart
from covey.sites.runtime import SiteRuntime
from covey.sites.site import working
from covey.sites.studies.study import read_study
from covey.sites.work import SiteData, Work
from covey.templates import IterativeProcess


@with_keywords
def rehearse(
    study: PathLike,
    *,
    key: PathLike,
    data: SiteData,
    approve: str | None = None,
    min_rows: int | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    unprotected: Sequence[str] = (),
    form: FileOptions,
) -> list[dict[str, Any]]:
    """Runs the study's plan, or each of its program's computations once, and examples of the
    built-in questions if it allows them. This imports the program, so review it first. With
    `approve`, it imports only the study of that digest.

    For each it gives the `name`, the `uploads` with their `kind`, `label`, `type`, first `values`
    and whether there are `more`, and perhaps why it `failed`. Built-in analyses go on as if several
    sites had these rows. So it shows every name of a category, though one leaves only if enough
    people at enough sites have it. A process starts from its first state, and other arguments are
    zeros. A privacy budget, as for `run_site`, starts unspent.
    """
    found = read_study(study) if approve is None else read_study(study).approved(approve)
    own, results = found.key_of(key, coordinator=False), []
    with (
        tempfile.TemporaryDirectory() as state,
        working(found, own, data, state, min_rows, form, rehearsing=True) as work,
        warnings.catch_warnings(),
    ):
        if isinstance(work, PlannedWork):
            with contextlib.suppress(Exception):  # the first trial will say why
                work.parts()
        warnings.simplefilter("ignore")  # those of the analyses, which have only this site's rows
        work.state.ledger.set_budget(epsilon, delta, unprotected)
        shown = OwnPart(work.catalog)
        runtime = SiteRuntime(work.catalog, functools.partial(_Alone, work, shown))  # type: ignore[arg-type]
        runtime.rules = found.rules._replace(quorum=1)
        for name, trial in _trials(Sites(runtime, [own.party.name]), work):  # type: ignore[arg-type]
            failed = None
            try:
                trial()
            except Exception as error:
                failed = str(error) if isinstance(error, CoveyError) else repr(error)
            results.append({"name": name, "uploads": shown.uploads.copy(), "failed": failed})
            shown.uploads.clear()
    return results


def _trials(sites: Sites, work: Work) -> Iterator[tuple[str, Callable[[], object]]]:
    def describe() -> None:
        for part in filter(None, work.parts()):
            sites.part(part)._marks()
        sites._marks()

    yield "the description of the data", describe
    if isinstance(work, PlannedWork):
        work.is_counting = False
        analyses = running.PlanRun(work.catalog.plan, None)
        for name in analyses.unfinished:
            yield f"the analysis {name}", functools.partial(_analyse, analyses, sites, name)
    defined = work.catalog.program.computations
    for name, value in defined.items():
        if isinstance(value, LearningProcess):
            yield name, lambda v=value: v.next(v.initialize(), sites.datasets())  # type: ignore[misc]
        elif isinstance(value, IterativeProcess):
            yield name, lambda v=value: _call(v.next, sites, v.initialize())  # type: ignore[misc]
        elif isinstance(value, Evaluation):
            yield name, functools.partial(_evaluate, value, sites, defined)
        elif not isinstance(value, Computation):
            yield name, lambda v=value: v(sites.datasets())  # type: ignore[misc]
        elif any(map(_is_rows, value.type_signature.parts[0].leaves)):
            yield name, functools.partial(_call, value, sites)
    if sites.study.rules.questions:
        yield "covey inspect", lambda: tabular.inspect(sites)
        yield "covey stats", lambda: tabular.stats(sites)
        with contextlib.suppress(Exception):  # the first trial has said why
            yield from _statistics(sites)


def _analyse(analyses: running.PlanRun, sites: Sites, name: str) -> None:
    """One site's rows may well be too few for a result. That is no fault of the site's."""
    analyses.run(sites, [name])
    if name in analyses.refused:
        raise Refusal(analyses.failed[name])


def _statistics(sites: Sites) -> Iterator[tuple[str, Callable[[], object]]]:
    """Examples about the first and the last column of numbers."""
    yield "covey table-one", lambda: stats.table_one(sites)
    variables = frame.read(sites).variables
    names = [frame.quoted(name) for name in variables if variables[name].type == "number"]
    if len(names) > 1:
        formula = f"{names[-1]} ~ {names[0]}"
        yield f"covey glm or cox, as for {formula}", lambda: stats.glm(sites, formula)
        roles = {"time": f"abs({names[0]})", "event": f"{names[-1]} is not missing"}
        yield (
            f"covey kaplan-meier, as if {names[0]} were a time",
            lambda: stats.kaplan_meier(sites, **roles),
        )


def _evaluate(evaluation: Evaluation, sites: Sites, defined: Mapping[str, Any]) -> object:
    for process in (each for each in defined.values() if isinstance(each, LearningProcess)):
        with contextlib.suppress(TypeError):  # it is of another model
            return evaluation(process.get_model_weights(process.initialize()), sites.datasets())
    return _call(evaluation, sites)


def _is_rows(type_: Type) -> bool:
    return varies_by_client(type_) and isinstance(type_.member, SequenceType)


def _call(computation: Computation, sites: Sites, *first: object) -> object:
    def example(type_: Type) -> Any:
        if isinstance(type_, StructType):
            return tuple(map(example, type_))
        if varies_by_client(type_):
            return sites.datasets() if _is_rows(type_) else [example(type_.member)]
        zeros = (np.full(t.dims, "" if t.dtype == STRING else 0, t.dtype) for t in type_.tensors)
        return structs.unflatten(zeros, unplaced(type_))

    argument = example(computation.type_signature.parts[0])
    return computation((*first, *argument[1:]) if first else argument)


class _Alone:
    """Stands in for a `Gathering`, and notes each upload."""

    def __init__(
        self, work: Work, shown: OwnPart, order: dict[str, Any], sites: Sequence[str]
    ) -> None:
        self._work, self._shown, self._order = work, shown, json.loads(json.dumps(order))
        self.cohort, self.absent = list(sites), dict[str, str]()

    def describe(self, least: int) -> dict[str, dict[str, Any]]:
        description = self._work.describe(self._order["describe"])
        self._shown.add_description(description)
        return {self.cohort[0]: description}

    def begin(self, least: int, own: Mapping[str, Any], broadcast: list[memoryview]) -> None:
        sent = b"".join(broadcast)
        order = self._order | {"broadcast": {"size": len(sent)}}
        with watching(self._shown.add_result):
            self._uploads = self._work.compute(order, own[self.cohort[0]], lambda: sent)
        if self._uploads.fault:
            raise Refusal(str(self._uploads.fault))
        self._shown.add_uploads(self._uploads)

    def sums(self, layout: Layout) -> list[np.ndarray]:
        """For queries, as if enough sites had these rows, so that the policy lets an analysis go
        on."""
        sites = (
            max(self._work.catalog.policy.min_rows, FEWEST_SITES)
            if self._uploads.are_queries
            else 1
        )
        return [term * sites for term in self._uploads.terms]

    def clear(self, site: str, site_stage: SiteStage) -> Any:
        return self._uploads.clear
