"""Each operation of a plan, in Spark."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from pyspark.sql import DataFrame
from pyspark.sql.functions import col

from pipecfg.engines.spark.expressions import Calculator
from pipecfg.engines.spark.frames import Frame, fresh
from pipecfg.engines.spark.joins import join
from pipecfg.engines.spark.native import Dialect
from pipecfg.tables import plan as plans
from pipecfg.tables.plan import Order, Plan

FEW_ROWS = 100_000  # Spark finds the first so many without sorting, in one task's memory


def translate(plan: Plan, used: set[str], ordered: bool, dialect: Dialect, *parents: Frame) -> Frame:
    """At least the `used` columns."""
    frame, calculator = parents[0], Calculator(dialect, id(plan))
    match plan:
        case plans.Select():
            return calculator.select(frame, {name: each for name, each in plan.outputs.items() if name in used})
        case plans.Filter():
            return calculator.keep(frame, plan.condition)
        case plans.Aggregate():
            outputs = {name: each for name, each in plan.outputs.items() if name in used}
            return calculator.aggregate(frame, plan.keys, outputs, ordered=ordered)
        case plans.Sort():
            return frame.numbered(_sorted(frame, plan.keys)) if ordered else frame
        case plans.Limit():
            return limit(frame, plan)
        case plans.Distinct():
            return _distinct(frame, plan.keys)
        case plans.Union():
            return _union([each.only(name for name in plan.columns if name in used) for each in parents])
        case plans.Explode():
            return _explode(frame, plan)
        case plans.Join():
            return join(plan, *parents)
    raise NotImplementedError(plan)


def _sorted(frame: Frame, keys: Sequence[Order]) -> DataFrame:
    def directed(key: Order) -> object:
        method = f"{'desc' if key.descending else 'asc'}_nulls_{'last' if key.nulls_last else 'first'}"
        return getattr(col(frame.names[key.column]), method)()

    return frame.data.orderBy([*map(directed, keys), *frame.order])  # type: ignore[list-item]


def limit(frame: Frame, plan: plans.Limit, keys: Sequence[Order] = ()) -> Frame:
    """Of the rows as sorted by `keys`."""
    if plan.rows is not None and plan.offset + plan.rows <= FEW_ROWS:
        first = frame.numbered(_sorted(frame, keys).limit(plan.offset + plan.rows))
        if not plan.offset:
            return first
        frame = first
    elif keys:
        frame = frame.numbered(_sorted(frame, keys))
    frame = frame.counted()
    end = min(plan.offset + (2**63 if plan.rows is None else plan.rows), 2**63 - 1)
    return replace(frame, data=frame.data.where(f"{frame.order[0]} between {min(plan.offset, end)} and {end - 1}"))


def _distinct(frame: Frame, keys: Sequence[str]) -> Frame:
    number, parts = fresh(), ", ".join(frame.names[name] for name in keys) or "0"
    data = frame.data.selectExpr(
        "*", f"row_number() over (partition by {parts} order by {', '.join(frame.order)}) as {number}"
    )
    return replace(frame, data=data.where(f"{number} = 1").drop(number), arranged=False)


def _union(frames: Sequence[Frame]) -> Frame:
    names = {name: fresh() for name in frames[0].names}
    order = tuple(fresh() for _ in range(1 + max(len(each.order) for each in frames)))
    parts = [
        frame.data.selectExpr(
            *(f"{frame.names[name]} as {safe}" for name, safe in names.items()),
            *(f"{sql} as {name}" for name, sql in zip_longest(order, [f"{number}L", *frame.order], fillvalue="0L")),
        )
        for number, frame in enumerate(frames)
    ]
    while len(parts) > 1:  # in pairs, since Spark analyses the whole of each union anew
        parts = [one.union(other) if other else one for one, other in zip_longest(parts[::2], parts[1::2])]
    return Frame(parts[0], names, order, frames[0].columns)


def _explode(frame: Frame, plan: plans.Explode) -> Frame:
    index, item, place, items = fresh(), fresh(), fresh(), {name: fresh() for name in plan.lists}
    data = frame.data.selectExpr("*", f"posexplode_outer({frame.names[plan.lists[0]]}) as ({index}, {item})")
    data = data.selectExpr(
        *(f"get({safe}, {index}) as {items[name]}" if name in items else safe for name, safe in frame.names.items()),
        *frame.order,
        f"cast({index} as bigint) as {place}",
    )
    columns = {name: plan.columns[name] for name in frame.names}
    return Frame(data, {**frame.names, **items}, (*frame.order, place), columns, frame.arranged)
