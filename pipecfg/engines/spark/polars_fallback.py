"""Runs the Polars engine's expressions on Spark's workers, for what Spark SQL would compute differently."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl

from pipecfg.engines.polars import expressions
from pipecfg.engines.spark.frames import SparkFrame, internal_name, map_partitions
from pipecfg.engines.spark.spark_sql import cast_sql
from pipecfg.tables.columns import INTEGER, Columns
from pipecfg.tables.expr.tree import AggregateCall, Column, Expression
from pipecfg.tables.plan import Plan

Query = Callable[[pl.LazyFrame], pl.LazyFrame]
Batches = Iterator[pl.DataFrame]


class WorkerError(pl.exceptions.PolarsError):
    """A Polars error on a worker. Its arguments are the message and the `id` of the operation that failed."""

    culprit: Plan | None = None  # that operation, once the driver has found it


def select(
    frame: SparkFrame, outputs: Mapping[str, Expression], plan_id: int, by: Sequence[str] | None = None
) -> SparkFrame:
    """Compute the outputs. With `by`, the expressions see all the rows that agree in those columns together."""
    carried = {**outputs, **{name: Column(INTEGER, name) for name in map(internal_name, frame.order)}}
    columns = {name: expression.type for name, expression in outputs.items()}
    return _run(frame, lambda rows: expressions.select(rows, carried), columns, plan_id, by)


def filter_rows(frame: SparkFrame, condition: Expression, plan_id: int) -> SparkFrame:
    return _run(frame, lambda rows: expressions.filter_rows(rows, condition), frame.columns, plan_id, None)


def aggregate(frame: SparkFrame, keys: Sequence[str], outputs: Mapping[str, Expression], plan_id: int) -> SparkFrame:
    firsts = {
        name: AggregateCall(INTEGER, "first", (Column(INTEGER, name),)) for name in map(internal_name, frame.order)
    }
    columns = {name: frame.columns[name] for name in keys} | {
        name: expression.type for name, expression in outputs.items()
    }

    def query(rows: pl.LazyFrame) -> pl.LazyFrame:
        return expressions.aggregate(rows if keys else rows.slice(1), keys, {**outputs, **firsts}, ordered=False)

    groups = _run(frame if keys else _with_null_row(frame), query, columns, plan_id, keys)
    return groups if keys else groups.without_order()


def _with_null_row(frame: SparkFrame) -> SparkFrame:
    """Add a row of nulls. An empty table still makes one group, but Spark would call no worker for it."""
    types = [*(frame.columns[name] for name in frame.names), *(INTEGER for _ in frame.order)]
    blank = frame.data.sparkSession.range(0, 1, 1, 1).selectExpr(*(cast_sql("null", dtype) for dtype in types))
    return replace(frame, data=frame.data.selectExpr(*frame.names.values(), *frame.order).union(blank))


def _run(frame: SparkFrame, query: Query, columns: Columns, plan_id: int, by: Sequence[str] | None) -> SparkFrame:
    if by is not None:
        keys = [frame.names[name] for name in by]
        data = frame.data.repartition(*keys) if keys else frame.data.repartition(1)
        frame = replace(frame, data=data.sortWithinPartitions(*keys, *frame.order), is_sorted=not keys)

    def work(batches: Batches) -> Batches:
        for rows in batches if by is None else _whole_groups(batches, by):
            try:
                yield query(rows.lazy()).collect()
            except pl.exceptions.PolarsError as error:
                raise WorkerError(expressions.explain(error), plan_id) from None

    return map_partitions(frame, work, columns)


def _whole_groups(batches: Iterable[pl.DataFrame], keys: Sequence[str]) -> Batches:
    """Re-batch rows that are sorted by the keys, so that no group is split."""
    buffered: list[pl.DataFrame] = []
    for rows in batches:
        if keys and rows.height:
            runs = pl.DataFrame([rows.get_column(name) for name in dict.fromkeys(keys)]).to_struct().rle_id()
            if cut := int((runs < runs[-1]).sum()):
                yield pl.concat([*buffered, rows.head(cut)])
                buffered, rows = [], rows.slice(cut)
        buffered.append(rows)
    if buffered:
        yield pl.concat(buffered)
