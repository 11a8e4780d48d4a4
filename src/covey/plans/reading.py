"""Reads a plan, and refuses its mistakes with the analysis, the key and the cure."""

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from covey.core.checks import check_integer
from covey.core.datasets.table import Table
from covey.core.errors import (
    CoveyError,
    InputError,
    InputTypeError,
    MissingFileError,
    spelling_keywords,
)
from covey.data import check_sql
from covey.data.readers.tables import codebook
from covey.formats import PathLike
from covey.frame import (
    EVENT_CODINGS,
    Cohort,
    Columns,
    Derived,
    Expression,
    Frame,
    Identified,
    cells,
    quoted,
)
from covey.plans import methods
from covey.plans.plan import Plan, Planned
from covey.queries import Policy, with_policy

PlanLike = PathLike | Mapping[str, Any] | Plan

_MOST_ANALYSES = 500
_SCHEMA = ("version", "client", "variables", "sites")
_KEYS = (
    *_SCHEMA,
    "title",
    "description",
    "sql",
    "where",
    "person",
    "derived",
    "analyses",
    "most_rounds",
)
_COMMON = ("method", "title", "where", "person")
_CHOOSING = ("select", "ignore")
_EARLIER = {"weights": ("propensity",), "fit": ("glm", "cox")}  # the keys that name an analysis
_ELSEWHERE = {
    **dict.fromkeys(["missing", "categorical", "numeric", "schema"], "Say so in [variables]"),
    **dict.fromkeys(["min_rows", "client", "out", "csv"], "Give it to the command instead"),
}
_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,59}", re.ASCII)


def read_plan(plan: PlanLike) -> Plan:
    """Reads and checks a TOML file, or its content as a dict. It needs no data."""
    if isinstance(plan, Plan):
        return plan
    if isinstance(plan, str | os.PathLike) and not Path(plan).expanduser().is_file():
        raise MissingFileError(f"There is no plan {plan}.")
    if not isinstance(plan, str | os.PathLike | Mapping):
        raise InputTypeError(f"A plan is the path of a TOML file, or a dict, and not {plan!r}.")
    return of_content(
        codebook.content(plan), "The plan" if isinstance(plan, Mapping) else str(plan)
    )


def of_content(content: dict[str, Any], source: str) -> Plan:
    with _in(source):
        _only(content, _KEYS, "A plan")
    schema = {key: content[key] for key in _SCHEMA if key in content}
    with spelling_keywords():
        codebook.Codebook.of(schema, source)  # it refuses mistakes in the variables
    with spelling_keywords(), _in(source):
        sql, sql_options = _sql(content.get("sql"))
        plan = Plan(
            content=content,
            title=_text(content.get("title", "Study report"), "title"),
            description=_text(content.get("description", ""), "description"),
            schema=schema,
            sql=sql,
            sql_options=sql_options,
            derived=tuple(
                _derived(*entry)
                for entry in _table(content.get("derived", {}), "[derived]").items()
            ),
            where=_texts(content.get("where", []), "where"),
            analyses={},
        )
        person = _text(content["person"], "person") if "person" in content else None
        check_integer("most_rounds", content.get("most_rounds", 1), least=1)
        _cohort(plan, person)  # it refuses mistakes in what all analyses share
        entries = _table(content.get("analyses", {}), "[analyses]")
        if not 0 < len(entries) <= _MOST_ANALYSES:
            raise InputError(
                f"A plan has 1 to {_MOST_ANALYSES} analyses, each like [analyses.cohort] with "
                'method = "table_one".'
            )
        for name, entry in entries.items():
            with _in(f"[analyses.{name}]"):
                plan.analyses[name] = _checked(
                    plan, name, _table(entry, "It"), person, list(entries)
                )
    return plan


@contextlib.contextmanager
def _in(place: str) -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        raise InputError(f"{place}: {error}") from None


def _sql(given: Any) -> tuple[str | None, dict[str, Any]]:
    if given is None:
        return None, {}
    entry = dict(given) if isinstance(given, dict) else {"query": given}
    _only(entry, ("query", "text", "numbers"), "[sql]")
    query = _text(entry.pop("query", None), "The query of [sql]")
    with _in("sql"):
        check_sql(query)
    return query, {key: list(_texts(names, key)) for key, names in entry.items()}


def _derived(name: str, given: Any) -> Derived:
    entry = given if isinstance(given, dict) else {"expression": given}
    _only(entry, ("expression", "description", "unit"), f"[derived] {name}")
    texts = {
        key: _text(entry.get(key, None if key == "expression" else ""), f"[derived] {name}: {key}")
        for key in ("expression", "description", "unit")
    }
    return Derived(name, **texts)


def _cohort(plan: Plan, person: str | None) -> Cohort:
    """Without any rows."""
    clients = with_policy(plan.clients_of("", Table.empty(plan.row_type)), Policy())
    with _in("person"):
        clients = Identified(person).of(clients)
    for view in plan.derived:
        with _in(f"[derived] {view.column}"):
            clients = view.of(clients)
    with _in("where"):
        return Cohort(clients).where(plan.where)


def _planned(
    plan: Plan, name: str, entry: dict[str, Any], person: str | None, names: list[str]
) -> Planned:
    """`names` are those of all the plan's analyses, the later ones too."""
    if not _NAME.fullmatch(name) or name.lower() in (other.lower() for other in plan.analyses):
        raise InputError(
            "The name is also that of its result's file. Use only letters, digits, _ and -, and no "
            "name twice."
        )
    method = _text(entry.get("method"), "method").replace("-", "_")
    if method not in methods.METHODS:
        raise InputError(f"method: There is no {method!r}. {_hint(method, methods.METHODS)}")
    fields = _settings(method)
    choosing = _CHOOSING if method in ("table_one", *methods.MODELS) else ()
    for key in entry.keys() & _ELSEWHERE.keys():
        raise InputError(f"{key}: An analysis cannot have it. {_ELSEWHERE[key]}.")
    _only(entry, [*_COMMON, *choosing, *(field.name for field in fields)], method)
    for key in _required(method):
        if key not in entry:
            raise InputError(f"{key}: {method} needs it. Add a line {key} = ...")
    settings = {field.name: entry[field.name] for field in fields if field.name in entry}
    earlier = {}
    for key in settings.keys() & _EARLIER.keys():
        if key == "fit" or settings[key] in names:
            with _in(key):
                earlier[key] = _earlier(plan, key, settings.pop(key))
    return Planned(
        name=name,
        method=method,
        title=_text(entry["title"], "title") if "title" in entry else None,
        where=_texts(entry.get("where", []), "where"),
        person=_text(entry["person"], "person") if "person" in entry else person,
        columns=Columns(
            **{key: list(_texts(entry[key], key)) for key in _CHOOSING if key in entry}
        ),
        settings=settings,
        earlier=earlier,
        entry=entry,
    )


def _settings(method: str) -> list[dataclasses.Field[Any]]:
    fields = dataclasses.fields(methods.analysis_class(method))
    return [field for field in fields if field.init and field.name != "out"]


def _required(method: str) -> list[str]:
    missing = dataclasses.MISSING
    return [
        each.name for each in _settings(method) if each.default is each.default_factory is missing
    ]


def _earlier(plan: Plan, key: str, name: Any) -> str:
    wanted = " or ".join(_EARLIER[key])
    if (
        not isinstance(name, str)
        or name not in plan.analyses
        or plan.analyses[name].method not in _EARLIER[key]
    ):
        raise InputError(
            f"{name!r} is no earlier analysis with the method {wanted}. Put one above this."
        )
    if name in plan.codebook.variables or name in plan.content.get("derived", {}):
        raise InputError(f"{name!r} is both a variable and an analysis. Rename one.")
    return name


def _checked(
    plan: Plan, name: str, entry: dict[str, Any], person: str | None, names: list[str]
) -> Planned:
    """Like `_planned`. A mistake is put down to the key without which there is none, or else to a
    required key that makes it by itself."""

    def check_with(keys: Iterable[str]) -> None:
        trial = _planned(plan, name, {key: entry[key] for key in keys}, person, names)
        _check(dataclasses.replace(plan, analyses=plan.analyses | {name: trial}), name)

    planned = _planned(plan, name, entry, person, names)
    mistake = _mistake(check_with, entry)
    if mistake is None:
        return planned
    required = _required(planned.method)
    for key in entry:
        if key not in ("method", *required) and not _mistake(check_with, entry.keys() - {key}):
            raise InputError(f"{key}: {mistake}")
    if _mistake(check_with, ["method", *required]) == mistake:
        for key in required:
            if len(required) == 1 or _mistake(_check_alone, plan, key, entry[key]) == mistake:
                raise InputError(f"{key}: {mistake}")
    raise InputError(mistake)


def _mistake(check: Callable[..., None], *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except CoveyError as error:
        return str(error)
    except (TypeError, AttributeError) as error:
        return f"A value is of the wrong kind ({error})."
    return None


def _check(plan: Plan, name: str) -> None:
    """Works out all that the analysis would ask."""
    variables = plan.blank(name)[1].variables
    columns = plan.analyses[name].columns
    for column in [*(columns.select or ()), *(columns.ignore or ())]:
        cells.spelled(variables, column)
    for frame in plan.frames(name):
        _check_event(plan, frame)
    plan.digest_of(name)


def _check_alone(plan: Plan, key: str, text: Any) -> None:
    """One key of a model of times to events."""
    role = {"formula": "formula", "time": "time", "event": "outcome"}.get(key)
    if role is not None:
        cohort = _cohort(plan, plan.content.get("person"))
        _check_event(plan, Frame(**{role: text}).resolved(cohort.variables, cohort.client))


def _check_event(plan: Plan, frame: Frame) -> None:
    """The levels are known, so this need not wait for the rows."""
    variables = plan.codebook.variables
    name = frame.outcome and cells.find_column(
        variables, Expression.of(frame.outcome, variables).name or ""
    )
    levels = variables[name].levels if name else ()
    written = {level.strip().casefold() for level in levels}
    if not any(written <= {*events, *others} for events, others in EVENT_CODINGS):
        example = f"{quoted(str(name))} == {levels[-1]!r}"
        raise InputError(f'Which value of {name!r} is meant? Say so, as in "{example}".')


def _only(entry: Mapping[str, Any], allowed: Collection[str], whose: str) -> None:
    for key in entry:
        if key not in allowed:
            raise InputError(f"{key}: {whose} has no such key. {_hint(key, allowed)}")


def _hint(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), 1)
    return f"Write {close[0]!r}." if close else f"There are {cells.listed(choices, 40)}."


def _table(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place} must be a table, with lines like name = value.")
    return value


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{key}: It needs text, in quotes.")
    return value


def _texts(value: Any, key: str) -> tuple[str, ...]:
    return tuple(
        _text(each, key) for each in (value if isinstance(value, list | tuple) else [value])
    )
