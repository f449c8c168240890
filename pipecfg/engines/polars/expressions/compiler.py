"""Compiles typed expressions to Polars expressions, and applies them to lazy frames."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import polars as pl

from pipecfg.column import BOOLEAN, EMPTY, zone_of
from pipecfg.engines.duckdb import expressions as duck
from pipecfg.engines.polars.expressions import casts, dates, logic, numbers, text
from pipecfg.engines.polars.expressions.aggregates import AggregateInputs, SortColumn, compile_aggregate
from pipecfg.engines.polars.expressions.base import CallSite, TempColumns, column
from pipecfg.engines.polars.expressions.windows import SortedRows, compile_window
from pipecfg.expressions.tree import (
    AggregateCall,
    Call,
    Column,
    DuckAggregate,
    DuckCall,
    DuckWindow,
    Expression,
    Literal,
    SortKey,
    Window,
    children,
    is_rowwise,
    referenced_columns,
    walk,
)

FUNCTIONS = {
    **logic.FUNCTIONS,
    **numbers.FUNCTIONS,
    **casts.FUNCTIONS,
    **text.FUNCTIONS,
    **text.REGEX_FUNCTIONS,
    **text.LIST_FUNCTIONS,
    **dates.FUNCTIONS,
}
# These mention each argument once, so it needs no temporary column.
_SINGLE_USE = {"=", "<>", "<", "<=", ">", ">=", "is_null", "in", "+", "-", "*", "negate", "||", "year", "field"}
_MAX_BRANCHES = 24  # of a CASE in one query: each may add a stage of columns, which takes quadratic time to plan
_MANY_FIELDS = 100
_CAN_OVERFLOW = {"+", "-", "*", "//", "negate", "abs", "round", "trunc"}
_FALLIBLE = {"%", "strptime", "make_date", "make_timestamp", "add_months", "to_timestamp", "read_text", "require"}

Outputs = Mapping[str, Expression]


def can_fail(node: Expression) -> bool:
    """Return whether the node itself raises an error for some values."""
    if not isinstance(node, Call):
        return False
    if isinstance(node, DuckCall):
        return True
    if node.function == "cast":
        return not casts.is_safe_cast(node.arguments[0].type, node.type)
    if node.function == "widen":
        return not casts.is_safe_widening(node.arguments[0].type, node.type)
    if node.function == "%" and node.type.is_integer():
        return False
    if node.function == "//" and isinstance(divisor := node.arguments[1], Literal):
        return divisor.value == -1
    return node.function in _FALLIBLE or (node.function in _CAN_OVERFLOW and not node.type.is_float())


def constant(node: Literal) -> pl.Expr:
    if isinstance(node.value, tuple | list):
        return pl.lit(pl.Series([node.value], dtype=node.type)).first()
    return pl.lit(node.value).cast(node.type) if zone_of(node.type) else pl.lit(node.value, dtype=node.type)


class _Compiled(NamedTuple):
    node: Expression  # kept, so that its id is not given to another
    value: pl.Expr


class ExpressionCompiler:
    """Compiles the expressions of one query.

    With `rows`, they are expressions over groups, and `rows` compiles the aggregates' arguments. Polars computes every
    branch for every row, so a `guard` says which rows a value is needed for, and whatever can fail sees null in the
    others.
    """

    def __init__(self, temp_columns: TempColumns, rows: "ExpressionCompiler | None" = None) -> None:
        self.temp_columns, self._rows = temp_columns, rows
        self.reductions: dict[Hashable, tuple[str, pl.Expr]] = {}  # each with its name, by its `meta`
        self._compiled: dict[tuple[int, int], _Compiled] = {}  # by the ids of a node and a guard
        self._guards: dict[int, tuple[pl.Expr, pl.Expr | None]] = {}  # by id: each, and the one it narrows
        self._by_value: dict[Expression, pl.Expr] = {}
        self._sorted: dict[Hashable, SortedRows] = {}  # windows with the same OVER share one sort

    def compile(self, node: Expression, guard: pl.Expr | None = None) -> pl.Expr:
        if isinstance(node, Column):
            return column(node.name)
        if isinstance(node, Literal):
            return constant(node)
        if node.type == EMPTY:
            return pl.lit(None)
        if isinstance(node, AggregateCall | Window):
            if node not in self._by_value:
                self._by_value[node] = self._window(node) if isinstance(node, Window) else self._aggregate(node)
            return self._by_value[node]
        assert isinstance(node, Call)
        # A second use makes it a column, provided that the first covered all the rows that are wanted now.
        keys = ((id(node), id(wider)) for wider in self._enclosing_guards(guard))
        key = next((key for key in keys if key in self._compiled), None)
        value = self._call(node, guard) if key is None else self.temp_columns.share(self._compiled[key].value)
        self._compiled[key or (id(node), id(guard))] = _Compiled(node, value)
        return value

    def condition(self, node: Expression, guard: pl.Expr | None = None) -> pl.Expr:
        value = self.compile(node, guard)
        return value if node.type == BOOLEAN else value.cast(BOOLEAN)

    def _call(self, node: Call, guard: pl.Expr | None) -> pl.Expr:
        match node.function:
            case "not":
                return ~self.condition(node.arguments[0], guard)
            case "and" | "or" | "coalesce":
                return self._short_circuit(node, guard)
            case "case" if len(node.arguments) > 2 * _MAX_BRANCHES + 1 and is_rowwise(node):
                return _long_case(node, self._wanted(guard))
            case "case":
                return self._case(node, guard)
        if isinstance(node, DuckCall):
            return duck.scalar(
                node, [self._column(argument, guard) for argument in node.arguments], self._wanted(guard)
            )
        values = [self.compile(argument, guard) for argument in node.arguments]
        varying = [index for index, argument in enumerate(node.arguments) if not isinstance(argument, Literal)]
        if guard is not None and can_fail(node):
            varying = list(range(len(values))) if len(values) > 2 else varying or [0]
            values = [pl.when(guard).then(value) if index in varying else value for index, value in enumerate(values)]
        is_cast = node.function in casts.FUNCTIONS  # which share what they repeat
        if node.function not in _SINGLE_USE and not is_cast:
            # Some Polars functions do not stretch a constant first argument to the length of the others.
            values = [
                self.temp_columns.share(value) if index in (0, *varying) else value
                for index, value in enumerate(values)
            ]
        result: pl.Expr = FUNCTIONS[node.function](
            CallSite(node.type, node.arguments, self.temp_columns.share), *values
        )
        return result if is_cast or node.type == BOOLEAN else result.cast(node.type)

    def _short_circuit(self, node: Call, guard: pl.Expr | None) -> pl.Expr:
        """Compile `and`, `or` or `coalesce`. An argument is needed only where the earlier ones do not decide."""
        last_fallible, values = _last_that_can_fail(node.arguments), []
        for index, argument in enumerate(node.arguments):
            value = self.compile(argument, guard)
            value = value if argument.type == node.type else value.cast(node.type)
            if index < last_fallible:
                value = self.temp_columns.share(value)
                is_undecided = (
                    value.is_null() if node.function == "coalesce" else value.ne_missing(node.function == "or")
                )
                guard = self._narrow_guard(guard, is_undecided)
            values.append(value)
        if node.function == "coalesce":
            return pl.coalesce(values)
        return logic.reduce_balanced(pl.Expr.and_ if node.function == "and" else pl.Expr.or_, values)

    def _case(self, node: Call, guard: pl.Expr | None) -> pl.Expr:
        last_fallible, branches = _last_that_can_fail(node.arguments), []
        for index in range(0, len(node.arguments) - 1, 2):
            test, branch_guard = self.condition(node.arguments[index], guard), None
            if index < last_fallible:
                test = self.temp_columns.share(test)
                branch_guard, guard = self._narrow_guard(guard, test), self._narrow_guard(guard, test.ne_missing(True))
            branches.append((test, self.compile(node.arguments[index + 1], branch_guard).cast(node.type)))
        otherwise = self.compile(node.arguments[-1], guard).cast(node.type)
        return reduce(
            lambda rest, branch: pl.when(branch[0]).then(branch[1]).otherwise(rest), branches[::-1], otherwise
        )

    def _wanted(self, guard: pl.Expr | None) -> pl.Expr:
        """Return a column that is true in the rows that a value is needed for."""
        return self._column(Literal(BOOLEAN, True)) if guard is None else guard

    def _narrow_guard(self, guard: pl.Expr | None, test: pl.Expr) -> pl.Expr:
        narrow = self.temp_columns.share(test if guard is None else guard & test)
        self._guards[id(narrow)] = (narrow, guard)
        return narrow

    def _enclosing_guards(self, guard: pl.Expr | None) -> Iterator[pl.Expr | None]:
        while guard is not None:
            yield guard
            _, guard = self._guards[id(guard)]
        yield None

    def _aggregate(self, node: AggregateCall) -> pl.Expr:
        assert self._rows is not None, "an aggregate needs groups"
        if isinstance(node, DuckAggregate):
            values = [*map(self._rows._column, node.arguments), self._rows._wanted(None)]
            return self.temp_columns.share(duck.aggregate(node, values, self._reduction))
        return compile_aggregate(self._reduction, node, self._rows._inputs(node))

    def _reduction(self, value: pl.Expr) -> pl.Expr:
        name, _ = self.reductions.setdefault(value.meta, (f"__pipecfg_reduced_{len(self.reductions)}", value))
        return pl.col(name)

    def _inputs(self, node: AggregateCall | Call) -> AggregateInputs:
        where = node.where if isinstance(node, AggregateCall) else None
        guard = None if where is None else self._narrow_guard(None, self.condition(where))
        values = [self._column(argument, guard) for argument in node.arguments]
        return AggregateInputs(values, guard, self._keys(node.order, guard) if isinstance(node, AggregateCall) else [])

    def _column(self, node: Expression, guard: pl.Expr | None = None) -> pl.Expr:
        if guard is not None:
            return self.temp_columns.share(self.compile(node, guard))
        if node not in self._by_value or not self._by_value[node].meta.is_column():
            self._by_value[node] = self.temp_columns.share(self.compile(node))
        return self._by_value[node]

    def _keys(self, order: Sequence[SortKey], guard: pl.Expr | None = None) -> list[SortColumn]:
        known = (key for key in order if key.expression.type != EMPTY)
        return [SortColumn(self._column(key.expression, guard), key.descending, key.nulls_last) for key in known]

    def _window(self, node: Window) -> pl.Expr:
        if isinstance(node, DuckWindow):
            values = [*map(self._column, children(node)), self._wanted(None)]
            return self.temp_columns.share(
                duck.window(duck.window_sql(node), values, node.type, node.function.sql.zone)
            )
        partition = [self._column(key) for key in node.partition if key.type != EMPTY]
        inputs, order, share = self._inputs(node.function), self._keys(node.order), self.temp_columns.share

        def sorted_rows() -> SortedRows:
            if (over := (node.partition, node.order, node.frame)) not in self._sorted:
                self._sorted[over] = SortedRows(partition, order, node.frame, share)
            return self._sorted[over]

        return share(compile_window(node, inputs, partition, order, share, sorted_rows).cast(node.type))


def _long_case(node: Call, wanted: pl.Expr) -> pl.Expr:
    """Compute a CASE a few branches at a time, each time for the rows that are still undecided."""
    from toolz import partition_all

    *pairs, otherwise = node.arguments
    names = sorted(referenced_columns(node))
    row, value, is_decided = (f"__pipecfg_case_{part}" for part in ("row", "value", "decided"))

    def stage(branches: Sequence[Expression]) -> tuple[ExpressionCompiler, list[pl.Expr]]:
        compiler = ExpressionCompiler(TempColumns("branch"))
        result = Call(node.type, "case", (*branches, Literal(node.type, None)))
        decided = Call(BOOLEAN, "or", (*branches[::2], Literal(BOOLEAN, False)))
        return compiler, [compiler.compile(result).alias(value), compiler.condition(decided).alias(is_decided)]

    stages = [*map(stage, partition_all(2 * _MAX_BRANCHES, pairs)), stage((Literal(BOOLEAN, True), otherwise))]

    def compute(batch: pl.Series) -> pl.Series:
        rows = batch.struct.unnest().with_row_index(row)
        found = [
            rows.filter(pl.col(is_decided).ne_missing(True))
            .select(row)
            .with_columns(pl.lit(None, node.type).alias(value))
        ]
        rows = rows.filter(is_decided)
        for compiler, values in stages:
            if rows.height:
                tested = compiler.temp_columns.add_to(rows.lazy()).with_columns(values).select(row, value, is_decided)
                results = tested.collect(engine="in-memory")
                found.append(results.filter(is_decided).drop(is_decided))
                rows = rows.filter(results[is_decided].ne_missing(True))
        return pl.concat(found).sort(row)[value]

    return pl.struct(*map(column, names), wanted.alias(is_decided)).map_batches(compute, node.type, is_elementwise=True)


def _last_that_can_fail(arguments: Sequence[Expression]) -> int:
    return max((index for index, argument in enumerate(arguments) if any(map(can_fail, walk(argument)))), default=-1)


def select(frame: pl.LazyFrame, columns: Mapping[str, Expression]) -> pl.LazyFrame:
    """Return exactly these columns, for the same rows in the same order."""
    frame, columns = _with_fields(frame, columns)
    compiler = ExpressionCompiler(TempColumns("row"))
    values = [compiler.compile(expression).alias(name) for name, expression in columns.items()]
    if all(isinstance(expression, Column) for expression in columns.values()):
        return frame.select(values)  # through which Polars still knows a file's statistics, and can reorder joins
    # with_columns stretches a constant over the rows, where select would give one row.
    return compiler.temp_columns.add_to(frame).with_columns(values).select(map(column, columns))


def _with_fields(frame: pl.LazyFrame, columns: Outputs) -> tuple[pl.LazyFrame, Outputs]:
    """Unnest the records if many of their fields are wanted. For Polars, each field costs as much as all of them."""
    calls = {name: node for name, node in columns.items() if type(node) is Call and node.function == "field"}
    if len(calls) < _MANY_FIELDS:
        return frame, columns
    found, unnested = dict(columns), dict[str, dict[object, str]]()
    for name, node in calls.items():
        record, field = node.arguments
        if isinstance(record, Column) and isinstance(record.type, pl.Struct) and isinstance(field, Literal):
            if record.name not in unnested:
                own = f"__pipecfg_record_{len(unnested)}"
                unnested[record.name] = {part.name: f"{own}_{place}" for place, part in enumerate(record.type.fields)}
                renamed = column(record.name).struct.rename_fields(list(unnested[record.name].values()))
                frame = frame.with_columns(renamed.alias(own)).unnest(own)
            found[name] = Column(node.type, unnested[record.name][field.value])
    return frame, found


def filter_rows(frame: pl.LazyFrame, condition: Expression) -> pl.LazyFrame:
    """Return the rows for which the condition is true."""
    compiler = ExpressionCompiler(TempColumns("row"))
    wanted = compiler.condition(condition)
    kept = compiler.temp_columns.add_to(frame).filter(wanted)
    return kept.drop(compiler.temp_columns.names) if compiler.temp_columns.names else kept


def aggregate(
    frame: pl.LazyFrame, keys: Sequence[str], columns: Mapping[str, Expression], *, ordered: bool
) -> pl.LazyFrame:
    """Return the keys and columns of each group; no keys make one group. `ordered` is by first appearance."""
    rows = ExpressionCompiler(TempColumns("row"))
    groups = ExpressionCompiler(TempColumns("group"), rows)
    values = [groups.compile(expression).alias(name) for name, expression in columns.items()]
    reductions = [reduction.alias(name) for name, reduction in groups.reductions.values()]
    frame = rows.temp_columns.add_to(frame)
    if keys:
        frame = frame.group_by(map(column, keys), maintain_order=ordered).agg(reductions)
    else:
        frame = frame.select(reductions or pl.len())
    return groups.temp_columns.add_to(frame).with_columns(values).select(map(column, dict.fromkeys([*keys, *columns])))
