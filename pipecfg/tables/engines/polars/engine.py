"""Computes plans, all in one streaming query."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from pipecfg.tables.ends import Retyped, Sink, SourceError
from pipecfg.tables.engines.polars.expressions import explain
from pipecfg.tables.engines.polars.operations import translate
from pipecfg.tables.plan import Aggregate, Filter, Plan, Scan, Select, to_compute
from pipecfg.tables.sql.tree import Column


@dataclass(frozen=True)
class Result:
    frame: pl.DataFrame  # the rows; for a sink, what its query gave
    rows: int


def compute(wanted: Sequence[tuple[Plan, Sink | None]]) -> list[Result]:
    written = [plan for plan, sink in wanted if sink]
    frames = _frames([*(plan for plan, _ in wanted), *written])
    queries = [sink.stage(frame) if sink else frame for (_, sink), frame in zip(wanted, frames, strict=False)]
    counts = [frame.select(pl.len()) for frame in frames[len(wanted) :]]
    results = pl.collect_all([*queries, *counts], engine="streaming")
    for plan in to_compute(*(plan for plan, _ in wanted)):
        if isinstance(plan, Scan) and plan.held is None:
            plan.source.finish()
    rows = (count.item() for count in results[len(wanted) :])
    return [
        Result(frame, next(rows) if sink else frame.height) for (_, sink), frame in zip(wanted, results, strict=False)
    ]


def _frames(roots: Sequence[Plan]) -> list[pl.LazyFrame]:
    """A frame for each root. What several of them stand on is computed once."""
    plans = to_compute(*roots)
    readers = Counter([*roots, *(parent for plan in plans if plan.held is None for parent in plan.parents)])
    frames: dict[Plan, pl.LazyFrame] = {}
    for plan in plans:
        if plan.held is not None:
            frames[plan] = plan.held.lazy()
            continue
        frame = translate(plan, *(frames[parent] for parent in plan.parents))
        frames[plan] = _shared(frame) if readers[plan] > 1 else frame
    return [frames[root] for root in roots]


def _shared(frame: pl.LazyFrame) -> pl.LazyFrame:
    # Polars gives up sharing a frame as soon as it can push its readers' filters into it. An opaque step stops that.
    opaque = frame.map_batches(
        lambda rows: rows, streamable=True, projection_pushdown=True, validate_output_schema=False
    )
    return opaque.cache()


def first_to_fail(root: Plan, error: Exception) -> tuple[Plan | None, str]:
    """The operation that a failed query stumbled at, found by computing each in turn, and why."""
    for plan in to_compute(root):
        if plan.held is not None or not isinstance(plan, Scan | Select | Filter | Aggregate):
            continue
        names = list(plan.columns) if isinstance(plan, Scan) else []
        if isinstance(plan, Select | Aggregate):
            names = [name for name, expression in plan.outputs.items() if not isinstance(expression, Column)]
        if names or isinstance(plan, Filter):
            try:
                _frames([plan])[0].select(pl.len(), *(pl.col(n).null_count().name.prefix("_") for n in names)).collect()
            except pl.exceptions.PolarsError as own:
                return plan, explain(own)
            except (Retyped, SourceError):
                continue  # about a column that the query did not use
    return None, explain(error)
