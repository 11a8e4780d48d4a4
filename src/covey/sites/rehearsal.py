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
from covey.core import structs
from covey.core.computation import Computation
from covey.core.errors import CoveyError
from covey.core.types import STRING, SequenceType, StructType, Type, unplaced, varies_by_client
from covey.data.remote import MIN_ROWS
from covey.formats import PathLike
from covey.frame.options import Format, with_keywords
from covey.learning import LearningProcess
from covey.learning.evaluation import Evaluation
from covey.queries.policy import FEWEST_SITES
from covey.sites.coordinator import Sites
from covey.sites.fixed_point import Layout
from covey.sites.protocol import Trip
from covey.sites.runtime import SiteRuntime
from covey.sites.site import working
from covey.sites.study import read_study
from covey.sites.work import SiteData, Work
from covey.templates import IterativeProcess

_SHOWN = 12  # values of a tensor that would leave masked. Those in the clear are shown whole.
_MOST_SHOWN = 10_000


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
    form: Format,
) -> list[dict[str, Any]]:
    """Runs each of the program's computations once, and examples of the built-in questions if the
    study allows them. This imports the program, so review it first. With `approve`, it
    imports only the study of that digest.

    For each it gives the `name`, the `uploads` with their `kind`, `type`, first `values` and
    whether there are `more`, and perhaps why it `failed`. A process starts from its first state,
    and other arguments are zeros. A privacy budget, as for `run_site`, starts unspent.
    """
    found = read_study(study) if approve is None else read_study(study).approved(approve)
    own, results = found.key_of(key, coordinator=False), []
    with (
        contextlib.ExitStack() as afterwards,
        tempfile.TemporaryDirectory() as state,
        working(found, own, data, state, min_rows, form, rehearsing=True) as work,
        warnings.catch_warnings(action="ignore"),
    ):
        work.state.ledger.set_budget(epsilon, delta, unprotected)
        afterwards.callback(MIN_ROWS.set, MIN_ROWS.get())  # or later simulations would withhold
        uploads: list[dict[str, Any]] = []
        runtime = SiteRuntime(work.catalog, functools.partial(_Alone, work, uploads))  # type: ignore[arg-type]
        runtime.rules = found.rules._replace(quorum=1)
        for name, trial in _trials(Sites(runtime, [own.party.name]), work):  # type: ignore[arg-type]
            failed = None
            try:
                trial()
            except Exception as error:
                failed = str(error) if isinstance(error, CoveyError) else repr(error)
            results.append({"name": name, "uploads": uploads.copy(), "failed": failed})
            uploads.clear()
    return results


def _trials(sites: Sites, work: Work) -> Iterator[tuple[str, Callable[[], object]]]:
    def describe() -> None:
        for part in filter(None, work.parts()):
            sites.part(part)._marks()
        sites._marks()

    yield "the description of the data", describe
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
        self, work: Work, noted: list[dict[str, Any]], order: dict[str, Any], sites: Sequence[str]
    ) -> None:
        self._work, self._noted, self._order = work, noted, json.loads(json.dumps(order))
        self.cohort, self.absent = list(sites), dict[str, str]()

    def describe(self, least: int) -> dict[str, dict[str, str]]:
        found = self._work.describe(self._order["describe"])
        self._noted.append(
            {"kind": "description", "type": found["type"], "values": [found["mark"]], "more": False}
        )
        return {self.cohort[0]: found}

    def begin(self, least: int, own: Mapping[str, Any], broadcast: list[memoryview]) -> None:
        sent = b"".join(broadcast)
        order = self._order | {"broadcast": {"size": len(sent)}}
        self._uploads = self._work.compute(order, own[self.cohort[0]], lambda: sent)

    def sums(self, layout: Layout) -> list[np.ndarray]:
        terms = self._uploads.terms
        if layout.scaled:
            scale = 1024 * layout.magnitudes(terms)
            self._note("masked scale", layout.of_magnitudes().types, [scale], _SHOWN)
        self._note("masked", layout.types, terms, _SHOWN)
        if not self._work.protocol(self._order["name"]).entry.is_built_in:
            return terms
        # As if enough sites had these rows, so that the policy lets the analysis go on.
        return [term * max(self._work.catalog.policy.min_rows, FEWEST_SITES) for term in terms]

    def clear(self, site: str, trip: Trip) -> Any:
        self._note("clear", trip.clear.tensors, structs.flatten(self._uploads.clear), _MOST_SHOWN)
        return self._uploads.clear

    def _note(self, kind: str, types: Sequence[Type], tensors: Sequence[Any], most: int) -> None:
        for type_, tensor in zip(types, tensors, strict=True):
            first = np.asarray(tensor).reshape(-1)[:most].tolist()
            shown = [x if isinstance(x, int | float | str) else repr(x) for x in first]
            self._noted.append(
                {"kind": kind, "type": str(type_), "values": shown, "more": np.size(tensor) > most}
            )
