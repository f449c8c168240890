"""Strategies that change a table's columns and keep its rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import polars as pl

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.plugins import strategy
from pipecfg.protocols import Sql
from pipecfg.spec.scalars import as_text
from pipecfg.sql.scope import struct_field
from pipecfg.strategies.arguments import Formula, Names, about, computed_once, find_columns, resolve_keys
from pipecfg.tables.columns import DATE, EMPTY, TIMESTAMP, type_name
from pipecfg.tables.convert.records import series_from_values
from pipecfg.tables.expr.coercion import widened_type
from pipecfg.tables.expr.functions import call
from pipecfg.tables.expr.literals import fold_cast, literal
from pipecfg.tables.expr.tree import Expression, Literal, referenced_columns
from pipecfg.tables.plan import Plan, Select
from pipecfg.tables.table import LazyTable
from pipecfg.tables.unions import widen


@strategy(lazy=True)
def select(input: LazyTable, columns: Names) -> LazyTable:
    """Keep these columns, in this order.

    - select: [id, amount]
    """
    return input.then(lambda plan: _select_nonempty(plan, plan.kept(find_columns(columns, plan.columns)))).closed()


@strategy(lazy=True)
def drop(input: LazyTable, columns: Names) -> LazyTable:
    """Remove these columns.

    - drop: country
    """

    def build(plan: Plan) -> Plan:
        dropped = find_columns(columns, plan.columns)
        kept = plan.kept(name for name in plan.columns if name not in dropped)
        return Select(plan, kept) if input.open else _select_nonempty(plan, kept)

    return input.then(build)


def _select_nonempty(plan: Plan, outputs: dict[str, Expression]) -> Plan:
    if not outputs:
        raise UsageError("no column would be left")
    return Select(plan, outputs)


@strategy(lazy=True)
def rename(input: LazyTable, /, **names: str) -> LazyTable:
    """Give columns new names.

    - rename: {id: order_id}
    """

    def build(plan: Plan) -> Plan:
        new = resolve_keys(names, plan)
        return Select(
            plan, _require_unique_names([(new.get(name, name), expression) for name, expression in plan.kept().items()])
        )

    return input.then(build)


def _require_unique_names(columns: list[tuple[str, Expression]]) -> dict[str, Expression]:
    outputs: dict[str, Expression] = {}
    for name, expression in columns:
        if name in outputs:
            raise UsageError(f"there would be two columns named '{name}'; rename or drop the other first", name)
        outputs[name] = expression
    return outputs


@strategy(lazy=True)
def derive(input: LazyTable, /, **columns: Formula) -> LazyTable:
    """Add or replace columns, each from an SQL expression. One may use those above it.

    - derive:
        gross: round(amount * 1.19, 2)
        large: gross > 100
    """
    from pipecfg.sql.bind import bind

    def build(plan: Plan) -> Plan:
        known, batch = dict(plan.columns), dict[str, Expression]()
        _require_one_spelling(columns, plan)
        for name, formula in columns.items():
            with about(name, formula):
                expression = bind(formula, known)
            used = referenced_columns(expression)
            if used & batch.keys():
                plan, batch = Select(plan, plan.kept() | batch), {}
            if name not in known:  # `amount: amount * 2` replaces Amount
                name = next((column_name for column_name in used if column_name.casefold() == name.casefold()), name)
            batch[name], known[name] = expression, expression.type
        return Select(plan, plan.kept() | batch)

    return computed_once(input.then(build))


def _require_one_spelling(formulas: Mapping[str, Sql], plan: Plan) -> None:
    """Refuse `amount: Amount * 2`, which may mean to replace the column or to add one."""
    from pipecfg.sql.parse import column_names

    spellings = Counter(map(str.casefold, plan.columns))
    doubtful = {
        name.casefold(): name for name in formulas if name not in plan.columns and spellings[name.casefold()] == 1
    }
    for key, formula in formulas.items() if doubtful else ():
        for used in column_names(formula):
            if (name := doubtful.get(used.casefold(), used)) != used:
                with about(key, formula):
                    raise UsageError(
                        f"'{name}' and '{used}' spell one column in two ways; "
                        "spell it alike to replace it, or give the new column another name",
                        used,
                    )


@strategy(lazy=True)
def fill(input: LazyTable, /, every_column: Any = None, **values: Any) -> LazyTable:
    """Put a value in the place of each null. A value alone goes into every column that it fits as it is.

    - fill: {amount: 0, country: unknown}
    - fill: 0
    """
    return input.then(lambda plan: Select(plan, plan.kept() | filled(plan, every_column) | filled(plan, values)))


def filled(plan: Plan, values: object) -> dict[str, Expression]:
    """Return the columns that a `fill` changes. `values` is a mapping by column, or one value for all that it fits."""
    if isinstance(values, Mapping):
        found = resolve_keys({as_text(name): value for name, value in values.items()}, plan)
    else:
        found = {name: values for name, dtype in plan.columns.items() if values is not None and _fits(values, dtype)}
    return {name: _fill_nulls(plan, name, value) for name, value in found.items()}


def _fits(value: object, dtype: pl.DataType) -> bool:
    if isinstance(value, list):
        raise UsageError("'fill' takes one value for all columns, or a mapping such as {amount: 0}")
    own = literal(value).type
    if own.is_numeric() and dtype.is_numeric():
        return fold_cast(literal(as_text(value)), widened_type(dtype)) is not None
    if isinstance(dtype, pl.Enum):
        return value in dtype.categories.to_list()
    return dtype in (own, EMPTY) or (own.is_temporal() and isinstance(dtype, pl.Datetime))


def _fill_nulls(plan: Plan, name: str, value: object) -> Expression:
    column = plan.column(name)
    if value is None:
        return column
    if isinstance(value, list):
        items = series_from_values(name, [literal(item).value for item in value])
        fill_value = Literal(pl.List(items.dtype), tuple(items))
    else:
        fill_value = literal(value if column.type == EMPTY else as_text(value))
    if column.type == EMPTY:
        return fill_value
    exact = fill_value if fill_value.type == column.type else fold_cast(fill_value, widened_type(column.type))
    if exact and (column.type != DATE or fold_cast(exact, TIMESTAMP) == fold_cast(fill_value, TIMESTAMP)):
        return call("coalesce", column, exact)
    if column.type.is_numeric() and isinstance(value, float):
        return call("coalesce", widen(column, pl.Float64()), literal(value))
    message = f"'{name}' is {type_name(column.type)}, so it cannot be filled with '{as_text(value)}'"
    raise ColumnTypeError(f"{message}; cast it first", name)


@strategy(lazy=True)
def unnest(input: LazyTable, column: Names) -> LazyTable:
    """Turn a column of records into a column for each field, named `column.field`.

    - use: {value: [{id: 1, address: {city: Rome, zip: "00100"}}]}
    - unnest: address
    """

    def build(plan: Plan) -> Plan:
        outputs: list[tuple[str, Expression]] = []
        records = find_columns(column, plan.columns)
        for name, expression in plan.kept().items():
            if name not in records or expression.type in (EMPTY, pl.Struct({})):
                outputs.append((name, expression))
            elif isinstance(expression.type, pl.Struct):
                outputs += [
                    (f"{name}.{field}", struct_field(expression, field)) for field in expression.type.to_schema()
                ]
            else:
                first = "; explode it first" if isinstance(expression.type, pl.List) else ""
                raise ColumnTypeError(
                    f"unnest needs records, but '{name}' is {type_name(expression.type)}{first}", name
                )
        return Select(plan, _require_unique_names(outputs))

    table = input.then(build)
    # A column without values may stand for any record, so its fields are anyone's guess.
    table.open |= any(table.columns.get(name) == EMPTY for name in find_columns(column, table.parents[0].columns))
    return table
