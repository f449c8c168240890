"""Computes plans with Polars, all in one streaming query."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import TypeVar

import polars as pl

from pipecfg.engines.column_usage import used_columns
from pipecfg.engines.evaluation import Targets, as_needed, compute_as_needed
from pipecfg.engines.polars.budget import Budget, OverBudget
from pipecfg.engines.polars.expressions.base import column, explain
from pipecfg.engines.polars.operations import (
    PolarsFrame,
    RowOrder,
    is_wide_and_small,
    query,
    range_join,
    required_order,
    translate,
)
from pipecfg.engines.polars.spilling import Disk, padded
from pipecfg.expressions.tree import Column
from pipecfg.formats.scans import running_query
from pipecfg.protocols import TimedOut, deadline, stop_requests
from pipecfg.tables.actions import QueryResult
from pipecfg.tables.plan import (
    Aggregate,
    Barrier,
    Explode,
    Filter,
    Join,
    Plan,
    Query,
    RangeJoin,
    Scan,
    Select,
    is_random,
    to_compute,
)
from pipecfg.tables.source_sink import SchemaChanged, Sink, SourceError

# Polars plans a shared frame once for each way that leads to it, and recurses down a chain. Past this many
# operations, counted that way, a frame is computed on its own.
MAX_WEIGHT = 1_000
LONG_CHAIN, FEW_ROWS = 20, 100_000

Result = TypeVar("Result")


def compute(targets: Targets, memory: int | None = None) -> list[QueryResult]:
    """Compute each plan, into its sink if it has one."""
    sinks = [sink for _, sink in targets]
    return compute_as_needed(targets, lambda needed: _within_budget(partial(_run_query, needed), memory, sinks))


def holder(plan: Plan) -> None:
    """Results are held in this process."""


def _within_budget(
    run: Callable[[Budget, Disk | None], Result], memory: int | None, sinks: Iterable[Sink | None] = ()
) -> Result:
    """Run a query in memory. If it comes to hold too much, run it again on disk."""
    with suppress(OverBudget):
        return run(Budget(memory), None)
    for sink in filter(None, sinks):
        sink.discard()
    disk = Disk(budget := Budget(memory))
    try:
        return run(budget, disk)
    finally:
        disk.remove()


@running_query()
def _run_query(targets: Targets, budget: Budget, disk: Disk | None) -> list[QueryResult]:
    heights: list[list[int]] = [[] for _ in targets]
    try:
        frames = _lazy_frames([plan for plan, _ in targets], budget, disk)
        queries = [
            sink.stage(_count_rows(frame, seen)) if sink else frame
            for (_, sink), frame, seen in zip(targets, frames, heights, strict=True)
        ]
        results = pl.collect_all(queries, engine="streaming")
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):  # Python's own handler raises it once more, which must not hit the clean-up
            time.sleep(0.1)
        raise
    return [
        QueryResult(frame, sum(seen) if sink else frame.height)
        for (_, sink), frame, seen in zip(targets, results, heights, strict=True)
    ]


def _count_rows(frame: pl.LazyFrame, heights: list[int]) -> pl.LazyFrame:
    requests = stop_requests.get()

    def count(rows: pl.DataFrame) -> pl.DataFrame:
        if any(request.is_set() for request in requests):  # no signal reaches a query on another thread
            raise CancelledError
        heights.append(rows.height)
        return rows

    return frame.map_batches(count, streamable=True, validate_output_schema=False)


def _lazy_frames(roots: Sequence[Plan], budget: Budget, disk: Disk | None) -> list[pl.LazyFrame]:
    """Return a lazy frame for each root. A plan that several of them share is computed once."""
    plans = to_compute(*roots)
    consumers = Counter([*roots, *(parent for plan in plans if plan.materialized is None for parent in plan.parents)])
    need, used = required_order(plans, roots, consumers), used_columns(plans, roots)
    if disk:  # which numbers the rows by itself
        need = {plan: RowOrder.SORTED if order else order for plan, order in need.items()}
    shared = {
        plan for plan in plans if consumers[plan] > 1 and not (isinstance(plan, Scan) and plan.source.is_columnar)
    }
    at_risk, waiting = budget.at_risk(plans, shared, need, used)
    # A range join computes its tables beforehand. What the rest shares with them must not come out differently there.
    beforehand = to_compute(*(plan for plan in plans if isinstance(plan, RangeJoin)))
    held = {plan for plan in beforehand if isinstance(plan, Aggregate) or is_random(plan)}  # a sum's last digits vary
    rows: dict[Plan, PolarsFrame] = {}
    weights: dict[Plan, int] = {}
    for plan in plans:
        if plan.materialized is not None:
            rows[plan], weights[plan] = (
                PolarsFrame(plan.materialized.lazy(), size=int(plan.materialized.estimated_size())),
                1,
            )
            continue
        parents = [rows[parent] for parent in plan.parents]
        if disk and plan in at_risk:
            result = PolarsFrame(disk.compute(plan, need[plan], used[plan], [parent.frame for parent in parents]))
        else:
            if plan in at_risk:
                parents = budget.watch(plan, need[plan], used[plan], parents)
            result = _operation(plan, need[plan], used, parents)
        frame, order_columns, size, has_statistics = result
        if deadline.get() < math.inf and isinstance(plan, Scan | Join | Explode):
            frame = _with_deadline(deadline.get(), frame)
        weights[plan] = 1 + sum(weights[parent] for parent in plan.parents if not isinstance(plan, Query | RangeJoin))
        if disk and (plan in shared or weights[plan] > MAX_WEIGHT or plan in held):
            frame, weights[plan] = padded(disk.numbered(frame, plan, used[plan]).rows(), plan), 1
        elif weights[plan] > MAX_WEIGHT or plan in held:
            frame, weights[plan] = frame.collect().lazy(), 1
        elif plan in shared:
            frame = _cache(budget.watch_all(frame) if plan in waiting else frame)
        rows[plan] = PolarsFrame(frame, order_columns, size, has_statistics)
    return [rows[root].frame for root in roots]


def _operation(
    plan: Plan, need: RowOrder, used: Mapping[Plan, set[str]], parents: Sequence[PolarsFrame]
) -> PolarsFrame:
    if isinstance(plan, Scan):
        frame = plan.source.scan_of(used[plan])
        if plan.source.columns != plan.columns:  # another query has corrected them
            raise SchemaChanged
        return PolarsFrame(frame, size=plan.source.size, has_statistics=plan.source.is_columnar)
    if isinstance(plan, Query | RangeJoin):  # which DuckDB computes from whole tables
        inputs = [_pruned(rows.frame, parent, used[parent]) for rows, parent in zip(parents, plan.parents, strict=True)]
        tables = pl.collect_all(inputs, engine="streaming")
        result = query(plan, tables) if isinstance(plan, Query) else range_join(plan, *tables)
        return PolarsFrame(padded(result.lazy(), plan), size=int(result.estimated_size()))
    if isinstance(plan, Barrier):
        frame, order_columns, size, _ = parents[0]
        return PolarsFrame(_barrier(frame, plan, used[plan] | set(plan.names), order_columns), order_columns, size)
    sizes = [rows.size for rows in parents]
    size = None if None in sizes or isinstance(plan, Explode) else max(filter(None, sizes), default=0)
    frame, order_columns, *_ = translate(plan, need, *parents)
    if used[plan] and is_wide_and_small(plan):  # a column that nothing uses must not be computed, since it may fail
        frame = _barrier(frame, plan, used[plan], order_columns).collect(engine="in-memory").lazy()
    return PolarsFrame(frame, order_columns, size, all(rows.has_statistics for rows in parents))


def _pruned(frame: pl.LazyFrame, plan: Plan, used: set[str]) -> pl.LazyFrame:
    return frame.select(column(name) for name in plan.columns if name in used)


def _barrier(frame: pl.LazyFrame, plan: Plan, used: set[str], order_columns: Collection[str]) -> pl.LazyFrame:
    """Pass the used columns through a step that Polars cannot see into. The others become nulls."""
    kept = frame.select(*(column(name) for name in plan.columns if name in used), *order_columns)
    nulls = (pl.lit(None, dtype).alias(name) for name, dtype in plan.columns.items() if name not in used)
    opaque = kept.map_batches(lambda rows: rows, streamable=True, validate_output_schema=False)
    return opaque.with_columns(nulls).select(*map(column, plan.columns), *order_columns)


def _with_deadline(end: float, frame: pl.LazyFrame) -> pl.LazyFrame:
    """Raise TimedOut from inside the query after `end`. No signal reaches a running query, so it checks the clock."""

    def check_clock(rows: pl.DataFrame) -> pl.DataFrame:
        if time.monotonic() >= end:
            raise TimedOut
        return rows

    return frame.map_batches(check_clock, streamable=True, projection_pushdown=True, validate_output_schema=False)


def _cache(frame: pl.LazyFrame) -> pl.LazyFrame:
    # Polars gives up sharing a frame as soon as it can push its readers' filters into it. An opaque step stops that.
    opaque = frame.map_batches(
        lambda rows: rows, streamable=True, projection_pushdown=True, validate_output_schema=False
    )
    return opaque.cache()


@running_query(verify=False)
def first_to_fail(roots: Sequence[Plan], error: Exception, memory: int | None = None) -> tuple[Plan | None, str]:
    """Compute each operation of a failed query in turn. Return the first that fails, and the reason."""
    for position, plan in enumerate(to_compute(*as_needed(roots)), 1):
        if plan.materialized is not None or not isinstance(plan, Scan | Select | Filter | Aggregate | Query):
            continue
        names = list(plan.columns) if isinstance(plan, Scan | Query) else []
        if isinstance(plan, Select | Aggregate):
            names = [name for name, expression in plan.outputs.items() if not isinstance(expression, Column)]
        if names or isinstance(plan, Filter):
            try:
                rows = _within_budget(partial(_count_values, plan, names), memory)
                if position > LONG_CHAIN and rows < FEW_ROWS:  # or each would compute all before it once more
                    plan.materialized = _within_budget(partial(_collect, plan), memory)
            except pl.exceptions.PolarsError as cause:
                return plan, explain(cause)
            except (SchemaChanged, SourceError):
                continue  # about a column that the query did not use
    return None, explain(error)


def _count_values(plan: Plan, names: Sequence[str], budget: Budget, disk: Disk | None) -> int:
    """Compute these columns, and return the number of rows."""
    (frame,) = _lazy_frames([Select(plan, plan.kept(names))] if names else [plan], budget, disk)
    counts = (column(name).null_count().name.prefix("_") for name in names)
    return int(frame.select(pl.len(), *counts).collect().item(0, 0))


def _collect(plan: Plan, budget: Budget, disk: Disk | None) -> pl.DataFrame:
    return _lazy_frames([plan], budget, disk)[0].collect()
