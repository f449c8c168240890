"""Strategies that summarise or reshape a table."""

from typing import Any

import polars as pl

from pipecfg.column import DATE, EMPTY, FLOAT, INTEGER, TEXT, TIMESTAMP, find_column, reading_of, type_name
from pipecfg.errors import ColumnTypeError, DataError, UsageError
from pipecfg.expressions.coercion import by_value, cast
from pipecfg.expressions.functions import aggregate_by_name, call, count_over, count_rows, row_number_over
from pipecfg.expressions.tree import AggregateCall, Call, Column, Expression, Literal, can_cast
from pipecfg.plugins import strategy
from pipecfg.spec.scalars import as_text
from pipecfg.strategies.arguments import Formula, Names, about, computed_once, find_columns, listed
from pipecfg.strategies.columns import filled
from pipecfg.tables.combining import joined, shared_type, stacked, widen
from pipecfg.tables.plan import (
    Aggregate,
    Explode,
    Filter,
    InMemory,
    Order,
    Plan,
    Select,
    Sort,
    spare_name,
)
from pipecfg.tables.rules import Rule, enforce, quoted
from pipecfg.tables.table import LazyTable

MAX_PIVOT_COLUMNS = 5_000
_STATISTICS = {"nulls": INTEGER, "distinct": INTEGER, "min": TEXT, "max": TEXT, "mean": FLOAT}
_QUARTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
_DESCRIPTION = {"column": TEXT, "type": TEXT, **_STATISTICS, **dict.fromkeys(_QUARTILES, FLOAT)}
_DESCRIPTION |= {"commonest": TEXT, "why_text": TEXT}
_COMMONEST = 3

Groups = str | list[str | dict[str, Formula]] | dict[str, Formula]


@strategy(lazy=True)
def aggregate(input: LazyTable, /, by: Groups | None = None, **columns: Formula) -> LazyTable:
    """One row for each group of `by`, in order of first appearance, or one row in all. Null is a group too.

    `by` takes columns, and `{name: expression}`. Each other key is a new column, from an SQL aggregate. One may use
    those above it.

    - aggregate:
        by: [country, {large: amount > 100}]
        orders: count(*)
        revenue: sum(amount)
    """
    from pipecfg.sql.bind import bind_aggregate

    if not by and not columns:
        raise UsageError("'aggregate' needs 'by', or a column such as `rows: count(*)`")

    def build(plan: Plan) -> Plan:
        with about("by"):
            keys = _group_keys(by, plan)
        # A key that is computed gets a name of its own, since it may be called like the column that it is made from.
        working = {
            name: name if key == Column(key.type, name) else spare_name(f"key {name}", plan.columns, columns)
            for name, key in keys.items()
        }
        computed = {name: Column(keys[name].type, own) for name, own in working.items() if own != name}
        plain, aliases = [key for key in keys if key not in computed], dict[str, Expression](computed)
        outputs: dict[str, Expression] = {}
        for name, formula in columns.items():
            with about(name):
                if name in keys:
                    raise UsageError(f"'{name}' is in `by` too; give the new column another name")
                outputs[name] = aliases[name] = bind_aggregate(formula, plan.columns, plain, aliases)
        if not computed:
            return Aggregate(plan, list(keys), outputs)
        keyed = Select(plan, plan.kept() | {working[name]: keys[name] for name in computed})
        groups = Aggregate(keyed, list(working.values()), outputs)
        return Select(groups, {name: groups.column(own) for name, own in working.items()} | groups.kept(outputs))

    return computed_once(input.then(build)).closed()


def _group_keys(by: Groups | None, plan: Plan) -> dict[str, Expression]:
    from pipecfg.sql.bind import bind

    keys: dict[str, Expression] = {}
    for entry in listed(by, plan.columns) if isinstance(by, str) else [by] if isinstance(by, dict) else by or []:
        if isinstance(entry, str):
            found = plan.kept([find_column(entry, plan.columns)])
        else:
            found = {name: bind(formula, plan.columns) for name, formula in entry.items()}
        for name, key in found.items():
            if keys.setdefault(name, key) != key:
                raise UsageError(f"`by` has two keys named '{name}'", name)
    return keys


@strategy(lazy=True)
def pivot(
    input: LazyTable,
    *,
    index: Names | None = None,
    columns: str,
    values: Names,
    aggregate: str | None = None,
    fill: Any = None,
) -> LazyTable:
    """Make a column of each value of `columns`, with a row for each `index` (by default, all other columns).

    Where several rows meet in a cell, `aggregate` combines them: sum, count, avg, min, max, first and so on.
    Without it, that is an error. A cell that no row meets is null, or `fill` where that fits. With several `values`,
    the columns are named like `amount_DE`. They come in order of first appearance, or in that of ordered categories,
    such as `bin` makes.

    - pivot: {index: customer_id, columns: country, values: amount, aggregate: sum}
    """

    def resolve_columns(plan: Plan) -> tuple[list[str], str, list[str]]:
        label, shown = find_column(columns, plan.columns), find_columns(values, plan.columns)
        if not shown:
            raise UsageError("'values' needs a column", "values")
        if (dtype := plan.columns[label]).is_nested():
            raise ColumnTypeError(f"'{label}' is {type_name(dtype)}, so its values cannot name columns", label)
        keys = find_columns(index, plan.columns) if index is not None else plan.columns
        return [name for name in keys if name != label and (index is not None or name not in shown)], label, shown

    def unique_cell_rule(plan: Plan) -> tuple[Plan, list[Rule]]:
        keys, label, _ = resolve_columns(plan)
        repeated = call(">", count_over([plan.column(name) for name in (*keys, label)]), Literal(INTEGER, 1))
        return plan, [Rule(repeated, f"{quoted([*keys, label])} is repeated", [*keys, label])]

    def to_cells(plan: Plan) -> Plan:
        keys, label, shown = resolve_columns(plan)
        prefixes.clear()
        prefixes.update({spare_name(f"cell {name}", plan.columns): f"{name}_" * (len(shown) > 1) for name in shown})
        with about("aggregate"):
            outputs = [aggregate_by_name(aggregate or "first", plan.column(name)) for name in shown]
        return Aggregate(plan, [*keys, label], dict(zip(prefixes, outputs, strict=True)))

    def spread(plan: Plan) -> Plan:
        *keys, label = (name for name in plan.columns if name not in prefixes)
        frame = _spread(rows, keys, label, prefixes)
        labels = (frame.width - len(keys)) // len(prefixes)
        origins = [*keys, *(cell for cell in prefixes for _ in range(labels))]
        wide = InMemory(frame, dict(zip(frame.columns, map(plan.columns.__getitem__, origins), strict=True)))
        made = Select(wide, wide.kept(frame.columns[len(keys) :]))
        return Select(wide, wide.kept() | filled(made, fill))

    prefixes: dict[str, str] = {}  # of the new columns' names, for each column of cells
    if not aggregate:
        enforce(input, unique_cell_rule, advice="; say with `aggregate: sum`, for example, how to combine them")
    cells = input.then(to_cells)
    rows = cells.collect()
    table = cells.then(spread)
    table.open = rows.is_empty()  # no rows, so no telling which columns later steps may expect
    return table


def _spread(cells: pl.DataFrame, keys: list[str], label: str, prefixes: dict[str, str]) -> pl.DataFrame:
    """Put each cell in its row and column, in time that does not depend on how many columns there are."""
    found = cells[label].alias("").unique(maintain_order=True)  # Polars would take ^a$ for a pattern
    is_ordered = isinstance(found.dtype, pl.Enum)
    labels = (found := found.sort(nulls_last=True) if is_ordered else found).to_list()
    if not found.equals(pl.Series(labels, dtype=found.dtype)):
        raise DataError(f"'{label}' holds nanoseconds, which a column's name cannot; round them first")
    if (width := len(labels) * len(prefixes)) > MAX_PIVOT_COLUMNS:
        raise DataError(f"this would make {width:,} columns: the limit is {MAX_PIVOT_COLUMNS:,}")

    def numbered(names: list[str]) -> pl.Series:
        """Number the different values of these columns, from 0, in order of first appearance."""
        values = {str(number): cells[name] for number, name in enumerate(names)}
        if not values:
            return pl.zeros(cells.height, INTEGER, eager=True)
        first = pl.DataFrame(values).with_row_index().select(pl.col("index").min().over(list(values)))
        return first.to_series().rank("dense").cast(INTEGER) - 1

    row, column = numbered(keys), numbered([label])
    if is_ordered:
        column = (cells[label].alias("").to_physical().rank("dense").cast(INTEGER) - 1).fill_null(len(labels) - 1)
    height, starts = row.n_unique(), row.is_first_distinct()
    positions = pl.repeat(None, height * len(labels), dtype=pl.UInt32, eager=True)
    positions.scatter(column * height + row, pl.int_range(cells.height, dtype=pl.UInt32, eager=True))
    wide = {name: cells[name].alias("").filter(starts) for name in keys}
    for cell, prefix in prefixes.items():
        stacked = cells[cell].gather(positions)
        for number, text in enumerate(map(as_text, labels)):
            if prefix + text in wide:
                raise DataError(f"'{label}' holds '{text}', and there is already a column named '{prefix}{text}'")
            wide[prefix + text] = stacked.slice(number * height, height)
    return pl.DataFrame(wide)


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


@strategy(lazy=True)
def describe(input: LazyTable) -> LazyTable:
    """Give a row for each column: its `column` name, `type`, `nulls`, `distinct` values, `min`, `max` and `mean`.

    Numbers also get their quartiles: `q1`, `median` and `q3`. `commonest` has up to three values that are repeated,
    with their counts. `why_text` says why a column that is mostly numbers or dates was read as text.
    `min` and `max` are text, since the columns' types differ.

    - describe
    """

    def build(plan: Plan) -> Plan:
        if not plan.columns:
            return InMemory(pl.DataFrame(schema=_DESCRIPTION))
        found = [_statistics(column) for column in plan.kept().values()]
        totals = Aggregate(
            plan, (), {f"{name} {n}": statistics[name] for n, statistics in enumerate(found) for name in _STATISTICS}
        )
        lists: dict[str, Expression] = {
            "at": Literal(pl.List(INTEGER), tuple(range(len(found)))),
            "column": Literal(pl.List(TEXT), tuple(plan.columns)),
            "type": Literal(pl.List(TEXT), tuple(map(type_name, plan.columns.values()))),
            "why_text": Literal(pl.List(TEXT), tuple(map(_why_text, plan.columns.values()))),
        }
        for name, dtype in _STATISTICS.items():
            lists[name] = Call(
                pl.List(dtype), "list_value", tuple(totals.column(f"{name} {n}") for n in range(len(found)))
            )
        rows: Plan = Explode(Select(totals, lists), list(lists))
        for more in (_quartiles(plan), _commonest(plan)):
            rows = joined(rows, more, [("at", "at")], "left")
        return Select(rows, rows.kept(_DESCRIPTION))

    return input.then(build).closed()


def _has_text(dtype: pl.DataType) -> bool:
    return can_cast(dtype, TEXT) and dtype != EMPTY


def _value(column: Expression) -> Expression:
    reading = reading_of(column.type)
    return column if reading is None or reading.doubt else by_value(column)


def _statistics(column: Expression) -> dict[str, Expression]:
    value = _value(column)
    found: dict[str, Expression] = {name: Literal(dtype, None) for name, dtype in _STATISTICS.items()}
    found["nulls"] = call("-", count_rows(), AggregateCall(INTEGER, "count", (column,)))
    found["distinct"] = AggregateCall(INTEGER, "count", (column,), distinct=True)
    for name in ("min", "max") if _has_text(column.type) else ():
        function, arguments = (name, (column,)) if value is column else (f"arg_{name}", (column, value))
        found[name] = cast(AggregateCall(column.type, function, arguments), TEXT)
    if value.type.is_numeric():
        found["mean"] = aggregate_by_name("avg", value)
    return found


def _cells(plan: Plan, values: dict[int, Expression], dtype: pl.DataType) -> Plan:
    """Return a row for each `value` of these columns, with the place that its column is `at`."""
    if not values:
        return InMemory(pl.DataFrame(schema={"at": INTEGER, "value": dtype}))
    items = Call(pl.List(dtype), "list_value", tuple(cast(value, dtype) for value in values.values()))
    return Explode(Select(plan, {"at": Literal(pl.List(INTEGER), tuple(values)), "value": items}), ["at", "value"])


def _quartiles(plan: Plan) -> Plan:
    values = enumerate(map(_value, plan.kept().values()))
    cells = _cells(plan, {at: value for at, value in values if value.type.is_numeric()}, FLOAT)
    outputs = {
        name: AggregateCall(FLOAT, "quantile_cont", (cells.column("value"), Literal(FLOAT, share)))
        for name, share in _QUARTILES.items()
    }
    return Aggregate(cells, ["at"], outputs)


def _commonest(plan: Plan) -> Plan:
    """Return each column's `commonest` values, as text such as `DE (12), FR (7)`."""
    # Making text is slow, so these types are counted as they are.
    kinds: dict[pl.DataType, dict[int, Expression]] = {TEXT: {}}
    for at, value in enumerate(plan.kept().values()):
        if _has_text(value.type):
            kind = next((dtype for dtype in (INTEGER, FLOAT, DATE, TIMESTAMP) if dtype == value.type), TEXT)
            kinds.setdefault(kind, {})[at] = value
    rows = stacked([_repeated(_cells(plan, values, dtype)) for dtype, values in kinds.items()])
    rows = Sort(rows, [Order("rows", descending=True), Order("value")])
    rows = Select(rows, rows.kept() | {"rank": row_number_over([rows.column("at")])})
    rows = Filter(rows, call("<=", rows.column("rank"), Literal(INTEGER, _COMMONEST)))
    entry = call("concat", rows.column("value"), Literal(TEXT, " ("), rows.column("rows"), Literal(TEXT, ")"))
    return Aggregate(rows, ["at"], {"commonest": AggregateCall(TEXT, "string_agg", (entry, Literal(TEXT, ", ")))})


def _repeated(cells: Plan) -> Plan:
    rows: Plan = Aggregate(cells, ["at", "value"], {"rows": AggregateCall(INTEGER, "count", (cells.column("value"),))})
    rows = Filter(rows, call(">", rows.column("rows"), Literal(INTEGER, 1)))
    return Select(rows, rows.kept() | {"value": cast(rows.column("value"), TEXT)})


def _why_text(dtype: pl.DataType) -> str | None:
    if (reading := reading_of(dtype)) is None:
        return None
    kind = "number" if reading.dtype.is_numeric() else type_name(reading.dtype)
    lost = f"its {reading.unit}" if reading.unit else "how it is written"
    return reading.odd_cell or reading.doubt or f"a {kind} would lose {lost}; calculations read it by value"
