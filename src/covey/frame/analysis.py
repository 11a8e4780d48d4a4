"""An analysis as a value: its settings, what it asks of a site, and how it is run."""

import abc
import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from covey import queries
from covey.formats import PathLike
from covey.frame import cohort as cohorts
from covey.frame import options
from covey.frame.cohort import Cohort
from covey.frame.options import Columns, FileOptions, People, Rules
from covey.frame.results import Findings, Limits
from covey.frame.tables import reading
from covey.queries import Question, Request

Found = TypeVar("Found")


@dataclass(frozen=True)
class Analysis(abc.ABC, Generic[Found]):
    """A subclass is a frozen dataclass of its settings, which checks them when it is made.

    `function` makes a call of the library of it. `method` is the name of that call, and of the
    analysis in a plan.
    """

    method: ClassVar[str]

    @abc.abstractmethod
    async def run(self, cohort: Cohort) -> Found: ...

    @abc.abstractmethod
    def requests(self, cohort: Cohort) -> list[Request]:
        """All queries and views that `run` may ask for. A site that has approved it in a plan
        answers no others."""

    @abc.abstractmethod
    def in_words(self) -> str:
        """What it does, as a sentence of a protocol."""

    def uses(self) -> list[str] | None:
        """Its formulas and expressions, or None if it reads every column."""
        return None

    def needs(self) -> list[str]:
        """If it reads every column, the expressions whose columns it needs whatever is selected."""
        return []

    def store(self, result: Found, folder: PathLike) -> None:
        """Keeps the result for a report."""
        raise NotImplementedError(f"{self.method} stores no results.")

    def require_allowed(self, data: reading.Data) -> None:
        """Refuses sites that answer only their plan, with the lines that would add this to it."""
        settings = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        given = {field.name: value for field, value in settings if value != field.default}
        reading.require_open_questions(self.method, {"data": data, **given})

    async def reported(self, cohort: Cohort, title: str | None = None, **more: Any) -> Found:
        """Like `run`. `Findings` are also told what was sent, and under which limits."""
        asked: list[list[Question]] = []
        result = await queries.recorded(self.run(cohort, **more), asked)
        if isinstance(result, Findings):
            asked_queries = (question.query for round_ in asked for question in round_)
            result.sent = result.sent | {q.sends: q.release == "total" for q in asked_queries}
            result.labels = cohort.labels | result.labels
            result.heading = title
            if not cohort.policy.is_open:
                simulated = None if reading.is_remote(cohort.clients) else True
                result.study = Limits(cohort.policy.min_rows, cohort.policy.by_site, simulated)
        return result

    @classmethod
    def function(cls) -> Callable[..., Found]:
        """The call that takes data, these settings, and the options for reading and for the rules.
        `title` heads the result, and `out` is a folder in which to store it for a report."""
        signature = _signature(cls)

        def call(*args: Any, **given: Any) -> Found:
            arguments = options.bound(cls.method, signature, *args, **given)
            reading.require_open_questions(cls.method, arguments)
            analysis = options.taken(cls, arguments)
            for_reading = {name: arguments[name] for name in arguments.keys() & _READING}
            cohort = cohorts.read(
                arguments["data"], uses=analysis.uses(), needs=analysis.needs(), **for_reading
            )
            result = queries.run(analysis.reported(cohort, arguments.get("title")))
            if arguments.get("out") is not None:
                analysis.store(result, arguments["out"])
            return result

        call.__name__ = call.__qualname__ = cls.method
        call.__doc__, call.__module__ = inspect.getdoc(cls), cls.__module__
        vars(call)["__signature__"] = signature
        return call


_GROUPS = (People, Rules, FileOptions, Columns)
_READING = {"client", *(field.name for group in _GROUPS for field in dataclasses.fields(group))}


def _signature(analysis: type) -> inspect.Signature:
    Parameter = inspect.Parameter
    parameters = {
        "data": Parameter("data", Parameter.POSITIONAL_OR_KEYWORD, annotation=reading.Data)
    }
    parameters |= inspect.signature(analysis).parameters
    for name, kind in (("client", str), ("title", str), ("out", PathLike)):
        parameters[name] = Parameter(
            name, Parameter.KEYWORD_ONLY, default=None, annotation=kind | None
        )
    for group in _GROUPS:
        parameters |= {p.name: p for p in options.keywords(group) if p.name not in parameters}
    return inspect.Signature(list(parameters.values()))
