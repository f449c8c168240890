"""Strategies that summarise or reshape a table."""

import polars as pl

from pipecfg.errors import ColumnTypeError, DataError, UsageError
from pipecfg.plugins import strategy
from pipecfg.spec.scalars import as_text
from pipecfg.strategies.arguments import Formula, Names, about, find_columns
from pipecfg.tables.columns import BOOLEAN, EMPTY, INTEGER, TEXT, find_column, type_name
from pipecfg.tables.expr.functions import aggregate_by_name, call, count_over
from pipecfg.tables.expr.tree import Call, Expression, Literal
from pipecfg.tables.plan import Aggregate, Explode, Plan, Select, spare_name
from pipecfg.tables.rules import Rule, enforce, quoted
from pipecfg.tables.table import LazyTable
from pipecfg.tables.unions import shared_type, widen

MAX_PIVOT_COLUMNS = 5_000


@strategy(lazy=True)
def aggregate(input: LazyTable, /, by: Names | None = None, **columns: Formula) -> LazyTable:
    """One row for each group of `by`, in order of first appearance, or one row in all. Null is a group too.

    Each other key is a new column, from an SQL aggregate. One may use those above it.

    - aggregate:
        by: country
        orders: count(*)
        revenue: sum(amount)
    """
    from pipecfg.sql.bind import bind_aggregate

    if not by and not columns:
        raise UsageError("'aggregate' needs 'by', or a column such as `rows: count(*)`")

    def build(plan: Plan) -> Plan:
        with about("by"):
            keys = find_columns(by, plan.columns)
        outputs: dict[str, Expression] = {}
        for name, formula in columns.items():
            with about(name):
                if name in keys:
                    raise UsageError(f"'{name}' is in `by` too; give the new column another name")
                outputs[name] = bind_aggregate(formula, plan.columns, keys, outputs)
        return Aggregate(plan, keys, outputs)

    return input.then(build).closed()


@strategy(lazy=True)
def pivot(
    input: LazyTable, *, index: Names | None = None, columns: str, values: str, aggregate: str | None = None
) -> LazyTable:
    """Make a column of each value of `columns`, with a row for each `index` (by default, all other columns).

    Where several rows meet in a cell, `aggregate` combines them: sum, count, avg, min, max, first and so on.
    Without it, that is an error. A cell that no row meets is null.

    - pivot: {index: customer_id, columns: country, values: amount, aggregate: sum}
    """

    def resolve_columns(plan: Plan) -> tuple[list[str], str, str]:
        label, value = find_column(columns, plan.columns), find_column(values, plan.columns)
        if (dtype := plan.columns[label]).is_nested():
            raise ColumnTypeError(f"'{label}' is {type_name(dtype)}, so its values cannot name columns", label)
        keys = find_columns(index, plan.columns) if index is not None else plan.columns
        return [name for name in keys if name != label and (index is not None or name != value)], label, value

    def unique_cell_rule(plan: Plan) -> tuple[Plan, list[Rule]]:
        keys, label, _ = resolve_columns(plan)
        repeated = call(">", count_over([plan.column(name) for name in (*keys, label)]), Literal(INTEGER, 1))
        return plan, [Rule(repeated, f"{quoted([*keys, label])} is repeated", [*keys, label])]

    def to_cells(plan: Plan) -> Plan:
        keys, label, value = resolve_columns(plan)
        with about("aggregate"):
            cell = aggregate_by_name(aggregate or "first", plan.column(value))
        return Aggregate(plan, [*keys, label], {spare_name("cell", plan.columns): cell})

    def spread(plan: Plan) -> Plan:
        *keys, label, cell = plan.columns
        outputs = {}
        for label_value in labels:
            name, column = as_text(label_value), plan.column(label)
            if name in keys or name in outputs:
                raise DataError(f"'{label}' holds '{name}', and there is already a column of that name")
            in_column = (
                call("is_null", column)
                if label_value is None
                else Call(BOOLEAN, "=", (column, Literal(column.type, label_value)))
            )
            outputs[name] = aggregate_by_name("first", plan.column(cell), in_column)
        return Aggregate(plan, keys, outputs) if keys or outputs else Select(plan, {})

    if not aggregate:
        enforce(input, unique_cell_rule, advice="; say with `aggregate: sum`, for example, how to combine them")
    cells = input.then(to_cells)
    found = cells.collect()[:, -2].unique(maintain_order=True)
    labels = found.to_list()
    if not found.equals(pl.Series(labels, dtype=found.dtype)):
        raise DataError(f"'{found.name}' holds nanoseconds, which a column's name cannot; round them first")
    if len(labels) > MAX_PIVOT_COLUMNS:
        raise DataError(f"this would make {len(labels):,} columns: the limit is {MAX_PIVOT_COLUMNS:,}")
    table = cells.then(spread)
    table.open = not labels  # no rows, so no telling which columns later steps may expect
    return table


@strategy(lazy=True)
def unpivot(
    input: LazyTable, index: Names | None = None, columns: Names | None = None, name: str = "name", value: str = "value"
) -> LazyTable:
    """Turn `columns` into rows: each keeps the `index` columns, and gets a column's `name` and its `value`.

    Either of `index` and `columns` defaults to all the others.

    - unpivot: {index: country, columns: [id, customer_id], name: kind, value: number}
    """

    def build(plan: Plan) -> Plan:
        keys, melted = find_columns(index, plan.columns), find_columns(columns, plan.columns)
        melted = melted or [column_name for column_name in plan.columns if column_name not in keys]
        keys = keys if index is not None else [column_name for column_name in plan.columns if column_name not in melted]
        if len({*keys, name, value}) < len(keys) + 2:
            raise UsageError("'name' and 'value' must differ from each other and from the index columns")
        if not melted and input.open:
            return Select(plan, plan.kept(keys) | {name: Literal(TEXT, None), value: Literal(EMPTY, None)})
        if not melted:
            raise UsageError("no column is left to turn into rows")
        dtype = shared_type(
            ((column_name, plan.columns[column_name]) for column_name in melted), "cast them to one type, such as text"
        )
        items = Call(
            pl.List(dtype), "list_value", tuple(widen(plan.column(column_name), dtype) for column_name in melted)
        )
        lists = {name: Literal(pl.List(TEXT), tuple(melted)), value: items}
        return Explode(Select(plan, plan.kept(keys) | lists), [name, value])

    return input.then(build).closed(unless=input.open)
