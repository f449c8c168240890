"""Joins. A joined row's place is that of its left row, then that of its right one."""

from dataclasses import replace

from pyspark.sql.functions import expr

from pipecfg.engines.spark.frames import Frame, fresh
from pipecfg.tables.plan import Join


def join(plan: Join, left: Frame, right: Frame) -> Frame:
    right = _renamed(right)  # the two may be one table
    if plan.asof:
        return _asof(plan, left, right)
    equal = " and ".join(f"{left.names[ours]} = {right.names[theirs]}" for ours, theirs in plan.keys)
    if plan.how in ("semi", "anti"):
        return replace(left, data=left.data.join(right.data, expr(equal or "true"), plan.how), arranged=False)
    names, columns = {**left.names, **right.names}, {**left.columns, **right.columns}
    if plan.how not in ("right", "full"):
        data = left.data.join(right.data, expr(equal or "true"), plan.how)
        return Frame(data, names, (*left.order, *right.order), columns)
    mark, late = fresh(), fresh()  # the right rows without a partner come last
    data = left.data.selectExpr("*", f"0L as {mark}").join(right.data, expr(equal or "true"), plan.how)
    data = data.selectExpr("*", f"coalesce({mark}, 1L) as {late}").drop(mark)
    return Frame(data, names, (late, *left.order, *right.order), columns)


def _renamed(frame: Frame) -> Frame:
    new = {old: fresh() for old in (*frame.names.values(), *frame.order)}
    data = frame.data.selectExpr(*(f"{old} as {name}" for old, name in new.items()))
    names = {name: new[old] for name, old in frame.names.items()}
    return replace(frame, data=data, names=names, order=tuple(map(new.__getitem__, frame.order)))


def _asof(plan: Join, left: Frame, right: Frame) -> Frame:
    """Both sides are sorted into one table, where each left row takes the last right one above it."""
    assert plan.asof
    pairs = {fresh(): (left.names[ours], right.names[theirs]) for ours, theirs in (*plan.keys, plan.asof)}
    *keys, when = pairs
    side, row, partner = fresh(), fresh(), fresh()
    ours = left.data.selectExpr("*", f"1 as {side}", *(f"{pair[0]} as {name}" for name, pair in pairs.items()))
    theirs = right.data.selectExpr(
        f"struct({', '.join(right.names.values())}) as {row}",
        f"0 as {side}",
        *right.order,
        *(f"{pair[1]} as {name}" for name, pair in pairs.items()),
    ).where(" and ".join(f"{name} is not null" for name in pairs))
    order = ", ".join([when, side, *right.order])
    above = f"partition by {', '.join(keys) or '0'} order by {order} rows unbounded preceding"
    data = ours.unionByName(theirs, allowMissingColumns=True).selectExpr(
        "*", f"last({row}, true) over ({above}) as {partner}"
    )
    wanted = {"left": "true", "anti": f"{partner} is null"}.get(plan.how, f"{partner} is not null")
    carried = right.only(() if plan.how in ("semi", "anti") else right.names)
    data = data.where(f"{side} = 1 and {wanted}").selectExpr(
        *left.names.values(), *left.order, *(f"{partner}.{name} as {name}" for name in carried.names.values())
    )
    return Frame(data, {**left.names, **carried.names}, left.order, {**left.columns, **carried.columns})
