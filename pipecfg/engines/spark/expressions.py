"""Computes column expressions: in Spark SQL where that gives the same result, and else with Polars on the workers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from pyspark.sql.functions import broadcast, expr
from toolz import groupby

from pipecfg.engines.spark import polars_fallback
from pipecfg.engines.spark.frames import SparkFrame, computed_now, internal_name, unique_name
from pipecfg.engines.spark.spark_sql import SqlTranslator, sort_key
from pipecfg.tables.columns import BOOLEAN, EMPTY, INTEGER
from pipecfg.tables.expr.tree import (
    AggregateCall,
    Call,
    Column,
    Expression,
    Literal,
    Window,
    depends_on_order,
    is_rowwise,
    referenced_columns,
    with_children,
)

Outputs = Mapping[str, Expression]
Node = TypeVar("Node", AggregateCall, Window)


@dataclass(frozen=True)
class Evaluator:
    translator: SqlTranslator
    plan_id: int  # the `id` of the operation that it works for

    def select(self, frame: SparkFrame, outputs: Outputs) -> SparkFrame:
        outputs, windows = _extract(outputs, Window)
        if windows:
            frame = self._with_windows(_prune_columns(frame, [*outputs.values(), *windows.values()]), windows)
        values = {name: self.translator.row(expression, frame.names) for name, expression in outputs.items()}
        if None in values.values():
            return polars_fallback.select(_prune_columns(frame, outputs.values()), outputs, self.plan_id)
        names = {name: unique_name() for name in outputs}
        data = frame.data.selectExpr(
            *(f"{values[name]} as {spark_name}" for name, spark_name in names.items()), *frame.order
        )
        return replace(
            frame, data=data, names=names, columns={name: expression.type for name, expression in outputs.items()}
        )

    def filter_rows(self, frame: SparkFrame, condition: Expression) -> SparkFrame:
        if not is_rowwise(condition):
            mask = internal_name(unique_name())
            marked = self.select(frame, _all_columns(frame) | {mask: condition})
            return self.filter_rows(marked, Column(condition.type, mask)).select_columns(frame.names)
        if sql := self.translator.row(condition, frame.names):
            return replace(frame, data=frame.data.where(sql))
        return polars_fallback.filter_rows(frame, condition, self.plan_id)

    def aggregate(self, frame: SparkFrame, keys: Sequence[str], outputs: Outputs, *, ordered: bool) -> SparkFrame:
        outputs, parts = _extract(outputs, AggregateCall)
        key_columns = {name: Column(frame.columns[name], name) for name in keys}
        if all(self.translator.aggregate(part, ["x"]) for part in parts.values()):
            groups = self._native_aggregate(frame, key_columns, parts, ordered and bool(keys))
        else:
            groups = polars_fallback.aggregate(
                _prune_columns(frame, [*key_columns.values(), *parts.values()]), keys, parts, self.plan_id
            )
        return self.select(groups, {**key_columns, **outputs})

    def _native_aggregate(
        self, frame: SparkFrame, keys: Outputs, parts: Mapping[str, AggregateCall], ordered: bool
    ) -> SparkFrame:
        inputs = _Operands()
        arguments = {name: inputs.add(_filtered_arguments(part)) for name, part in parts.items()}
        rows = self.select(frame, {**keys, **inputs.outputs})
        names = {name: rows.names[name] for name in keys} | {name: unique_name() for name in parts}
        values = [
            f"{self.translator.aggregate(part, [rows.names[operand] for operand in arguments[name]])} as {names[name]}"
            for name, part in parts.items()
        ]
        # A struct cannot be aggregated by hashing, so there is none where one column tells the order.
        first, order = unique_name(), rows.order if ordered else ()
        values.append(f"min({'struct' * (len(order) > 1)}({', '.join(order) or '0L'})) as {first}")
        data = rows.data.groupBy(*(names[name] for name in keys)).agg(*map(expr, values))
        order_columns = {
            unique_name(): item
            for item in ([f"{first}.{name}" for name in order] if order[1:] else [first if order else "0L"])
        }
        data = data.selectExpr(*names.values(), *(f"{sql} as {name}" for name, sql in order_columns.items()))
        return SparkFrame(
            data, names, tuple(order_columns), {name: expression.type for name, expression in {**keys, **parts}.items()}
        )

    def _with_windows(self, frame: SparkFrame, windows: Mapping[str, Window]) -> SparkFrame:
        frame = self._with_totals(self._with_row_numbers(frame, windows), windows)
        windows = {name: window for name, window in windows.items() if name not in frame.names}
        native = {
            name: window
            for name, window in windows.items()
            if self.translator.window(window, ["x"], (), ["x"] * len(window.order), ())
        }
        others = groupby(lambda name: windows[name].partition, [name for name in windows if name not in native])
        for partition, names in others.items():
            keys = {internal_name(unique_name()): key for key in partition}
            keyed = self.select(frame, _all_columns(frame) | keys)
            frame = polars_fallback.select(
                keyed, _all_columns(frame) | {name: windows[name] for name in names}, self.plan_id, [*keys]
            )
        return self._with_native_windows(frame, native) if native else frame

    def _with_row_numbers(self, frame: SparkFrame, windows: Mapping[str, Window]) -> SparkFrame:
        """Add `row_number() over ()` without a Spark window, which would put all the rows in one task."""
        for name, window in windows.items():
            if window.function.function == "row_number" and not (window.partition or window.order):
                frame, number = frame.with_positions(), unique_name()
                data = frame.data.selectExpr("*", f"{frame.order[0]} + 1 as {number}")
                frame = SparkFrame(
                    data, {**frame.names, name: number}, frame.order, {**frame.columns, name: INTEGER}, True
                )
        return frame

    def _with_totals(self, frame: SparkFrame, windows: Mapping[str, Window]) -> SparkFrame:
        """Add aggregates over the whole table without a Spark window, which would put all the rows in one task."""
        parts = {
            name: window.function
            for name, window in windows.items()
            if isinstance(window.function, AggregateCall)
            and not (window.partition or window.order or depends_on_order(window))
        }
        if not parts:
            return frame
        rows = replace(frame, data=computed_now(frame.data))
        totals = self.aggregate(rows, (), parts, ordered=False)
        data = rows.data.crossJoin(broadcast(totals.data.selectExpr(*totals.names.values())))
        return SparkFrame(data, {**rows.names, **totals.names}, rows.order, {**rows.columns, **totals.columns})

    def _with_native_windows(self, frame: SparkFrame, windows: Mapping[str, Window]) -> SparkFrame:
        inputs = _Operands()
        operands = {
            name: [
                inputs.add(_filtered_arguments(window.function)),
                inputs.add(window.partition),
                inputs.add(key.expression for key in window.order),
            ]
            for name, window in windows.items()
        }
        rows = self.select(frame, _all_columns(frame) | inputs.outputs)
        names, values = {name: rows.names[name] for name in frame.names}, []
        for name, window in windows.items():
            arguments, partition, order = ([rows.names[operand] for operand in group] for group in operands[name])
            keys = [
                sort_key(spark_name, key.descending, key.nulls_last)
                for spark_name, key in zip(order, window.order, strict=True)
            ]
            names[name] = unique_name()
            values.append(f"{self.translator.window(window, arguments, partition, keys, rows.order)} as {names[name]}")
        data = rows.data.selectExpr(*(names[name] for name in frame.names), *values, *rows.order)
        return SparkFrame(
            data, names, rows.order, {**frame.columns, **{name: window.type for name, window in windows.items()}}
        )


class _Operands:
    """Collects operands as temporary columns, one for each distinct expression."""

    def __init__(self) -> None:
        self.outputs: dict[str, Expression] = {}

    def add(self, operands: Iterable[Expression]) -> list[str]:
        names = []
        for operand in operands:
            known = (name for name, expression in self.outputs.items() if expression == operand)
            names.append(next(known, None) or internal_name(unique_name()))
            self.outputs[names[-1]] = operand
        return names


def _filtered_arguments(function: AggregateCall | Call) -> Sequence[Expression]:
    if not isinstance(function, AggregateCall) or function.where is None:
        return function.arguments
    where = Literal(BOOLEAN, None) if function.where.type == EMPTY else function.where
    values = function.arguments or [Literal(INTEGER, 1)]
    return [Call(value.type, "case", (where, value, Literal(value.type, None))) for value in values]


def _extract(outputs: Outputs, kind: type[Node]) -> tuple[Outputs, dict[str, Node]]:
    """Replace each outermost node of that kind with a temporary column. Return the expressions and the nodes."""
    names: dict[Node, str] = {}
    done: dict[int, Expression] = {}

    def change(node: Expression) -> Expression:
        if node.type == EMPTY:
            return Literal(EMPTY, None)
        if isinstance(node, kind):
            return Column(node.type, names.setdefault(node, internal_name(unique_name())))
        if id(node) not in done:
            done[id(node)] = with_children(node, change)
        return done[id(node)]

    return {name: change(expression) for name, expression in outputs.items()}, {
        name: part for part, name in names.items()
    }


def _all_columns(frame: SparkFrame) -> dict[str, Expression]:
    return {name: Column(dtype, name) for name, dtype in frame.columns.items()}


def _prune_columns(frame: SparkFrame, expressions: Iterable[Expression]) -> SparkFrame:
    used = set[str]().union(*map(referenced_columns, expressions))
    return frame.select_columns(name for name in frame.names if name in used)
