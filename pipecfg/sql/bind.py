"""Gives a parsed expression its columns and types."""

from collections.abc import Mapping, Sequence

from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.sql.nodes import bind_node
from pipecfg.sql.parse import TOO_DEEP, parse
from pipecfg.sql.scope import Scope
from pipecfg.tables.columns import Columns
from pipecfg.tables.expr.functions import condition
from pipecfg.tables.expr.intervals import has_months
from pipecfg.tables.expr.tree import Expression, children

MAX_DEPTH = 100  # engines, hashing and comparing all recurse


def bind(sql: Sql, columns: Columns) -> Expression:
    """An expression with a value for each row."""
    return bind_parsed(parse(sql), Scope(columns))


def bind_condition(sql: Sql, columns: Columns) -> Expression:
    return condition(bind(sql, columns), "this step")


def bind_aggregate(sql: Sql, columns: Columns, keys: Sequence[str], earlier: Mapping[str, Expression]) -> Expression:
    """An expression with a value for each group: over aggregates, `keys`, constants and the `earlier` results."""
    return bind_parsed(parse(sql), Scope(columns, tuple(keys), earlier))


def bind_parsed(node: exp.Expr, scope: Scope) -> Expression:
    try:
        expression = bind_node(node, scope)
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    level = [expression]
    for _ in range(MAX_DEPTH):
        level = list({id(child): child for part in level for child in children(part)}.values())
    if level:
        raise UsageError(TOO_DEEP)
    if has_months(expression):
        raise UsageError("an interval of months or years can only be added to a date, or taken from one", "interval")
    return expression
