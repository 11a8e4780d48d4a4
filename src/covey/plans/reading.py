"""Reads a plan, and refuses its mistakes with the analysis, the key and the cure."""

import contextlib
import dataclasses
import difflib
import os
import re
from collections.abc import Collection, Iterator, Mapping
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
    parse,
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
    with spelling_keywords(), _in(source):
        _only(content, _KEYS, "A plan")
        schema = {key: content[key] for key in _SCHEMA if key in content}
        codebook.Codebook.of(schema)  # it refuses mistakes in the variables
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
        _check_cohort(plan, person)
        entries = _table(content.get("analyses", {}), "[analyses]")
        if not 0 < len(entries) <= _MOST_ANALYSES:
            raise InputError(
                f"A plan has 1 to {_MOST_ANALYSES} analyses, each like [analyses.cohort] with "
                'method = "table_one".'
            )
        for name, entry in entries.items():
            with _in(f"[analyses.{name}]"):
                plan.analyses[name] = _planned(
                    plan, name, _table(entry, "It"), person, list(entries)
                )
                _check(plan, name)
    return plan


@contextlib.contextmanager
def _in(place: str) -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        raise InputError(f"{place}: {str(error).removeprefix('The schema: ')}") from None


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


def _check_cohort(plan: Plan, person: str | None) -> None:
    clients = with_policy(plan.clients_of("", Table.empty(plan.row_type)), Policy())
    with _in("person"):
        clients = Identified(person).of(clients)
    for view in plan.derived:
        with _in(f"[derived] {view.column}"):
            clients = view.of(clients)
    with _in("where"):
        Cohort(clients).where(plan.where)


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
    fields = [
        f for f in dataclasses.fields(methods.analysis_class(method)) if f.init and f.name != "out"
    ]
    choosing = _CHOOSING if method in ("table_one", *methods.MODELS) else ()
    for key in entry.keys() & _ELSEWHERE.keys():
        raise InputError(f"{key}: An analysis cannot have it. {_ELSEWHERE[key]}.")
    _only(entry, [*_COMMON, *choosing, *(field.name for field in fields)], method)
    for field in fields:
        if (
            field.default is field.default_factory is dataclasses.MISSING
            and field.name not in entry
        ):
            raise InputError(f"{field.name}: {method} needs it. Add a line {field.name} = ...")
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


def _check(plan: Plan, name: str) -> None:
    """Works out all that it would ask. An error is put down to the first key that fails by
    itself."""
    try:
        variables = plan.blank(name)[1].variables
        columns = plan.analyses[name].columns
        for column in [*(columns.select or ()), *(columns.ignore or ())]:
            cells.spelled(variables, column)
        for frame in plan.frames(name):
            _check_event(plan, frame)
        plan.digest_of(name)
    except (CoveyError, TypeError, AttributeError) as error:
        key = _faulty_key(plan, name, str(error))
        message = (
            str(error)
            if isinstance(error, CoveyError)
            else f"A value is of the wrong kind ({error})."
        )
        raise InputError(f"{key}: {message}" if key else message) from error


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


def _faulty_key(plan: Plan, name: str, message: str) -> str | None:
    """The key that the message names, or whose text has a part that it names."""
    entry = {
        key: value
        for key, value in plan.analyses[name].entry.items()
        if key not in ("method", "title")
    }
    for key in entry:
        if message.startswith(f"{key}="):
            return key
    for part in re.findall(r"'([^']+)'|\"([^\"]+)\"", message.partition(" Its ")[0]):
        for key, value in entry.items():
            texts = value if isinstance(value, list) else [value]
            if any(_has_part(str(text), "".join(part)) for text in texts):
                return key
    return next((key for key in entry if f"{key}=" in message or key in message.split()), None)


def _has_part(text: str, part: str) -> bool:
    with contextlib.suppress(CoveyError):
        if any(node.label == part for node in parse(text).walk()):
            return True
    return text == part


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
