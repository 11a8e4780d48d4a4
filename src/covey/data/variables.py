"""What a table's columns mean, beyond their dtypes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from covey.core.types import STRING, StructType, TensorType, Type
from covey.data.readers.tables.names import is_record_number, may_be_record_number

VariableType = Literal["number", "boolean", "category", "date", "id", "text", "list"]

SECONDS = "seconds"  # the unit of a duration


@dataclass(frozen=True)
class Variable:
    """What a file or a schema says of a column.

    Attributes:
        type: A "number", or a duration, is stored as numbers. A "boolean" is bool, or 1.0, 0.0
            and NaN if it has gaps. A "date" is ISO 8601 text, which `as_days` makes numbers of.
            A "category" is text, or numbers if its levels are. An "id" and "text" are text.
            A "list" has several values in a cell.
        levels: A category's levels as text, in their order. Some may have no row. A file that
            lists no levels may hold further values.
        labels: The value labels of an SPSS, Stata or SAS file, by code.
        description: The schema's description, or the file's label for the column.
        unit: The schema's unit, or "seconds" for a duration.
        from_schema: Whether a schema defines the variable.
    """

    type: VariableType
    levels: tuple[str, ...] = ()
    labels: Mapping[Any, str] = field(default_factory=dict, hash=False)
    description: str = ""
    unit: str = ""
    from_schema: bool = False


def is_id(name: str, variable: Variable) -> bool:
    """Whether a column holds record numbers, by its schema or by its name."""
    return variable.type == "id" or is_record_number(name)


def may_be_id(name: str, variable: Variable) -> bool:
    """Whether it `is_id`, or its values will have to tell."""
    is_open = not variable.from_schema and variable.type not in ("boolean", "date", "list")
    return is_id(name, variable) or (is_open and may_be_record_number(name))


def columns_of(row: Type) -> dict[str, TensorType]:
    """The columns of a table's row, or none if it is something else."""
    items = list(row.items()) if isinstance(row, StructType) else []
    columns = {name: leaf for name, leaf in items if name and isinstance(leaf, TensorType)}
    return columns if len(columns) == len(items) else {}


def holds_codes(column: str) -> bool:
    """Whether its name shows that a column's numbers are categories, as OMOP's concepts are."""
    return re.search(r"concept[\s_]*id$", column, re.IGNORECASE) is not None


def variables_of(row: Type, known: Mapping[str, Variable]) -> dict[str, Variable]:
    """A variable for each column: the `known` one if it suits the dtype, or else a plain one."""
    variables = {}
    for name, leaf in columns_of(row).items():
        suitable: tuple[VariableType, ...]
        if leaf.shape != ():
            suitable = ("list",)
        elif leaf.dtype == STRING:
            suitable = ("text", "category", "date", "id")
        elif leaf.dtype == bool:
            suitable = ("boolean",)
        elif holds_codes(name):
            suitable = ("category", "number", "boolean")
        else:
            suitable = ("number", "boolean", "category")
        is_known = name in known and known[name].type in suitable
        variables[name] = known[name] if is_known else Variable(suitable[0])
    return variables
