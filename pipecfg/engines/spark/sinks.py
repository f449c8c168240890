"""Writes distributed tables to sinks. The workers write files in parts; all else passes through the driver."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from pipecfg.engines.spark import errors
from pipecfg.engines.spark.checkpoints import CheckpointSink, checkpoint, ensure_sorted
from pipecfg.engines.spark.frames import SparkFrame
from pipecfg.engines.spark.partition_results import collect_results, iter_results
from pipecfg.engines.spark.tasks import map_on_workers
from pipecfg.io.atomic.parts import PartSink
from pipecfg.io.spool import Spool, scan_spooled
from pipecfg.tables.actions import QueryResult
from pipecfg.tables.columns import Columns
from pipecfg.tables.source_sink import Sink

PART_BYTES = 128 << 20  # in a worker's memory


def stage(sink: Sink, frame: SparkFrame, columns: Columns) -> QueryResult:
    frame = frame.select_columns(columns)
    if not sink.takes_rows:  # Spark would skip the columns if it did the counting itself
        return QueryResult(pl.DataFrame(), sum(collect_results(frame, lambda batches: [sum(map(len, batches))])))
    frame = ensure_sorted(frame)
    if isinstance(sink, CheckpointSink):
        sink.frame = checkpoint(frame)
        with errors.translate_errors():
            return QueryResult(pl.DataFrame(), sink.frame.data.count())
    if isinstance(sink, PartSink) and columns and (write := sink.stage_parts(columns, map_on_workers)):
        rebatch = partial(_rebatch, dict(columns))
        sink.join(written := collect_results(frame, lambda batches: map(write, rebatch(batches))))
        return QueryResult(pl.DataFrame(), sum(batch.rows for batch in written))
    return _stage_on_driver(sink, frame, columns)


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
            tables.append(scan_spooled(path))
            count += rows.height
        return QueryResult(sink.stage(pl.concat(tables)).collect(engine="streaming"), count)
    finally:
        spool.remove()
