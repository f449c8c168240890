"""Writes distributed tables to sinks. The workers write files in parts; all else passes through the driver."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import polars as pl

from pipecfg.engines.spark import errors, session
from pipecfg.engines.spark.checkpoints import CheckpointSink, checkpoint, ensure_sorted
from pipecfg.engines.spark.frames import SparkFrame, internal_name, unique_name
from pipecfg.engines.spark.partition_results import collect_results, iter_results
from pipecfg.io.atomic.parts import PartSink
from pipecfg.io.spool import Spool
from pipecfg.tables.actions import QueryResult
from pipecfg.tables.columns import Columns
from pipecfg.tables.source_sink import Sink

PART_BYTES = 128 << 20  # in a worker's memory
TASKS_PER_CORE = 4  # so that one large file does not keep the others waiting


def stage(sink: Sink, frame: SparkFrame, columns: Columns) -> QueryResult:
    frame = frame.select_columns(columns)
    if not sink.takes_rows:  # Spark would skip the columns if it did the counting itself
        return QueryResult(pl.DataFrame(), sum(collect_results(frame, lambda batches: [sum(map(len, batches))])))
    frame = ensure_sorted(frame)
    if isinstance(sink, CheckpointSink):
        sink.frame = checkpoint(frame)
        with errors.translate_errors():
            return QueryResult(pl.DataFrame(), sink.frame.data.count())
    if isinstance(sink, PartSink) and columns and (write := sink.stage_parts(columns, _map_on_workers)):
        rebatch = partial(_rebatch, dict(columns))
        sink.join(written := collect_results(frame, lambda batches: map(write, rebatch(batches))))
        return QueryResult(pl.DataFrame(), sum(batch.rows for batch in written))
    return _stage_on_driver(sink, frame, columns)


def _map_on_workers(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return the function's result for each item, in order. The items travel with the function, not as rows."""
    tasks, number = min(len(items), TASKS_PER_CORE * session.parallelism()) if len(items) > 1 else 1, unique_name()
    with errors.translate_errors():
        numbers = session.spark().range(0, len(items), 1, tasks).toDF(number)

    def work(batches: Iterator[pl.DataFrame]) -> Iterator[Any]:
        return (function(items[each]) for batch in batches for each in batch[internal_name(number)])

    return collect_results(SparkFrame(numbers, {}, (number,), {}, is_sorted=True), work)


def _rebatch(columns: Columns, batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    buffered, size = [], 0.0
    for rows in filter(len, batches):
        buffered.append(rows.select(pl.selectors.by_name(list(columns))))
        if (size := size + rows.estimated_size()) >= PART_BYTES:
            yield pl.concat(buffered)
            buffered, size = [], 0
    if buffered:
        yield pl.concat(buffered)


def _stage_on_driver(sink: Sink, frame: SparkFrame, columns: Columns) -> QueryResult:
    spool, count = Spool(), 0
    tables = [pl.LazyFrame(schema=dict(columns))]
    try:
        for number, rows in enumerate(iter_results(frame, partial(_rebatch, dict(columns)))):
            rows.write_ipc(path := spool.folder / str(number))
            tables.append(pl.scan_ipc(path, glob=False, hive_partitioning=False))
            count += rows.height
        return QueryResult(sink.stage(pl.concat(tables)).collect(engine="streaming"), count)
    finally:
        spool.remove()
