"""The Polars engine's expressions, run on Spark's workers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl

from pipecfg.engines.polars import expressions
from pipecfg.engines.spark.frames import Frame, hidden, map_partitions
from pipecfg.engines.spark.native import typed
from pipecfg.tables.columns import INTEGER, Columns
from pipecfg.tables.expr.tree import Aggregate, Column, Expression

Query = Callable[[pl.LazyFrame], pl.LazyFrame]
Batches = Iterator[pl.DataFrame]


class Failed(pl.exceptions.PolarsError):
    """Its arguments are the message, and the `id` of the operation at fault."""


def select(frame: Frame, outputs: Mapping[str, Expression], blamed: int, by: Sequence[str] | None = None) -> Frame:
    """With `by`, the expressions see together all the rows that agree in those columns."""
    carried = {**outputs, **{name: Column(INTEGER, name) for name in map(hidden, frame.order)}}
    columns = {name: each.type for name, each in outputs.items()}
    return _run(frame, lambda rows: expressions.select(rows, carried), columns, blamed, by)


def keep(frame: Frame, condition: Expression, blamed: int) -> Frame:
    return _run(frame, lambda rows: expressions.keep(rows, condition), frame.columns, blamed, None)


def aggregate(frame: Frame, keys: Sequence[str], outputs: Mapping[str, Expression], blamed: int) -> Frame:
    firsts = {name: Aggregate(INTEGER, "first", (Column(INTEGER, name),)) for name in map(hidden, frame.order)}
    columns = {name: frame.columns[name] for name in keys} | {name: each.type for name, each in outputs.items()}

    def query(rows: pl.LazyFrame) -> pl.LazyFrame:
        return expressions.aggregate(rows if keys else rows.slice(1), keys, {**outputs, **firsts}, ordered=False)

    groups = _run(frame if keys else _after_a_blank(frame), query, columns, blamed, keys)
    return groups if keys else groups.unordered()


def _after_a_blank(frame: Frame) -> Frame:
    """No rows still make one group, but Spark calls no worker for them."""
    types = [*(frame.columns[name] for name in frame.names), *(INTEGER for _ in frame.order)]
    blank = frame.data.sparkSession.range(0, 1, 1, 1).selectExpr(*(typed("null", dtype) for dtype in types))
    return replace(frame, data=frame.data.selectExpr(*frame.names.values(), *frame.order).union(blank))


def _run(frame: Frame, query: Query, columns: Columns, blamed: int, by: Sequence[str] | None) -> Frame:
    if by is not None:
        keys = [frame.names[name] for name in by]
        data = frame.data.repartition(*keys) if keys else frame.data.repartition(1)
        frame = replace(frame, data=data.sortWithinPartitions(*keys, *frame.order), arranged=not keys)

    def work(batches: Batches) -> Batches:
        for rows in batches if by is None else _whole_groups(batches, by):
            try:
                yield query(rows.lazy()).collect()
            except pl.exceptions.PolarsError as error:
                raise Failed(expressions.explain(error), blamed) from None

    return map_partitions(frame, work, columns)


def _whole_groups(batches: Iterable[pl.DataFrame], keys: Sequence[str]) -> Batches:
    """Rows that are sorted by the keys, cut only where those change."""
    waiting: list[pl.DataFrame] = []
    for rows in batches:
        if keys and rows.height:
            runs = pl.DataFrame([rows.get_column(name) for name in dict.fromkeys(keys)]).to_struct().rle_id()
            if cut := int((runs < runs[-1]).sum()):
                yield pl.concat([*waiting, rows.head(cut)])
                waiting, rows = [], rows.slice(cut)
        waiting.append(rows)
    if waiting:
        yield pl.concat(waiting)
