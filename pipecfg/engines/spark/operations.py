"""Translates each operation of a plan to Spark."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from pyspark.sql import DataFrame
from pyspark.sql.functions import col, expr

from pipecfg.engines.spark.expressions import Evaluator
from pipecfg.engines.spark.frames import SparkFrame, unique_name
from pipecfg.engines.spark.spark_sql import SqlTranslator
from pipecfg.tables import plan as plans
from pipecfg.tables.plan import Join, Order, Plan

FEW_ROWS = 100_000  # Spark finds the first so many without sorting, in one task's memory


def translate(plan: Plan, used: set[str], ordered: bool, translator: SqlTranslator, *parents: SparkFrame) -> SparkFrame:
    """Translate one operation. The result has at least the `used` columns."""
    frame, evaluator = parents[0], Evaluator(translator, id(plan))
    match plan:
        case plans.Select():
            return evaluator.select(
                frame, {name: expression for name, expression in plan.outputs.items() if name in used}
            )
        case plans.Filter():
            return evaluator.filter_rows(frame, plan.condition)
        case plans.Aggregate():
            outputs = {name: expression for name, expression in plan.outputs.items() if name in used}
            return evaluator.aggregate(frame, plan.keys, outputs, ordered=ordered)
        case plans.Barrier():
            return _barrier(frame, plan.names)
        case plans.Sort():
            return frame.with_order_of(_sorted(frame, plan.keys)) if ordered else frame
        case plans.Limit():
            return limit(frame, plan)
        case plans.Distinct():
            return _distinct(frame, plan.keys)
        case plans.Union():
            return union([frame.select_columns(name for name in plan.columns if name in used) for frame in parents])
        case plans.Explode():
            return _explode(frame, plan)
        case plans.Join():
            return _join(plan, *parents)
        case plans.RangeJoin():
            return _join_on(plan.tests, plan.how, frame, _with_new_names(parents[1]))
    raise NotImplementedError(plan)


def _barrier(frame: SparkFrame, names: Sequence[str]) -> SparkFrame:
    """Add a test of the columns that is always true. It is not deterministic, so Spark moves nothing past it."""
    values = ", ".join(frame.names[name] for name in names)
    return replace(frame, data=frame.data.where(f"(hash({values}) | spark_partition_id() | 1) <> 0"))


def _sorted(frame: SparkFrame, keys: Sequence[Order]) -> DataFrame:
    def directed(key: Order) -> object:
        method = f"{'desc' if key.descending else 'asc'}_nulls_{'last' if key.nulls_last else 'first'}"
        return getattr(col(frame.names[key.column]), method)()

    return frame.data.orderBy([*map(directed, keys), *frame.order])  # type: ignore[list-item]


def limit(frame: SparkFrame, plan: plans.Limit, keys: Sequence[Order] = ()) -> SparkFrame:
    """Apply the limit to the rows as sorted by `keys`."""
    if plan.rows is not None and plan.offset + plan.rows <= FEW_ROWS:
        first = frame.with_order_of(_sorted(frame, keys).limit(plan.offset + plan.rows))
        if not plan.offset:
            return first
        frame = first
    elif keys:
        frame = frame.with_order_of(_sorted(frame, keys))
    frame = frame.with_positions()
    end = min(plan.offset + (2**63 if plan.rows is None else plan.rows), 2**63 - 1)
    return replace(frame, data=frame.data.where(f"{frame.order[0]} between {min(plan.offset, end)} and {end - 1}"))


def _distinct(frame: SparkFrame, keys: Sequence[str]) -> SparkFrame:
    number, parts = unique_name(), ", ".join(frame.names[name] for name in keys) or "0"
    data = frame.data.selectExpr(
        "*", f"row_number() over (partition by {parts} order by {', '.join(frame.order)}) as {number}"
    )
    return replace(frame, data=data.where(f"{number} = 1").drop(number), is_sorted=False)


def union(frames: Sequence[SparkFrame]) -> SparkFrame:
    names = {name: unique_name() for name in frames[0].names}
    order = tuple(unique_name() for _ in range(1 + max(len(frame.order) for frame in frames)))
    parts = [
        frame.data.selectExpr(
            *(f"{frame.names[name]} as {spark_name}" for name, spark_name in names.items()),
            *(f"{sql} as {name}" for name, sql in zip_longest(order, [f"{number}L", *frame.order], fillvalue="0L")),
        )
        for number, frame in enumerate(frames)
    ]
    while len(parts) > 1:  # in pairs, since Spark analyses the whole of each union anew
        parts = [one.union(other) if other else one for one, other in zip_longest(parts[::2], parts[1::2])]
    return SparkFrame(parts[0], names, order, frames[0].columns)


def _explode(frame: SparkFrame, plan: plans.Explode) -> SparkFrame:
    index, item, order_column, items = (
        unique_name(),
        unique_name(),
        unique_name(),
        {name: unique_name() for name in plan.lists},
    )
    data = frame.data.selectExpr("*", f"posexplode_outer({frame.names[plan.lists[0]]}) as ({index}, {item})")
    data = data.selectExpr(
        *(
            f"get({spark_name}, {index}) as {items[name]}" if name in items else spark_name
            for name, spark_name in frame.names.items()
        ),
        *frame.order,
        f"cast({index} as bigint) as {order_column}",
    )
    columns = {name: plan.columns[name] for name in frame.names}
    return SparkFrame(data, {**frame.names, **items}, (*frame.order, order_column), columns, frame.is_sorted)


def _join(plan: Join, left: SparkFrame, right: SparkFrame) -> SparkFrame:
    """Join two frames. The result is ordered by left row, then by right row."""
    right = _with_new_names(right)  # the two may be one table
    if plan.asof:
        return _asof_join(plan, left, right)
    sign = "<=>" if plan.nulls_match else "="
    return _join_on([(ours, sign, theirs) for ours, theirs in plan.keys], plan.how, left, right)


def _join_on(tests: Sequence[tuple[str, str, str]], how: plans.How, left: SparkFrame, right: SparkFrame) -> SparkFrame:
    on = expr(
        " and ".join(f"{left.names[ours]} {sign} {right.names[theirs]}" for ours, sign, theirs in tests) or "true"
    )
    if how in ("semi", "anti"):
        return replace(left, data=left.data.join(right.data, on, how), is_sorted=False)
    names, columns = {**left.names, **right.names}, {**left.columns, **right.columns}
    if how not in ("right", "full"):
        data = left.data.join(right.data, on, how)
        return SparkFrame(data, names, (*left.order, *right.order), columns)
    mark, unmatched = unique_name(), unique_name()  # the right rows without a partner come last
    data = left.data.selectExpr("*", f"0L as {mark}").join(right.data, on, how)
    data = data.selectExpr("*", f"coalesce({mark}, 1L) as {unmatched}").drop(mark)
    return SparkFrame(data, names, (unmatched, *left.order, *right.order), columns)


def _with_new_names(frame: SparkFrame) -> SparkFrame:
    new = {old: unique_name() for old in (*frame.names.values(), *frame.order)}
    data = frame.data.selectExpr(*(f"{old} as {name}" for old, name in new.items()))
    names = {name: new[old] for name, old in frame.names.items()}
    return replace(frame, data=data, names=names, order=tuple(map(new.__getitem__, frame.order)))


def _asof_join(plan: Join, left: SparkFrame, right: SparkFrame) -> SparkFrame:
    """Sort both sides into one table, where each left row takes the last right row above it."""
    assert plan.asof
    pairs = {
        unique_name(): (left.names[left_side], right.names[right_side])
        for left_side, right_side in (*plan.keys, plan.asof)
    }
    *keys, when = pairs
    side, row, partner = unique_name(), unique_name(), unique_name()
    left_side = left.data.selectExpr("*", f"1 as {side}", *(f"{pair[0]} as {name}" for name, pair in pairs.items()))
    right_side = right.data.selectExpr(
        f"struct({', '.join(right.names.values())}) as {row}",
        f"0 as {side}",
        *right.order,
        *(f"{pair[1]} as {name}" for name, pair in pairs.items()),
    ).where(" and ".join(f"{name} is not null" for name in pairs))
    order = ", ".join([when, side, *right.order])
    above = f"partition by {', '.join(keys) or '0'} order by {order} rows unbounded preceding"
    data = left_side.unionByName(right_side, allowMissingColumns=True).selectExpr(
        "*", f"last({row}, true) over ({above}) as {partner}"
    )
    condition = {"left": "true", "anti": f"{partner} is null"}.get(plan.how, f"{partner} is not null")
    carried = right.select_columns(() if plan.how in ("semi", "anti") else right.names)
    data = data.where(f"{side} = 1 and {condition}").selectExpr(
        *left.names.values(), *left.order, *(f"{partner}.{name} as {name}" for name in carried.names.values())
    )
    return SparkFrame(data, {**left.names, **carried.names}, left.order, {**left.columns, **carried.columns})
