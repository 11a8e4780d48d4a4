"""Checks a cohort's SQL, and finds what it reads, from the tree that DuckDB's parser gives."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from covey.core.checks import check_instance
from covey.core.errors import InputError
from covey.data.readers.tables.names import listed
from covey.data.readers.tables.sources.delimited import connect

Node = dict[str, Any]

_QUERIES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE")
_TABLE_FUNCTIONS = ("generate_series", "range", "unnest")
_CLOCK = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_CHANGING = ("ago", "gen_random_uuid", "getenv", "now", "random", "setseed", "sleep_ms", "today")
_CHANGING_PREFIXES = ("current_", "get_current_", "transaction_", "txid_", "uuid")
_ONE_QUERY = "The SQL must be one query that starts with SELECT or WITH, and changes nothing."


@dataclass
class Statement:
    """One query that reads nothing but named tables, and gives the same rows each time.

    Attributes:
        tables: The names of those that it reads, in lower case.
        whole: Those of which it may read any column, as `*` does.
        names: All that may name a column.
        texts: The text that it has in quotes.
        is_ordered: Whether it ends in ORDER BY.
    """

    sql: str
    tables: list[str] = field(default_factory=list)
    whole: set[str] = field(default_factory=set)
    names: list[str] = field(default_factory=list)
    texts: set[str] = field(default_factory=set)
    is_ordered: bool = False

    @classmethod
    def parse(cls, sql: str) -> Self:
        check_instance("The SQL", sql, str, "text")
        statement = cls(sql.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}"))
        try:
            root = _tree(statement.sql)
            statement._find_tables(root, frozenset())
        except RecursionError:
            raise InputError("The SQL is nested too deeply. Make steps of it with WITH.") from None
        if not statement.tables:
            raise InputError("The SQL reads no table. Name one after FROM.")
        for node in _nodes(root):
            _check(node)
            statement._note(node)
        statement.whole |= {table for node in _nodes(root) for table in statement._whole_in(node)}
        statement.is_ordered = any(each["type"] == "ORDER_MODIFIER" for each in root["modifiers"])
        return statement

    def _find_tables(self, node: Node, defined: frozenset[str]) -> None:
        """`defined` are the names that WITH has given so far, which hide a table's."""
        for entry in node.get("cte_map", {}).get("map", ()):
            self._find_tables(entry["value"], defined)
            defined |= {entry["key"].lower()}
        if node.get("type") == "RECURSIVE_CTE_NODE":
            defined |= {node["cte_name"].lower()}
        if node.get("type") == "BASE_TABLE":
            name = node["table_name"].lower()
            if node["schema_name"] not in ("", "recurring") or node["catalog_name"]:
                raise InputError(f"The SQL names {name!r} with a schema. Give only its own name.")
            if name not in defined and name not in self.tables:
                self.tables.append(name)
        for child in _children({name: part for name, part in node.items() if name != "cte_map"}):
            self._find_tables(child, defined)

    def _note(self, node: Node) -> None:
        self.names += [*node.get("column_names", ()), *node.get("using_columns", ())]
        if node.get("class") == "FUNCTION" and node["schema"]:  # as in code.lower()
            self.names.append(node["schema"])
        if node.get("class") == "CONSTANT" and node["literal"]["kind"] == "STRING":
            self.texts.add(node["literal"]["text"])

    def _whole_in(self, node: Node) -> list[str]:
        """The tables whose columns this node uses without naming them."""
        if node.get("type") in ("PIVOT", "POSITIONAL_REFERENCE"):
            return self.tables
        if node.get("type") == "JOIN" and node["ref_type"] == "NATURAL":
            return [each["table_name"].lower() for each in _joined_tables(node)]
        if node.get("type") == "BASE_TABLE" and node["column_name_alias"]:
            return [node["table_name"].lower()]
        if node.get("type") != "SELECT_NODE":
            return []
        # A table's name as a value stands for its whole row.
        parts = list(_nodes(node, into_subqueries=False))
        starred = {part["relation_name"].lower() for part in parts if part.get("class") == "STAR"}
        starred |= {p["column_names"][-1].lower() for p in parts if p.get("class") == "COLUMN_REF"}
        return [
            table["table_name"].lower()
            for table in _joined_tables(node["from_table"])
            if starred & {"", (table["alias"] or table["table_name"]).lower()}
        ]


def _tree(sql: str) -> Node:
    with connect() as connection:
        rows = connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
    parsed = json.loads(rows[0][0])
    if parsed["error"] and parsed["error_type"] == "parser":
        line = sql.encode()[: int(parsed.get("position", 0))].count(b"\n") + 1
        raise InputError(f"The SQL cannot be read in line {line}: {parsed['error_message']}.")
    if len(parsed.get("statements", ())) != 1:
        needs_values = " PIVOT needs its values after IN." if "pivot" in sql.lower() else ""
        raise InputError(_ONE_QUERY + needs_values)
    return parsed["statements"][0]["node"]


def _check(node: Node) -> None:
    kind = str(node.get("type"))
    if kind == "SHOW_REF" or (kind.endswith("_NODE") and kind not in _QUERIES):
        raise InputError(_ONE_QUERY)
    if kind == "TABLE_FUNCTION":
        name = node["function"].get("function_name", "").lower()
        if name not in _TABLE_FUNCTIONS:
            raise InputError(
                f"The SQL reads from {name}(). It can read only the site's tables, by their names, "
                f"and {listed(_TABLE_FUNCTIONS)}."
            )
    if changing := _changing(node):
        raise InputError(
            f"The SQL uses {changing}, and so would give other rows each time. Write a fixed date "
            "such as DATE '2024-12-31', or choose rows by hash(id)."
        )


def _changing(node: Node) -> str | None:
    if node.get("sample"):
        return "a sample"
    if node.get("class") == "COLUMN_REF" and node["column_names"][0].lower() in _CLOCK:
        return node["column_names"][0]
    if node.get("class") != "FUNCTION":
        return None
    name = node["function_name"].lower()
    is_age_today = name == "age" and len(node["arguments"]) + bool(node["schema"]) == 1
    is_changing = name in _CHANGING or name.startswith(_CHANGING_PREFIXES)
    return f"{name}()" if is_changing or is_age_today else None


def _joined_tables(source: Node) -> list[Node]:
    if source["type"] == "JOIN":
        return _joined_tables(source["left"]) + _joined_tables(source["right"])
    return [source] if source["type"] == "BASE_TABLE" else []


def _nodes(node: Node, into_subqueries: bool = True) -> Iterator[Node]:
    yield node
    for child in _children(node):
        if into_subqueries or child.get("type") not in _QUERIES:
            yield from _nodes(child, into_subqueries)


def _children(parent: Node | list[Any]) -> Iterator[Node]:
    for part in parent.values() if isinstance(parent, dict) else parent:
        if isinstance(part, dict):
            yield part
        elif isinstance(part, list):
            yield from _children(part)
