"""Computes column expressions: in Spark's own SQL where that means the same, and else on the workers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from pyspark.sql.functions import broadcast, expr
from toolz import groupby

from pipecfg.engines.spark import workers
from pipecfg.engines.spark.frames import Frame, fresh, hidden
from pipecfg.engines.spark.native import Dialect, sort_key
from pipecfg.tables.columns import BOOLEAN, EMPTY, INTEGER
from pipecfg.tables.expr.tree import (
    Aggregate,
    Call,
    Column,
    Expression,
    Literal,
    Window,
    columns_in,
    depends_on_order,
    is_rowwise,
    with_children,
)

Outputs = Mapping[str, Expression]
Part = TypeVar("Part", Aggregate, Window)


@dataclass(frozen=True)
class Calculator:
    dialect: Dialect
    blamed: int  # the `id` of the operation that it works for

    def select(self, frame: Frame, outputs: Outputs) -> Frame:
        outputs, windows = _taken_out(outputs, Window)
        if windows:
            frame = self._with_windows(_narrowed(frame, [*outputs.values(), *windows.values()]), windows)
        values = {name: self.dialect.row(each, frame.names) for name, each in outputs.items()}
        if None in values.values():
            return workers.select(_narrowed(frame, outputs.values()), outputs, self.blamed)
        names = {name: fresh() for name in outputs}
        data = frame.data.selectExpr(*(f"{values[name]} as {safe}" for name, safe in names.items()), *frame.order)
        return replace(frame, data=data, names=names, columns={name: each.type for name, each in outputs.items()})

    def keep(self, frame: Frame, condition: Expression) -> Frame:
        if not is_rowwise(condition):
            wanted = hidden(fresh())
            marked = self.select(frame, _kept(frame) | {wanted: condition})
            return self.keep(marked, Column(condition.type, wanted)).only(frame.names)
        if sql := self.dialect.row(condition, frame.names):
            return replace(frame, data=frame.data.where(sql))
        return workers.keep(frame, condition, self.blamed)

    def aggregate(self, frame: Frame, keys: Sequence[str], outputs: Outputs, *, ordered: bool) -> Frame:
        outputs, parts = _taken_out(outputs, Aggregate)
        own = {name: Column(frame.columns[name], name) for name in keys}
        if all(self.dialect.aggregate(part, ["x"]) for part in parts.values()):
            groups = self._grouped(frame, own, parts, ordered and bool(keys))
        else:
            groups = workers.aggregate(_narrowed(frame, [*own.values(), *parts.values()]), keys, parts, self.blamed)
        return self.select(groups, {**own, **outputs})

    def _grouped(self, frame: Frame, keys: Outputs, parts: Mapping[str, Aggregate], ordered: bool) -> Frame:
        inputs = _Inputs()
        arguments = {name: inputs.of(_arguments(part)) for name, part in parts.items()}
        rows = self.select(frame, {**keys, **inputs.outputs})
        names = {name: rows.names[name] for name in keys} | {name: fresh() for name in parts}
        values = [
            f"{self.dialect.aggregate(part, [rows.names[each] for each in arguments[name]])} as {names[name]}"
            for name, part in parts.items()
        ]
        # A struct cannot be aggregated by hashing, so there is none where one column tells the order.
        first, order = fresh(), rows.order if ordered else ()
        values.append(f"min({'struct' * (len(order) > 1)}({', '.join(order) or '0L'})) as {first}")
        data = rows.data.groupBy(*(names[name] for name in keys)).agg(*map(expr, values))
        places = {
            fresh(): each
            for each in ([f"{first}.{name}" for name in order] if order[1:] else [first if order else "0L"])
        }
        data = data.selectExpr(*names.values(), *(f"{sql} as {name}" for name, sql in places.items()))
        return Frame(data, names, tuple(places), {name: each.type for name, each in {**keys, **parts}.items()})

    def _with_windows(self, frame: Frame, windows: Mapping[str, Window]) -> Frame:
        frame = self._with_totals(self._with_row_numbers(frame, windows), windows)
        windows = {name: each for name, each in windows.items() if name not in frame.names}
        native = {
            name: each
            for name, each in windows.items()
            if self.dialect.window(each, ["x"], (), ["x"] * len(each.order), ())
        }
        others = groupby(lambda name: windows[name].partition, [name for name in windows if name not in native])
        for partition, names in others.items():
            keys = {hidden(fresh()): each for each in partition}
            keyed = self.select(frame, _kept(frame) | keys)
            frame = workers.select(keyed, _kept(frame) | {name: windows[name] for name in names}, self.blamed, [*keys])
        return self._with_native_windows(frame, native) if native else frame

    def _with_row_numbers(self, frame: Frame, windows: Mapping[str, Window]) -> Frame:
        """Spark gives a window without partitions to one task. This and `_with_totals` spare the commonest that."""
        for name, each in windows.items():
            if each.function.function == "row_number" and not (each.partition or each.order):
                frame, number = frame.counted(), fresh()
                data = frame.data.selectExpr("*", f"{frame.order[0]} + 1 as {number}")
                frame = Frame(data, {**frame.names, name: number}, frame.order, {**frame.columns, name: INTEGER}, True)
        return frame

    def _with_totals(self, frame: Frame, windows: Mapping[str, Window]) -> Frame:
        parts = {
            name: each.function
            for name, each in windows.items()
            if isinstance(each.function, Aggregate) and not (each.partition or each.order or depends_on_order(each))
        }
        if not parts:
            return frame
        rows = replace(frame, data=frame.data.localCheckpoint())
        totals = self.aggregate(rows, (), parts, ordered=False)
        data = rows.data.crossJoin(broadcast(totals.data.selectExpr(*totals.names.values())))
        return Frame(data, {**rows.names, **totals.names}, rows.order, {**rows.columns, **totals.columns})

    def _with_native_windows(self, frame: Frame, windows: Mapping[str, Window]) -> Frame:
        inputs = _Inputs()
        operands = {
            name: [
                inputs.of(_arguments(each.function)),
                inputs.of(each.partition),
                inputs.of(key.expression for key in each.order),
            ]
            for name, each in windows.items()
        }
        rows = self.select(frame, _kept(frame) | inputs.outputs)
        names, values = {name: rows.names[name] for name in frame.names}, []
        for name, window in windows.items():
            arguments, partition, order = ([rows.names[each] for each in group] for group in operands[name])
            keys = [
                sort_key(safe, key.descending, key.nulls_last) for safe, key in zip(order, window.order, strict=True)
            ]
            names[name] = fresh()
            values.append(f"{self.dialect.window(window, arguments, partition, keys, rows.order)} as {names[name]}")
        data = rows.data.selectExpr(*(names[name] for name in frame.names), *values, *rows.order)
        return Frame(data, names, rows.order, {**frame.columns, **{name: each.type for name, each in windows.items()}})


class _Inputs:
    """Operands, as working columns."""

    def __init__(self) -> None:
        self.outputs: dict[str, Expression] = {}

    def of(self, operands: Iterable[Expression]) -> list[str]:
        names = []
        for operand in operands:
            known = (name for name, each in self.outputs.items() if each == operand)
            names.append(next(known, None) or hidden(fresh()))
            self.outputs[names[-1]] = operand
        return names


def _arguments(function: Aggregate | Call) -> Sequence[Expression]:
    if not isinstance(function, Aggregate) or function.where is None:
        return function.arguments
    where = Literal(BOOLEAN, None) if function.where.type == EMPTY else function.where
    values = function.arguments or [Literal(INTEGER, 1)]
    return [Call(each.type, "case", (where, each, Literal(each.type, None))) for each in values]


def _taken_out(outputs: Outputs, kind: type[Part]) -> tuple[Outputs, dict[str, Part]]:
    """The expressions with a working column for each outermost part of that kind, and those parts."""
    names: dict[Part, str] = {}
    done: dict[int, Expression] = {}

    def change(node: Expression) -> Expression:
        if node.type == EMPTY:
            return Literal(EMPTY, None)
        if isinstance(node, kind):
            return Column(node.type, names.setdefault(node, hidden(fresh())))
        if id(node) not in done:
            done[id(node)] = with_children(node, change)
        return done[id(node)]

    return {name: change(each) for name, each in outputs.items()}, {name: part for part, name in names.items()}


def _kept(frame: Frame) -> dict[str, Expression]:
    return {name: Column(dtype, name) for name, dtype in frame.columns.items()}


def _narrowed(frame: Frame, expressions: Iterable[Expression]) -> Frame:
    used = set[str]().union(*map(columns_in, expressions))
    return frame.only(name for name in frame.names if name in used)
