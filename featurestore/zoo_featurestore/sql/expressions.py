"""Static analysis of SQL row expressions: the columns that they read, and whether they are deterministic."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from zoo_featurestore.sql.database import fetch_rows

type _SyntaxNode = dict[str, Any]

MAX_EXPRESSION_LENGTH = 100_000
_MULTI_ROW_CLASSES = ("WINDOW", "SUBQUERY", "STAR")
# DuckDB's catalog misreports these (name, argument count) pairs: `age(t)` reads the clock, `hash` and `version` change
# between releases, and `error` only raises.
_DETERMINISM_OVERRIDES = {("age", 1): False, ("hash", None): False, ("version", 0): False, ("error", 1): True}
_CLOCK_KEYWORDS = {"current_timestamp", "current_date", "current_time", "localtime", "localtimestamp"}
_CATALOG_QUERY = """
    SELECT function_name, len(parameters), stability, macro_definition,
           regexp_matches(concat(parameter_types::VARCHAR, return_type), 'TIME ZONE|TZ') AS uses_time_zone
    FROM duckdb_functions()
    WHERE function_type IN ('scalar', 'macro')
"""


@dataclass(frozen=True, slots=True)
class _Overload:
    """One row of DuckDB's function catalog."""

    parameter_count: int
    stability: str | None
    macro_definition: str | None
    uses_time_zone: bool | None


@lru_cache(maxsize=1024)
def find_referenced_columns(expression: str) -> tuple[str, ...]:
    """Return the columns that `expression` reads. Raise ValueError unless it is a function of a single row."""
    tree = _parse_expression(expression)
    for node in _iter_nodes(tree):
        if node.get("class") in _MULTI_ROW_CLASSES or node.get("function_name") == "unnest":
            raise ValueError(
                f"{expression!r} must depend only on the columns of one row. "
                "For a statistic over several rows, use a count, mean or likelihood feature"
            )
    names = {name.lower(): name for name in _iter_free_names(tree, frozenset())}
    if not names:
        raise ValueError(f"{expression!r} reads no column")
    return tuple(names.values())


@lru_cache(maxsize=1024)
def _parse_expression(expression: str) -> _SyntaxNode:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"an SQL expression may have at most {MAX_EXPRESSION_LENGTH:,} characters")
    [(serialized,)] = fetch_rows("SELECT json_serialize_sql(?)", [f"SELECT ({expression}\n)"])
    parsed = json.loads(serialized)
    if parsed["error"]:
        raise ValueError(f"{expression!r} is not valid SQL: {parsed['error_message']}")
    select = parsed["statements"][0]["node"]
    has_one_item = len(parsed["statements"]) == 1 and len(select.get("select_list", ())) == 1
    if not has_one_item or select["from_table"]["type"] != "EMPTY":
        raise ValueError(f"{expression!r} must be one SQL expression")
    return select


def _get_children(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return list(tree.values())
    return tree if isinstance(tree, list) else []


def _iter_nodes(tree: Any) -> Iterator[_SyntaxNode]:
    if isinstance(tree, dict):
        yield tree
    for child in _get_children(tree):
        yield from _iter_nodes(child)


def _iter_free_names(tree: Any, lambda_parameters: frozenset[str]) -> Iterator[str]:
    """Yield the names in `tree` that no enclosing lambda binds."""
    node = tree if isinstance(tree, dict) else {}
    if node.get("class") == "LAMBDA" and node.get("syntax_type") != "SINGLE_ARROW":  # `->` is JSON extraction
        bound_names = {name.lower() for name in _iter_free_names(node["lhs"], frozenset())}
        yield from _iter_free_names(node["expr"], lambda_parameters | bound_names)
        return
    name = node["column_names"][0] if node.get("class") == "COLUMN_REF" else _get_method_receiver(node)
    if name and name.lower() not in lambda_parameters:
        yield name
    for child in _get_children(tree):
        yield from _iter_free_names(child, lambda_parameters)


def _get_method_receiver(node: _SyntaxNode) -> str | None:
    """Return the column in `column.function()`, which the parser reports as a schema."""
    schema = node.get("schema") if node.get("class") == "FUNCTION" else None
    return None if schema in ("main", "pg_catalog") else schema


def check_deterministic(expression: str) -> None:
    """Raise ValueError if `expression` reads the clock, a random number or the session, also through a macro."""
    if name := _find_nondeterministic_name(_parse_expression(expression), frozenset()):
        raise ValueError(
            f"{expression!r} is not deterministic: {name!r} reads the clock, a random number or the session. "
            "A row must get the same value in training and in scoring, so use a column or a constant"
        )


@cache
def _load_function_catalog() -> dict[str, list[_Overload]]:
    catalog = defaultdict[str, list[_Overload]](list)
    for name, *attributes in fetch_rows(_CATALOG_QUERY):
        catalog[name].append(_Overload(*attributes))
    return dict(catalog)


def _find_nondeterministic_name(tree: _SyntaxNode, enclosing_macros: frozenset[str]) -> str | None:
    for node in _iter_nodes(tree):
        if node.get("class") == "COLUMN_REF" and enclosing_macros and node["column_names"][0] in _CLOCK_KEYWORDS:
            return node["column_names"][0]
        if node.get("class") == "SUBQUERY":
            return "SELECT"
        if node.get("class") == "FUNCTION":
            name = node["function_name"].lower()
            argument_count = len(node.get("arguments", ())) + bool(_get_method_receiver(node))
            if not _is_deterministic(name, argument_count, enclosing_macros):
                return name
    return None


def _is_deterministic(name: str, argument_count: int, enclosing_macros: frozenset[str]) -> bool:
    for key in ((name, argument_count), (name, None)):
        if key in _DETERMINISM_OVERRIDES:
            return _DETERMINISM_OVERRIDES[key]
    for overload in _load_function_catalog().get(name, ()):
        if overload.macro_definition and name not in enclosing_macros:
            if _find_nondeterministic_name(_parse_expression(overload.macro_definition), enclosing_macros | {name}):
                return False
        elif overload.stability == "VOLATILE":
            return False
        elif overload.stability == "CONSISTENT_WITHIN_QUERY":
            # A function of a zoned argument reads only the session's time zone, which is always UTC here.
            reads_only_time_zone = overload.parameter_count > 0 and overload.uses_time_zone
            if not reads_only_time_zone:
                return False
    return True
