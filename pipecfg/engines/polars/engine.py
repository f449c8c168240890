"""Computes plans, all in one streaming query."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import polars as pl

from pipecfg.engines.column_usage import used_columns
from pipecfg.engines.polars.expressions import explain
from pipecfg.engines.polars.memory import budget
from pipecfg.engines.polars.operations import Rows, named, translate
from pipecfg.engines.polars.ordering import needs
from pipecfg.io.scan_cancellation import readers_awaited
from pipecfg.protocols import TimedOut, deadline
from pipecfg.tables.expr.tree import Column
from pipecfg.tables.plan import Aggregate, Explode, Filter, Join, Plan, Scan, Select, to_compute
from pipecfg.tables.source_sink import SchemaChanged, Sink, SourceError

# Polars plans a shared frame once for each way that leads to it, and recurses down a chain. Past this many
# operations, counted that way, a frame is computed on its own.
MAX_WEIGHT = 1_000
LONG_CHAIN, FEW_ROWS = 20, 100_000


@dataclass(frozen=True)
class Result:
    frame: pl.DataFrame  # the rows; for a sink, what its query gave
    rows: int


def compute(wanted: Sequence[tuple[Plan, Sink | None]], memory: int | None = None) -> list[Result]:
    scans = (plan for plan in to_compute(*(plan for plan, _ in wanted)) if isinstance(plan, Scan) and plan.held is None)
    with ExitStack() as unfinished:
        sources = [scan.source for scan in scans]
        for source in sources:
            unfinished.callback(source.abandon)
        results = _query(wanted, memory)
        for source in sources:
            source.finish()
    return results


@readers_awaited()
def _query(wanted: Sequence[tuple[Plan, Sink | None]], memory: int | None) -> list[Result]:
    heights: list[list[int]] = [[] for _ in wanted]
    try:
        with budget(memory):
            frames = _frames([plan for plan, _ in wanted])
            queries = [
                sink.stage(_counting(frame, seen)) if sink else frame
                for (_, sink), frame, seen in zip(wanted, frames, heights, strict=True)
            ]
            results = pl.collect_all(queries, engine="streaming")
    except KeyboardInterrupt:
        with suppress(KeyboardInterrupt):  # Python's own handler raises it once more, which must not hit the clean-up
            time.sleep(0.1)
        raise
    return [
        Result(frame, sum(seen) if sink else frame.height)
        for (_, sink), frame, seen in zip(wanted, results, heights, strict=True)
    ]


def _counting(frame: pl.LazyFrame, heights: list[int]) -> pl.LazyFrame:
    def count(rows: pl.DataFrame) -> pl.DataFrame:
        heights.append(rows.height)
        return rows

    return frame.map_batches(count, streamable=True, validate_output_schema=False)


def _frames(roots: Sequence[Plan]) -> list[pl.LazyFrame]:
    """A frame for each root. What several of them stand on is computed once."""
    plans = to_compute(*roots)
    readers = Counter([*roots, *(parent for plan in plans if plan.held is None for parent in plan.parents)])
    need, used = needs(plans, roots, readers), used_columns(plans, roots)
    rows: dict[Plan, Rows] = {}
    weights: dict[Plan, int] = {}
    for plan in plans:
        if plan.held is not None:
            rows[plan], weights[plan] = Rows(plan.held.lazy(), size=int(plan.held.estimated_size())), 1
            continue
        if isinstance(plan, Scan):
            frame, numbers, size = Rows(plan.source.scan_of(used[plan]), size=plan.source.size)
        else:
            frame, numbers, _ = translate(plan, need[plan], *(rows[parent] for parent in plan.parents))
            sizes = [rows[parent].size for parent in plan.parents]
            size = None if None in sizes or isinstance(plan, Explode) else max(filter(None, sizes), default=0)
        if deadline.get() < math.inf and isinstance(plan, Scan | Join | Explode):
            frame = _until(deadline.get(), frame)
        weights[plan] = 1 + sum(weights[parent] for parent in plan.parents)
        if weights[plan] > MAX_WEIGHT:
            frame, weights[plan] = frame.collect().lazy(), 1
        elif readers[plan] > 1:
            frame = _shared(frame)
        rows[plan] = Rows(frame, numbers, size)
    return [rows[root].frame for root in roots]


def _until(end: float, frame: pl.LazyFrame) -> pl.LazyFrame:
    """No signal reaches a running query, so it looks at the clock wherever rows come in or multiply."""

    def look(rows: pl.DataFrame) -> pl.DataFrame:
        if time.monotonic() >= end:
            raise TimedOut
        return rows

    return frame.map_batches(look, streamable=True, projection_pushdown=True, validate_output_schema=False)


def _shared(frame: pl.LazyFrame) -> pl.LazyFrame:
    # Polars gives up sharing a frame as soon as it can push its readers' filters into it. An opaque step stops that.
    opaque = frame.map_batches(
        lambda rows: rows, streamable=True, projection_pushdown=True, validate_output_schema=False
    )
    return opaque.cache()


@readers_awaited()
def first_to_fail(roots: Sequence[Plan], error: Exception) -> tuple[Plan | None, str]:
    """The operation that a failed query stumbled at, found by computing each in turn, and why."""
    for place, plan in enumerate(to_compute(*roots), 1):
        if plan.held is not None or not isinstance(plan, Scan | Select | Filter | Aggregate):
            continue
        names = list(plan.columns) if isinstance(plan, Scan) else []
        if isinstance(plan, Select | Aggregate):
            names = [name for name, expression in plan.outputs.items() if not isinstance(expression, Column)]
        if names or isinstance(plan, Filter):
            try:
                (frame,) = _frames([Select(plan, plan.kept(names))] if names else [plan])
                counts = (named(name).null_count().name.prefix("_") for name in names)
                rows = frame.select(pl.len(), *counts).collect().item(0, 0)
                if place > LONG_CHAIN and rows < FEW_ROWS:  # or each would compute all before it once more
                    plan.held = _frames([plan])[0].collect()
            except pl.exceptions.PolarsError as own:
                return plan, explain(own)
            except (SchemaChanged, SourceError):
                continue  # about a column that the query did not use
    return None, explain(error)
