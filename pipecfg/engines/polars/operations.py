"""Translates each operation of a plan to Polars. The rows' order costs time, so it is kept only where it can be seen.

An aggregate lists its groups in order of first appearance, but does not need its rows in order for that. Joins
beneath it number their inputs' rows instead, and are then free to hold the smaller side in memory.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

import polars as pl

from pipecfg.engines.duckdb import database
from pipecfg.engines.duckdb.expressions import matching_rows
from pipecfg.engines.polars.expressions import compiler
from pipecfg.engines.polars.expressions.base import column
from pipecfg.expressions.tree import AggregateCall, Column, depends_on_order, is_rowwise
from pipecfg.tables import plan as plans
from pipecfg.tables.plan import (
    Aggregate,
    Barrier,
    Distinct,
    Explode,
    Filter,
    Join,
    Plan,
    Scan,
    Select,
    Sort,
    Union,
    is_random,
    spare_name,
    to_compute,
)

NUMBER_BITS, POSITION_BITS = 32, 128  # of a row's number, and of all of a joined row's numbers together
ROW_NUMBER = "__pipecfg_number_"
_LOOKUP_DEPTH = 2  # of joins within joined tables, that are searched for a unique key
WIDE, _SMALL_BYTES = 100, 16_000_000  # windows or aggregates in one operation, and the size of its table
_numbers = count()


class RowOrder(IntEnum):
    """How much of its row order a plan must deliver."""

    NONE = 0
    NUMBERED = 1  # rows in order, or else with columns that tell their order
    SORTED = 2


def required_order(plans: Sequence[Plan], roots: Sequence[Plan], consumers: Counter[Plan]) -> dict[Plan, RowOrder]:
    """Return the row order that each plan must deliver. `plans` must list parents first."""
    numbered: dict[Plan, list[Plan]] = {}  # the inputs whose row numbers it would carry
    for plan in plans:
        carried = _ordering_parents(plan) if consumers[plan] == 1 and _can_number(plan) else ()
        numbered[plan] = [table for parent in carried for table in numbered[parent]][: POSITION_BITS + 1] or [plan]
    required = dict.fromkeys(plans, RowOrder.NONE) | dict.fromkeys(roots, RowOrder.SORTED)
    for plan in reversed(plans):
        if required[plan] == RowOrder.NUMBERED and (
            numbered[plan] == [plan] or sum(_bits(numbered[plan])) > POSITION_BITS
        ):
            required[plan] = RowOrder.SORTED
        if plan.materialized is None:
            for parent, need in zip(plan.parents, _required_of_parents(plan, required[plan]), strict=True):
                required[parent] = max(required[parent], need)
    return required


def _ordering_parents(plan: Plan, depth: int = _LOOKUP_DEPTH) -> Sequence[Plan]:
    """Return the parents whose order shows in the plan's. A joined table's does not if a row has one match at most."""
    if isinstance(plan, Join) and not plan.asof and plan.how not in ("right", "full"):
        keys = {theirs for _, theirs in plan.keys}
        is_lookup = plan.how in ("semi", "anti") or (depth > 0 and _is_unique(plan.right, keys, depth - 1))
        return plan.parents[:1] if is_lookup else plan.parents
    return plan.parents


def _bits(tables: Collection[Plan]) -> list[int]:
    """Return how many bits the row numbers of each table take. Its rows are counted only if room is short."""
    if len(tables) * NUMBER_BITS <= POSITION_BITS:
        return [NUMBER_BITS] * len(tables)
    return [NUMBER_BITS if (rows := _most_rows(table)) is None else max(rows.bit_length(), 1) for table in tables]


def _most_rows(plan: Plan) -> int | None:
    while plan.materialized is None and (
        isinstance(plan, Select | Filter | Barrier) or (isinstance(plan, Join) and len(_ordering_parents(plan)) == 1)
    ):
        plan = plan.parent
    if plan.materialized is not None:
        return plan.materialized.height
    return plan.source.stated_height() if isinstance(plan, Scan) else None


def _can_number(plan: Plan) -> bool:
    if plan.materialized is not None:
        return False
    if isinstance(plan, Join):
        return plan.how in ("inner", "left", "semi", "anti") and not plan.asof
    return isinstance(plan, Select | Filter | Barrier) and not _is_order_sensitive(plan)


def _is_order_sensitive(plan: Plan) -> bool:
    if isinstance(plan, Filter):
        return depends_on_order(plan.condition)
    outputs = plan.outputs.values() if isinstance(plan, Select | Aggregate) else ()
    return any(depends_on_order(expression) for expression in outputs if not isinstance(expression, Column))


def _required_of_parents(plan: Plan, need: RowOrder) -> list[RowOrder]:
    match plan:
        case _ if _is_order_sensitive(plan):
            return [RowOrder.SORTED]
        case Aggregate():
            return [RowOrder.NUMBERED if need and plan.keys else RowOrder.NONE]
        case Sort():
            return [
                RowOrder.SORTED
                if need and not _is_unique(plan.parent, {key.column for key in plan.keys})
                else RowOrder.NONE
            ]
        case Join() if len(_ordering_parents(plan)) == 1:
            return [need, RowOrder.NONE]
        case Select() | Filter() | Barrier() | Join(asof=None) | Union() | Explode():
            return [need] * len(plan.parents)
        case Distinct() if set(plan.keys) == set(plan.columns):
            return [need]
    return [RowOrder.SORTED] * len(plan.parents)


def _is_unique(plan: Plan, names: set[str], depth: int = _LOOKUP_DEPTH) -> bool:
    """Return whether no two rows are equal in these columns, which hold all the keys of an aggregate or distinct."""
    while isinstance(plan, Select | Filter | Barrier | Join):
        if isinstance(plan, Join) and len(_ordering_parents(plan, depth)) > 1:
            return False
        if isinstance(plan, Select):
            values = (plan.outputs[name] for name in names & plan.outputs.keys())
            names = {value.name for value in values if isinstance(value, Column)}
        plan = plan.parent
    return isinstance(plan, Aggregate | Distinct) and names >= set(plan.keys)


class PolarsFrame(NamedTuple):
    """A lazy frame, with what is known of its row order and size."""

    frame: pl.LazyFrame
    order_columns: Mapping[
        str, Plan
    ] = {}  # if the rows are not in order: the columns that tell it, and what they number
    size: int | None = None  # roughly, in bytes, of the largest table that they come from
    has_statistics: bool = False  # Polars knows how large its tables are, and orders the joins by itself


def is_wide_and_small(plan: Plan) -> bool:
    """Return whether to compute it at once. Polars takes quadratic time to plan a stream of many windows or totals."""
    if not isinstance(plan, Select | Aggregate) or len(plan.outputs) < WIDE:
        return False
    if sum(not (isinstance(value, Column) or is_rowwise(value)) for value in plan.outputs.values()) < WIDE:
        return False
    size = 0.0
    for step in to_compute(plan):
        if step.materialized is not None:
            size += step.materialized.estimated_size()
        elif isinstance(step, Scan) and step.source.size is not None:
            size += step.source.size
        elif not isinstance(step, Select | Filter | Barrier | Sort | Distinct | Aggregate) or is_random(step):
            return False  # it may give far more rows than it gets, or other values a second time
    return size <= _SMALL_BYTES


def translate(plan: Plan, need: RowOrder, *parents: PolarsFrame) -> PolarsFrame:
    frame, order_columns = parents[0][:2]
    match plan:
        case plans.Select():
            carried = {name: Column(pl.UInt32(), name) for name in order_columns}
            return PolarsFrame(compiler.select(frame, {**plan.outputs, **carried}), order_columns)
        case plans.Filter():
            return PolarsFrame(compiler.filter_rows(frame, plan.condition), order_columns)
        case plans.Aggregate() if order_columns:
            return PolarsFrame(_aggregate_in_row_order(plan, frame, order_columns))
        case plans.Aggregate() if need and plan.keys and not _is_order_sensitive(plan):
            # For many groups, this takes a third less time than Polars' own `maintain_order`.
            return PolarsFrame(_aggregate_in_row_order(plan, *_with_row_numbers(parents[0], plan.parent)[:2]))
        case Join(asof=None) if plan.how != "cross":
            return _join(plan, need, *parents)
    return PolarsFrame(_translate_ordered(plan, need != RowOrder.NONE, *(parent.frame for parent in parents)))


def _translate_ordered(plan: Plan, ordered: bool, *parents: pl.LazyFrame) -> pl.LazyFrame:
    frame = parents[0]
    match plan:
        case plans.Aggregate():
            return compiler.aggregate(frame, plan.keys, plan.outputs, ordered=ordered)
        case plans.Sort() if not ordered:
            return frame
        case plans.Sort():
            return frame.sort(
                [column(key.column) for key in plan.keys],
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
                else _unseen(frame).join(parents[1], how="cross", maintain_order="left_right")
            )
    raise NotImplementedError(plan)


def _join(plan: Join, need: RowOrder, left: PolarsFrame, right: PolarsFrame) -> PolarsFrame:
    left_keys, right_keys = ([column(name) for name in names] for names in zip(*plan.keys, strict=True))
    on: dict[str, Any] = {
        "left_on": left_keys,
        "right_on": right_keys,
        "how": plan.how,
        "nulls_equal": plan.nulls_match,
    }
    if plan.how in ("semi", "anti"):
        in_order = need and not left.order_columns
        frame = left.frame.join(right.frame, **on, maintain_order="left" if in_order else "none")
        return PolarsFrame(frame, left.order_columns)
    if need == RowOrder.SORTED:
        return PolarsFrame(_unseen(left.frame).join(right.frame, **on, coalesce=False, maintain_order="left_right"))
    side = _build_side(left, right)
    if need == RowOrder.NUMBERED:
        left = _with_row_numbers(left, plan.parent)
        right = _with_row_numbers(right, plan.right) if len(_ordering_parents(plan)) > 1 else right
    # Polars would reorder the joins so that one of several keys is used alone, which may pair nearly all rows.
    frame = _unseen(left.frame) if len(plan.keys) > 1 else left.frame
    frame = frame.join(right.frame, **on, coalesce=False, maintain_order="none", build_side=side)
    return PolarsFrame(frame, {**left.order_columns, **right.order_columns})


def _unseen(left: pl.LazyFrame) -> pl.LazyFrame:
    """Hide how a join's left rows are made. If Polars sees that they are equal, it orders by the right row alone."""
    return left.map_batches(
        lambda rows: rows,
        streamable=True,
        predicate_pushdown=True,
        projection_pushdown=True,
        slice_pushdown=True,
        validate_output_schema=False,
    )


def query(plan: plans.Query, tables: Sequence[pl.DataFrame]) -> pl.DataFrame:
    for rows in tables:
        database.require_microseconds(rows)
    return database.run(plan.sql, dict(zip(plan.tables, tables, strict=True)), plan.columns, plan.zone)


def range_join(plan: plans.RangeJoin, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
    ours, operators, theirs = zip(*plan.tests, strict=True)
    positions = matching_rows([left[name] for name in ours], operators, [right[name] for name in theirs], plan.how)
    return pl.DataFrame([series for side, rows in zip((left, right), positions, strict=False) for series in side[rows]])


def _build_side(left: PolarsFrame, right: PolarsFrame) -> Any:
    """Choose the join side to hold in memory. Left to itself, Polars would buffer much of both to find out."""
    if left.size is None or right.size is None or (left.has_statistics and right.has_statistics):
        return "auto"
    return "force_right" if right.size * 3 < left.size else "force_left" if left.size * 3 < right.size else "auto"


def _with_row_numbers(rows: PolarsFrame, plan: Plan) -> PolarsFrame:
    if rows.order_columns:
        return rows
    name = f"{ROW_NUMBER}{next(_numbers)}"
    return PolarsFrame(rows.frame.with_row_index(name), {name: plan})


def _aggregate_in_row_order(
    plan: plans.Aggregate, frame: pl.LazyFrame, order_columns: Mapping[str, Plan]
) -> pl.LazyFrame:
    bits = _bits(order_columns.values())
    wide = pl.UInt32() if len(bits) == 1 else pl.UInt64() if sum(bits) <= 64 else pl.UInt128()
    position, *lower = (pl.col(name).fill_null(0).cast(wide) for name in order_columns)
    for number, width in zip(lower, bits[1:], strict=True):
        position = position * 2**width + number
    outputs = {**plan.outputs, ROW_NUMBER: AggregateCall(wide, "min", (Column(wide, ROW_NUMBER),))}
    groups = compiler.aggregate(frame.with_columns(position.alias(ROW_NUMBER)), plan.keys, outputs, ordered=False)
    return groups.sort(ROW_NUMBER).drop(ROW_NUMBER)


def _asof_join(plan: Join, left: pl.LazyFrame, right: pl.LazyFrame) -> pl.LazyFrame:
    assert plan.asof
    taken = plan.parent.columns, plan.right.columns
    left_row, right_row = spare_name("place", *taken), spare_name("partner", *taken)
    left, right = left.with_row_index(left_row), right.with_row_index(right_row)
    keys = {f"key {index}": pair for index, pair in enumerate(plan.keys)}
    left_keys, right_keys = (
        frame.select(row, **{name: column(pair[side]) for name, pair in (keys | {"when": plan.asof}).items()})
        .drop_nulls()
        .sort("when", maintain_order=True)
        for side, (frame, row) in enumerate([(left, left_row), (right, right_row)])
    )
    matched = left_keys.join_asof(right_keys, on="when", by=list(keys) or None, check_sortedness=False)
    pairs = matched.select(left_row, right_row).drop_nulls()
    left = left.join(pairs, on=left_row, how=plan.how, maintain_order="left")
    if plan.how in ("semi", "anti"):
        return left.drop(left_row)
    return left.join(right, on=right_row, how="left", maintain_order="left").drop(left_row, right_row)
