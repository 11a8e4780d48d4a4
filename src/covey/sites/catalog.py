"""What may run in a study, and the names by which the coordinator asks a site for it.

Both sides hold a catalog, and so both refuse what the study does not allow.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from covey.core.computation import Computation, Polymorphic
from covey.core.errors import Refusal
from covey.core.types import to_type
from covey.queries import Policy, Query, Request, Routine, View
from covey.queries.rounds import Part, Round
from covey.sites import built_in
from covey.sites.messages import quoted
from covey.sites.studies.program import Program
from covey.sites.studies.study import Study

Kind = TypeVar("Kind", bound=Request)


class Reference(msgspec.Struct, forbid_unknown_fields=True):
    """A query, a view or a routine, with its settings as JSON, which may hold infinities."""

    name: str
    settings: str


class _PartName(msgspec.Struct, forbid_unknown_fields=True):
    query: Reference
    data: int
    broadcast: str
    upload: str


class _RoundName(msgspec.Struct, tag="round", forbid_unknown_fields=True):
    """`min_rows` is the strictest limit of all sites."""

    parts: list[_PartName]
    elements: list[str]
    min_rows: int


class _RoutineName(msgspec.Struct, tag="routine", forbid_unknown_fields=True):
    routine: Reference


class _ProgramName(msgspec.Struct, tag="program", forbid_unknown_fields=True, omit_defaults=True):
    """An evaluation may go with the `process` whose clients' state it uses. A computation without
    declared types has the `parameter` and `spread` of its instance."""

    program: str
    process: str | None = None
    parameter: str | None = None
    spread: list[str | None] | None = None


_Name = _RoundName | _RoutineName | _ProgramName


class Entry(NamedTuple):
    """`name` is JSON by which a site finds the computation, and `titles` name its parts for people.
    It may upload in the clear if the study lists `clear`."""

    computation: Computation
    name: str
    titles: tuple[str, ...]
    clear: str | None

    @property
    def is_built_in(self) -> bool:
        """Whether it asks any of covey's own queries or routines."""
        return any(type(each).__module__.startswith("covey.") for each in self.requests)

    @property
    def requests(self) -> list[Query | Routine]:
        """The queries or the routine that it is made of. A program's computation has none."""
        request = getattr(self.computation, "_request", None)
        if isinstance(request, Round):
            return [part.query for part in request.parts]
        return [] if request is None else [request]

    @property
    def sends(self) -> list[str]:
        return list(
            dict.fromkeys(getattr(request, "sends", request.name) for request in self.requests)
        )

    @property
    def title(self) -> str:
        return ", ".join(self.titles)


class Catalog:
    """At a site, `min_rows` is its own limit, which may be stricter than the study's."""

    def __init__(self, study: Study, program: Program, min_rows: int = 0) -> None:
        self.study, self.program, rules = study, program, study.rules
        self.policy = Policy(max(rules.min_rows, min_rows), rules.by_site, tuple(rules.clear))
        self.find = functools.lru_cache(32)(self._find)

    def entry(self, computation: Computation) -> Entry:
        """At the coordinator: how to ask for this computation."""
        request = getattr(computation, "_request", None)
        if isinstance(request, Round):
            parts = [
                _PartName(self.reference(part.query), part.data, part.broadcast, part.upload)
                for part in request.parts
            ]
            name = _RoundName(parts, list(request.elements), request.policy.min_rows)
            return Entry(computation, _text(name), _titles(request), None)
        if isinstance(request, Routine):
            text = _text(_RoutineName(self.reference(request)))
            return Entry(computation, text, (request.name,), request.clear)
        for title, value in self.program.computations.items():
            if in_program := self._name_in_program(title, value, computation):
                return Entry(computation, _text(in_program), (title,), title)
        raise Refusal(
            f"The sites have not approved {computation.__name__}. They run only covey's built-in "
            "questions, and what the study's program defines at its top level: take that from "
            "`sites.program`."
        )

    def reference(self, request: Request) -> Reference:
        """At the coordinator: how to name a query, a view or a routine."""
        if self._class(request.name) is not type(request):
            raise Refusal(
                f"The sites have approved another {request.name}. Take it from `sites.program`."
            )
        return Reference(request.name, json.dumps(request.settings()))

    def require_open_questions(self, method: str, keywords: Mapping[str, Any]) -> None:
        """Refuses an analysis that is called directly, if the sites answer only a plan."""

    def analyses_of(self, request: Request) -> list[str]:
        """The analyses of the study's plan that make this request."""
        return []

    def view(self, reference: Reference) -> View:
        """At a site: the view of this name."""
        view = self._request(reference, View)  # type: ignore[type-abstract]
        if view.clear is not None and not self.policy.allows_clear(view.clear):
            raise Refusal(f"The study does not allow {view.clear!r} in the clear.")
        return view

    def _find(self, text: str) -> Entry:
        """At a site: the computation of this name."""
        try:
            name = msgspec.json.decode(text, type=_Name)
        except msgspec.DecodeError:
            raise Refusal("The order names no computation that this covey knows.") from None
        if isinstance(name, _RoundName):
            round_ = self._round(name)
            return Entry(round_.computation(), text, _titles(round_), None)
        if isinstance(name, _RoutineName):
            routine = self._request(name.routine, Routine)  # type: ignore[type-abstract]
            return Entry(_client_part(routine.build()), text, (routine.name,), routine.clear)
        return Entry(self._in_program(name), text, (name.program,), name.program)

    def _round(self, name: _RoundName) -> Round:
        parts = tuple(
            Part(self._request(part.query, Query), part.data, part.broadcast, part.upload)
            for part in name.parts
        )
        if not parts or not all(0 <= part.data < len(name.elements) for part in parts):
            raise Refusal("The order's questions do not fit its data.")
        min_rows = max(self.policy.min_rows, name.min_rows)
        return Round(
            parts, tuple(name.elements), dataclasses.replace(self.policy, min_rows=min_rows)
        )

    def _request(self, reference: Reference, kind: type[Kind]) -> Kind:
        request_class = self._class(reference.name)
        if not issubclass(request_class, kind):
            raise Refusal(f"{quoted(reference.name)} is no {kind.__name__}.")
        return request_class.from_settings(json.loads(reference.settings))

    def _class(self, name: str) -> type[Request]:
        if name in self.program.requests:
            return self.program.requests[name]
        request_class = built_in.request_class(name)
        if request_class is None:
            raise Refusal(
                f"Neither the study's program nor this covey has {quoted(name)}. Define it at the "
                "program's top level, or install the same version everywhere."
            )
        # The built-in queries that a program lists are about the site's table, so it may be read.
        listed = self.program.names.get("QUERIES", ())
        if not (self.study.rules.questions or (listed and name.startswith("data."))):
            raise Refusal(
                f"The sites have approved only the study's program, and not covey's built-in "
                f"questions, such as {name}. A study allows both if it is made with --questions, "
                "and a program can list those that it needs as QUERIES."
            )
        return request_class

    def _name_in_program(
        self, title: str, value: Any, computation: Computation
    ) -> _ProgramName | None:
        if _client_part(value) is computation:
            return _ProgramName(title)
        process, evaluation = getattr(computation, "_pairs", (None, None))
        if value is evaluation:
            others = (name for name, other in self.program.computations.items() if other is process)
            return next((_ProgramName(title, process=name) for name in others), None)
        for (_, spread), instance in getattr(value, "_instances", {}).items():
            if instance is computation:
                parameter = str(computation.type_signature.parameter)
                return _ProgramName(title, parameter=parameter, spread=spread)
        return None

    def _in_program(self, name: _ProgramName) -> Computation:
        defined = self.program.computations
        value = defined.get(name.program)
        if isinstance(value, Polymorphic) and name.parameter is not None:
            value = value._instance(to_type(name.parameter), name.spread)
        elif name.process is not None:
            from covey.learning import LearningProcess
            from covey.learning.evaluation import Evaluation

            process = defined.get(name.process)
            if isinstance(value, Evaluation) and isinstance(process, LearningProcess):
                value = process._at_sites(value)
        computation = _client_part(value)
        if not isinstance(computation, Computation):
            raise Refusal(f"The program that this site approved has no {quoted(name.program)}.")
        return computation


def _text(name: _Name) -> str:
    return msgspec.json.encode(name).decode()


def _titles(round_: Round) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.query.name for part in round_.parts))


def _client_part(value: Any) -> Any:
    """The part of a process that reaches the clients."""
    return getattr(value, "round", None) or getattr(value, "next", value)
