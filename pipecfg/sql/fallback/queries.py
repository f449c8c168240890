"""Plans a whole query for DuckDB: the columns that go in, and those that come out."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product

import polars as pl

from pipecfg.engines.duckdb import database
from pipecfg.engines.duckdb.database import DuckError
from pipecfg.engines.duckdb.types import ResultColumn, quote_text
from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.sql.decimals import with_floats
from pipecfg.sql.fallback.columns import ColumnUses
from pipecfg.sql.fallback.errors import fault_of
from pipecfg.sql.fallback.syntax import ParsedQuery
from pipecfg.sql.fallback.types import plain_types, shared_zone
from pipecfg.tables.columns import BOOLEAN, DATE, EMPTY, INTEGER, TEXT, Columns, deduplicate_names
from pipecfg.tables.expr.by_value import by_value, for_ordering
from pipecfg.tables.expr.functions import call, window_call
from pipecfg.tables.expr.literals import NULL
from pipecfg.tables.expr.tree import DuckCall, DuckSql, Expression, Literal, SortKey, Volatile, Window
from pipecfg.tables.plan import Filter, Plan, Query, Select, spare_name

_MAX_UNTYPED = 3


def plan_query(query: ParsedQuery, tables: Mapping[str, Plan]) -> Plan:
    uses = ColumnUses(query)
    inputs = {name: _input(plan, uses) for name, plan in tables.items()}
    types = [(name.casefold(), dtype) for plan in inputs.values() for name, dtype in plan.columns.items()]
    zone = shared_zone([dtype for name, dtype in types if name in uses.named]) if uses.named else "UTC"
    try:
        text, inputs, results = _describe(query, inputs, uses, zone)
    except DuckError as error:
        raise fault_of(error, (name for plan in tables.values() for name in plan.columns)) from None

    asks_for_decimals = any(node.get("type_name") in ("DECIMAL", "NUMERIC") for node in query.nodes())
    names = deduplicate_names([result.name.replace("count_star()", "count(*)") for result in results])
    columns, sources = {}, {}
    for index, (name, result) in enumerate(zip(names, results, strict=True)):
        expressions = uses.expressions_of(index, result.name, len(results))
        made_from, copied = uses.made_from(expressions), uses.copied_from(expressions, only=True)
        if (
            uses.has_star
            and not any(each in made_from for each, _ in types)
            and result.name.casefold() not in uses.named
        ):
            made_from = {each for each, _ in types}  # as for the columns of a PIVOT
        sources[name] = _columns_named(made_from, inputs)
        originals = [dtype for each, dtype in types if each in copied]
        has_decimals = any(
            part.is_decimal() for each, dtype in types if each in made_from for part in plain_types(dtype)
        )
        dtype = result.type if asks_for_decimals or has_decimals else with_floats(result.type)
        columns[name] = originals[0] if len(originals) == 1 and _is_like(originals[0], dtype) else dtype
    selectors = _columns_named(uses.selectors(), inputs)
    return Query(text, inputs, columns, sources, selectors, zone, Volatile() if query.is_volatile else None)


def _columns_named(names: set[str], tables: Mapping[str, Plan]) -> tuple[tuple[str, str], ...]:
    return tuple((table, name) for table, plan in tables.items() for name in plan.columns if name.casefold() in names)


def _is_like(original: pl.DataType, result: pl.DataType) -> bool:
    """Return whether a column that is only handed on gets its own type back, with its zone and its spelling."""
    if isinstance(original, pl.Datetime) and isinstance(result, pl.Datetime):
        return bool(original.time_zone) == bool(result.time_zone) and result.time_unit != "ns"
    return original == result


def _input(plan: Plan, uses: ColumnUses) -> Plan:
    """Return the columns of a table that the query needs."""
    names = [name for name in plan.columns if uses.takes_all or name.casefold() in uses.named]
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise UsageError(f"this query cannot tell the columns '{other}' and '{name}' apart; rename one first", name)
    keys, ordered, calculated, bounded = (uses.used_as(use) for use in ("key", "order", "value", "bound"))
    written = uses.used_as("text") | uses.shown(spellings)
    plan.require_keys(name for name in names if name.casefold() in keys)
    outputs = plan.kept(names)
    for name, column in outputs.items():
        folded = name.casefold()
        if folded in bounded and isinstance(column.type, pl.Enum) and not column.type.categories.is_sorted():
            advice = "list the labels with `in`, or compare in an earlier step"
            raise ColumnTypeError(f"this query would compare '{name}' by its letters, not in its order; {advice}", name)
        value = for_ordering(column) if folded in ordered else by_value(column) if folded in calculated else column
        if value is column or folded not in written:
            outputs[name] = value
        elif folded in calculated:
            raise ColumnTypeError(f"this query uses '{name}' both as text and by its value; {_advice(value)}", name)
        else:
            plan = Filter(plan, _same_order(name, column, value))
    return Select(plan, outputs or {spare_name("nothing", uses.named): NULL})


def _advice(value: Expression) -> str:
    return f"in an earlier step, cast it to {'a number' if value.type.is_numeric() else 'a date'} or derive one from it"


def _same_order(name: str, text: Expression, value: Expression) -> Expression:
    """Return a condition that is true, or fails if DuckDB would put the text in another order than its values."""
    ranks = (Window(INTEGER, window_call("dense_rank", [], ""), (), (SortKey(each),)) for each in (text, value))
    message = f"this query would order '{name}' by its letters, not by its value; {_advice(value)}"
    return DuckCall(
        BOOLEAN, "order", (call("=", *ranks),), DuckSql(("if(", 0, f", true, error({quote_text(message)}))"))
    )


def _describe(
    query: ParsedQuery, inputs: dict[str, Plan], uses: ColumnUses, zone: str
) -> tuple[str, dict[str, Plan], list[ResultColumn]]:
    """Return the text and the tables with which DuckDB accepts the query, and its columns."""
    errors: list[DuckError] = []
    for tables in _with_types(inputs, uses):
        schemas: dict[str, Columns] = {name: plan.columns for name, plan in tables.items()}
        # Many of DuckDB's functions take no integer of 64 bits.
        for text in dict.fromkeys([query.widened("INTEGER", "FLOAT"), query.widened("FLOAT")]):
            try:
                return text, tables, database.describe(text, schemas, zone)
            except DuckError as error:
                errors.append(error)
        if '"NULL"' not in str(errors[0]):
            break
    raise errors[0]


def _with_types(inputs: dict[str, Plan], uses: ColumnUses) -> Iterator[dict[str, Plan]]:
    """Yield the tables, and then with each guess at a type for the columns that have no values, and so have none."""
    yield inputs
    calculated = uses.used_as("value") | uses.used_as("text")
    empty = [
        name.casefold()
        for plan in inputs.values()
        for name, dtype in plan.columns.items()
        if dtype == EMPTY and name.casefold() in calculated
    ]
    kinds = (DATE, INTEGER, TEXT)
    guesses: Iterable[tuple[pl.DataType, ...]] = (
        product(kinds, repeat=len(empty)) if len(empty) <= _MAX_UNTYPED else ((kind,) * len(empty) for kind in kinds)
    )
    for guess in guesses:
        nulls = {name: Literal(dtype, None) for name, dtype in zip(empty, guess, strict=True)}
        yield {
            table: Select(plan, {name: nulls.get(name.casefold(), value) for name, value in plan.kept().items()})
            for table, plan in inputs.items()
        }
