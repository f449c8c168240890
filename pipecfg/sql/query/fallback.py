"""Plans a whole query for DuckDB: the columns that go in, and those that come out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

import polars as pl

from pipecfg.column import (
    BOOLEAN,
    DATE,
    EMPTY,
    FLOAT,
    INTEGER,
    TEXT,
    Columns,
    deduplicate_names,
    mixed_type,
    with_constants,
)
from pipecfg.engines.duckdb import database
from pipecfg.engines.duckdb.database import DuckError, ResultColumn, quote_text
from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.expressions.coercion import by_value, cast
from pipecfg.expressions.functions import call, window_call
from pipecfg.expressions.literals import NULL
from pipecfg.expressions.tree import DuckCall, DuckSql, Expression, Literal, SortKey, Volatile, Window
from pipecfg.sql.fallback import fault_of, plain_types, shared_zone
from pipecfg.sql.query.column_uses import ColumnUses, Source, Value
from pipecfg.sql.query.syntax import DuckQuery
from pipecfg.sql.scope import with_floats
from pipecfg.tables.combining import stacked
from pipecfg.tables.plan import Distinct, Filter, Plan, Query, Select, spare_name

_MAX_UNTYPED = 3
_IN_MICROSECONDS = "in an earlier step, calculate with it, or cast it to `timestamp` or `timestamptz`"


def plan_query(query: DuckQuery, tables: Mapping[str, Plan]) -> Plan:
    named = query.names()
    columns = ColumnUses(query, tables)
    as_written = _needed_as_written(columns)
    inputs = {table: _input(table, plan, columns, named, as_written) for table, plan in tables.items()}
    computed = (
        source for source, uses in columns.uses.items() if uses - {"shown", "order"} or source[1].casefold() in named
    )
    zone = shared_zone(map(columns.type_of, computed))
    try:
        text, inputs, results = _describe(query, inputs, columns, zone)
    except DuckError as error:
        raise fault_of(error, (name for plan in tables.values() for name in plan.columns)) from None

    names = deduplicate_names([result.name.replace("count_star()", "count(*)") for result in results])
    types, sources = {}, {}
    for name, result, value in zip(names, results, columns.results([result.name for result in results]), strict=True):
        sources[name] = tuple(sorted(value.made_from))
        parts = (part for source in value.made_from for part in plain_types(columns.type_of(source)))
        keeps_decimals = value.has_decimal_cast or any(part.is_decimal() for part in parts)
        dtype = result.type if keeps_decimals else with_floats(result.type)
        types[name] = _result_type(value, dtype, [columns.type_of(source) for source in sorted(value.copies)])
    for key in sorted(map(sorted, columns.sort_keys)):
        if not as_written.isdisjoint(key):
            inputs[spare_name("same order", [*inputs, *named])] = _same_order(key, tables)
    selectors = tuple(sorted(columns.selectors))
    return Query(text, inputs, types, sources, selectors, zone, Volatile() if query.is_volatile else None)


def _result_type(value: Value, found: pl.DataType, originals: Sequence[pl.DataType]) -> pl.DataType:
    """Return the type of a result. One that only hands columns on gets theirs back, with its zone and its reading."""
    originals = [dtype for dtype in originals if dtype != EMPTY]
    if not originals or any(dtype != originals[0] for dtype in originals):
        return found
    own = with_constants(mixed_type(originals), sorted(value.constants))
    if value.kinds == {"list"} and found == pl.List(own):
        return pl.List(own)
    if isinstance(own, pl.Enum) and not found.is_nested():
        return own if value.kinds <= {"label"} else TEXT
    kinds = (pl.Datetime, pl.Duration, (pl.Float32, pl.Float64))  # within which DuckDB may have had another precision
    is_alike = own == found or any(isinstance(own, kind) and isinstance(found, kind) for kind in kinds)
    return own if is_alike and not value.kinds else found


def _needed_as_written(columns: ColumnUses) -> set[Source]:
    """Return the columns that the query needs as they are. DuckDB cannot also get these by their value."""
    kept = {source for source, uses in columns.uses.items() if uses & {"shown", "key", "text"}}
    for _ in columns.sort_keys:  # the columns of one key must have one form
        kept.update(*(key for key in columns.sort_keys if not kept.isdisjoint(key)))
    return kept


def _input(table: str, plan: Plan, columns: ColumnUses, named: set[str], as_written: set[Source]) -> Plan:
    """Return the columns of a table that the query needs, in the form in which it needs them."""
    outputs: dict[str, Expression] = {}
    for name in plan.columns:
        if (table, name) in columns.uses or name.casefold() in named:
            outputs[name] = plan.column(name)
        elif (table, name) in columns.excluded:  # which must be there, but needs no values
            outputs[name] = Literal(BOOLEAN, None)
    spellings: dict[str, str] = {}
    for name, column in outputs.items():
        if (other := spellings.setdefault(name.casefold(), name)) != name:
            raise UsageError(f"this query cannot tell the columns '{other}' and '{name}' apart; rename one first", name)
        uses = columns.uses.get((table, name), set())
        if "key" in uses:
            plan.require_keys([name])
        if column.type == pl.Float32 and ("value" in uses or name.casefold() in named):
            outputs[name] = cast(column, FLOAT)
        elif isinstance(column.type, pl.Enum) and "mixed" in uses and "order" not in uses:
            outputs[name] = cast(column, TEXT)
        elif (table, name) not in as_written:
            outputs[name] = _calculable(column) if uses else column
        elif "value" in uses and (value := _calculable(column)) is not column:
            if not isinstance(column.type, pl.Datetime):
                raise ColumnTypeError(f"this query uses '{name}' both as text and by its value; {_advice(value)}", name)
            message = f"this query would lose the nanoseconds of '{name}'; {_IN_MICROSECONDS}"
            plan, outputs[name] = _checked(plan, call("is_not_distinct", column, value), message), value
    return Select(plan, outputs or {spare_name("nothing", named): NULL})


def _calculable(column: Expression) -> Expression:
    """Return the column as the planner calculates with it: text by its value, and a timestamp in microseconds."""
    if isinstance(column.type, pl.Datetime) and column.type.time_unit == "ns":
        return cast(column, pl.Datetime("us", column.type.time_zone))
    return by_value(column)


def _checked(plan: Plan, condition: Expression, message: str) -> Plan:
    """Return the plan, which now fails with the message if a row does not meet the condition."""
    sql = DuckSql(("if(", 0, f", true, error({quote_text(message)}))"))
    return Filter(plan, DuckCall(BOOLEAN, "check", (condition,), sql))


def _advice(value: Expression) -> str:
    return f"in an earlier step, cast it to {'a number' if value.type.is_numeric() else 'a date'} or derive one from it"


def _same_order(key: Sequence[Source], tables: Mapping[str, Plan]) -> Plan:
    """Return a table that fails to be computed if the text of a sort key has another order than its values."""
    columns = [(tables[table], tables[table].column(name)) for table, name in key]
    cells = stacked([Select(plan, {"text": column, "value": by_value(column)}) for plan, column in columns])
    cells = Distinct(cells, ["text"])
    rank = window_call("dense_rank", [], "")
    ranks = (Window(INTEGER, rank, (), (SortKey(column),)) for column in cells.kept().values())
    message = f"this query would order '{key[0][1]}' by its letters, not by its value; {_advice(cells.column('value'))}"
    return _checked(cells, call("=", *ranks), message)


def _describe(
    query: DuckQuery, inputs: dict[str, Plan], columns: ColumnUses, zone: str
) -> tuple[str, dict[str, Plan], list[ResultColumn]]:
    """Return the text and the tables with which DuckDB accepts the query, and its columns."""
    errors: list[DuckError] = []
    for tables in _with_types(inputs, columns):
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


def _with_types(inputs: dict[str, Plan], columns: ColumnUses) -> Iterator[dict[str, Plan]]:
    """Yield the tables, and then with each guess at a type for the columns that have no values, and so have none."""
    yield inputs
    empty = [
        source for source, uses in columns.uses.items() if uses & {"value", "text"} and columns.type_of(source) == EMPTY
    ]
    kinds = (DATE, INTEGER, TEXT)
    guesses: Iterable[tuple[pl.DataType, ...]] = (
        product(kinds, repeat=len(empty)) if len(empty) <= _MAX_UNTYPED else ((kind,) * len(empty) for kind in kinds)
    )
    for guess in guesses:
        nulls = {source: Literal(dtype, None) for source, dtype in zip(empty, guess, strict=True)}
        yield {
            table: Select(plan, {name: nulls.get((table, name), value) for name, value in plan.kept().items()})
            for table, plan in inputs.items()
        }
