"""Each operation of a plan, in Polars."""

import polars as pl

from pipecfg.tables import plan as plans
from pipecfg.tables.engines.polars import expressions
from pipecfg.tables.plan import Join, Plan, spare_name


def translate(plan: Plan, *parents: pl.LazyFrame) -> pl.LazyFrame:
    if isinstance(plan, plans.Scan):
        return plan.source.scan()
    frame = parents[0]
    match plan:
        case plans.Select():
            return expressions.select(frame, plan.outputs)
        case plans.Filter():
            return expressions.keep(frame, plan.condition)
        case plans.Aggregate():
            return expressions.aggregate(frame, plan.keys, plan.outputs, ordered=True)
        case plans.Sort():
            return frame.sort(
                [named(key.column) for key in plan.keys],
                descending=[key.descending for key in plan.keys],
                nulls_last=[key.nulls_last for key in plan.keys],
                maintain_order=True,
            )
        case plans.Limit():
            return frame.slice(plan.offset, plan.rows)
        case plans.Distinct():
            return frame.unique(pl.selectors.by_name(plan.keys), keep="first", maintain_order=True)
        case plans.Union():
            return pl.concat(parents)
        case plans.Explode():
            return frame.explode(pl.selectors.by_name(plan.lists), empty_as_null=True)
        case Join():
            return _asof_join(plan, *parents) if plan.asof else _join(plan, *parents)
    raise NotImplementedError(plan)


def named(name: str) -> pl.Expr:
    """`pl.col` would read `*` and `^…$` as patterns."""
    return pl.selectors.by_name(name).as_expr() if name == "*" or name.startswith("^") else pl.col(name)


def _join(plan: Join, left: pl.LazyFrame, right: pl.LazyFrame) -> pl.LazyFrame:
    if plan.how == "cross":
        return left.join(right, how="cross", maintain_order="left_right")
    ours, theirs = ([named(name) for name in names] for names in zip(*plan.keys, strict=True))
    if plan.how in ("semi", "anti"):
        return left.join(right, left_on=ours, right_on=theirs, how=plan.how, maintain_order="left")
    return left.join(right, left_on=ours, right_on=theirs, how=plan.how, coalesce=False, maintain_order="left_right")


def _asof_join(plan: Join, left: pl.LazyFrame, right: pl.LazyFrame) -> pl.LazyFrame:
    assert plan.asof
    taken = plan.parent.columns, plan.right.columns
    place, partner = spare_name("place", *taken), spare_name("partner", *taken)
    left, right = left.with_row_index(place), right.with_row_index(partner)
    keys = {f"key {index}": pair for index, pair in enumerate(plan.keys)}
    ours, theirs = (
        frame.select(row, **{name: named(pair[side]) for name, pair in (keys | {"when": plan.asof}).items()})
        .drop_nulls()
        .sort("when", maintain_order=True)
        for side, (frame, row) in enumerate([(left, place), (right, partner)])
    )
    matched = ours.join_asof(theirs, on="when", by=list(keys) or None, check_sortedness=False)
    pairs = matched.select(place, partner).drop_nulls()
    left = left.join(pairs, on=place, how=plan.how, maintain_order="left")
    if plan.how in ("semi", "anti"):
        return left.drop(place)
    return left.join(right, on=partner, how="left", maintain_order="left").drop(place, partner)
