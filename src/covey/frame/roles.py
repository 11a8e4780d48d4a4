"""Which columns of a table are variables, where the user has not said. The others are ids, dates,
free text and lists."""

import itertools
import re
from collections.abc import Iterable

from covey.core.errors import option
from covey.data.readers.tables.names import is_record_number
from covey.frame.cohort import Cohort
from covey.queries import ID_PREFIX

IDS, FREE_TEXT = "ids", "values that rarely repeat, like ids or free text"
DATES = "dates; a schema can make the time between two of them a variable"

_LIKE_AN_ID = re.compile(
    r"(?i:(^|[\W_])id|^index|^(study|hospital)[\W_]?(id|no\.?|nr|number|#))$|[a-z]I[Dd]$"
)
_CODE = re.compile(r"(?i)(concept|code|type|status|category)[\W_]?id$")
# What pandas and the readers call a table's index, once it has been saved as a column.
_INDEX = re.compile(r"(?i:unnamed: [\d.]+|level_0|__index_level_\d+__)")
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/. ])(\d\d?|[A-Za-z]{3})\3\d{4}|\d\d?/\d\d?/\d\d)([T ].*)?"
)


def ruled_out(cohort: Cohort, name: str) -> str:
    """Why a column is no variable whatever its values, or ""."""
    variable, wanted = cohort.variables[name], cohort.names(name)
    if variable.type == "list":
        return "lists or bytes"
    if variable.type == "id":
        return f"{IDS}, by the {'schema' if variable.from_schema else 'name'}"
    if variable.from_schema:
        return {"text": "text, by the schema", "date": DATES}.get(variable.type, "")
    if wanted:
        return ""
    if variable.type == "date":
        return DATES
    if not holds_ids(cohort, name):
        return ""
    why = "by the name"
    if _INDEX.fullmatch(name):
        why = "or with no name, like the row numbers that pandas saves"
    cure = option("numeric" if variable.type == "number" else "categorical")
    return f"{IDS}, {why}; {cure} overrules that"


def holds_ids(cohort: Cohort, name: str) -> bool:
    """Whether a column is `ruled_out` as ids."""
    variable = cohort.variables[name]
    if variable.type in ("id", "list") or variable.from_schema or cohort.names(name):
        return variable.type == "id"
    is_put_away = ID_PREFIX + name in cohort.clients.variables
    is_named_so = _INDEX.fullmatch(name) or (_LIKE_AN_ID.search(name) and not is_code(name))
    return variable.type != "date" and bool(is_put_away or is_record_number(name) or is_named_so)


def is_code(name: str) -> bool:
    """Whether a column's name says that its numbers stand for categories, like
    `race_concept_id`."""
    return bool(_CODE.search(name))


def are_dates(levels: Iterable[str]) -> bool:
    """Whether most of the first levels are dates, written in any usual way."""
    first = list(itertools.islice(levels, 100))
    return 2 * sum(bool(_DATE.fullmatch(text)) for text in first) > len(first)
