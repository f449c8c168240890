"""Each operation of a plan, in Polars."""

from functools import reduce
from typing import Any, Literal, NamedTuple

import polars as pl

from pipecfg.engines.polars import expressions
from pipecfg.engines.polars.ordering import Need
from pipecfg.tables import plan as plans
from pipecfg.tables.expr.tree import Aggregate, Column
from pipecfg.tables.plan import Join, Plan, spare_name

NUMBER = "__pipecfg_number_"


class Rows(NamedTuple):
    frame: pl.LazyFrame
    numbers: tuple[str, ...] = ()  # the columns that tell the rows' order, if they do not stand in it
    size: int | None = None  # roughly, in bytes, of the largest table that they come from


def translate(plan: Plan, need: Need, *parents: Rows) -> Rows:
    frame, numbers, _ = parents[0]
    match plan:
        case plans.Select():
            carried = {name: Column(pl.UInt32(), name) for name in numbers}
            return Rows(expressions.select(frame, {**plan.outputs, **carried}), numbers)
        case plans.Filter():
            return Rows(expressions.keep(frame, plan.condition), numbers)
        case plans.Aggregate() if numbers:
            return Rows(_aggregate_by_numbers(plan, frame, numbers))
        case Join(asof=None) if plan.how != "cross":
            return _join(plan, need, *parents)
    return Rows(_in_order(plan, need != Need.NOTHING, *(parent.frame for parent in parents)))


def _in_order(plan: Plan, ordered: bool, *parents: pl.LazyFrame) -> pl.LazyFrame:
    frame = parents[0]
    match plan:
        case plans.Aggregate():
            return expressions.aggregate(frame, plan.keys, plan.outputs, ordered=ordered)
        case plans.Sort() if not ordered:
            return frame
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
            return frame.unique(pl.selectors.by_name(plan.keys), keep="first", maintain_order=ordered)
        case plans.Union():
            return pl.concat(parents)
        case plans.Explode():
            return frame.explode(pl.selectors.by_name(plan.lists), empty_as_null=True)
        case Join():
            return (
                _asof_join(plan, *parents)
                if plan.asof
                else frame.join(parents[1], how="cross", maintain_order="left_right")
            )
    raise NotImplementedError(plan)


def named(name: str) -> pl.Expr:
    """`pl.col` would read `*` and `^…$` as patterns."""
    return pl.selectors.by_name(name).as_expr() if name == "*" or name.startswith("^") else pl.col(name)


def _join(plan: Join, need: Need, left: Rows, right: Rows) -> Rows:
    ours, theirs = ([named(name) for name in names] for names in zip(*plan.keys, strict=True))
    if plan.how in ("semi", "anti"):
        in_order = need and not left.numbers
        frame = left.frame.join(
            right.frame, left_on=ours, right_on=theirs, how=plan.how, maintain_order="left" if in_order else "none"
        )
        return Rows(frame, left.numbers)
    side: Any = "auto" if need == Need.ORDER else _much_smaller(left, right)
    if need == Need.NUMBERS:
        left, right = _numbered(left, "left"), _numbered(right, "right")
    order: Literal["left_right", "none"] = "left_right" if need == Need.ORDER else "none"
    frame = left.frame.join(
        right.frame, left_on=ours, right_on=theirs, how=plan.how, coalesce=False, maintain_order=order, build_side=side
    )
    return Rows(frame, left.numbers + right.numbers)


def _much_smaller(left: Rows, right: Rows) -> Any:
    """The side to hold in memory. Left to itself, Polars would buffer much of both to find out."""
    if left.size is None or right.size is None:
        return "auto"
    return "force_right" if right.size * 3 < left.size else "force_left" if left.size * 3 < right.size else "auto"


def _numbered(rows: Rows, side: str) -> Rows:
    frame, numbers = rows[:2] if rows.numbers else (rows.frame.with_row_index(NUMBER), (NUMBER,))
    return Rows(frame.rename({name: name + side for name in numbers}), tuple(name + side for name in numbers))


def _aggregate_by_numbers(plan: plans.Aggregate, frame: pl.LazyFrame, numbers: tuple[str, ...]) -> pl.LazyFrame:
    wide = pl.UInt64() if len(numbers) <= 2 else pl.UInt128()
    place = reduce(lambda high, low: high * 2**32 + low, (pl.col(name).fill_null(0).cast(wide) for name in numbers))
    outputs = {**plan.outputs, NUMBER: Aggregate(wide, "min", (Column(wide, NUMBER),))}
    groups = expressions.aggregate(frame.with_columns(place.alias(NUMBER)), plan.keys, outputs, ordered=False)
    return groups.sort(NUMBER).drop(NUMBER)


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
